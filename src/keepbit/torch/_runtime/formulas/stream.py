"""The mask stream in PyTorch's operators. Each 32-bit word lies in an int64, and no product overflows."""

import math

import torch
from torch import Tensor

from keepbit._contract import dropout as contract
from keepbit._contract.bitmask import BitMask
from keepbit._contract.dropout import PART_BITS, PLANES_PER_CALL, MaskBox

_LOW = 2**32 - 1
_WORDS_AT_ONCE = 2**16  # each has some 1,500 bytes of temporaries


def _planes(words: Tensor, count: int, seed: int | Tensor) -> list[Tensor]:
    """The first `count` planes of each word, by Philox4x32-10."""
    calls = torch.arange(math.ceil(count / PLANES_PER_CALL), device=words.device)[:, None]
    state = [words & _LOW, words >> 32, calls, torch.full_like(calls, contract.STREAM_TAG)]
    for number in range(contract.PHILOX_ROUNDS):
        mixed = []
        for half, (factor, other) in enumerate([(2, 1), (0, 3)]):
            key = ((seed >> 32 * half) & _LOW) + number * contract.PHILOX_KEY_STEPS[half]
            # Short of the whole product by `state[factor] * 2**32`, and so within an int64.
            product = state[factor] * (contract.PHILOX_MULTIPLIERS[factor // 2] - 2**32)
            mixed += [(((product >> 32) + state[factor]) ^ state[other] ^ key) & _LOW, product]
        state = mixed  # the upper halves of the two products count for nothing
    return [state[plane % PLANES_PER_CALL][plane // PLANES_PER_CALL] for plane in range(count)]


def _keep_words(words: Tensor, p: float, seed: int | Tensor) -> Tensor:
    # From the lowest plane up, so that a higher plane overrules.
    digits, keep = contract.deciding_digits(p), torch.full_like(words, _LOW)
    for digit, plane in zip(digits[::-1], _planes(words, len(digits), seed)[::-1], strict=True):
        keep = keep & plane if digit == "1" else keep | plane
    return keep & _LOW


def keep_mask(box: MaskBox, p: float, seed: int | Tensor, device: torch.device) -> Tensor:
    """As bools."""
    if p == 1.0 or contract.threshold(p) == 0 or 0 in box.shape:
        return torch.full(box.shape, p < 1.0, device=device)
    runs = contract.split_into_runs(box.shape, box.whole)
    length, starts = math.prod(box.shape[runs:]), torch.full((1,), box.first_index(), device=device)
    for axis in range(runs):
        steps = torch.arange(box.shape[axis], device=device) * math.prod(box.whole[axis + 1 :])
        starts = (starts[:, None] + steps).flatten()
    # A run may start inside a word, so it takes one word more, and is then shifted down.
    numbers = (starts[:, None] >> 5) + torch.arange((length + 31) // 32 + 1, device=device)
    parts = [_keep_words(part, p, seed) for part in numbers.flatten().split(_WORDS_AT_ONCE)]
    words, shift = torch.cat(parts).view_as(numbers), starts[:, None] & 31
    words = (words[:, :-1] >> shift) | ((words[:, 1:] & _LOW >> 1) << (32 - shift))
    bits = ((words[..., None] >> torch.arange(0, 32, 8, device=device)) & 255).byte()
    return (
        BitMask(bits.flatten(), (len(starts), 32 * words.shape[1])).to_bool()[:, :length].reshape(box.shape)
    )


def uniform(count: int, seed: int | Tensor, device: torch.device) -> Tensor:
    """The stream's first `count` numbers, as `(count, 2)` in the form that `SAMPLE` takes."""
    planes = _planes(torch.arange((count + 31) // 32, device=device), 2 * PART_BITS, seed)
    lanes, parts = torch.arange(32, device=device), []
    for first in (0, PART_BITS):
        number = lanes.new_zeros(())
        for plane in planes[first : first + PART_BITS]:
            number = 2 * number + ((plane[:, None] >> lanes) & 1)
        parts.append(number.flatten()[:count].float() * 0.5 ** (first + PART_BITS))
    return torch.stack(parts, -1)
