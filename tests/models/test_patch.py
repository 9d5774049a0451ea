"""What `patch` changes, and all that it does not."""

import inspect
import threading
from collections import Counter
from functools import partial, update_wrapper

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.overrides import BaseTorchFunctionMode, has_torch_function

import keepbit.torch as kb
from tests import reference
from tests.models import families
from tests.models.families import build, each
from tests.models.observing import assert_same_step, masks_drawn, output, saved_tensors, step


def reference_dropout(input, p=0.5, training=True, inplace=False):
    if not training or p == 0:
        return input
    keep = reference.keep_mask(tuple(input.shape), p, seed=int(kb.draw_seed()))
    return input * torch.from_numpy(keep) / (1 - p)


def reference_attention(
    q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return reference_dropout(scores.softmax(-1), dropout_p) @ v


def reference_step(model, batch):
    """The stock model, with the reference's masks at every site."""
    with pytest.MonkeyPatch.context() as swap:
        swap.setattr(F, "dropout", reference_dropout)
        swap.setattr(F, "scaled_dot_product_attention", reference_attention)
        return step(model, batch)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@each(families.ALL)
def test_training_drops_at_every_site_with_the_reference_masks(family):
    model, batch = build(family)
    expected = reference_step(model, batch)
    assert not torch.allclose(expected[0], output(model.eval(), batch))
    assert_same_step(step(kb.patch(model.train()), batch), expected)


@each(families.ALL)
def test_coverage_agrees_with_the_random_operators_that_ran(family):
    model, batch = build(family)
    stock_sites, stock_masks = kb.coverage(model, **batch), masks_drawn(model, batch)
    sites = kb.coverage(kb.patch(model), **batch)
    assert Counter(site.served_by for site in stock_sites) == stock_masks == {"torch": len(sites)}
    assert Counter(site.served_by for site in sites) == masks_drawn(model, batch) == {"keepbit": len(sites)}
    assert [(site.module, site.p) for site in sites] == [(site.module, site.p) for site in stock_sites]


@each(families.ALL)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_eval_output_is_the_same_to_the_bit(family, grad):
    model, batch = build(family)
    with torch.set_grad_enabled(grad):
        expected = output(model.eval(), batch)
        assert torch.equal(output(kb.patch(model), batch), expected)


@each(families.ALL)
def test_unpatch_leaves_no_trace(family):
    model, batch = build(family)
    expected = output(model, batch)
    attributes = [(id(type(module)), set(vars(module))) for module in model.modules()]
    step(kb.patch(kb.patch(model)), batch)
    assert kb.unpatch(model) is model
    assert [(id(type(module)), set(vars(module))) for module in model.modules()] == attributes
    assert torch.equal(output(model, batch), expected)


@each([families.t5, families.whisper, families.torch_transformer])
def test_patch_changes_nothing_else(family):
    def describe(model):
        modules = [
            (type(m), inspect.signature(m.forward), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ]
        return modules, repr(model), list(model.state_dict()), repr(getattr(model, "config", None))

    (model, batch), (other, _) = build(family), build(family)
    before, functions = describe(model), dict(vars(F))
    assert kb.patch(model) is model
    step(model, batch)
    assert describe(model) == before
    assert vars(F) == functions
    assert set(masks_drawn(other, batch)) == {"torch"}


@each([families.bert, families.t5, families.torch_transformer])
def test_autocast_gives_the_stock_type_and_the_same_masks(family):
    model, batch = build(family)
    for layer in model.modules():
        if getattr(layer, "activation", None) is F.relu:
            layer.activation = F.gelu  # Rounding moves some inputs of ReLU across its kink.
    exact = step(kb.patch(model), batch)
    with torch.autocast("cpu", torch.bfloat16):
        y, gradients = step(model, batch)
        assert y.dtype == output(kb.unpatch(model), batch).dtype
    assert_same_step((y.float(), gradients), exact, tolerance=0.05)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Dropout(0.25), (40, 500)),
        (nn.Dropout(0.25, inplace=True), (40, 500)),
        (nn.Dropout1d(0.25), (40, 500, 2)),
        (nn.Dropout2d(0.25), (40, 500, 2, 2)),
        (nn.Dropout3d(0.25), (40, 500, 1, 2, 2)),
        (Calls(lambda x: F.dropout(p=0.25, input=x)), (40, 500)),
        (Calls(lambda x: torch.dropout(x, 0.25, True)), (40, 500)),
        (Calls(lambda x: torch.dropout_(x, 0.25, train=True)), (40, 500)),
        (Calls(lambda x: F.dropout(x, torch.tensor(0.25))), (40, 500)),
    ],
)
def test_each_form_of_dropout_keeps_its_meaning(layer, shape):
    model = kb.patch(nn.Sequential(layer))
    assert [site.served_by for site in kb.coverage(model, torch.ones(shape))] == ["keepbit"]
    channels = output(model, {"input": torch.ones(shape)}).reshape(20_000, -1)
    assert torch.equal(channels, channels[:, :1].expand_as(channels))
    assert channels.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (channels == 0).float().mean() == pytest.approx(0.25, abs=0.015)


def test_a_patched_dropout_saves_one_bit_an_element():
    saved = saved_tensors(kb.patch(nn.Dropout()), {"input": torch.ones(800, requires_grad=True)})
    assert [tensor.nbytes for tensor in saved] == [100]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"kdim": 6, "vdim": 6}, {"add_bias_kv": True, "add_zero_attn": True}]
)
def test_multihead_attention(options, need_weights):
    torch.manual_seed(0)
    model = nn.MultiheadAttention(8, 2, dropout=0.3, **options)
    memory = torch.randn(7, 3, options.get("kdim", 8))
    padding = torch.arange(7) >= torch.tensor([[7], [2], [5]])
    batch = {"query": torch.randn(5, 3, 8), "key": memory, "value": memory}
    batch |= {"key_padding_mask": padding, "need_weights": need_weights}
    expected = reference_step(model, batch)
    assert_same_step(step(kb.patch(model), batch), expected)


def test_attention_off_the_cpu_stays_with_pytorch():
    model = kb.patch(Calls(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)))
    [site] = kb.coverage(model, torch.ones(1, 2, 3, 4, device="meta"))
    assert (site.served_by, site.reason) == ("torch", "attention on meta stays with PyTorch's fused kernels")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_eval_part_of_a_training_model_keeps_its_fast_path():
    transformer, batch = build(families.torch_transformer)
    encoder = transformer.encoder.eval().requires_grad_(False)
    model = Calls(partial(encoder, src_key_padding_mask=batch["src_key_padding_mask"]))
    model.encoder = encoder
    expected = model(batch["src"])
    assert torch.equal(kb.patch(model)(batch["src"]), expected)


def test_a_training_part_of_an_eval_model_is_served():
    model = kb.patch(nn.Sequential(nn.Dropout(), nn.Dropout())).eval()
    model[1].train()
    assert masks_drawn(model, {"input": torch.ones(8)}) == {"keepbit": 1}


def test_patching_again_covers_new_modules_and_leaves_the_rest():
    model = kb.patch(nn.Sequential(nn.Dropout()))
    first = type(model[0])
    kb.patch(model.append(nn.Dropout()))
    assert type(model[0]) is first
    assert masks_drawn(model[1], {"input": torch.ones(8)}) == {"keepbit": 1}


def test_hooks_run_once_and_see_the_dropped_values():
    model, seen = nn.Sequential(nn.Dropout()), []
    model[0].register_forward_hook(lambda module, inputs, y: seen.append(y))
    y = kb.patch(model)(torch.ones(64))
    assert len(seen) == 1 and seen[0] is y


def test_an_error_in_forward_leaves_no_mode_behind():
    model = kb.patch(nn.Sequential(nn.Sequential(nn.Linear(3, 3))))
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(4))
    assert not has_torch_function((torch.ones(1),))


def test_other_function_modes_keep_their_place():
    class Counts(BaseTorchFunctionMode):
        sines = 0

        def __torch_function__(self, function, *call):
            self.sines += function is torch.sin
            return super().__torch_function__(function, *call)

    def function(x):
        with counts:
            x = model.child(x)
        return F.dropout(torch.sin(x))

    counts, model = Counts(), Calls(function)
    model.child = Calls(lambda x: F.dropout(torch.sin(x)))
    assert masks_drawn(kb.patch(model), {"x": torch.ones(8)}) == {"keepbit": 2}
    assert counts.sines == 1


def test_another_thread_is_not_affected_while_a_patched_model_runs():
    def function(x):
        thread = threading.Thread(target=lambda: seen.append(masks_drawn(nn.Dropout(), {"input": x})))
        thread.start()
        thread.join()
        return x

    seen = []
    kb.patch(Calls(function))(torch.ones(8))
    assert seen == [{"torch": 1}]


def test_a_forward_set_on_the_instance_is_used_and_given_back():
    model = nn.Sequential(nn.Identity())
    own = model.forward = lambda input: F.dropout(input)
    assert masks_drawn(kb.patch(model), {"input": torch.ones(8)}) == {"keepbit": 1}
    assert kb.unpatch(model).forward is own


def test_patch_and_unpatch_work_under_another_librarys_wrapper():
    model, batch = kb.patch(nn.Dropout()), {"input": torch.ones(8)}
    add_hook_to_module(model, ModelHook())
    wrapper = model.forward
    assert masks_drawn(kb.patch(model), batch) == {"keepbit": 1}
    assert masks_drawn(kb.unpatch(model), batch) == {"torch": 1}
    assert model.forward is wrapper
    assert masks_drawn(remove_hook_from_module(model), batch) == {"torch": 1}
    assert masks_drawn(kb.patch(model), batch) == {"keepbit": 1}


def test_patching_again_covers_a_forward_that_was_replaced():
    model = kb.patch(nn.Dropout())
    model.forward = update_wrapper(partial(F.dropout, p=0.1), F.dropout)
    assert masks_drawn(kb.patch(model), {"input": torch.ones(8)}) == {"keepbit": 1}


def test_accelerates_mixed_precision_wraps_and_unwraps_a_patched_model():
    model, batch = build(families.bart)
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    try:
        model = accelerator.prepare(kb.patch(model))
        assert set(masks_drawn(model, batch)) == {"keepbit"}
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        assert set(masks_drawn(model, batch)) == {"keepbit"}
    finally:
        accelerator.state._reset_state(reset_partial_state=True)


def test_lazy_and_parametrized_modules_may_change_their_class():
    model = kb.patch(nn.Sequential(nn.LazyLinear(4), nn.MultiheadAttention(4, 1, dropout=0.1)))
    nn.utils.parametrizations.weight_norm(model[1], "in_proj_weight")
    x = model[0](torch.ones(3, 2))
    assert masks_drawn(model[1], {"query": x, "key": x, "value": x}) == {"keepbit": 1}


def test_a_functional_call_under_vmap_and_grad():
    model = kb.patch(nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout()))

    def total(weight):
        y = torch.func.functional_call(model, {"0.weight": weight}, torch.ones(1))
        return y.sum(), y

    gradients, y = torch.vmap(torch.func.grad(total, has_aux=True), randomness="different")(
        torch.ones(2, 64, 1)
    )
    assert torch.equal(gradients[..., 0], y)
    assert not torch.equal(y[0], y[1])


@pytest.mark.parametrize(
    "function", [kb.patch, kb.unpatch, kb.coverage, lambda x: kb.mc_dropout(x).__enter__()]
)
def test_anything_but_a_module_is_refused(function):
    with pytest.raises(TypeError, match=r"model is a str; it must be a torch\.nn\.Module"):
        function("distilgpt2")
