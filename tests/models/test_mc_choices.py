"""`mc_dropout`'s options, blocks that overlap, and the dropout that it names for staying off."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import keepbit.torch as kb
from tests.models import families
from tests.models.families import build, each
from tests.models.observing import masks_drawn
from tests.models.test_checkpointing import BATCH, CHECKPOINTS, Block
from tests.models.test_mc_dropout import CallsKeepbit

pytestmark = [
    pytest.mark.filterwarnings("error:mc_dropout"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
ONES = torch.ones(100, 200)


class Bare(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p, self.inner = p, nn.Dropout(0.3)

    def forward(self, x):
        return self.inner(F.dropout(x, self.p, self.training))


def tree():
    return nn.Sequential(nn.Dropout(0.1), Bare(0.2), nn.Sequential(nn.Dropout(0.4), nn.Dropout(0.0))).eval()


def rates(model, *args, **kwargs):
    return [(site.module, site.p) for site in kb.coverage(model, *args or (ONES,), **kwargs)]


def kept(y):
    return pytest.approx((y != 0).float().mean().item(), abs=0.015)


@pytest.mark.parametrize("change", [kb.patch, kb.unpatch])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("0", 0.1), ("1", 0.2), ("1.inner", 0.3), ("2.0", 0.4)]),
        ({"include": ["1"]}, [("1", 0.2), ("1.inner", 0.3)]),
        ({"include": ["*.inner", "[0]"]}, [("0", 0.1), ("1.inner", 0.3)]),
        ({"include": "1", "exclude": ["*.inner"]}, [("1", 0.2)]),
        ({"exclude": ["1"], "p": 0.5}, [("0", 0.5), ("2.0", 0.5)]),
    ],
)
def test_the_chosen_dropout_is_on_and_no_other(options, expected, change):
    with kb.mc_dropout(change(tree()), **options) as model:
        assert rates(model) == expected
        assert kept(model(ONES)) == torch.tensor([1 - p for _, p in expected]).prod().item()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"include": ["0", "head"]}, ValueError, "include holds 'head', which matches no module"),
        ({"exclude": ["3*"]}, ValueError, r"exclude holds '3\*'"),
        ({"include": [0]}, TypeError, "include holds 0"),
        ({"exclude": nn.Dropout}, TypeError, "exclude holds"),
        ({"p": 1.5}, ValueError, "p is 1.5"),
        ({"p": float("nan")}, ValueError, "p is nan"),
        ({"p": "0.1"}, TypeError, "p is '0.1'"),
        ({"seed": 0.5}, TypeError, "seed is 0.5"),
        ({"seed": 2**64}, ValueError, "seed is"),
        ({"seed": torch.Generator()}, TypeError, "draw_seed"),
    ],
)
def test_a_bad_option_raises_before_the_model_is_touched(options, error, message):
    model = tree()
    with pytest.raises(error, match=message):
        kb.mc_dropout(model, **options)
    assert type(model) is nn.Sequential and torch.equal(model(ONES), ONES)


def test_the_name_that_the_error_suggests_matches():
    with pytest.raises(ValueError, match="such as '0'"):
        kb.mc_dropout(model := nn.Sequential(nn.Dropout()), include=["head"])
    assert not samples(model, include=["0"]).all()


def test_a_seeded_block_cannot_be_exported_and_one_without_a_seed_can():
    model = tree()
    with pytest.raises(NotImplementedError, match="leave seed= out"), kb.mc_dropout(model, seed=1):
        torch.export.export(model, (ONES,))
    with kb.mc_dropout(model):
        exported = torch.export.export(model, (ONES,)).module()
    assert kept(exported(ONES)) == 0.9 * 0.8 * 0.7 * 0.6


def test_an_exported_programs_dropout_is_sampled():
    exported = torch.export.export(nn.Dropout(0.25).eval(), (ONES,)).module()
    with kb.mc_dropout(exported):
        assert kept(exported(ONES)) == 0.75


class ByHandDropout(nn.Module):
    def forward(self, x):
        return x * torch.empty_like(x).bernoulli_(0.5) if self.training else x


class First(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)[0]


def packed(layer, x):
    return layer(nn.utils.rnn.pack_sequence([x, x[:3]]))[0]


def kinds(p):
    torch.manual_seed(0)
    return {
        "channels": nn.Dropout1d(p),
        "alpha": nn.AlphaDropout(p),
        "keepbit's": kb.Dropout(p),
        "attention": First(
            nn.MultiheadAttention(8, 2, p), lambda layer, x: layer(x, x, x, need_weights=False)
        ),
        "weights": First(nn.MultiheadAttention(8, 2, p), lambda layer, x: layer(x, x, x)),
        "lstm": First(nn.LSTM(8, 8, 2, dropout=p), lambda layer, x: layer(x)),
        "packed": First(nn.GRU(8, 8, 2, dropout=p), packed),
    }


X = torch.linspace(1, 2, 80).view(10, 8)


def samples(model, x=X, **options):
    with kb.mc_dropout(model.eval(), **options), torch.no_grad():
        return torch.stack([model(x), model(x)])


@pytest.mark.parametrize("kind", kinds(0.5))
def test_p_replaces_the_rate_of_every_kind(kind):
    assert torch.equal(samples(kinds(0.1)[kind], p=0.6, seed=1), samples(kinds(0.6)[kind], seed=1))


@pytest.mark.parametrize("model", [*kinds(0.5).values(), CallsKeepbit(), ByHandDropout()])
def test_a_seed_repeats_the_samples_and_leaves_the_generator(model):
    first = samples(model, seed=-1)
    torch.rand(1)
    state = torch.get_rng_state()
    assert torch.equal(samples(kb.patch(model), seed=torch.tensor(-1)), first)
    assert torch.equal(samples(model, seed=2**64 - 1), first)
    assert not torch.equal(first[0], first[1]) and not torch.equal(samples(model, seed=2), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_neither_other_draws_nor_coverage_move_a_seeded_block():
    model = tree()
    with kb.mc_dropout(model, seed=3):
        first = model(ONES)
        torch.rand(1), rates(model)
        assert torch.equal(torch.stack([first, model(ONES)]), samples(tree(), ONES, seed=3))


def test_vmap_may_give_each_example_its_own_mask_under_a_seed():
    with kb.mc_dropout(tree(), seed=3) as model:
        y = torch.vmap(model, randomness="different")(ONES)
    assert not torch.equal(y[0], y[1])


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("around_the_model", [False, True])
def test_a_checkpoint_replays_a_seeded_blocks_masks(kind, around_the_model):
    def gradients(run):
        inside = not around_the_model and kind != "foreign"  # which leaves bare calls off
        model = Block(run if inside else lambda function, x: function(x)).eval()
        x, state = BATCH["x"].clone().requires_grad_(), torch.get_rng_state()
        with kb.mc_dropout(model, seed=4, p=0.3):
            outputs = [model(x) if inside else run(model, x) for _ in range(2)]
            (outputs[0] * outputs[1].cos()).sum().backward()
        assert torch.equal(torch.get_rng_state(), state)
        return outputs, x.grad

    torch.testing.assert_close(gradients(CHECKPOINTS[kind]), gradients(lambda function, x: function(x)))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_seeded_blocks_round_a_checkpoint_move_no_other_draw(kind):
    torch.manual_seed(5)
    expected = torch.rand(3), torch.get_rng_state()
    torch.manual_seed(5)
    model, x = nn.Sequential(nn.Dropout(), nn.Dropout()).eval(), ONES.clone().requires_grad_()
    with kb.mc_dropout(model, seed=1):
        first = CHECKPOINTS[kind](model, x)
        with kb.mc_dropout(model, include=["1"], seed=2):
            y = CHECKPOINTS[kind](model, x)
            between = torch.rand(3)
            y.sum().backward()
        kb.coverage(model, x)
        last = CHECKPOINTS[kind](model, x)
        (first + last).sum().backward()
    assert torch.equal(x.grad, first + y + last) and not torch.equal(first, last)
    assert torch.equal(between, expected[0]) and torch.equal(torch.get_rng_state(), expected[1])


def test_a_checkpoint_that_keeps_no_random_state_cannot_replay_a_seeded_block():
    with kb.mc_dropout(tree(), seed=1) as model:
        y = CHECKPOINTS["reentrant"](model, ONES.clone().requires_grad_(), preserve_rng_state=False)
        with pytest.raises(RuntimeError, match="preserve the random state"):
            y.sum().backward()


@pytest.mark.parametrize("change", [kb.patch, kb.unpatch])
def test_blocks_may_end_in_any_order_and_the_newest_rules(change):
    model = change(tree())
    before = [(type(module), copy.copy(vars(module))) for module in model.modules()]
    older, newer = kb.mc_dropout(model, include=["0", "2"], p=0.5), kb.mc_dropout(model[2], p=0.7)
    older.__enter__(), newer.__enter__()
    assert rates(model) == [("0", 0.5), ("2.0", 0.7)]
    older.__exit__(None, None, None)
    assert rates(model) == [("2.0", 0.7)]
    newer.__exit__(None, None, None)
    assert torch.equal(model(ONES), ONES) and not model[0]._forward_pre_hooks
    assert all(
        type(m) is kind and vars(m) == old for m, (kind, old) in zip(model.modules(), before, strict=True)
    )


def test_a_thread_that_stays_longer_in_an_attention_module_still_drops():
    first_is_in, second_is_in, first_has_left = (threading.Event() for _ in range(3))

    class Attention(nn.Module):
        def forward(self, x, arrived, go_on):
            arrived.set()
            assert go_on.wait(60)
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 if self.training else 0.0)

    with kb.mc_dropout(Attention().eval()) as model, ThreadPoolExecutor(2) as threads:
        first = threads.submit(model, X, first_is_in, second_is_in)
        assert first_is_in.wait(60)
        second = threads.submit(model, X, second_is_in, first_has_left)
        first.result()
        assert not model.training
        first_has_left.set()
    exact = F.scaled_dot_product_attention(X, X, X)
    assert not torch.allclose(first.result(), exact) and not torch.allclose(second.result(), exact)


def test_many_threads_open_and_close_blocks_on_one_model():
    def sample(_):
        with kb.mc_dropout(model):
            return not model(ONES).all()

    model = tree()
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(sample, range(200)))
    assert type(model) is nn.Sequential and torch.equal(model(ONES), ONES)


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("part", ["layers.1", "layers.1.dropout1", "layers.0.self_attn"])
def test_a_chosen_layer_draws_under_a_parents_fast_path(part, padded):
    model, x = encoder(), BATCH["x"]
    run = partial(
        model,
        x,
        src_key_padding_mask=torch.arange(3) >= torch.tensor([[3], [1], [2], [3]]) if padded else None,
    )
    with torch.no_grad():
        exact = run()
        with kb.mc_dropout(nn.ModuleList([model.get_submodule(part)])):
            assert not torch.equal(run(), run())
            twin = copy.deepcopy(model)
        for include in ([part], None):
            with kb.mc_dropout(model, include=include, p=1e-12):
                torch.testing.assert_close(run(), exact)
        assert torch.equal(run(), exact) and torch.equal(twin(x), model(x))


class Predicts(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.5)

    def predict_step(self, x):
        return F.dropout(self.drop(x), 0.5, self.training)


def test_another_method_than_forward_is_sampled():
    with kb.mc_dropout(Predicts().eval()) as model:
        assert kept(model.predict_step(ONES)) == 0.25


def test_a_method_that_was_bound_before_the_block_is_named():
    model = Predicts().eval()
    predict = model.predict_step
    with pytest.warns(UserWarning, match="predict_step decides on a dropout"), kb.mc_dropout(model):
        predict(ONES)


class OnlyInTrainingDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, True) if self.training else x


@pytest.mark.parametrize("layer", [OnlyInTrainingDropout(), ByHandDropout()])
def test_a_dropout_class_that_looks_at_its_flag_drops(layer):
    with kb.mc_dropout(nn.Sequential(layer, nn.Dropout()).eval()) as model:
        assert kept(model(ONES)) == 0.25


def test_every_dropout_of_sew_d_draws():
    sizes = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embeddings": 4}
    model = hf.SEWDModel(hf.SEWDConfig(**families.SIZES, **sizes, mask_time_prob=0.0, layerdrop=0.0))
    batch = {"input_values": torch.randn(2, 48)}
    in_training = sum(masks_drawn(model.train(), batch).values())
    with kb.mc_dropout(model.eval()):
        assert sum(masks_drawn(model, batch).values()) == in_training


class Branches(nn.Module):
    activation = nn.ReLU()

    def forward(self, x):
        if not self.training:
            return x
        return F.dropout(self.activation(x), 0.5)


class ThroughHelper(nn.Module):
    def forward(self, x):
        return drop_if(self.training, x)


def drop_if(training, x):
    return F.dropout(x) if training else x


class PicksRate(nn.Module):
    def forward(self, x):
        p = 0.5 if self.training else 0.0
        return F.dropout(x, p)


class SkipsChild(Predicts):
    def forward(self, x):
        return self.drop(x) if self.training else x


class AlsoBranches(nn.Module):
    def forward(self, x):
        return F.dropout(F.dropout(x) if self.training else x, 0.5, self.training)


class HidesItsCall(nn.Module):
    step = staticmethod(F.dropout)

    def forward(self, x):
        return self.step(x, 0.5 if self.training else 0.0)


class InForeignCheckpoint(nn.Module):
    def forward(self, x):
        return CHECKPOINTS["foreign"](partial(F.dropout, training=False), x)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (torch.ao.nn.quantized.Dropout(), {}, r"1 \(Dropout\).*ran, and drew no mask"),
        (Branches(), {}, r"1 \(Branches\).*only in training"),
        (ThroughHelper(), {}, r"1 \(ThroughHelper\).*only in training"),
        (AlsoBranches(), {}, r"1 \(AlsoBranches\).*pass it training=self.training"),
        (HidesItsCall(), {}, r"1 \(HidesItsCall\).*only in training"),
        (PicksRate(), {}, r"1 \(PicksRate\).*only in training"),
        (SkipsChild(), {}, r"1.drop \(Dropout\).*not called"),
        (InForeignCheckpoint(), {}, r"1 \(InForeignCheckpoint\).*another library's checkpoint"),
        (ByHandDropout(), {"p": 0.1}, r"1 \(ByHandDropout\).*its own rate"),
    ],
)
def test_a_dropout_that_stays_off_is_named_though_another_draws(layer, options, message):
    model = nn.Sequential(nn.Dropout(), layer).eval()
    with pytest.warns(UserWarning, match=message) as caught, kb.mc_dropout(model, **options):
        model(ONES)
    assert len(str(caught[0].message).splitlines()) == 1
    with kb.mc_dropout(model, exclude=["1"]):
        model(ONES)


def gated_weights(self, x):
    weights = (x @ x.mT).softmax(-1)
    return (F.dropout(weights) if self.training else weights) @ x


def early_rate(self, x):
    p = 0.5 if self.training else 0.0
    return F.dropout(torch.softmax(x @ x.mT, -1), p) @ x


def through_a_function(self, x):
    return attend(x, 0.5 if self.training else 0)


def through_an_attribute(self, x):
    return self.kernel(x, x, x, dropout_p=0.5 if self.training else 0)


def gated_layer(self, x):
    weights = (x @ x.mT).softmax(-1)
    return (self.drop(weights) if self.training else weights) @ x


def attend(x, p):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=p)


@pytest.mark.parametrize("name", ["Mixer", "AttnMixer"])
@pytest.mark.parametrize(
    "forward", [gated_weights, gated_layer, early_rate, through_a_function, through_an_attribute]
)
def test_attention_is_known_by_what_it_does_and_not_by_its_name(name, forward):
    model = type(name, (nn.Module,), {"forward": forward})()
    model.drop, model.kernel = nn.Dropout(), F.scaled_dot_product_attention
    first, second = samples(model)
    assert not torch.equal(first, second)
    with pytest.warns(UserWarning, match="only in training"):
        first, second = samples(type(name, (nn.Module,), {"forward": Branches.forward, "activation": abs})())
    assert torch.equal(first, second)


def test_a_classifier_keeps_the_softmax_that_it_takes_only_in_eval():
    class Classifier(nn.Module):
        def forward(self, x):
            logits = F.dropout(x, 0.5, self.training)
            return logits if self.training else logits.softmax(-1)

    with pytest.warns(UserWarning, match="read `training` as False"):
        first, second = samples(Classifier())
    assert not torch.equal(first, second) and torch.allclose(first.sum(-1), torch.ones(10))


def test_a_dropout_whose_parent_only_reads_its_rate_is_named():
    model, batch = build(families.bert)
    chosen = ["embeddings", "*.0.attention.self.dropout"]
    with (
        pytest.warns(UserWarning, match=r"0\.attention\.self\.dropout"),
        kb.mc_dropout(model.eval(), include=chosen),
    ):
        model(**batch)


@each(families.ALL)
def test_an_ordinary_model_gets_no_false_alarm_even_with_its_rates_at_zero(family):
    model, batch = build(family)
    with kb.mc_dropout(model.eval(), seed=0), torch.no_grad():
        model(**batch)
    for module in model.modules():
        vars(module).update({name: 0.0 for name in vars(module) if name == "p" or "dropout" in name})
    with (
        pytest.warns(UserWarning, match="^mc_dropout drew no mask.*$"),
        kb.mc_dropout(model),
        torch.no_grad(),
    ):
        model(**batch)


def test_excluding_the_layer_that_holds_attentions_rate_turns_it_off():
    model, batch = build(families.bert)
    with kb.mc_dropout(model.eval(), exclude=["*.0.attention.self.dropout"]):
        names = [site.module for site in kb.coverage(model, **batch)]
    assert [name for name in names if name.endswith("self")] == ["encoder.layer.1.attention.self"]


class ByChildsFlag(Predicts):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.drop.p if self.drop.training else 0.0)


class AttentionByProperty(nn.Module):
    rate = property(lambda self: 0.5 if self.training else 0.0)

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate)


class OwnFlag(Bare):
    training = property(lambda self: False, lambda self, training: None)


def with_a_forward_of_its_own():
    layer = nn.Identity()
    layer.forward = partial(F.dropout, training=False)
    return layer


@pytest.mark.parametrize(
    "model", [ByChildsFlag(), AttentionByProperty(), OwnFlag(0.5), with_a_forward_of_its_own()]
)
def test_other_ways_to_read_the_flag(model):
    first, second = samples(model)
    assert not torch.equal(first, second)


def test_a_seeded_block_says_so_when_a_rewound_generator_repeats_its_masks():
    with kb.mc_dropout(nn.Dropout().eval(), seed=1) as model:
        with torch.random.fork_rng():
            CHECKPOINTS["non-reentrant"](model, ONES)
        with pytest.warns(UserWarning, match="repeats a mask"):
            CHECKPOINTS["non-reentrant"](model, ONES)
