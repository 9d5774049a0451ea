"""What a model asks for is honoured or refused, though it may never reach attention. The advice works."""

import importlib
import pickle
import tomllib
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, DataCollatorWithFlattening

from keepbit.transformers import _version
from tests.models.observing import assert_same_step, saved_tensors
from tests.transformers_backend import zoo
from tests.transformers_backend.zoo import build, packed, padded, pair, step, tokens


def offsets(*ends):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, *ends], dtype=torch.int32))


def flattened(*documents):
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": each} for each in documents])
    del batch["labels"]
    return batch


def assert_each_alone(together, eager, documents):
    alone = torch.cat([eager(each[None])[0][0] for each in documents])
    torch.testing.assert_close(together.flatten(0, 1)[: len(alone)], alone)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "opt", "bert", "modernbert", "deepseek_v32"])
def test_a_flattened_batch(name):
    (model, eager), documents = pair(name), tokens(1, 12)[0].split([5, 1, 6])
    assert_each_alone(model(**flattened(*documents))[0], eager, documents)


@pytest.mark.parametrize("name", ["modernbert", "llama"])
@pytest.mark.parametrize(
    ("rows", "lengths"), [(1, [4, 5]), (2, [4, 8, 7, 5]), (2, [12, 3, 0, 4])], ids=["short", "rows", "both"]
)
def test_offsets_may_end_early_and_run_through_the_rows(name, rows, lengths):
    (model, eager), ids = pair(name), tokens(rows, 12)
    together = model(ids, **offsets(*torch.tensor(lengths).cumsum(0)))[0]
    documents = ids.flatten()[: sum(lengths)].split(lengths)
    assert_each_alone(together, eager, [each for each in documents if len(each)])


def test_a_document_stays_in_its_row():
    (model, eager), ids = pair("llama"), tokens(2, 6)
    with pytest.raises(ValueError, match="pack the batch into one row"):
        model(ids, **offsets(4, 12))
    assert_each_alone(model(ids.view(1, 12), **offsets(4, 12))[0], eager, ids.flatten().split([4, 8]))
    assert_each_alone(model(ids, **offsets(4, 6, 12))[0], eager, ids.flatten().split([4, 2, 6]))


def test_offsets_count_padding():
    (model, eager), batch = pair("llama"), padded("xxxxxx", "...xxx")
    with pytest.raises(NotImplementedError, match="count padding too"):
        model(**batch, **offsets(6, 9))
    assert_same_step(step(model, batch | offsets(6, 12)), step(eager, batch))


def test_a_vision_tower_passes_over_the_offsets():
    model, eager = pair("llava")
    image, pixels = torch.full((4,), zoo.VOCABULARY - 1), torch.randn(2, 3, 8, 8)
    samples = [torch.cat([image, torch.arange(3, end)]) for end in (4, 9)]
    together = model(**flattened(*samples), pixel_values=pixels)[0]
    alone = [eager(ids[None], pixel_values=each[None])[0] for ids, each in zip(samples, pixels, strict=True)]
    torch.testing.assert_close(together, torch.cat(alone, dim=1))


@pytest.mark.parametrize(
    ("name", "why"),
    [
        *((name, "encoder's or the decoder's") for name in zoo.ENCODER_DECODERS),
        *((name, "outside attention") for name in ("lfm2", "mobilebert", "doge")),
        *((name, "does not pass them on") for name in ("stablelm", "fnet")),
    ],
)
def test_offsets_that_would_not_keep_documents_apart(name, why):
    model, eager = zoo.exact_pair(name)
    targets = {"decoder_input_ids": tokens(2, 5)} if name in zoo.ENCODER_DECODERS else {}
    batch = padded("xxxxx", "xxx..") | targets
    with pytest.raises(NotImplementedError, match=f"{why}.*a padded row of its own"):
        model(tokens(2, 5), **offsets(2, 5, 10), **targets)
    assert_same_step(step(model, batch), step(eager, batch))


def test_an_encoder_alone_takes_offsets():
    model, eager = (each.get_encoder() for each in pair("t5"))
    ids = tokens(1, 9)
    assert_each_alone(model(ids, **offsets(4, 9))[0], eager, ids[0].split([4, 5]))


def test_offsets_under_the_compiler():
    model, eager = pair("llama", num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    batch = packed((4, 2), (1, 5))
    torch.testing.assert_close(compiled(batch["input_ids"], **offsets(4, 6, 7, 12))[0], eager(**batch)[0])


@pytest.mark.parametrize("name", zoo.OWN_ATTENTION)
def test_a_model_with_attention_of_its_own_refuses(name, tmp_path):
    with pytest.raises(ValueError, match=r'attention of its own.*"eager"'):
        build(name)
    model = build(name, "eager")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="attention of its own"):
        AutoModel.from_pretrained(tmp_path, attn_implementation="keepbit")
    model.set_attn_implementation("keepbit")  # transformers warns, as it does of "sdpa"
    assert model.config._attn_implementation == "eager"


def switched(name):
    model = build(name, "eager")
    model.set_attn_implementation("keepbit")
    return model


@pytest.mark.parametrize("make", [build, switched, lambda name: pickle.loads(pickle.dumps(build(name)))])
@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "bert"])
def test_output_attentions(name, make):
    model, ids = make(name), tokens(1, 5)
    for call in (model, model.forward, model.base_model):  # PEFT calls `forward`
        with pytest.raises(NotImplementedError, match=r'output_attentions.*"eager"'):
            call(ids, output_attentions=True)
    model.set_attn_implementation("eager")
    assert model(ids, output_attentions=True).attentions[0].shape == (1, 4, 5, 5)
    model.config.output_attentions = True
    model.set_attn_implementation("keepbit")
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(ids)


def test_sparse_attention_that_gives_both_indices_and_a_mask():
    model, eager = pair("deepseek_v32")
    batch = padded("xxxxxxxxx", "xxxxxxx..")
    assert_same_step(step(model, batch), step(eager, batch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_may_be_edited_before_backward(mode, dtype):
    (model, eager), ids = pair("llama"), tokens(2, 7)
    for width in (3, 5):
        visible = torch.ones(2, 1, 7, 7).tril().triu(-width).bool()
        additive = torch.where(visible, 0.0, torch.finfo().min)
        with mode():
            mask = (visible if dtype == torch.bool else additive).clone()
        saved = saved_tensors(model, {"input_ids": ids, "attention_mask": mask})
        assert len({each.data_ptr() for each in saved if each.shape[-2:] == (7, 7)}) == 1
        y, expected = model(ids, attention_mask=mask)[0], eager(ids, attention_mask=additive)[0]
        with mode():
            mask.zero_()
        assert_same_step(
            (y, torch.autograd.grad(y.sum(), list(model.parameters()))),
            (expected, torch.autograd.grad(expected.sum(), list(eager.parameters()))),
        )


def test_an_older_transformers_is_refused(monkeypatch):
    oldest = ".".join(map(str, _version.OLDEST))
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"transformers>={oldest}" in project["optional-dependencies"]["transformers"]
    monkeypatch.setattr(importlib.import_module("transformers"), "__version__", "5.17.0")
    with pytest.raises(ImportError, match=f"this is 5.17.0; run `pip install 'transformers>={oldest}'`"):
        importlib.reload(_version)
