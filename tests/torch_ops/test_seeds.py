"""Where a seed comes from."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import keepbit.torch as kt
from tests.torch_ops.calls import assert_same, each


@each(drops=True)
def test_no_seed_means_one_draw_seed(call):
    torch.manual_seed(0)
    drawn = call.bound(None)(*call.inputs()), torch.get_rng_state()
    torch.manual_seed(0)
    seed = kt.draw_seed()
    assert_same((call.bound(seed)(*call.inputs()), torch.get_rng_state()), drawn)
    assert_same(call.bound(seed.item() % 2**64)(*call.inputs()), drawn[0])


@each()
def test_eval_draws_nothing(call):
    state = torch.get_rng_state()
    call.bound(None, training=False)(*call.inputs())
    assert_same(torch.get_rng_state(), state)


def test_draw_seed_uses_all_64_bits_and_only_its_own_generator():
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(0)
    seeds = torch.stack([kt.draw_seed(generator) for _ in range(400)])
    assert (seeds.shape, seeds.dtype) == ((400,), torch.int64)
    shares = (seeds[:, None] >> torch.arange(64) & 1).double().mean(0)
    assert (shares - 0.5).abs().max() < 0.1  # four standard deviations
    assert_same(torch.get_rng_state(), state)
    assert kt.draw_seed(generator, device="meta").is_meta
    with pytest.raises(TypeError, match="generator is a int"):
        kt.draw_seed(0)


def test_a_thread_may_draw_first_in_inference_mode():
    def draw_twice():
        with torch.inference_mode():
            first = kt.dropout(torch.ones(99))
        return first, kt.dropout(torch.ones(99))

    with ThreadPoolExecutor(1) as pool:
        assert not torch.equal(*pool.submit(draw_twice).result())


@pytest.mark.parametrize(
    ("seed", "error", "shown"),
    [
        (torch.tensor(1.0), TypeError, "float32"),
        (torch.tensor(1, dtype=torch.int32), TypeError, "int32"),
        (torch.tensor([1]), ValueError, r"\(1,\)"),
        (torch.tensor(1, device="meta"), ValueError, "seed is on meta"),
        (True, TypeError, "bool"),
        (2**64, ValueError, "below 2"),
    ],
)
def test_a_wrong_seed_is_refused(seed, error, shown):
    with pytest.raises(error, match=shown):
        kt.dropout(torch.ones(3), seed=seed)


@pytest.mark.parametrize("seed", [None, 1, "tensor"])
def test_cuda_calls_never_read_a_value_on_the_host(seed):
    # A fake tensor has no values, so any read raises.
    with FakeTensorMode():
        x = torch.empty(2, 4, 4, device="cuda")
        seed = kt.draw_seed(device="cuda") if seed == "tensor" else seed
        assert kt.dropout(x, seed=seed).is_cuda
        assert kt.attention(x, x, x, dropout_p=0.1, seed=seed).is_cuda
        assert kt.keep_mask(9, 0.1, seed=seed, device="cuda").bits.is_cuda
