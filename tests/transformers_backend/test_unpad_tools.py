"""`patch` among the tools that models are trained, served and stored with."""

import copy
import inspect
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

import keepbit
import keepbit.torch as kb
import keepbit.transformers as kt
from tests.models.observing import masks_drawn
from tests.transformers_backend.unpadding import (
    HOLES,
    LEFT,
    NO_DROPOUT,
    RIGHT,
    assert_same,
    check,
    pair,
    results,
    text,
    verdict,
    work,
)
from tests.transformers_backend.zoo import build, tokens

BATCH = text(*RIGHT)
UNPADDED = ("keepbit", "")

pytestmark = pytest.mark.usefixtures("small_groups")


def described(model):
    hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules()]
    return (
        [(id(type(each)), set(vars(each))) for each in model.modules()],
        hooks,
        model.config._attn_implementation,
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "mpnet"])
def test_unpatch_undoes_it_all_and_nothing_is_saved(name, tmp_path):
    model = build(name, None)
    before, signature, expected = described(model), inspect.signature(model.forward), model(**BATCH)[0]
    model.save_pretrained(tmp_path / "stock")
    assert kt.patch(kt.patch(model, unpad=True), unpad=True) is model
    assert model.config._attn_implementation == ("eager" if name == "mpnet" else "keepbit")
    assert inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path / "patched")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    assert kt.unpatch(model) is model and described(model) == before
    assert torch.equal(model(**BATCH)[0], expected)


def test_without_unpad_the_padding_is_computed():
    model, stock = pair("bert")
    torch.testing.assert_close(kt.patch(model)(**BATCH)[0], stock(**BATCH)[0])
    assert {site.served_by for site in kb.coverage(model, **BATCH)} == {"keepbit"}


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is a str"):
        kt.patch("bert")
    with pytest.raises(TypeError, match="unpad is 'yes'"):
        kt.patch(build("bert"), unpad="yes")
    with pytest.raises(ValueError, match=r"use keepbit\.torch\.patch"):
        kt.patch(nn.Dropout())
    assert kb.coverage(kb.patch(nn.Dropout()), torch.ones(8))[0].served_by == "keepbit"


def test_off_the_cpu_attention_stays_pytorchs():
    model = kt.patch(build("llama", "sdpa")).to("meta")
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with Watcher():
        model(tokens(2, 5).to("meta"))
    assert seen.count(nn.functional.scaled_dot_product_attention) == 2


def test_offsets_are_honoured_or_refused():
    ids, offsets = tokens(1, 9), dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 4, 9]))
    model, stock = pair("llama")
    torch.testing.assert_close(model(ids, **offsets)[0][:, 4:], stock(ids[:, 4:])[0])
    for name in ("mpnet", "stablelm", "falcon", "fnet", "lfm2"):
        with pytest.raises(NotImplementedError, match="cannot keep documents apart"):
            kt.patch(build(name, None)).forward(ids, **offsets)


def test_a_model_that_was_built_on_the_back_end():
    model, stock = pair("llama", "keepbit")
    check(model, stock, BATCH)
    assert verdict(model, BATCH) == UNPADDED
    assert kt.unpatch(model).config._attn_implementation == "keepbit"


@pytest.mark.parametrize("name", ["llama", "mpnet"])
def test_copies_and_pickles_keep_it(name):
    model, stock = pair(name, head=None)
    stored = pickle.dumps(model)
    assert b"keepbit.transformers._" not in stored
    for twin in (copy.deepcopy(model), pickle.loads(stored), copy.copy(model)):
        with torch.inference_mode():
            assert work(twin, **BATCH) == work(model, **BATCH) < work(stock, **BATCH)
        check(twin, stock, BATCH)
    twin = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    check(twin, stock, BATCH)


@pytest.mark.stress
def test_a_pickle_opens_in_a_fresh_process(tmp_path):
    model, _ = pair("llama")
    torch.save((model, BATCH, model(**BATCH)[0]), tmp_path / "model.pt")
    program = """
import torch
model, batch, expected = torch.load("model.pt", weights_only=False)
torch.testing.assert_close(model(**batch)[0], expected)
"""
    settings = os.environ | {"PYTHONPATH": str(Path(keepbit.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", program], env=settings, cwd=tmp_path, check=True, timeout=200)


def contrastive_gradients(model):
    """Two batches of one shape, with other padding, and then one backward."""
    torch.manual_seed(0)
    first, second = (model(**text(*rows))[0][:, 0] for rows in (RIGHT, HOLES))
    model.zero_grad()
    nn.functional.cross_entropy(first @ second.T, torch.arange(4)).backward()
    return {"first": first, "second": second}, [
        each.grad for each in model.parameters() if each.grad is not None
    ]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["bert", "gpt2", "deberta-v2"])
@pytest.mark.each_value_once
def test_two_forward_passes_under_checkpointing(name, reentrant):
    model, _ = pair(name)
    expected = contrastive_gradients(model.train())  # with dropout, which the replay must repeat
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(contrastive_gradients(model), expected)
    assert verdict(model, BATCH) == UNPADDED


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x, **kwargs):
        if not self.training:
            return self.inner(x, **kwargs)
        x = checkpoint(lambda x: self.inner(x, **kwargs)[0], x, use_reentrant=self.reentrant)
        return BaseModelOutputWithPastAndCrossAttentions(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_the_users_own_round_a_layer(reentrant):
    model, stock = (each.double().train() for each in pair("bert", **NO_DROPOUT))
    for each in (model, stock):
        each.encoder = Checkpointed(each.encoder, reentrant)
    assert "a checkpoint lies round a layer" in verdict(model, BATCH)[1]
    assert_same(contrastive_gradients(model), contrastive_gradients(stock))


@pytest.mark.parametrize("name", ["llama", "mpnet"])
def test_threads(name):
    model, stock = pair(name)
    batches = [text(*rows) for rows in (RIGHT, LEFT, HOLES, RIGHT[::-1])] * 6
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda batch: model(**batch)[0], batches))
    for batch, output in zip(batches, outputs, strict=True):
        expected = stock(**batch)[0] * batch["attention_mask"][..., None]
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("first", ["patch", "peft"])
@pytest.mark.parametrize(
    ("name", "head", "task"), [("llama", "ForCausalLM", "CAUSAL_LM"), ("bert", "", "FEATURE_EXTRACTION")]
)
@pytest.mark.each_value_once
def test_lora(name, head, task, first):
    def tuned(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(task_type=task, init_lora_weights=False))

    model, stock = pair(name, head=head)
    model = tuned(model) if first == "patch" else kt.patch(tuned(copy.deepcopy(stock)), unpad=True)
    stock = tuned(stock)
    check(model, stock, BATCH)
    assert verdict(model, BATCH) == UNPADDED
    mixed = BATCH | {"adapter_names": ["default", "__base__"] * 2}  # PEFT picks rows, by hooks
    real = BATCH["attention_mask"].bool()
    torch.testing.assert_close(model.eval()(**mixed)[0][real], stock.eval()(**mixed)[0][real])


@pytest.mark.parametrize("config", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_virtual_tokens(config):
    def loss(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config(task_type="CAUSAL_LM", num_virtual_tokens=3)).train()
        labels = BATCH["input_ids"].masked_fill(BATCH["attention_mask"] == 0, -100)
        value = model(BATCH["input_ids"], BATCH["attention_mask"], labels=labels).loss
        return {"loss": value}, torch.autograd.grad(
            value, [each for each in model.parameters() if each.requires_grad]
        )

    assert_same(*map(loss, pair("llama", head="ForCausalLM")))


def test_hooks_see_padded_tensors():
    (model, _), shapes = pair("bert"), []
    for module in (model.encoder.layer[0], model.encoder.layer[1].output):
        module.register_forward_hook(lambda module, args, output: shapes.append(output.shape))
    served_by, reason = verdict(model, BATCH)
    assert shapes == [(4, 12, 32)] * 2
    assert served_by == "keepbit" and "a hook or" in reason


def test_a_hook_on_every_module():
    def mark_first_token(module, args, output):
        if isinstance(module, nn.LayerNorm):
            output[:, 0] += 1

    model, stock = pair("bert")
    with nn.modules.module.register_module_forward_hook(mark_first_token), torch.no_grad():
        torch.testing.assert_close(model(**BATCH)[1], stock(**BATCH)[1])
    assert verdict(model, BATCH) == UNPADDED


@pytest.mark.parametrize("first", ["patch", "hook"])
def test_accelerates_wrappers(first):
    model = build("llama", None)
    for step in (first, {"patch": "hook", "hook": "patch"}[first]):
        for module in (model, *model.model.layers) if step == "hook" else ():
            add_hook_to_module(module, ModelHook())
        if step == "patch":
            kt.patch(model, unpad=True)
    check(model, build("llama", None), BATCH)
    assert verdict(model, BATCH) == UNPADDED


@pytest.mark.parametrize("name", ["bert", "mpnet"])
def test_hidden_states_lie_on_the_gradients_path(name):
    def gradients(model):
        output = model(**BATCH, output_hidden_states=True)
        return torch.autograd.grad(output.pooler_output.sum(), output.hidden_states)

    torch.testing.assert_close(*map(gradients, pair(name)))
    model, _ = pair(name)
    assert not model(**BATCH, return_dict=False)[0][BATCH["attention_mask"] == 0].any()


@pytest.mark.parametrize("name", ["llama", "mpnet"])
def test_autocast_errs_no_more_than_the_stock_model(name):
    model, stock = pair(name)
    exact = results(stock, BATCH)

    def error(model):
        with torch.autocast("cpu"):
            found, gradients = results(model, BATCH)
        outputs = sum((found[key] - value).norm() for key, value in exact[0].items())
        return torch.stack([outputs, sum((a - b).norm() for a, b in zip(gradients, exact[1], strict=True))])

    assert (error(model) <= 1.5 * error(stock)).all()


@pytest.mark.parametrize("name", ["bert", "mpnet"])
def test_dropout_and_mc_dropout(name):
    model, _ = pair(name)
    assert set(masks_drawn(model.train(), BATCH)) == {"keepbit"}
    still, samples = model.eval()(**BATCH)[0], []
    for seed in (1, 1, 2):
        with kb.mc_dropout(model, seed=seed), torch.no_grad():
            samples.append(model(**BATCH)[0])
            assert work(model, **BATCH) < work(kt.unpatch(copy.deepcopy(model)), **BATCH)
    assert torch.equal(samples[0], samples[1]) and not torch.allclose(samples[0], samples[2])
    assert torch.equal(model(**BATCH)[0], still)


def test_backward_keeps_nothing_for_the_padding():
    model, _ = pair("bert")
    model.embeddings.requires_grad_(False)
    short, long = (text(*(row + "." * more for row in RIGHT)) for more in (1, 200))
    held = [kb.coverage(model, **batch).saved_bytes for batch in (short, long)]
    one_state = 4 * 212 * 32 * 4  # which the pooler keeps
    assert held[1] < held[0] + 1.2 * one_state


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_ddp(one_rank):
    model, stock = pair("bert", **NO_DROPOUT)
    for each in (nn.parallel.DistributedDataParallel(model.train()), stock.train()):
        for rows in (RIGHT, HOLES):
            each(**text(*rows)).pooler_output.sum().backward()
    assert_same(*(({}, [each.grad for each in side.parameters()]) for side in (model, stock)))


@pytest.mark.filterwarnings("error:FSDP2-wrapped")
def test_patch_before_sharding(one_rank):
    (model, stock), late = pair("llama"), build("llama", None, "")
    for module in (*model.layers, model, late):
        fully_shard(module, mesh=one_rank)
    assert "patch it before that" in verdict(kt.patch(late, unpad=True), BATCH)[1]
    torch.testing.assert_close(model(**BATCH)[0], stock(**BATCH)[0] * BATCH["attention_mask"][..., None])


@pytest.mark.stress
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_pickle_is_patched_again_and_compiled_with_checkpoints():
    model, stock = pair("llama", num_hidden_layers=1)
    model = kt.patch(pickle.loads(pickle.dumps(model)), unpad=True).train()
    model.activation_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    check(compiled, stock, BATCH)
    assert not compiled(**BATCH)[0][BATCH["attention_mask"] == 0].any()


@pytest.mark.parametrize(
    ("name", "implementation", "head", "fullgraph"),
    [
        ("bert", "sdpa", "ForSequenceClassification", True),
        pytest.param("bert", "sdpa", "", False, marks=pytest.mark.stress),
        pytest.param("llama", "eager", "ForCausalLM", True, marks=pytest.mark.stress),
        pytest.param("mpnet", "eager", "", True, marks=pytest.mark.stress),
        pytest.param("mpnet", "eager", "", False, marks=pytest.mark.stress),
    ],
)
def test_compile(name, implementation, head, fullgraph):
    model, stock = pair(name, implementation, head, num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
    for rows in (RIGHT, LEFT, HOLES):
        batch = text(*rows)
        if head == "ForCausalLM":
            batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        with ThreadPoolExecutor(1) as fresh:  # in which no model has run
            fresh.submit(check, compiled, stock, batch).result()
    shapes = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(x.shape) or x, lambda x: x):
        compiled(**BATCH | ({"labels": BATCH["input_ids"] * 0 - 100} if head == "ForCausalLM" else {}))
    assert name == "mpnet" or any(23 in shape for shape in shapes)  # the number of real tokens


def test_an_export_is_padded_and_pytorchs():
    model, stock = pair("bert", num_hidden_layers=1)
    program = torch.export.export(model, (), BATCH)
    assert "keepbit" not in program.graph_module.code
    batch = text(*LEFT)
    torch.testing.assert_close(program.module()(**batch)[0], stock(**batch)[0])
