"""With `unpad=True` a model equals the stock one, or is refused."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BertPreTrainedModel

import keepbit.torch as kb
import keepbit.transformers as kt
from tests.transformers_backend import zoo
from tests.transformers_backend.unpadding import HOLES, LEFT, RIGHT, check, pair, text, verdict, work
from tests.transformers_backend.zoo import build, padded, tokens

PACKED = (
    *(
        "bert",
        "roberta",
        "distilbert",
        "albert",
        "electra",
        "modernbert",
        "clip_text_model",
        "llama",
        "mistral",
    ),
    *(
        "qwen3",
        "gemma2",
        "gpt_oss",
        "mixtral",
        "gpt2",
        "gptj",
        "gpt_neox",
        "opt",
        "phi",
        "falcon",
        "stablelm",
    ),
)
GROUPED = ("mpnet", "deberta-v2", "roformer", "bloom", "gpt_neo", "doge", "llama4_text")
SQUARE = ("xxxx", "x...", "xx..", "x.x.")  # as many rows as tokens, and as heads
WIDE = tuple("x" * (1 + row * 7 % 32) + "." * (31 - row * 7 % 32) for row in range(32))  # and as features


pytestmark = pytest.mark.usefixtures("small_groups")


@pytest.mark.parametrize("name", [*PACKED, *GROUPED])
def test_outputs_and_gradients(name):
    model, stock = pair(name)
    for each in (model, stock):  # so that the layers are unpadded, wherever the padding lies
        if getattr(each, "pooler", None) is not None:
            each.pooler = None
    pad = stock.config.pad_token_id
    for rows in (RIGHT, LEFT, HOLES, ("xxx.", "....", "xx.."), SQUARE, WIDE):
        batch = text(*rows, pad=pad) | {"output_hidden_states": True}
        check(model, stock, batch)
        output = model(**batch)
        for state in (output.last_hidden_state, *output.hidden_states):
            assert not state[batch["attention_mask"] == 0].any()
    check(model, stock, padded(*HOLES) | {"use_cache": False})
    check(model, stock, {"input_ids": tokens(2, 5), "use_cache": False})
    if name != "clip_text_model":  # whose pooler looks for a token, which this text lacks
        batch = text(*("".join(mark * 4 for mark in row) for row in RIGHT), pad=pad)
        assert verdict(model, batch) == ("keepbit", "")
        assert work(model, **batch) < 0.65 * work(stock, **batch)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mpnet"])
def test_padding_on_the_left_costs_nothing(name):
    model, stock = pair(name, head="ForMaskedLM" if name == "mpnet" else "ForCausalLM")
    batch = text(*LEFT, pad=stock.config.pad_token_id)
    assert work(model, **batch) < 0.6 * work(stock, **batch)


def test_only_real_tokens_meet_the_vocabulary():
    (model, stock), batch = pair("llama", head="ForCausalLM"), text(*RIGHT)
    assert work(model, **batch) * 48 == work(stock, **batch) * 23


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2"])
def test_positions_types_and_embeddings_of_the_callers_own(name):
    (model, stock), batch = pair(name), text(*HOLES)
    embedded = {"input_ids": None, "inputs_embeds": torch.randn(4, 12, 32)}
    positions = batch["attention_mask"].cumsum(1)
    for extra in (
        {"position_ids": positions},
        {"position_ids": positions[:1]},
        {"token_type_ids": positions % 2},
        embedded,
    ):
        check(model, stock, batch | extra)
        assert verdict(model, batch | extra) == ("keepbit", "")


@pytest.mark.parametrize("name", zoo.ENCODER_DECODERS)
def test_an_encoder_decoder_unpads_its_encoder(name):
    model, stock = pair(name, head="ForSeq2SeqLM")
    for rows in (RIGHT, LEFT, ("xxx.", "....", "xx..", "x...")):
        batch = text(*rows)
        labels = batch["input_ids"].flip(1)  # as long as the text, with no padding where that has some
        check(model, stock, batch | {"labels": labels})
        assert torch.allclose(*(each(**batch, labels=labels).logits for each in (model, stock)), atol=1e-4)
    batch = text(*RIGHT) | {"labels": tokens(4, 3)}
    assert work(model, **batch) < 0.9 * work(stock, **batch)
    settings = padded(*RIGHT) | {"min_new_tokens": 3, "max_new_tokens": 3}
    assert torch.equal(model.generate(**settings), stock.generate(**settings))


def labelled(head, batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    if head == "ForQuestionAnswering":
        return batch | {"start_positions": mask.argmax(1), "end_positions": mask.argmax(1)}
    if head == "ForMultipleChoice":
        return {
            "input_ids": ids.view(2, 2, -1),
            "attention_mask": mask.view(2, 2, -1),
            "labels": torch.tensor([0, 1]),
        }
    if head == "ForSequenceClassification":
        return batch | {"labels": torch.tensor([0, 1, 1, 0])}
    return batch | {
        "labels": (ids % 2 if head == "ForTokenClassification" else ids).masked_fill(mask == 0, -100)
    }


@pytest.mark.parametrize(
    ("name", "implementation", "head", "unpadded"),
    [
        ("llama", "sdpa", "ForCausalLM", [RIGHT]),
        ("llama", "eager", "ForCausalLM", [RIGHT]),  # where a query that sees nothing sees everything
        ("bloom", "eager", "ForCausalLM", [RIGHT]),
        ("bert", "sdpa", "ForMaskedLM", [RIGHT, LEFT, HOLES]),
        ("distilbert", "sdpa", "ForTokenClassification", [RIGHT, LEFT, HOLES]),
        ("bert", "sdpa", "ForSequenceClassification", [RIGHT, HOLES]),
        ("roberta", "eager", "ForSequenceClassification", [RIGHT, HOLES]),
        ("deberta-v2", "eager", "ForSequenceClassification", [RIGHT, HOLES]),
        ("gpt2", "sdpa", "ForSequenceClassification", [RIGHT, LEFT, HOLES]),
        ("bert", "sdpa", "ForMultipleChoice", [RIGHT, HOLES]),
        ("bert", "sdpa", "ForQuestionAnswering", []),
    ],
)
def test_the_loss_of_each_head(name, implementation, head, unpadded):
    model, stock = pair(name, implementation, head)
    for rows in (RIGHT, LEFT, HOLES):
        batch = labelled(head, text(*rows))
        check(model, stock, batch)
        served_by, reason = verdict(model, batch)
        assert (served_by, reason) == ("keepbit", "") if rows in unpadded else "padding" in reason
        check(model, stock, labelled(head, padded(*rows)))  # the padding holds ordinary tokens
    check(model, stock, labelled(head, text("xxx.", "....", "xx..", "x...")))


def test_a_loss_on_the_padding_itself():
    (model, stock), batch = pair("gpt2", head="ForCausalLM"), text(*RIGHT)
    check(model, stock, batch | {"labels": batch["input_ids"]})
    check(model, stock, labelled("ForCausalLM", batch) | {"shift_labels": batch["input_ids"]})


def test_left_padding_before_a_prompt_that_has_no_labels():
    (model, stock), batch = pair("llama", head="ForCausalLM"), text(*LEFT)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)
    check(model, stock, batch)
    assert verdict(model, batch) == ("keepbit", "")


@pytest.mark.parametrize("classes", [5, 7, 12])
def test_as_many_classes_as_a_batch_has_rows_or_tokens(classes):
    model, stock = pair("bert", head="ForSequenceClassification", num_labels=classes)
    for rows in (LEFT, RIGHT):
        batch = text(*rows) | {"labels": torch.arange(4)}
        torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)
    assert verdict(model, batch) == ("keepbit", "")


def test_a_padding_token_that_is_set_afterwards():
    model, stock = pair("gpt2", head="ForSequenceClassification", pad_token_id=None)
    model.config.pad_token_id = stock.config.pad_token_id = 0
    check(model, stock, text(*RIGHT))
    assert verdict(model, text(*RIGHT)) == ("keepbit", "")


class Pooled(BertPreTrainedModel):
    """A head of a user's own, which gives a bare tensor."""

    def __init__(self, pool):
        bert = build("bert", None)
        super().__init__(bert.config)
        self.bert, self.pool = bert, pool

    def forward(self, input_ids, attention_mask):
        return self.pool(self.bert(input_ids, attention_mask)[0], attention_mask)


@pytest.mark.parametrize(
    ("pool", "unpadded"),
    [
        (lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), [RIGHT, HOLES]),
        (lambda x, mask: x[torch.arange(len(x)), mask.sum(1) - 1], [RIGHT]),
        (lambda x, mask: x.mean(1), []),
        (lambda x, mask: x[:, 1], []),
    ],
    ids=["masked mean", "last by count", "mean", "second"],
)
def test_a_pooler_of_the_users_own(pool, unpadded):
    model, stock = kt.patch(Pooled(pool), unpad=True), Pooled(pool)
    for rows in (RIGHT, LEFT, HOLES):
        batch = padded(*rows)
        torch.testing.assert_close(model(**batch), stock(**batch))
        assert (verdict(model, batch)[0] == "keepbit") == (rows in unpadded)


class Probed(Pooled):
    def forward(self, input_ids, attention_mask):
        output = self.bert(input_ids, attention_mask)
        return self.pool(output[0].detach()), output.hidden_states


def test_a_head_that_is_cut_off_from_the_gradient():
    model, stock = (Probed(lambda x: x.mean(1)) for _ in range(2))
    batch = padded(*RIGHT)
    torch.testing.assert_close(kt.patch(model, unpad=True)(**batch)[0], stock(**batch)[0])
    assert "no gradient" in verdict(model, batch)[1]


class Checkpointed(Pooled):
    def forward(self, input_ids, attention_mask):
        def encode(x):
            return self.bert(inputs_embeds=x, attention_mask=attention_mask)[0]

        embedded = self.bert.get_input_embeddings()(input_ids)
        return checkpoint(encode, embedded, use_reentrant=self.pool).mean(1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_round_a_model_inside_another(reentrant):
    model, stock = kt.patch(Checkpointed(reentrant), unpad=True), Checkpointed(reentrant)
    for each in (model, stock):
        each.double()(**padded(*RIGHT)).sin().sum().backward()
    torch.testing.assert_close(*([each.grad for each in side.parameters()] for side in (model, stock)))


def test_a_pooler_whose_forward_is_replaced():
    model, stock = pair("bert")
    for each in (model, stock):
        each.pooler.forward = lambda x: x.mean(1)
    torch.testing.assert_close(model(**text(*RIGHT))[1], stock(**text(*RIGHT))[1])
    assert "replaced forward" in verdict(model, text(*RIGHT))[1]


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.direction = inner, 0.0

    def forward(self, x):
        return self.inner(x) + self.direction


@pytest.mark.parametrize(
    ("name", "rows"),
    [("llama", RIGHT), ("gpt_neo", ("xxxxx", "xxxx.")), ("gpt_neo", ("xxxxx", "x...."))],
    ids=["packed", "one group", "groups of one"],
)
def test_a_layer_that_is_later_given_a_vector_for_each_row(name, rows):
    stock = build(name, None, "")
    layer = (stock.layers if name == "llama" else stock.h)[1]
    layer.mlp = Steered(layer.mlp)
    model, direction = kt.patch(copy.deepcopy(stock), unpad=True), torch.randn(len(rows), 1, 32)
    for module in (*model.modules(), layer.mlp):
        if isinstance(module, Steered):
            module.direction = direction
    check(model, stock, text(*rows))


def test_a_head_that_starts_at_zero():
    model, stock = (build("roberta", None, "ForSequenceClassification") for _ in range(2))
    nn.init.zeros_(model.classifier.out_proj.weight)
    kt.patch(model, unpad=True).load_state_dict(stock.state_dict())
    check(model, stock, text(*LEFT))


@pytest.mark.parametrize(
    "extra",
    [
        {"use_cache": True},
        {"output_attentions": True},
        {"output_router_logits": True},
        {"attention_mask": torch.zeros(4, 1, 12, 12)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_call_that_runs_padded(extra):
    model, stock = pair("mixtral", "eager", "ForCausalLM")
    batch = labelled("ForCausalLM", text(*RIGHT)) | extra
    check(model, stock, batch)
    served_by, reason = verdict(model, batch)
    assert served_by == "torch" and next(iter(extra)) in reason


@pytest.mark.parametrize("name", ["gpt2", "opt", "bert"])
@pytest.mark.parametrize("unpad", [False, True])
def test_output_attentions_gives_the_weights(name, unpad):
    model, eager = kt.patch(build(name, "sdpa"), unpad=unpad), build(name, "eager")
    for batch in (text(*RIGHT), {"input_ids": tokens(2, 5)}):
        actual, expected = (each(**batch, output_attentions=True).attentions for each in (model, eager))
        assert len(actual) == 2
        torch.testing.assert_close(actual, expected)


def test_a_model_with_an_indexer_keeps_its_attention():
    model, stock = pair("deepseek_v32", head="ForCausalLM")
    check(model, stock, labelled("ForCausalLM", text(*LEFT)))


def test_generate_and_the_cache():
    (model, stock), batch = pair("llama", head="ForCausalLM"), padded(*LEFT)
    for rows, use_cache in ((LEFT, True), (LEFT, False), (RIGHT, False)):
        settings = padded(*rows) | {"min_new_tokens": 3, "max_new_tokens": 3, "use_cache": use_cache}
        assert torch.equal(model.generate(**settings), stock.generate(**settings))
    assert model(**batch).cache is not None
    assert model.train()(**batch).cache is None
    assert model(**batch, use_cache=True).cache is not None
    model.eval().config.use_cache = False
    assert work(model, **batch) < 0.6 * work(stock, **batch)


def test_a_layer_that_numbers_its_own_tokens_keeps_their_numbers():
    """Llama 4 scales its queries by position, but only past a length that no trial reaches."""
    model, stock = pair("llama4_text", floor_scale=24)
    check(model, stock, text("." * 20 + "x" * 20, "x" * 30 + "." * 10, "." * 35 + "x" * 5))


@pytest.mark.parametrize("name", ["xlnet", "switch_transformers", "rwkv"])
def test_what_cannot_be_decided_runs_padded(name):
    model, stock = pair(name)
    batch = padded(*LEFT) | ({"decoder_input_ids": tokens(4, 3)} if "switch" in name else {})
    with torch.no_grad():
        actual, expected = (each(**batch)[0] for each in (model, stock))
    real = batch["attention_mask"].bool() if name != "switch_transformers" else slice(None)
    torch.testing.assert_close(actual[real], expected[real])
    assert all(
        site.served_by == "torch"
        for site in kb.coverage(model, **batch)
        if site.op == "unpad" and "decoder" not in site.module
    )


class Shift(nn.Module):
    """Adds the token before, through a gate that starts shut."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.inner(x) + self.gate * x.roll(1, dims=1)


def shifting():
    model = build("llama", None, "")
    model.layers[1].mlp = Shift(model.layers[1].mlp)
    return model


@pytest.mark.parametrize("name", [*zoo.MIX_TOKENS, "convbert", "yoso", "shift"])
def test_a_model_that_mixes_tokens_is_refused_untouched(name):
    model = shifting() if name == "shift" else build(name, None)
    before, state = pickle.dumps(model), torch.get_rng_state()
    described = [(type(each), set(vars(each))) for each in model.modules()], model.config._attn_implementation
    with pytest.raises(ValueError, match=f"{type(model).__name__} cannot be unpadded.*without unpad=True"):
        kt.patch(model, unpad=True)
    assert described == (
        [(type(each), set(vars(each))) for each in model.modules()],
        model.config._attn_implementation,
    )
    assert torch.equal(state, torch.get_rng_state())
    check(kt.patch(model), pickle.loads(before), text(*RIGHT))


def test_a_module_that_is_added_later_is_studied():
    model, stock = pair("llama")
    for each in (model, stock):
        each.layers[1].mlp = Shift(each.layers[1].mlp)
        each.layers[1].mlp.gate.data.fill_(1.0)
    check(model, stock, text(*LEFT))
    assert "padding may reach" in verdict(model, text(*LEFT))[1]


def test_text_beside_images():
    model, stock = pair("llava", head="ForImageTextToText")
    batch = text("xxxxxxxxx", "xxxxx....") | {"pixel_values": torch.randn(2, 3, 8, 8)}
    batch["input_ids"].clamp_(max=zoo.VOCABULARY - 2)[:, :4] = zoo.VOCABULARY - 1
    check(model, stock, batch)
    assert verdict(model, batch) == ("keepbit", "")


def test_layers_may_be_removed_later():
    model, stock = pair("llama4_text", floor_scale=24)
    for each in (model, stock):
        del each.layers[0]
    check(model, stock, text("." * 20 + "x" * 20, "x" * 30 + "." * 10))
