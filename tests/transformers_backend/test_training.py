"""Dropout, and the back end among the tools that models are trained with."""

import peft
import pytest
import torch
from transformers import masking_utils as hf

import keepbit.torch as kb
from keepbit.transformers._mask_builder import build_mask
from tests.models.observing import assert_same_step, output, saved_tensors
from tests.transformers_backend.zoo import build, exact_pair, packed, padded, pair, step

BATCH = padded("xxxxxxxxx", "..xxxxxx.") | {"use_cache": False}
RATES = {
    "gpt_oss": {"attention_dropout": 0.25},
    "gpt2": {"attn_pdrop": 0.25, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "bert": {"attention_probs_dropout_prob": 0.25, "hidden_dropout_prob": 0.0},
}


@pytest.mark.parametrize("name", RATES)
def test_dropout_is_eagers_under_the_same_mask(name):
    """Patched, "eager" draws the same seeds for scores of the same shape."""
    model, eager = (each.train() for each in pair(name, **RATES[name]))
    actual = step(model, BATCH)
    assert_same_step(actual, step(kb.patch(eager), BATCH))
    assert not torch.allclose(actual[0], step(model.eval(), BATCH)[0], atol=1e-3)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("name", RATES)
def test_coverage_and_mc_dropout_reach_it(name, patched):
    model = build(name, **RATES[name])
    if patched:
        kb.patch(model)
    sites = kb.coverage(model, **BATCH)
    assert [site[1:] for site in sites] == [("attention", 0.25, "keepbit", "")] * 2
    still, trained = output(model, BATCH), output(model.train(), BATCH)
    with kb.mc_dropout(model.eval()), torch.no_grad():
        assert kb.coverage(model, **BATCH) == sites
        assert torch.equal(output(model, BATCH), trained)
    with kb.mc_dropout(model, p=0.5, exclude=[sites[0].module]):
        assert kb.coverage(model, **BATCH) == [sites[1]._replace(p=0.5)]
    assert torch.equal(output(model, BATCH), still)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt_oss", "gpt2"])  # the mask goes by keyword, and by position
def test_gradient_checkpointing(name, reentrant):
    results = []
    for is_on in (False, True):
        model = build(name, **RATES[name]).train()
        if is_on:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        y = output(model, BATCH)
        y.square().sum().backward()
        results.append((y, [each.grad for each in model.parameters()], len(saved_tensors(model, BATCH))))
    assert_same_step(results[1], results[0])
    assert results[1][2] < results[0][2] / 2


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_bfloat16_errs_no_more_than_eager(name, autocast):
    exact = step(build(name, "eager"), BATCH)

    def error(model):
        with torch.autocast("cpu", enabled=autocast):
            y, gradients = step(model if autocast else model.bfloat16(), BATCH)
        squares = sum((ours - true).square().sum() for ours, true in zip(gradients, exact[1], strict=True))
        return torch.stack([(y - exact[0]).norm(), squares.sqrt()])

    ours, eagers = map(error, pair(name))
    assert (ours <= 1.5 * eagers).all()


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "prefix"],
)
def test_peft(config):
    def tuned(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config()).train()

    model, eager = map(tuned, pair("llama"))
    assert_same_step(step(model, BATCH), step(eager, BATCH))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("gemma2", packed((30, 1, 6))),
        pytest.param("gemma2", padded("..x.x" + "x" * 32), marks=pytest.mark.stress),
        pytest.param("bert", padded("x" * 35 + ".."), marks=pytest.mark.stress),
    ],
)
def test_compile(name, batch):
    model, eager = exact_pair(name)
    model = compiled(model)
    assert_same_step(step(model, batch), step(eager, batch))
    for tensor in saved_tensors(model, batch):
        assert tensor.dtype != torch.uint8 and tuple(tensor.shape).count(37) < 2


@pytest.mark.stress
# Any implementation needs this, since transformers sets a context variable inside the checkpoint.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_compile_with_checkpoints_and_dynamic_shapes():
    model, eager = (each.train() for each in pair("mistral", num_hidden_layers=1))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = compiled(model, dynamic=True)
    for batch in (BATCH, padded("xxxxxx", ".xxxx.", "xxx...") | {"use_cache": False}):
        assert_same_step(step(model, batch), step(eager, batch))


@pytest.mark.stress
def test_generate_with_a_compiled_forward():
    model, eager = pair("gemma2")
    model.forward = compiled(model.forward)
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": "static"}
    settings |= padded("xxxxx", "..xxx") | {"output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(model.generate(**settings).logits, eager.generate(**settings).logits)


def test_compiled_masks_with_holes_are_right_or_an_error():
    def arguments(use_vmap):
        blocks = hf.blockwise_overlay(torch.tensor([[0, -1, 0, -1]]))
        function = hf.and_masks(hf.or_masks(hf.causal_mask_function, blocks))
        return {
            "batch_size": 1,
            "q_length": 4,
            "kv_length": 4,
            "mask_function": function,
            "use_vmap": use_vmap,
        }

    dense = compiled(lambda use_vmap: build_mask(**arguments(use_vmap)).dense())
    assert torch.equal(dense(True), hf.eager_mask(**arguments(True)))
    with pytest.raises(RuntimeError, match="neighbours"):
        dense(False)
