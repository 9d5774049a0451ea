"""The public names may grow, but not break, and each explains itself."""

import inspect
import json
import subprocess
import sys
import typing
from importlib.util import find_spec

import pytest

from tests.promises.signatures import (
    MODULES,
    STORED,
    describe,
    documented_objects,
    is_compatible,
    public_objects,
    signature,
)


def _if_installed(module):
    """The newest JAX may have no Flax yet, and the newest PyTorch no PyG."""
    library = {"flax": "flax", "pyg": "torch_geometric"}.get([*module.split("."), None][1], "keepbit")
    return pytest.param(module, marks=pytest.mark.skipif(not find_spec(library), reason=f"needs {library}"))


INSTALLED = list(map(_if_installed, MODULES))


@pytest.mark.parametrize("module", INSTALLED)
def test_no_stored_signature_is_broken(module):
    today = documented_objects(module)
    for name, stored in json.loads(STORED.read_text())[module].items():
        owner, _, member = name.partition(".")
        found = today.get(name) or getattr(today.get(owner), member, None)  # a method may be inherited
        assert found and found.__doc__, f"{name} is gone, or the API reference no longer shows it"
        assert is_compatible(stored, describe(found)), f"{name}{stored} is now {describe(found)}"


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("(x, p=0.5, added=1, *, more=2, seed=None)", True),
        ("(x, added=1, p=0.5, *, seed=None)", False),
        ("(x, p=0.5, *, seed=None, needed)", False),
        ("(x, p=0.1, *, seed=None)", False),
        ("(input, p=0.5, *, seed=None)", False),
        ("(x, *, p=0.5, seed=None)", False),
        ("(x, p=0.5)", False),
    ],
)
def test_what_counts_as_a_break(new, compatible):
    assert is_compatible("(x, p=0.5, *, seed=None)", new) == compatible


@pytest.mark.parametrize("module", INSTALLED)
def test_every_public_name_has_a_docstring_and_types(module):
    faults = []
    for name, value in public_objects(module):
        # A method may inherit its docstring, as `forward` does.
        if not (inspect.getdoc(value) if "." in name else value.__doc__):
            faults.append(f"{name} has no docstring")
        types = {each.name: each.annotation for each in signature(value).parameters.values()}
        if not inspect.isclass(value):
            types["the result"] = signature(value).return_annotation
        elif not getattr(value.__init__, "__module__", "keepbit").startswith("keepbit"):
            continue  # another library's constructor
        types.pop("self", None)
        faults += [f"{name}: {part} has no type" for part in types if types[part] is inspect.Parameter.empty]
    assert not faults


@pytest.mark.parametrize("module", INSTALLED)
def test_help_opens_with_a_signature_that_can_be_read(module):
    """`help` spells out each alias, such as `ArrayLike`, unless the module postpones its annotations."""
    for name, value in public_objects(module):
        shown = str(signature(value))
        assert len(shown) < 160 + 45 * len(signature(value).parameters), f"{name}{shown}"
        if inspect.isfunction(value):
            assert "._" not in shown, f"{name}{shown} names a private module"
            typing.get_type_hints(value)  # tools that check calls must still find each type


@pytest.mark.parametrize(("extra", "missing"), [("torch", "torch"), ("jax", "jax"), ("flax", "flax")])
def test_a_missing_framework_names_its_extra(extra, missing):
    script = f"import sys; sys.modules[{missing!r}] = None; import keepbit.{extra}"
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert child.stderr.endswith(f'run `pip install ".[{extra}]"` in a clone of keepbit\n'), child.stderr
