"""The reference and the judges are themselves judged: by known answers, PyTorch and planted faults."""

import numpy as np
import pytest
import torch

from tests import cases, reference
from tests.cases.attention import sized_logits

PHILOX_ANSWERS = [
    ((0,) * 4, (0,) * 2, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "answer"), PHILOX_ANSWERS)
def test_philox_gives_the_answers_of_random123(counter, key, answer):
    assert reference.philox(counter, key) == answer


@pytest.mark.parametrize(("seed", "p", "first", "answer"), cases.KNOWN_MASKS)
def test_stream_gives_the_known_masks(seed, p, first, answer):
    indices = range(first, first + 64)
    keep = reference.keep_at(indices, p, seed)
    assert reference.pack(keep).tobytes().hex(" ") == answer
    assert keep.tolist() == [reference.uniform_at(index, seed) >= int(p * 2**64) for index in indices]


def test_attention_gradients_are_autograds():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in [(2, 4, 5, 3), (1, 2, 7, 3), (2, 2, 7, 6), (4, 1, 7)]]
    q, k, v, bias = tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    scores = q @ k.repeat_interleave(2, 1).mT / 3**0.5 + bias
    weights = scores.masked_fill(torch.ones(5, 7).triu(3).bool(), -np.inf).softmax(-1)
    keep = torch.from_numpy(reference.keep_mask(scores.shape, 0.25, seed=1))
    out = (weights * keep / 0.75) @ v.repeat_interleave(2, 1)
    dy = rng.standard_normal(out.shape)

    options = {"bias": arrays[3], "causal": "lower_right", "dropout_p": 0.25, "seed": 1}
    actual = (
        reference.attention(*arrays[:3], **options),
        *reference.attention_backward(dy, *arrays[:3], **options)[:4],
    )
    expected = out.detach(), *torch.autograd.grad(out, tensors, torch.from_numpy(dy))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("wrong", [[-0.0, 1, np.nan], [0, np.nextafter(1, 2), np.nan], [0, 1, np.inf]])
def test_judge_of_bits_sees_the_smallest_difference(wrong):
    with pytest.raises(AssertionError):
        cases.assert_same_bits(np.array(wrong), np.array([0, 1, np.nan]))


@pytest.mark.parametrize("wrong", [[0.5, 0.5, 1e-40], [0.5 + 9 * 2.0**-24, 0.5, 0], [0.5, np.nan, 0]])
def test_judge_of_softmax_sees_a_leak_and_a_ninth_unit(wrong):
    arguments = {"x": np.float32([1, 1, -np.inf])}
    cases.check_softmax(np.float32([0.5 + 8 * 2.0**-24, 0.5, 0]), arguments)
    with pytest.raises(AssertionError):
        cases.check_softmax(np.float32(wrong), arguments)


def test_judge_of_attention_sees_a_small_error():
    arguments = cases.quick(cases.ATTENTION)[1].arguments()
    out = reference.attention(**arguments).astype(np.float32)
    cases.check_attention(out, arguments)
    with pytest.raises(AssertionError):
        cases.check_attention(out * np.float32(1.00001), arguments)


@pytest.mark.parametrize("which", range(3))
def test_judge_of_attention_sees_a_small_error_in_a_small_gradient(which):
    arguments = sized_logits(3, "tiny").arguments()
    dy = cases.output_gradient(arguments["q"]) * np.float32(1e-9)
    gradients = [each.astype(np.float32) for each in reference.attention_backward(dy, **arguments)[:3]]
    cases.check_attention_backward(gradients, dy, arguments)
    gradients[which] *= np.float32(1.00001)
    with pytest.raises(AssertionError):
        cases.check_attention_backward(gradients, dy, arguments)
