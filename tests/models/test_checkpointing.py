"""No kind of checkpoint may give a gradient that belongs to another mask than the output."""

import ast
import gc
import inspect
import re
import weakref
from functools import partial

import accelerate.hooks
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import keepbit.torch as kb
from tests.models import families
from tests.models.families import build, each
from tests.models.observing import assert_same_step, masks_drawn, output, saved_bytes, step

both_kinds = pytest.mark.parametrize("reentrant", [False, True])


class ForeignCheckpoint(torch.autograd.Function):
    """A checkpoint in the manner of DeepSpeed's and Megatron's."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.again, ctx.state = function, torch.get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            ctx.again(x).backward(dy)
        return None, x.grad


class ForeignWithoutContext(ForeignCheckpoint):
    """The newer style, in which `forward` gets no context, and here under a decorator."""

    @staticmethod
    @torch.no_grad()
    def forward(function, x, state):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.again, x, ctx.state = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx, dy):
        return *ForeignCheckpoint.backward(ctx, dy), None


def save_products(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "mm" in operator.name() else CheckpointPolicy.PREFER_RECOMPUTE


def direct(function, x):
    return function(x)


TORCH_CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, save_products),
    ),
}
CHECKPOINTS = {**TORCH_CHECKPOINTS, "foreign": ForeignCheckpoint.apply}


class Block(nn.Module):
    """Dropout as a module and as bare calls, within two checkpoints, and between them."""

    def __init__(self, outer=direct, inner=direct):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.dropout = nn.Linear(8, 8), nn.Linear(8, 8), nn.Dropout(0.2)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.3)
        self.outer, self.inner = outer, inner

    def innermost(self, x):
        x = F.dropout(self.dropout(self.second(x)), 0.4)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1) + self.attention(x, x, x)[0]

    def middle(self, x):
        return F.dropout(self.inner(self.innermost, F.dropout(x, 0.1)), 0.1)

    def forward(self, x):
        return F.dropout(self.outer(self.middle, self.first(x)), 0.1)


BATCH = {"x": torch.linspace(-2, 2, 96).view(4, 3, 8)}


def assert_gradient_fits_the_output(model):
    """Compare with a finite difference of the forward pass, under the same seed."""
    model, x = model.double(), BATCH["x"].double().requires_grad_()
    direction = torch.arange(96.0).sin().view(x.shape).double()

    def loss(x):
        torch.manual_seed(1)
        return model(x).square().sum()

    loss(x).backward()
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert (x.grad * direction).sum().item() == pytest.approx(slope.item(), rel=1e-6)


@each(families.HUGGING_FACE)
@both_kinds
@pytest.mark.each_value_once
def test_hugging_face_layers(family, reentrant):
    model, batch = build(family)
    expected = step(kb.patch(model), batch)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(model, batch), expected)
    assert set(masks_drawn(model, batch)) == {"keepbit"}


@pytest.mark.parametrize("outer", TORCH_CHECKPOINTS)
@pytest.mark.parametrize("inner", [None, "reentrant", "non-reentrant"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_bare_functions_get_the_same_gradients_as_without_a_checkpoint(outer, inner):
    model = kb.patch(Block(CHECKPOINTS[outer], CHECKPOINTS.get(inner, direct)))
    assert_same_step(step(model, BATCH), step(kb.patch(Block()), BATCH))


@pytest.mark.parametrize("other", [None, "reentrant", "non-reentrant", "foreign"])
@pytest.mark.parametrize("foreign_is_outer", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_foreign_checkpoint_gives_right_gradients(other, foreign_is_outer):
    pair = [CHECKPOINTS.get(other, direct), ForeignCheckpoint.apply]
    assert_gradient_fits_the_output(kb.patch(Block(*(reversed(pair) if foreign_is_outer else pair))))


def test_a_foreign_checkpoint_in_the_newer_style():
    model = Block(lambda function, x: ForeignWithoutContext.apply(function, x, torch.get_rng_state()))
    assert_gradient_fits_the_output(kb.patch(model))


def test_a_checkpoint_by_hooks_on_a_module_added_after_patch_raises():
    model = kb.patch(Block())
    model.dropout = checkpoint_by_hooks(nn.Dropout())
    with pytest.raises(torch.utils.checkpoint.CheckpointError):
        step(model, BATCH)
    assert_gradient_fits_the_output(kb.patch(model))


def test_only_the_bare_calls_in_a_foreign_checkpoint_stay_with_pytorch():
    sites = kb.coverage(kb.patch(Block(inner=ForeignCheckpoint.apply)), **BATCH)
    left = [site for site in sites if site.served_by == "torch"]
    assert [(site.module, site.p) for site in left] == [("", 0.4), ("", 0.1)]
    assert all("ForeignCheckpoint" in site.reason for site in left)
    assert len(sites) == 7


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_module_added_after_patch(kind):
    model = Block(CHECKPOINTS[kind])
    kb.patch(model).dropout = nn.Dropout(0.2)
    assert_gradient_fits_the_output(model)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_an_eval_module_that_always_drops(kind):
    class AlwaysDrops(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.3, training=True)

    model = Block(CHECKPOINTS[kind])
    model.dropout = AlwaysDrops().eval()
    assert_gradient_fits_the_output(kb.patch(model))


@both_kinds
def test_a_function_compiled_on_its_own(reentrant):
    torch.compiler.reset()
    model = Block(partial(checkpoint, use_reentrant=reentrant))
    model.middle = torch.compile(lambda x: F.dropout(x, 0.3), fullgraph=True, backend="eager")
    assert_gradient_fits_the_output(kb.patch(model))


@both_kinds
def test_checkpoints_from_outside_the_model(reentrant):
    model = kb.patch(nn.Sequential(nn.Linear(8, 8), Block(), Block()))
    batch = {"input": BATCH["x"].clone().requires_grad_()}
    expected = step(model, batch)
    model.forward = partial(checkpoint_sequential, list(model), 3, use_reentrant=reentrant)
    assert_same_step(step(model, batch), expected)


@pytest.mark.parametrize("wrap", [checkpoint_by_hooks, checkpoint_wrapper])
@pytest.mark.parametrize("patch_first", [False, True])
def test_the_distributed_packages_checkpoints(wrap, patch_first):
    model = nn.Sequential(wrap(kb.patch(Block()) if patch_first else Block()))
    assert_same_step(step(kb.patch(model), {"input": BATCH["x"]}), step(kb.patch(Block()), BATCH))


@both_kinds
def test_backward_twice(reentrant):
    model = kb.patch(Block(partial(checkpoint, use_reentrant=reentrant)))
    loss = model(**BATCH).sum()
    loss.backward(retain_graph=True)
    once = model.first.weight.grad.clone()
    loss.backward()
    assert torch.equal(model.first.weight.grad, 2 * once)


@both_kinds
def test_backward_after_unpatch_raises(reentrant):
    model = kb.patch(Block())
    y = checkpoint(model, BATCH["x"].clone().requires_grad_(), use_reentrant=reentrant)
    kb.unpatch(model)
    with pytest.raises(RuntimeError, match="call backward first" if reentrant else "recomputation"):
        y.sum().backward()


@both_kinds
def test_mc_dropout_gives_right_gradients_inside_its_block_and_raises_after_it(reentrant):
    model = Block(partial(checkpoint, use_reentrant=reentrant)).eval()
    with kb.mc_dropout(model):
        assert_gradient_fits_the_output(model)
        y = model(BATCH["x"].double())
    with pytest.raises(RuntimeError, match="call backward first"):
        y.sum().backward()


@both_kinds
def test_a_checkpoint_still_frees_its_activations(reentrant):
    model, activations = kb.patch(Block(partial(checkpoint, use_reentrant=reentrant))), []
    model.dropout.register_forward_hook(lambda module, x, y: activations.extend(map(weakref.ref, (*x, y))))
    gc.disable()
    try:
        y = model(**BATCH)
        assert y.requires_grad and [activation() for activation in activations] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("reentrant", "name"),
    [(False, "gen"), (False, "new_frame"), (False, "recompute_fn"), (True, "run_function")],
)
def test_a_checkpoint_whose_insides_have_changed_leaves_bare_calls_to_pytorch(reentrant, name, monkeypatch):
    module = torch.utils.checkpoint
    for existing, value in list(vars(module).items()):
        monkeypatch.setattr(module, existing, value)  # so that each is put back
    definitions = [node for node in ast.parse(inspect.getsource(module)).body if name in ast.unparse(node)]
    exec(re.sub(rf"\b{name}\b", "renamed", "\n".join(map(ast.unparse, definitions))), vars(module))
    model = kb.patch(Block(inner=partial(module.checkpoint, use_reentrant=reentrant)))
    left = [site for site in kb.coverage(model, **BATCH) if site.served_by == "torch"]
    assert [site.p for site in left] == [0.4, 0.1] and all("heckpoint" in site.reason for site in left)
    assert_gradient_fits_the_output(model)


def test_a_later_write_to_attentions_input_raises_under_a_checkpoint_too():
    class Overwrites(nn.Module):
        def forward(self, x):
            query = x * 2
            return query.add_(F.scaled_dot_product_attention(query, x, x, dropout_p=0.1)).sin()

    y = checkpoint(kb.patch(Overwrites()), BATCH["x"].clone().requires_grad_(), use_reentrant=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@both_kinds
def test_a_block_that_begins_before_backward_cannot_change_a_checkpoints_mask(reentrant):
    model = kb.patch(nn.Dropout())
    y = checkpoint(model, BATCH["x"].clone().requires_grad_(), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="call backward first"), kb.mc_dropout(model, p=0.9):
        y.sum().backward()


def test_a_plain_dropout_in_a_reentrant_checkpoint_refuses_to_run_again_after_unpatch():
    model = kb.patch(nn.Dropout())
    y = checkpoint(model, BATCH["x"].clone().requires_grad_(), use_reentrant=True)
    kb.unpatch(model)
    with pytest.raises(RuntimeError, match="call backward first"):
        y.sum().backward()


@families.each([families.bert, families.bart])
@pytest.mark.parametrize("how", ["plain", "hooked first", "compiled"])
@pytest.mark.each_value_once
def test_hugging_faces_own_checkpointing_stays_on(family, how):
    model, batch = families.build(family)
    if how == "hooked first":
        for module in model.modules():
            accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    expected = step(kb.patch(model), batch)
    whole = saved_bytes(model, batch)
    model.gradient_checkpointing_enable()
    if how == "compiled":
        torch.compiler.reset()
        graphs = []
        output(
            torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True),
            batch,
        )
        assert "tag_activation_checkpoint" in graphs[0].code
    else:
        assert saved_bytes(model, batch) < whole / 2
        assert_same_step(step(model, batch), expected)


@pytest.mark.parametrize("nested", [False, True])
def test_a_model_that_is_patched_between_the_passes_repeats_pytorchs_mask(nested):
    model, x = nn.Sequential(nn.Dropout(), nn.Dropout()), torch.ones(4, 64, requires_grad=True)

    def inner(x):
        return checkpoint(model, x, use_reentrant=True) if nested else model(x)

    y = checkpoint(inner, x, use_reentrant=True)
    kb.patch(model)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_reentrant_checkpoint_with_no_dropout_may_set_off_an_outer_recomputation():
    model, x = kb.patch(nn.Sequential(nn.Dropout())), torch.ones(4, 64, requires_grad=True)
    y = checkpoint(lambda x: checkpoint(torch.clone, model(x), use_reentrant=True), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)
