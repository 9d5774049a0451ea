import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import keepbit.torch as kb
from tests.models import families
from tests.models.families import build, each
from tests.models.observing import masks_drawn, output

pytestmark = [
    pytest.mark.filterwarnings("error:mc_dropout"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
ONES = {"input": torch.ones(8, 8)}


@each(families.ALL)
@pytest.mark.parametrize("patched", [False, True])
def test_it_drops_exactly_as_training_does_and_then_restores_the_model(family, patched):
    model, batch = build(family)
    in_training = output(kb.patch(model), batch)
    model = (model if patched else kb.unpatch(model)).eval()
    with torch.no_grad():
        in_eval = output(model, batch)
        attributes = [set(vars(module)) for module in model.modules()]
        with kb.mc_dropout(model):
            model.eval()
            torch.testing.assert_close(output(model, batch), in_training)
            assert not torch.equal(output(model, batch, seed=2), in_training)
            assert not any(module.training for module in model.modules())
        assert torch.equal(output(model, batch), in_eval)
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (families.bart, {"encoder_layerdrop": 1.0, "decoder_layerdrop": 1.0}),
        (families.wav2vec2, {"layerdrop": 1.0}),
        (families.swin, {"drop_path_rate": 0.9}),
    ],
)
def test_layer_dropping_stays_off(family, options):
    plain, batch = build(family)
    model, _ = build(family, **options)
    with kb.mc_dropout(model.eval()):
        torch.testing.assert_close(output(model, batch), output(kb.patch(plain), batch))


def test_a_module_that_both_attends_and_drops_layers_keeps_its_flag():
    class SkippingAttention(nn.Module):
        def forward(self, input):
            if self.training and random.random() < 1:
                return None
            return F.dropout(F.scaled_dot_product_attention(input, input, input), training=self.training)

    model = SkippingAttention().eval()
    with kb.mc_dropout(model):
        assert output(model, ONES).unique().tolist() == [0, 2]


def test_batch_norm_and_drop_path_stay_off():
    model = nn.Sequential(nn.BatchNorm1d(8, eps=1e-30), kb.DropPath(0.9), nn.Dropout()).eval()
    with kb.mc_dropout(model), torch.inference_mode():
        assert output(model, ONES).unique().tolist() == [0, 2]
    assert model[0].num_batches_tracked == 0


class CallsKeepbit(nn.Module):
    def forward(self, input):
        return kb.dropout_add(input, input, 0.5, self.training)


@pytest.mark.parametrize(
    "model",
    [
        nn.Dropout1d(),
        nn.AlphaDropout(),
        kb.Dropout(shared_axes=0),
        CallsKeepbit(),
        nn.GRU(8, 8, 2, dropout=0.5),
    ],
)
def test_other_dropout_is_turned_on_too(model):
    in_training = output(kb.patch(model), ONES)
    with kb.mc_dropout(kb.unpatch(model).eval()):
        assert torch.equal(output(model, ONES), in_training)


def test_generate_samples_though_it_runs_without_grad():
    model, batch = build(families.gpt2)
    with kb.mc_dropout(model.eval()):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        first, second = (model.generate(**batch, **options).logits[0] for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(("model", "calls"), [(nn.Linear(8, 8), 1), (nn.Dropout(0.0), 1), (nn.Dropout(), 0)])
def test_it_warns_if_no_mask_was_drawn(model, calls):
    with pytest.warns(UserWarning, match="drew no mask") as caught, kb.mc_dropout(model.eval()):
        for _ in range(calls):
            model(**ONES)
    assert caught[0].filename == __file__


def test_blocks_nest_and_an_error_ends_them():
    model = nn.Sequential(nn.Dropout()).eval()
    with kb.mc_dropout(model), kb.mc_dropout(model):
        model(**ONES)
    with pytest.raises(KeyError), kb.mc_dropout(model):
        with kb.mc_dropout(model):
            model(**ONES)
        assert masks_drawn(model, ONES) == {"keepbit": 1}
        raise KeyError
    assert masks_drawn(model, ONES) == {}


def test_other_models_and_copies_made_meanwhile_do_not_sample():
    model, other = nn.Dropout().eval(), kb.patch(nn.Dropout().eval())
    with kb.mc_dropout(model):
        twin = copy.deepcopy(model)
        assert [masks_drawn(module, ONES) for module in (model, other, twin)] == [{"keepbit": 1}, {}, {}]


@pytest.mark.parametrize(("change", "served_by"), [(kb.patch, "keepbit"), (kb.unpatch, "torch")])
def test_patch_and_unpatch_inside_the_block_outlast_it(change, served_by):
    model = nn.Dropout().eval()
    with kb.mc_dropout(kb.patch(model) if change is kb.unpatch else model):
        assert masks_drawn(change(model), ONES) == {"keepbit": 1}
    assert masks_drawn(model.train(), ONES) == {served_by: 1}
