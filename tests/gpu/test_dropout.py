"""Dropout's bits beside the CPU's, its launches, and what it writes."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import keepbit.torch as kb
from keepbit import Shard
from keepbit._contract.dropout import DropoutOptions, check_mask_box
from keepbit._gpu.dropout.launch import dropout
from tests import cases, reference
from tests.gpu.device import DEVICE, cpu_tensors_go_to

pytestmark = pytest.mark.compiles

every_type = pytest.mark.parametrize("dtype", [getattr(torch, name) for name in reference.FLOATS], ids=str)


def patterns(tensor):
    """The bit patterns, with one for every NaN."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = torch.where(tensor.isnan(), torch.nan, tensor)
    return tensor.contiguous().flatten().view(torch.uint8)


def assert_like_cpu(function, *tensors):
    actual = function(*(tensor.to(DEVICE, copy=True) for tensor in tensors))
    with cpu_tensors_go_to(""):
        expected = function(*(tensor.clone() for tensor in tensors))
    for own, other in zip(actual, expected, strict=True):
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        assert torch.equal(patterns(own), patterns(other))


def any_values(rng, shape, dtype):
    """Random bit patterns: subnormals, NaN and overflowing products too."""
    return torch.from_numpy(rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8)).view(dtype)[..., 0]


def both_ways(**options):
    def function(x, dy):
        y, keep = kb.dropout(x.requires_grad_(), 0.1, seed=2**63 + 5, return_mask=True, **options)
        return y, keep.bits, *torch.autograd.grad(y, x, dy)

    return function


@every_type
def test_full_and_partial_blocks_equal_the_cpus(rng, dtype):
    assert_like_cpu(both_ways(), *any_values(rng, (2, 2 * 4096 + 77), dtype))


@every_type
def test_dropout_add_equals_the_cpus(rng, dtype):
    x, residual = torch.from_numpy(rng.standard_normal((2, 50, 96))).to(dtype)
    assert_like_cpu(lambda x, r, b: [kb.dropout_add(x, r, 0.1, bias=b, seed=1)], x, residual, x[7])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_rounds_as_on_the_cpu(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    # A scale of 1.5 lands on a tie at every other value.
    assert_like_cpu(lambda x, keep: [kb.apply_mask(x, keep, 1 / 3)], x, torch.ones(2**16, dtype=torch.bool))


@pytest.mark.parametrize(
    "options",
    [
        {"shared_axes": 0},
        {"shared_axes": 1},
        {"shared_axes": 2},
        {"shard": Shard((2**20, 2**21 + 1, 2**21 - 1), (2**20 - 2, 5, 77))},
        {"shard": Shard((2**30, 2, 2080), (2**29, 0, 0))},
    ],
    ids=str,
)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=["contiguous", "permuted"])
def test_shared_masks_and_boxes_of_several_blocks_equal_the_cpus(rng, options, order):
    x = any_values(rng, (2, 2, 2080), torch.bfloat16).permute(order).contiguous()
    x = x.permute(np.argsort(order).tolist())
    assert_like_cpu(both_ways(**options), x, x)


@pytest.mark.parametrize(("seed", "p", "index", "expected"), cases.KNOWN_MASKS)
@pytest.mark.interpreted
def test_known_masks(seed, p, index, expected):
    keep = kb.keep_mask((64,), p, seed=seed, shard=Shard((2**41,), (index,)), device=DEVICE)
    assert bytes(keep.bits.tolist()).hex(" ") == expected


@pytest.mark.parametrize("number", range(12))
def test_any_box_of_a_huge_whole(number):
    rng = np.random.default_rng(number)
    shape = rng.integers([1, 1, 9], [4, 5, 90]).tolist()
    inner = [size + int(rng.choice([0, 1, 2**20])) for size in shape[1:]]
    whole = [(2**63 - 1) // math.prod(inner) >> int(rng.choice([0, 15])), *inner]
    start = [int(rng.integers(0, size - own + 1)) for size, own in zip(whole, shape, strict=True)]
    arguments = {"shape": shape, "p": rng.random(), "seed": number, "shard": Shard(whole, start)}
    cases.check_bits(kb.keep_mask(**arguments, device=DEVICE).bits.cpu().numpy(), arguments)


@pytest.mark.parametrize("number", [2**31, 2**32 - 1, 2**63])
@pytest.mark.interpreted
def test_arguments_at_the_edges_of_the_integer_types(number):
    # The number is the seed, the threshold and nearly the first index.
    arguments = {"shape": (70,), "seed": number, "shard": Shard((2**63 - 1,), (min(number, 2**63 - 71),))}
    for p in (0.3, number / 2**64):
        keep = kb.keep_mask(**arguments, p=p, device=DEVICE)
        cases.check_bits(keep.bits.cpu().numpy(), {**arguments, "p": p})


@pytest.mark.parametrize("above", [False, True])
@pytest.mark.interpreted
def test_an_element_that_ties_with_the_threshold_is_decided_by_its_late_bits(above):
    # A draw that starts with 11 zeros is a float64, so `p` can meet it exactly.
    index = int(np.argmin(reference.keep_at(np.arange(2**15), 2.0**-11, 3)))
    p = (reference.uniform_at(index, 3) + above) / 2**64
    keep = kb.keep_mask((1,), p, seed=3, shard=Shard((2**15,), (index,)), device=DEVICE)
    assert keep.bits.tolist() == [0 if above else 1]


@pytest.mark.parametrize("seed", [5, -5, -(2**63)])
@pytest.mark.interpreted
def test_a_seed_tensor_means_its_number(seed):
    x = torch.ones(100, device=DEVICE)
    assert torch.equal(kb.dropout(x, seed=torch.tensor(seed, device=DEVICE)), kb.dropout(x, seed=seed))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:-1, 3::2]])
def test_in_place_touches_only_its_view(rng, view):
    def function(x):
        kb.dropout(view(x), 0.3, inplace=True, seed=1)
        return [x]

    assert_like_cpu(function, any_values(rng, (70, 67), torch.float32))


@pytest.mark.parametrize(("shape", "shared_axes"), [((1,), ()), ((4096,), ()), ((4105,), ()), ((99, 43), 0)])
def test_nothing_is_written_beside_unaligned_outputs(shape, shared_axes):
    box, count = check_mask_box(shape, shared_axes, None), math.prod(shape)
    arguments = {"shape": shape, "p": 0.3, "seed": 1, "shared_axes": shared_axes}
    expected = reference.pack(reference.keep_mask(**arguments))
    bits = torch.full((1 + expected.size + 512,), 0xA5, dtype=torch.uint8, device=DEVICE)
    data = torch.full((1 + count + 4096,), 7.0, device=DEVICE)
    x = data[1 : 1 + count].view(shape)
    for launch in dropout(DropoutOptions(box, 0.3), x=x, out=x, bits=bits[1 : 1 + expected.size]):
        launch.start(x.device, seed=1)
    assert bits.tolist() == [0xA5, *expected, *[0xA5] * 512]
    assert (data == 7).tolist() == [True, *[False] * count, *[True] * 4096]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: kb.dropout(x),
        lambda x: kb.dropout(x * 1, inplace=True),
        lambda x: kb.dropout(x, shared_axes=1),
        lambda x: kb.dropout(x, seed=1, shard=Shard((9, 99), (1, 3))),
        lambda x: kb.dropout_add(x, x.detach(), 0.5, bias=x.detach()[0]),
    ],
    ids=["plain", "in place", "shared", "box", "add"],
)
@pytest.mark.interpreted
def test_a_contiguous_tensor_takes_one_launch_each_way(launches, call):
    x = torch.ones(3, 40, device=DEVICE, requires_grad=True)
    call(x).backward(torch.ones_like(x))
    assert launches == ["dropout_kernel", "apply_mask_kernel"]


@pytest.mark.interpreted
def test_a_mask_shared_along_an_empty_axis_still_has_bits():
    _, keep = kb.dropout(torch.ones(0, 40, device=DEVICE), seed=1, shared_axes=0, return_mask=True)
    assert keep.bits.tolist() == reference.pack(reference.keep_mask((1, 40), 0.5, seed=1)).tolist()


@pytest.mark.interpreted
def test_threads_do_not_disturb_each_other():
    x = torch.ones(2 * 4096, device=DEVICE)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda seed: kb.dropout(x, seed=seed), range(3)))
    for seed, y in enumerate(results):
        cases.assert_same_bits(y.cpu().numpy(), reference.dropout(x.cpu().numpy(), 0.5, seed=seed))
