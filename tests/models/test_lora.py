"""`patch` on PEFT's LoRA layers."""

import copy
import functools
import gc
import pickle
import warnings
import weakref

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kb
from tests.models import families
from tests.models.adapters import BATCH, TwoLayers, adapt, config, two_layers
from tests.models.families import build, each
from tests.models.observing import assert_same_step, masks_drawn, output, saved_bytes, step
from tests.models.test_patch import reference_step

FUSED = ("dropout_linear", "keepbit", "")


def outcomes(model, batch=BATCH):
    return [(site.op, site.served_by, site.reason) for site in kb.coverage(model, **batch)]


def unfused_step(model, batch):
    """The stock model's step, with keepbit's dropout in the place of PyTorch's."""
    with pytest.MonkeyPatch.context() as swap:
        swap.setattr(F, "dropout", kb.dropout)
        return step(model, batch)


@each([families.llama, families.gpt2, families.bert])
def test_all_linear_layers_are_fused_and_give_the_reference_step(family):
    model, batch = build(family)
    model = adapt(model, target_modules="all-linear")
    names = [site.module for site in kb.coverage(model, **batch) if "lora" in site.module]
    expected = reference_step(model, batch)
    assert_same_step(step(kb.patch(model), batch), expected)
    assert [site.module for site in kb.coverage(model, **batch) if site.op == "dropout_linear"] == names != []


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, batch = build(families.llama)
    model = kb.patch(adapt(model, target_modules="all-linear"))
    expected = step(model, batch)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(model, batch), expected)


def test_a_checkpoint_still_frees_a_layers_input():
    model, inputs = kb.patch(TwoLayers()), []
    inner = kb.patch(two_layers())
    inner.second.register_forward_pre_hook(lambda layer, args: inputs.append(weakref.ref(args[0])))
    model.second, model.checkpointed = inner, True
    y = model(**BATCH)
    gc.collect()
    assert y.requires_grad and inputs[0]() is None


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_base_type_gives_the_unfused_step(dtype, autocast):
    model = two_layers(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        expected = unfused_step(model, BATCH)
        assert_same_step(step(kb.patch(model), BATCH), expected)
        assert outcomes(model) == [FUSED] * 2


def test_backward_keeps_only_the_bits_beyond_a_model_with_no_dropout():
    bits = 2 * BATCH["x"].numel() // 8
    assert (
        saved_bytes(kb.patch(two_layers()), BATCH) == saved_bytes(two_layers(lora_dropout=0.0), BATCH) + bits
    )


def test_a_bfloat16_input_is_kept_from_before_the_cast():
    yardstick = saved_bytes(two_layers(torch.bfloat16, lora_dropout=0.0), BATCH)
    assert saved_bytes(kb.patch(two_layers(torch.bfloat16)), BATCH) < yardstick


def test_eval_output_and_saved_files_are_the_stock_adapters(tmp_path):
    stock, patched = two_layers(), kb.patch(two_layers())
    step(patched, BATCH)
    assert torch.equal(patched.eval()(**BATCH), stock.eval()(**BATCH))
    stock.save_pretrained(tmp_path / "stock")
    patched.save_pretrained(tmp_path / "patched")
    first, second = (
        {file.name: file.read_bytes() for file in folder.iterdir()} for folder in tmp_path.iterdir()
    )
    assert "adapter_model.safetensors" in first and first == second


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("patch_first", [False, True])
def test_several_adapters_added_before_or_after_patch(patch_first, dtype):
    def with_more_adapters(model):
        model.add_adapter("wide", config(r=6, lora_dropout=0.5, target_modules=["second"]))
        model.add_adapter("calm", config(lora_dropout=0.0))
        model.base_model.set_adapter(["default", "calm", "wide"])
        return model.train()

    expected = unfused_step(with_more_adapters(two_layers(dtype)), BATCH)
    if patch_first:
        model = with_more_adapters(kb.patch(two_layers(dtype)))
    else:
        model = kb.patch(with_more_adapters(two_layers(dtype)))
    assert_same_step(step(model, BATCH), expected)
    assert outcomes(model) == [FUSED] * 3


def test_disabling_and_merging():
    stock, model = two_layers().eval(), kb.patch(two_layers())
    with model.disable_adapter(), stock.disable_adapter():
        assert torch.equal(model(**BATCH), stock(**BATCH))
    model.merge_adapter()
    stock.merge_adapter()
    assert torch.equal(model(**BATCH), stock(**BATCH))
    model.unmerge_adapter()
    stock.unmerge_adapter()
    assert outcomes(model) == [FUSED] * 2
    assert torch.equal(model.merge_and_unload()(**BATCH), stock.merge_and_unload()(**BATCH))


def test_layers_added_after_patch_warn_until_patched():
    model = adapt(kb.patch(TwoLayers()))
    with pytest.warns(UserWarning, match=r"call patch\(model\) again"):
        assert outcomes(model) == [("dropout", "keepbit", "not fused: the layer was added after patch")] * 2
    assert outcomes(kb.patch(model)) == [FUSED] * 2


def test_layers_added_to_a_patched_model_in_eval_warn_too():
    model = peft.get_peft_model(kb.patch(TwoLayers().eval()), config())
    with pytest.warns(UserWarning, match=r"PyTorch's; call patch\(model\) again"):
        model(**BATCH)
    with warnings.catch_warnings(action="error"):
        assert masks_drawn(kb.patch(model), BATCH) == {"keepbit": 2}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused(duplicate):
    assert outcomes(duplicate(kb.patch(two_layers()))) == [FUSED] * 2


class Unfamiliar(peft.tuners.lora.Linear):
    def forward(self, x):
        dropped = self.lora_dropout["default"](x)
        return self.base_layer(dropped) + self.lora_B["default"](self.lora_A["default"](dropped))


OBSTACLES = {
    "a hook on lora_dropout": lambda layer: layer.lora_dropout.default.register_forward_hook(lambda *_: None),
    "a hook on lora_A": lambda layer: layer.lora_A.default.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "the forward of lora_A is wrapped": lambda layer: add_hook_to_module(layer.lora_A.default, ModelHook()),
    "the layer's forward is wrapped": lambda layer: add_hook_to_module(layer, ModelHook()),
    "lora_A is a ParametrizedLinear": lambda layer: nn.utils.parametrizations.weight_norm(
        layer.lora_A.default
    ),
    "lora_dropout is a Dropout1d": lambda layer: layer.lora_dropout.update({"default": nn.Dropout1d(0.25)}),
    "does not know this layer's forward": lambda layer: setattr(layer, "__class__", Unfamiliar),
}


@pytest.mark.parametrize("reason", OBSTACLES)
@pytest.mark.parametrize("patch_first", [False, True])
def test_what_cannot_be_fused_gets_one_bit_dropout_and_a_reason(reason, patch_first, monkeypatch):
    stock, model = two_layers(), kb.patch(two_layers()) if patch_first else two_layers()
    for layer in (stock.second, model.second):
        OBSTACLES[reason](layer)
    first, second = outcomes(model if patch_first else kb.patch(model))
    assert first == FUSED and second[0] != "dropout_linear" and second[1] == "keepbit" and reason in second[2]
    actual = step(model, BATCH)
    monkeypatch.setattr(F, "dropout1d", kb.dropout1d)
    assert_same_step(actual, unfused_step(stock, BATCH))


def test_dora_gets_one_bit_dropout():
    model = two_layers(use_dora=True)
    expected = unfused_step(model, BATCH)
    assert_same_step(step(kb.patch(model), BATCH), expected)
    assert all(op == "dropout" and "Dora" in reason for op, _, reason in outcomes(model))
    assert masks_drawn(model, BATCH) == {"keepbit": 2}


def test_a_global_hook_sees_the_dropped_copy():
    model, seen = kb.patch(two_layers()), {}
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: seen.update({module: y})):
        model(**BATCH)
    assert (seen[model.first.lora_dropout.default] == 0).any()


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_every_kind_of_hook_is_an_obstacle(kind, everywhere):
    model = kb.patch(two_layers())
    owner, prefix = (nn.modules.module, "module_") if everywhere else (model.second.lora_A.default, "")
    with getattr(owner, f"register_{prefix}{kind}_hook")(lambda *_: None):
        assert "a hook on" in outcomes(model)[1][2]


def test_hooks_that_need_no_dropped_copy_leave_the_layer_fused():
    model = kb.patch(two_layers())
    for module in (model.first, model.first.base_layer, model.first.lora_B.default):
        module.register_forward_hook(lambda module, x, y: 2 * y)
    assert outcomes(model) == [FUSED] * 2


def test_a_forward_that_uses_the_dropped_copy_twice_is_not_fused():
    class Twice(peft.tuners.lora.Linear):
        def forward(self, x):
            lora_A, dropout = self.lora_A["default"], self.lora_dropout["default"]
            return self.base_layer(dropout(x)) + self.lora_B["default"](lora_A(dropout(x)))

    Twice.forward.__module__ = peft.tuners.lora.Linear.__module__  # as if a later PEFT had it
    stock, model = two_layers(), two_layers()
    stock.second.__class__ = model.second.__class__ = Twice
    assert [op for op, _, _ in outcomes(kb.patch(model))] == ["dropout_linear", "dropout", "dropout"]
    assert_same_step(step(model, BATCH), unfused_step(stock, BATCH))


@pytest.mark.parametrize("change", [lambda drop: drop.eval(), lambda drop: setattr(drop, "p", 1)])
def test_a_fused_layer_follows_its_dropout_module(change):
    stock, model = two_layers(), kb.patch(two_layers())
    for layer in (stock.second, model.second):
        change(layer.lora_dropout.default)
    assert_same_step(step(model, BATCH), unfused_step(stock, BATCH))


def test_a_wrapper_on_pefts_own_class_is_not_fused(monkeypatch):
    forward = peft.tuners.lora.Linear.forward

    @functools.wraps(forward)
    def counting(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return forward(self, x)

    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", counting)
    model = kb.patch(two_layers())
    assert [op for op, _, _ in outcomes(model)] == ["dropout"] * 2 and model.first.calls == 1


@pytest.mark.parametrize("p", [np.float64(0.1), 1])
def test_any_real_rate_is_fused(p):
    assert outcomes(kb.patch(two_layers(lora_dropout=p))) == [FUSED] * 2


@pytest.mark.parametrize(
    "add_dropout",
    [
        lambda layer: layer.lora_B.update({"default": nn.Sequential(nn.Dropout(), layer.lora_B.default)}),
        lambda layer: layer.base_layer.register_forward_hook(lambda module, x, y: F.dropout(y)),
    ],
)
def test_other_dropout_inside_a_fused_layer_is_keepbits(add_dropout):
    model = kb.patch(two_layers())
    add_dropout(model.first)
    assert sorted(outcomes(model)) == [("dropout", "keepbit", ""), FUSED, FUSED]


def test_an_input_that_backward_cannot_keep_is_copied_as_in_the_stock_layer():
    with torch.inference_mode():
        features = BATCH["x"].clone()
    stock, model = two_layers(), kb.patch(two_layers())
    assert_same_step(step(model, {"x": features}), unfused_step(stock, {"x": features}))


def test_with_no_dropout_a_narrow_input_may_still_be_overwritten():
    layer, x = kb.patch(two_layers(torch.bfloat16, lora_dropout=0.0)).first, BATCH["x"].bfloat16()
    x += layer(x)
    x.sum().backward()
    assert layer.lora_A.default.weight.grad.any()


@pytest.mark.parametrize("run", [lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=False)])
def test_a_later_write_to_the_input_raises_and_a_sum_trains(run):
    def gradient(layer, add):
        torch.manual_seed(1)
        y = run(lambda x: add(x := x * 1, layer(x)).sin(), BATCH["x"])
        return torch.autograd.grad(y.sum(), layer.lora_A.default.weight)

    layer = kb.patch(two_layers()).first
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(layer, torch.Tensor.add_)
    found = gradient(layer, torch.add)
    with pytest.MonkeyPatch.context() as swap:
        swap.setattr(F, "dropout", kb.dropout)
        torch.testing.assert_close(found, gradient(two_layers().first, torch.Tensor.add_))


def test_a_nested_input_goes_to_pytorchs_dropout():
    layer = kb.patch(two_layers(lora_dropout=1.0)).first
    x = torch.nested.nested_tensor([torch.ones(2, 16), torch.ones(3, 16)], layout=torch.jagged)
    assert torch.equal(layer(x).values(), layer.base_layer(x).values())


def test_a_reentrant_checkpoint_refuses_to_run_again_after_unpatch():
    layer = kb.patch(two_layers()).first
    y = checkpoint(layer, BATCH["x"].clone().requires_grad_(), use_reentrant=True)
    kb.unpatch(layer)
    with pytest.raises(RuntimeError, match="call backward first"):
        y.sum().backward()


def test_mc_dropout_samples_the_adapters():
    model = two_layers()
    expected, _ = unfused_step(model, BATCH)
    with kb.mc_dropout(model.eval()), torch.no_grad():
        torch.testing.assert_close(output(model, BATCH), expected)
