"""A model equals its "eager" form wherever there is no padding."""

import pytest
import torch

from tests.models.observing import assert_same_step, masks_drawn, saved_tensors
from tests.transformers_backend import zoo
from tests.transformers_backend.zoo import build, packed, padded, pair, step, tokens

EITHER_SIDE = ("xxxxxxxxxxx", "...xxxxxxxx", "xxxxxx.....", "..xxxxxxx..")
PACKING = ("llama", "mistral", "gemma2", "gpt_oss", "llama4_text", "gpt2")


def batches(name):
    for batch in (padded(*EITHER_SIDE), padded("xx..xxx.xxx", ".x.xxxxxxx."), {"input_ids": tokens(2, 11)}):
        if name in zoo.ENCODER_DECODERS:
            target = padded(*("xxxxx..", ".xxxxxx") * (len(batch["input_ids"]) // 2))
            batch |= {f"decoder_{key}": value for key, value in target.items()}
        yield batch


@pytest.mark.parametrize("name", zoo.ALL)
def test_outputs_and_gradients(name):
    model, eager = zoo.exact_pair(name)
    for batch in batches(name):
        assert_same_step(step(model, batch), step(eager, batch))
    assert masks_drawn(model, batch)  # it counts keepbit's operators


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*zoo.DECODERS, *zoo.ENCODER_DECODERS])
def test_generate_with_left_padding(name, cache):
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "cache_implementation": cache}
    models = pair(name)
    for batch in (padded("xxxxxx", "...xxx"), padded("xx")):  # longer than the windows, and shorter
        actual, expected = (
            model.generate(**batch, **settings, output_logits=True, return_dict_in_generate=True)
            for model in models
        )
        torch.testing.assert_close(actual.logits, expected.logits)
        assert torch.equal(actual.sequences, expected.sequences)


@pytest.mark.parametrize("name", [*PACKING, "modernbert"])
def test_packed_documents(name):
    model, eager = pair(name)
    batch = packed((7, 1, 5), (2, 11))
    assert_same_step(step(model, batch), step(eager, batch))


@pytest.mark.parametrize("use_cache", [False, True])
def test_offsets_keep_documents_apart(use_cache):
    """With a cache, transformers does not look for documents in `position_ids`."""
    model, eager = pair("mistral")
    batch, offsets = packed((7, 1, 5)), torch.tensor([0, 7, 8, 13], dtype=torch.int32)
    flat = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 7, "max_length_k": 7}
    assert_same_step(step(model, batch | flat | {"use_cache": use_cache}), step(eager, batch))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_decoder_made_bidirectional(name):
    model, eager = pair(name)
    for batch in batches(name):
        batch["is_causal"] = False
        assert_same_step(step(model, batch), step(eager, batch))


@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_a_mask_of_the_users_own_has_the_last_word(name):
    model, eager = (each.get_encoder() if name == "t5" else each for each in pair(name))
    visible = (torch.rand(2, 1, 9, 9, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(9).bool()
    additive = torch.where(visible, 0.0, torch.finfo().min)
    batch = {"input_ids": tokens(2, 9), "attention_mask": additive}
    expected = step(eager, batch)
    assert_same_step(step(model, batch), expected)
    assert_same_step(step(model, batch | {"attention_mask": visible}), expected)


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        *((name, packed((200, 1, 99))) for name in ("llama", "gemma2", "llama4_text")),
        *((name, padded("." * 99 + "x" * 200 + ".")) for name in ("gpt_oss", "bert", "modernbert")),
        ("mistral", padded("x." * 150)),
    ],
)
def test_nothing_of_queries_times_keys_is_made(name, batch):
    """Not even at a bit each, for one head."""
    limit, model = 300 * 300 // 8, build(name, hidden_size=8, head_dim=2, vocab_size=zoo.VOCABULARY)

    def is_square(tensor):
        long_axes = sum(size in (300, 301) for size in tensor.shape)  # a sink is one more key
        return long_axes > 1 or (tensor.dtype == torch.uint8 and tensor.numel() >= limit)

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not (isinstance(result, torch.Tensor) and is_square(result)), function
            return result

    with Watcher():
        assert not any(map(is_square, saved_tensors(model, batch)))
    assert any(map(is_square, saved_tensors(build(name, "eager"), batch)))
