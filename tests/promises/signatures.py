"""The public signatures and schemas as data.

Once the tests pass, `python -m tests.promises.signatures` stores today's documented additions.
"""

import importlib
import inspect
import json
from pathlib import Path

import torch

MODULES = [
    "keepbit",
    "keepbit.torch",
    "keepbit.jax",
    "keepbit.flax",
    "keepbit.flax.linen",
    "keepbit.pyg",
    "keepbit.transformers",
]
STORED = Path(__file__).with_name("signatures.json")
STORED_SCHEMAS = STORED.with_name("schemas.json")


def public_objects(module_name):
    """Each public name, and the methods and properties that keepbit's own classes define."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        yield name, value
        for member, raw in vars(value).items() if inspect.isclass(value) else ():
            is_public = member == "__call__" or not member.startswith("_")
            if is_public and (inspect.isfunction(raw) or isinstance(raw, (property, classmethod))):
                yield f"{name}.{member}", raw.fget if isinstance(raw, property) else getattr(value, member)


def documented_objects(module_name):
    """Those that the API reference shows. It leaves out special methods, and those with no docstring."""
    return {name: value for name, value in public_objects(module_name) if value.__doc__ and ".__" not in name}


def signature(value):
    """A class's is its constructor's, whatever its metaclass says."""
    if inspect.isclass(value) and inspect.isfunction(value.__init__):
        return inspect.Signature(list(inspect.signature(value.__init__).parameters.values())[1:])
    return inspect.signature(value)


def _bare(parameter):
    # A sentinel, such as the default of Linen's `parent`, prints its address.
    is_sentinel = type(parameter.default).__repr__ is object.__repr__
    return parameter.replace(annotation=parameter.empty, default=... if is_sentinel else parameter.default)


def describe(value):
    """The signature without its types."""
    return str(inspect.Signature([_bare(each) for each in signature(value).parameters.values()]))


def _parameters(description):
    return list(inspect.signature(eval(f"lambda {description[1:-1]}: None")).parameters.values())


def is_compatible(old, new):
    """Whether each call that fitted the `old` description means the same under the `new` one."""
    before, after = _parameters(old), _parameters(new)
    positional = [each for each in before if each.kind < each.KEYWORD_ONLY]
    return (
        after[: len(positional)] == positional
        and all(each in after for each in before)
        and all(each in before or each.default is not each.empty for each in after)
    )


def schemas():
    """Those of `torch.ops.keepbit`, which saved programs name."""
    importlib.import_module(
        "keepbit.torch._arguments.budget"
    )  # It defines `seed_like`, which only compiled graphs use.
    found = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith("keepbit::"))
    return dict(sorted((each.name.removeprefix("keepbit::"), str(each)) for each in found))


if __name__ == "__main__":
    today = {
        module: {name: describe(value) for name, value in documented_objects(module).items()}
        for module in MODULES
    }
    STORED.write_text(json.dumps(today, indent=2) + "\n")
    STORED_SCHEMAS.write_text(json.dumps(schemas(), indent=2) + "\n")
