"""The documentation is true: its code runs, its links lead somewhere, and its tables match the product."""

import re
from pathlib import Path

import numpy as np
import pytest

import keepbit
from benchmarks._manual import PYTHON_BLOCK, run_blocks
from tests import cases
from tests.promises.signatures import MODULES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
RUN_APART = ("choice.md", "recipes.md")  # by tests/recipes
ANY_BLOCK = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def prose(page):
    return ANY_BLOCK.sub("", read(page))


def _mark_if_compiling(page):
    compiles = any(re.search(r"(?<!re)\.compile\(", block) for block in PYTHON_BLOCK.findall(read(page)))
    return pytest.param(page, id=page.name, marks=[pytest.mark.needs_compiler] * compiles)


def tiny_model(name):
    """In place of a pretrained one, since the tests download nothing."""
    from transformers import BertConfig, BertModel

    return BertModel(
        BertConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    )


@pytest.mark.parametrize(
    "page",
    [
        _mark_if_compiling(page)
        for page in PAGES
        if PYTHON_BLOCK.search(read(page)) and page.name not in RUN_APART
    ],
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = read(page)
    if "AutoModel.from_pretrained(" in text:
        monkeypatch.setattr("transformers.AutoModel.from_pretrained", tiny_model)
    for block in PYTHON_BLOCK.finditer(text):
        for library in re.findall(r"^(?:from|import) (flax|torch_geometric)\b", block[1], re.MULTILINE):
            pytest.importorskip(library)  # the newest JAX may have no Flax yet, and the newest PyTorch no PyG
    run_blocks(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`.*?`", "", prose(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_first_steps_need_only_numpy():
    first_steps = read("start.md").split("## The same operators in PyTorch")[0]
    assert set(re.findall(r"^(?:from|import) (\S+)", first_steps, re.MULTILINE)) == {"numpy", "keepbit"}


def test_the_reference_has_every_public_module():
    pages = "".join(read(page) for page in PAGES)
    assert sorted(re.findall(r"automodule:: (.*)", pages)) == sorted(MODULES)


def test_softmax_page_pictures_what_is_visible():
    rows = re.findall(
        r"^\| `(.*)` \| `([x.]+)` \| `([x.]+)` \| `([x.]+)` \|$", read("guides/softmax.md"), re.MULTILINE
    )
    assert rows
    for options, *pictures in rows:
        y = keepbit.masked_log_softmax(np.zeros((3, 4)), **eval(f"dict({options})", {"np": np}))
        assert ["".join(row) for row in np.where(y == -np.inf, ".", "x")] == pictures, options


def test_stream_page_has_the_known_answers():
    assert re.findall(r"`([0-9a-f ]{23})`", read("reference/mask-stream.md")) == [
        mask[-1] for mask in cases.KNOWN_MASKS
    ]
