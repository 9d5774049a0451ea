"""`patch(model, attention="always")` serves attention that has no dropout too."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import keepbit.torch as kb
from tests.models.observing import assert_same_step, masks_drawn, output, step

BATCH = {"src": torch.randn(2, 9, 16, generator=torch.Generator().manual_seed(0))}


def layer():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)


def is_served(model):
    return masks_drawn(model, BATCH) == {"keepbit": 1}


def test_the_latest_patch_decides():
    model = kb.patch(layer())
    assert not is_served(model)
    assert is_served(kb.patch(model, attention="always"))
    assert not is_served(kb.patch(model))
    assert not is_served(kb.unpatch(kb.patch(model, attention="always")))


def test_training_agrees_to_rounding_and_eval_to_the_bit():
    model = kb.patch(layer(), attention="always")
    assert_same_step(step(model, BATCH), step(layer(), BATCH))
    assert torch.equal(output(model.eval(), BATCH), output(layer().eval(), BATCH)) and not is_served(model)


def test_coverage_lists_attention_that_keepbit_serves_without_dropout():
    assert kb.coverage(kb.patch(layer()), **BATCH) == []
    sites = kb.coverage(kb.patch(layer(), attention="always"), **BATCH)
    assert sites == [("self_attn", "scaled_dot_product_attention", 0.0, "keepbit", "")]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_keep_it(clone):
    assert is_served(clone(kb.patch(layer(), attention="always")))


def test_it_holds_under_a_checkpoint_and_the_compiler():
    model, expected = kb.patch(layer(), attention="always"), step(layer(), BATCH)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same_step(step(compiled, BATCH), expected)
    assert "keepbit.attention" in graphs[0].code
    forward = model.forward
    model.forward = lambda src: checkpoint(forward, src, use_reentrant=False)
    assert_same_step(step(model, BATCH), expected)


@pytest.mark.parametrize(("attention", "error"), [("never", ValueError), (True, TypeError)])
def test_another_value_is_refused_before_anything_changes(attention, error):
    model = layer()
    with pytest.raises(error, match="'dropout' or 'always'"):
        kb.patch(model, attention=attention)
    assert type(model) is nn.TransformerEncoderLayer
