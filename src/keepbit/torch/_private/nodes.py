"""Reading autograd's graph: what a node has saved, and how a view or a cast was made.

The nodes' names and attributes are PyTorch's private ones. Tests of what backward holds fail when one moves.
"""

import functools
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

from torch import Tensor

Node = Any
Slot = Any  # where a node keeps one saved tensor
Rearrange = Callable[[Tensor], Tensor]

LEAF_ORDER = 2**64 - 1  # what `order_of` gives for the node of a leaf
_SAVED = "_raw_saved_"
_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Clone")


@functools.cache
def _slot_names(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(_SAVED))


def plain_slots(node: Node) -> Iterator[tuple[Slot, Tensor]]:
    """The node's saved tensors that no hook has packed. Reading them runs no checkpoint again."""
    for name in _slot_names(node.__class__):
        try:
            found = getattr(node, name)
        except RuntimeError:  # backward has freed them
            return
        for slot in found if isinstance(found, tuple) else (found,):
            if slot is not None and slot.unpack_hook is None and (saved := slot.data) is not None:
                yield slot, saved


def saves_its_result(node: Node) -> bool:
    if (step := getattr(node, "step", None)) is not None:  # one of keepbit's
        return "out" in getattr(step, "saved", ())
    return any(name.removeprefix(_SAVED) in ("result", "output") for name in _slot_names(node.__class__))


def node_of(tensor: Tensor) -> Node:
    """A view's own cannot be asked for once its base has been written to, so this is the base's."""
    return base_of(tensor).grad_fn


def order_of(node: Node) -> int:
    """It rises with each node that a thread makes."""
    return node._sequence_nr()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def result_shape(node: Node) -> tuple[int, ...]:
    return tuple(node._input_metadata[0].shape)


def kind_of(node: Node) -> str:
    """The operator's name, as in "Softmax"."""
    return type(node).__name__.partition("Backward")[0]


def _signed(axis: int) -> int:
    """A node gives it unsigned, in 32 bits on Windows and 64 elsewhere."""
    return (axis + 2**31) % 2**32 - 2**31


def _rearrangement(node: Node) -> Rearrange | None:
    """The node's forward, if that only moves or casts values."""
    if node is None or hasattr(node, "_forward_cls"):  # someone's own function, whatever its name
        return None
    if node._input_metadata and node._input_metadata[0].is_nested_tensor:
        return None
    match kind_of(node):
        case kind if kind in _RESHAPES:
            return methodcaller("reshape", result_shape(node))
        case "Expand":
            return methodcaller("expand", result_shape(node))
        case "ToCopy":
            return methodcaller("to", node._input_metadata[0].dtype)
        case "Permute":
            return methodcaller("permute", tuple(map(_signed, node._saved_dims)))
        case "Transpose":
            return methodcaller("transpose", _signed(node._saved_dim0), _signed(node._saved_dim1))
        case "T":
            return Tensor.t
    return None


def source_of(node: Node) -> tuple[Node, list[Rearrange]]:
    """The node that computed this one's values, and the views and casts from there to here."""
    steps: list[Rearrange] = []
    while (step := _rearrangement(node)) is not None:
        steps.insert(0, step)
        node = node.next_functions[0][0]
    return node, steps
