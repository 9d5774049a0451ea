"""Run a kernel's launches again and again, on tensors of one signature.

Triton's own entry binds, specialises and hashes every argument at each launch, which takes several times as
long as the launch itself. Here only the first call goes that way, and later ones hand addresses to the
kernels that it compiled.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from keepbit._gpu.launch import Launch

Run = Callable[..., None]  # takes the seed, and then the kernel's arrays

_AT_EACH_CALL = {"first_program": "0", "seed_pointer": "seed_pointer", "seed": "seed"}
_compiled = lru_cache(maxsize=1024)(compile)  # Sizes are globals, so a new shape has the same source.


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


class _Template:
    """A launch without its tensors. `fill(seed_pointer, seed, *tensors)` gives its arguments, in order.

    That function is written out: with no loops and no inner calls, a small call takes a quarter less.
    """

    def __init__(self, launch: Launch, variables: Mapping[int, str]) -> None:
        self.kernel, self.programs, names = launch.kernel, launch.programs, launch.kernel.arg_names
        self.options = {name: value for name, value in launch.arguments.items() if name not in names}
        constants: dict[str, Any] = {"new": tuple.__new__}

        def constant(value: Any) -> str:
            constants[name := f"constant_{len(constants)}"] = value
            return name

        def source(value: Any) -> str:
            if isinstance(value, Tensor):
                return variables[id(value)]
            if not _tensors_in(value):
                return constant(value)
            return f"new({constant(type(value))}, ({', '.join(map(source, value))},))"

        arguments = ", ".join(_AT_EACH_CALL.get(name) or source(launch.arguments[name]) for name in names)
        function = f"lambda seed_pointer, seed, {', '.join(variables.values())}: ({arguments},)"
        self.fill = eval(_compiled(function, "<keepbit fill>", "eval"), constants)

    def start(self, seed: int | Tensor, tensors: tuple[Tensor, ...]) -> Callable[..., None] | None:
        """Go through Triton's own entry. Returns what starts the compiled kernel, where there is one."""
        named = zip(self.kernel.arg_names, self.fill(None, 0, *tensors), strict=True)
        arguments = {name: value for name, value in named if name not in _AT_EACH_CALL}
        launch = Launch(self.kernel, self.programs, **arguments, **self.options)
        compiled = launch.start(tensors[0].device, seed)
        return None if compiled is None else compiled[(self.programs, 1, 1)]


def bind(plan: Callable[..., Iterable[Launch]], arrays: Mapping[str, Tensor]) -> Run:
    """`plan` takes the arrays by name. What it gives must follow from their layouts alone."""
    # Aliases tell apart the uses of a tensor that is given twice.
    examples = {name: tensor.detach() for name, tensor in arrays.items()}
    launches = list(plan(**examples))
    used = (*examples.values(), *(tuple(launch.arguments.values()) for launch in launches))
    slots = {id(tensor): tensor for tensor in _tensors_in(used)}
    variables = {key: f"tensor_{at}" for at, key in enumerate(slots)}
    templates = [_Template(launch, variables) for launch in launches]
    scratch = [(each.shape, each.stride(), each.dtype) for each in list(slots.values())[len(examples) :]]
    return _runner(templates, scratch, next(iter(arrays.values())).get_device())


def _runner(templates: list[_Template], scratch: list[tuple[Any, Any, torch.dtype]], device: int) -> Run:
    ready: dict[Hashable, list[tuple[Any, Callable[..., Any]]]] = {}

    def run(seed: int | Tensor, *tensors: Tensor) -> None:
        for shape, strides, dtype in scratch:
            tensors += (tensors[0].new_empty_strided(shape, strides, dtype=dtype),)
        addresses = [tensor.data_ptr() for tensor in tensors]
        seeds = (seed.data_ptr(), 0) if isinstance(seed, Tensor) else (None, seed)
        # A compiled kernel assumes its kind of seed and each address's alignment, which no signature shows.
        key = (seeds[0] is None, *[address % 16 == 0 for address in addresses])
        if not (starters := ready.get(key)):
            starters = [(template.start(seed, tensors), template.fill) for template in templates]
            if all(starter for starter, _ in starters):
                ready[key] = starters
        elif driver.active.get_current_device() == device:
            _start(starters, device, *seeds, *addresses)
        else:
            with torch.cuda.device(device):
                _start(starters, device, *seeds, *addresses)

    return run


def _start(starters: list[tuple[Any, Callable[..., Any]]], device: int, *values: int | None) -> None:
    stream = driver.active.get_current_stream(device)
    for starter, fill in starters:
        starter(*fill(*values), stream=stream)
