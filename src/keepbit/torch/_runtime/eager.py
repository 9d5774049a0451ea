"""The eager route: from plain tensors' signatures to a prepared launcher, with no dispatcher between."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from keepbit._contract.arrays import ArrayInfo, Shape
from keepbit._strides.axes import Strided
from keepbit._strides.replay import prepared
from keepbit._strides.results import infos_of
from keepbit.torch._arguments.seeds import draw_on_host
from keepbit.torch._private.dispatch import are_bare
from keepbit.torch._runtime.autograd import make_step
from keepbit.torch._runtime.backend import thread_counts, why_no_kernel
from keepbit.torch._runtime.launch import Launcher, Layouts, Operands, Results
from keepbit.torch._runtime.signatures import bare_signatures, device_of, layouts_of

# From the operands' `ArrayInfo`s by name, and the settings, to the options; or None, to decline the call.
Check = Callable[..., Any]

_PLAIN_SETTINGS = (type(None), bool, int, float, str, tuple)
_PLAIN_ITEMS = {type(None), int}


def _with_autograd(operator: Any, options: Any, signatures: Any, layouts: Layouts) -> Launcher:
    prepare = partial(operator.prepare, device=device_of(signatures), layouts=layouts)
    needs = operator.needs(
        [name for name, each in zip(layouts, signatures, strict=True) if each and each[0].requires_grad]
    )
    if not needs or is_inference_mode_enabled():  # which records nothing, even under `enable_grad`
        return prepare(options)
    return partial(operator.apply, make_step(operator, options, needs, prepare, infos_of(layouts)))


def _prepare(operator: Any, options: Any, signatures: Any, *_: Any) -> Launcher:
    return _with_autograd(operator, options, signatures, layouts_of(operator.tensors, signatures))


def launcher_for(operator: Any, options: Any, operands: Operands) -> Launcher | None:
    """For a call that has been checked. None if it must go through the dispatcher."""
    count = len(operator.tensors)
    signatures = bare_signatures(operands[:count])
    if signatures is None or (
        operands[count:] and isinstance(operands[-1], Tensor) and not are_bare(operands[-1:])
    ):
        return None
    records = is_grad_enabled() and not is_inference_mode_enabled()
    return prepared(_prepare, operator, options, signatures, records, *thread_counts())


def _with_unit_axes(layout: Strided, shape: Shape) -> Strided:
    strides = iter([stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size != 1])
    return Strided(layout.dtype, shape, tuple(0 if size == 1 else next(strides) for size in shape))


def _on_views(shapes: tuple[Shape | None, ...], launcher: Launcher, *operands: Any) -> Results:
    views = [
        each if shape is None else each.view(shape) for each, shape in zip(operands, shapes, strict=False)
    ]
    return launcher(*views, *operands[len(shapes) :])


def _check_and_prepare(operator: Any, check: Check, signatures: Any, *others: Any) -> Any:
    """The launcher, the chance to drop, whether the host draws the seed, and which settings are tuples."""
    settings = others[3:]  # after the grad mode and `thread_counts`, which only the cache needs
    if not all(type(each) in _PLAIN_SETTINGS for each in settings):
        raise TypeError("a setting may change in place, or hold memory, so the cache must not keep it")
    if len({each[0].device for each in signatures if each}) != 1 or why_no_kernel(device_of(signatures)):
        return None
    layouts = layouts_of(operator.tensors, signatures)
    infos: dict[str, ArrayInfo] = infos_of(layouts)
    if (options := check(infos, *settings)) is None:
        return None
    aligned = operator.aligned(options, infos)
    shapes = {name: each.shape for name, each in aligned.items() if len(each.shape) != len(infos[name].shape)}
    layouts |= {
        name: _with_unit_axes(layout, shapes[name])
        for name, layout in layouts.items()
        if layout and name in shapes
    }
    launcher = _with_autograd(operator, options, signatures, layouts)
    if shapes:
        launcher = partial(_on_views, tuple(map(shapes.get, layouts)), launcher)
    tuples = tuple(place for place, each in enumerate(settings) if type(each) is tuple and each)
    p = operator.drawing_rate(options)
    return launcher, p, p and device_of(signatures).type == "cpu" and not operator.saves_seed, tuples


def run_if_plain(
    operator: Any, check: Check, tensors: Operands, settings: Any, seed: Any = None
) -> Results | None:
    """Run a public call, if it is plain and good. Its checks are prepared with its launcher, and so are free.

    For any other call this gives None, and the public function finds out what it is. `tensors` are in the
    schema's order.
    """
    if (signatures := bare_signatures(tensors)) is None:
        return None
    records = is_grad_enabled() and not is_inference_mode_enabled()
    try:
        call = prepared(_check_and_prepare, operator, check, signatures, records, *thread_counts(), *settings)
    except (TypeError, ValueError, KeyError, NotImplementedError):  # a KeyError, for a missing tensor
        return None
    if call is None:
        return None
    launcher, p, draws_on_host, tuples = call
    # To a cache, (1, 2), (1.0, 2) and (True, 2) are alike, and a replay unpacks a set too.
    for place in tuples:
        if type(settings[place]) is not tuple or not _PLAIN_ITEMS.issuperset(map(type, settings[place])):
            return None
    if p is None:
        return launcher(*tensors)
    if seed is None and draws_on_host:
        return launcher(*tensors, draw_on_host())  # all that `operator.seed` would do
    seed = operator.seed(seed, tensors[0], p, None)
    return launcher(*tensors, seed) if not isinstance(seed, Tensor) or are_bare((seed,)) else None
