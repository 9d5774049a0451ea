"""Copies, pickles and saved files of patched models."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import keepbit.torch as kb
from tests.models import families
from tests.models.families import build, each
from tests.models.observing import masks_drawn, output

STORED = Path(__file__).with_name("patched_by_0.1.0.pickle")
STORED_WRAPPED = Path(__file__).with_name("wrapped_by_0.1.0.pt")
STORED_SUBCLASSES = Path(__file__).with_name("patched_with_subclasses.pickle")
STORED_PUBLIC = Path(__file__).with_name("patched_with_public_names.pickle")

LOAD_AND_RUN = """
import sys, torch
for model, batch, expected in torch.load(sys.argv[1], weights_only=False):
    torch.manual_seed(1)
    y = model(**batch)
    assert torch.equal(y if isinstance(y, torch.Tensor) else y[0], expected)
"""


def strings_in(model):
    return {
        argument for _, argument, _ in pickletools.genops(pickle.dumps(model)) if isinstance(argument, str)
    }


@each(families.ALL)
def test_a_deep_copy_is_patched_and_independent(family):
    model, batch = build(family)
    expected = output(kb.patch(model), batch)
    twin = copy.deepcopy(model)
    for parameter in kb.unpatch(model).parameters():
        parameter.detach().zero_()
    model.eval()
    assert torch.equal(output(twin, batch), expected)


def test_pickles_load_patched_in_a_fresh_process(tmp_path):
    examples = [build(family) for family in (families.bart, families.vit, families.torch_transformer)]
    torch.save(
        [(kb.patch(model), batch, output(model, batch)) for model, batch in examples], tmp_path / "models"
    )
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, tmp_path / "models"], check=True)


def test_a_pickle_from_the_first_release_loads():
    """`patch(Sequential(Dropout(0.25), Dropout1d(0.5)))`. Never make this file again: add another."""
    model, batch = pickle.loads(STORED.read_bytes()), {"input": torch.ones(4, 8)}
    assert [site[2:4] for site in kb.coverage(model, **batch)] == [(0.25, "keepbit"), (0.5, "keepbit")]
    assert masks_drawn(model[0]._replicate_for_data_parallel(), batch) == {"keepbit": 1}
    assert masks_drawn(kb.unpatch(model), batch) == {"torch": 2}
    assert "keepbit" not in str(strings_in(model))


def test_a_pickle_from_the_first_release_takes_todays_form():
    model, fresh = pickle.loads(STORED.read_bytes()), kb.patch(nn.Sequential(nn.Dropout(), nn.Dropout1d()))
    for old, new in zip(model.modules(), fresh.modules(), strict=True):
        assert type(old) is type(new) and set(vars(old)) <= set(vars(new))


@pytest.mark.parametrize(
    ("name", "served_by"),
    [
        ("wrapped, then patched", "keepbit"),
        ("patched, then wrapped", "keepbit"),
        ("patched, wrapped and unpatched", "torch"),
        ("copied in mc_dropout", "torch"),
        ("forward alone", "keepbit"),
    ],
)
@pytest.mark.parametrize("duplicate", [lambda layer: layer, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_the_first_releases_pickles_of_a_wrapped_forward_load(name, served_by, duplicate):
    """Each is a `MultiheadAttention(2, 1, dropout=0.5)`. The wrapper is a `partial`."""
    layer = duplicate(torch.load(STORED_WRAPPED, weights_only=False)[name])
    assert masks_drawn(layer, dict.fromkeys(("query", "key", "value"), torch.ones(3, 2))) == {served_by: 1}


def with_a_forward_of_its_own():
    model = nn.Sequential(nn.Dropout(0.25), nn.Dropout())
    model[1].forward = partial(torch.nn.functional.dropout, p=0.1)
    return model


def test_a_pickle_with_subclasses_loads():
    """`patch(with_a_forward_of_its_own())`. Never make this file again: add another."""
    model = pickle.loads(STORED_SUBCLASSES.read_bytes())
    assert [site[2:4] for site in kb.coverage(model, torch.ones(8))] == [(0.25, "keepbit"), (0.1, "keepbit")]
    assert "keepbit" not in str(strings_in(kb.unpatch(model)))


def test_a_pickle_with_public_names_loads():
    """`patch(with_a_forward_of_its_own())`. Never make this file again: add another."""
    model = pickle.loads(STORED_PUBLIC.read_bytes())
    assert [site[2:4] for site in kb.coverage(model, torch.ones(8))] == [(0.25, "keepbit"), (0.1, "keepbit")]


def test_a_pickle_gains_only_the_names_that_the_stored_one_pins():
    added = strings_in(kb.patch(with_a_forward_of_its_own())) - strings_in(with_a_forward_of_its_own())
    assert {name for name in added if "keepbit" in name} == {"keepbit.torch"}
    assert all(name.encode() in STORED_PUBLIC.read_bytes() for name in added)


def test_a_data_parallel_replica_computes_with_its_own_weights():
    model = kb.patch(nn.Sequential(nn.Identity(), nn.Dropout()))
    replica = model._replicate_for_data_parallel()
    replica[0] = nn.ZeroPad1d(1)  # as DataParallel then swaps in the replicas of the children
    assert replica(torch.ones(4)).shape == (6,)
    assert model(torch.ones(4)).shape == (4,)
    assert "_replicate_for_data_parallel" in nn.parallel.replicate.__code__.co_names


@each([families.bert, families.t5])
def test_save_pretrained_writes_the_same_files(family, tmp_path):
    model, _ = build(family)
    model.save_pretrained(tmp_path / "stock")
    kb.patch(model).save_pretrained(tmp_path / "patched")
    stock, patched = (
        {file.name: file.read_bytes() for file in folder.iterdir()} for folder in tmp_path.iterdir()
    )
    assert "model.safetensors" in stock and stock == patched


def test_a_state_dict_loads_without_keepbit():
    file = io.BytesIO()
    torch.save(kb.patch(build(families.bert).model).state_dict(), file)
    assert b"keepbit" not in file.getvalue()


@each([families.gpt2, families.llama, families.t5, families.bart])
@pytest.mark.parametrize("training", [False, True])
def test_generate(family, training):
    model, batch = build(family)

    def logits():
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "use_cache": True, "do_sample": False}
        result = model.generate(
            batch["input_ids"], **options, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(result.logits)

    model.eval()
    expected = logits()
    kb.patch(model).train(training)
    actual = logits()
    assert actual.shape == expected.shape and actual.isfinite().all()
    assert torch.equal(actual, expected) is not training
