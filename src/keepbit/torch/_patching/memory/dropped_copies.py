"""Free each dropped copy that backward would keep beside its original.

ReLU and softmax save their result, and the product after a dropout saves the dropped copy of it. So each
large input of a dropout that its own producer saved is noted. At the next dropout, and as each patched module
returns, the graph's new nodes are searched. Where one has saved such a copy, that one slot gets hooks that
make the copy again in backward. No other saved tensor is touched, and nor is one that has hooks already.
"""

import threading
import weakref
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling

from keepbit._contract.arrays import FLOATS
from keepbit._contract.dropout import DropoutOptions
from keepbit.torch._arguments.tensors import type_name
from keepbit.torch._functions.attention import ATTENTION
from keepbit.torch._functions.dropout import DROPOUT
from keepbit.torch._patching.memory.checksums import checksum
from keepbit.torch._private import nodes
from keepbit.torch._private.autograd import has_saved_tensor_hooks, is_in_backward
from keepbit.torch._private.compiler import runs_uncompiled
from keepbit.torch._private.dispatch import are_bare, empty_on_cpu, is_bare_call, is_transformed
from keepbit.torch._private.modes import without_function_modes
from keepbit.torch._private.nodes import Node, Rearrange, Slot
from keepbit.torch._private.trees import tree_leaves
from keepbit.torch._runtime.masks import apply_bits

FEWEST_ELEMENTS = 2**15  # for less, the search takes more time than the memory is worth

_RECENT = 16  # the search goes on while one of so many originals may have a copy left to find
# In a node's metadata. One that has been searched says whether its result may be a copy.
_CARRIES, _ORIGINAL = "keepbit.carries", "keepbit.original"

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # size, stride and offset


def _layout(tensor: Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.storage_offset() == 0 and tensor.nbytes == tensor.untyped_storage().nbytes()


class _Original:
    """A dropout's input. This does not keep its memory alive."""

    def __init__(self, input: Tensor) -> None:
        self.storage, self.dtype, self.layout = (
            weakref.ref(input.untyped_storage()),
            input.dtype,
            _layout(input),
        )
        self.copies: list[weakref.ref[UntypedStorage]] = []  # those that slots have given up

    def is_settled(self) -> bool:
        """Whether it has been freed, or else its copies have."""
        return self.storage() is None or (bool(self.copies) and all(copy() is None for copy in self.copies))


class _Recipe(NamedTuple):
    """What a slot holds in the place of a dropped copy."""

    original: Tensor
    nbytes: int  # of the original's storage
    bits: Tensor
    options: DropoutOptions
    steps: list[Rearrange]
    base: _Layout  # of the steps' result
    view: _Layout  # of the saved tensor, in that memory
    checksum: int  # of that memory

    def remake(self) -> Tensor | None:
        """None if it has changed. A write through `.data` or NumPy leaves no trace but the values."""
        if self.original.untyped_storage().nbytes() < self.nbytes:
            return None
        if self._takes_one_pass() and is_bare_call():  # a tracer would not see the pass
            copy = empty_on_cpu(*self.base[:2], self.original.dtype)
            is_same = checksum(self.original, self.bits, self.options.p, copy) == self.checksum
        else:
            copy = apply_bits(self.options, self.original, self.bits)
            for step in self.steps:
                copy = step(copy)
            if _layout(copy) != self.base:
                copy = copy.new_empty_strided(*self.base[:2]).copy_(copy)
            is_same = _fills_its_storage(copy) and checksum(copy) == self.checksum
        return copy.as_strided(*self.view) if is_same else None

    def holds(self) -> bool:
        """Whether `remake` would succeed."""
        if self._takes_one_pass():
            return checksum(self.original, self.bits, self.options.p) == self.checksum
        return self.remake() is not None

    def _takes_one_pass(self) -> bool:
        """Whether the original, its bits and the copy all lie in one order."""
        original, bits = self.original, self.bits
        lies_alike = not self.steps and self.base[:2] == (original.shape, original.stride())
        has_own_bits = self.options.box.shape == original.shape and 8 * bits.nbytes >= original.numel()
        return lies_alike and original.is_contiguous() and has_own_bits and _fills_its_storage(bits)


@runs_uncompiled
def _unpack(recipe: _Recipe) -> Tensor:
    if (copy := recipe.remake()) is None:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a dropout's input of shape {tuple(recipe.original.shape)}; write to a clone of it"
        )
    return copy


class _Ledger(threading.local):
    def __init__(self) -> None:
        self.recent: list[_Original] = []
        self.oldest = 0  # no node before this one has saved a copy
        # Whether a dispatch mode only watches. Any other may be a tracer, to which a recipe is a constant.
        self.is_only_watched = False


LEDGER = _Ledger()


def _is_plain_call() -> bool:
    return (is_bare_call() or LEDGER.is_only_watched) and not is_transformed()


def _is_saved_by_producer(input: Tensor) -> bool:
    """Then PyTorch too forbids a write to it. keepbit's attention lets its result be written to."""
    producer, storage = nodes.node_of(input), input.untyped_storage()
    return not isinstance(producer, ATTENTION.node_type) and any(
        are_bare((saved,)) and saved.untyped_storage() is storage for _, saved in nodes.plain_slots(producer)
    )


def note(input: Any) -> None:
    """Call this before a dropout of `input`."""
    if is_dynamo_compiling() or type(input) is not Tensor or input.numel() < FEWEST_ELEMENTS:
        return
    with without_function_modes():
        # A copy is checked before it is freed, and on a GPU that would wait for the device.
        if not (input.is_cpu and are_bare((input,)) and input.grad_fn and torch.is_grad_enabled()):
            return
        if not _is_plain_call() or has_saved_tensor_hooks() or is_in_backward():
            return
        if LEDGER.recent:
            release(input)
        if _is_saved_by_producer(input):
            node: Node = input.grad_fn
            LEDGER.oldest = LEDGER.oldest if LEDGER.recent else nodes.order_of(node)
            original = node.metadata[_ORIGINAL, input.output_nr] = _Original(input)
            LEDGER.recent = [*LEDGER.recent[-_RECENT:], original]


@runs_uncompiled
def release(results: Any) -> None:
    """Free the dropped copies that were saved on the way to the tensors in `results`."""
    LEDGER.recent = [each for each in LEDGER.recent if not each.is_settled()]
    if LEDGER.recent and _is_plain_call():
        with without_function_modes():
            _search([nodes.node_of(tensor) for tensor in _tensors_in(results)])


def _tensors_in(results: Any) -> Iterator[Tensor]:
    is_flat = type(results) is tuple and all(each is None or type(each) is Tensor for each in results)
    for leaf in (results,) if isinstance(results, Tensor) else results if is_flat else tree_leaves(results):
        if isinstance(leaf, Tensor):
            yield leaf
        elif fields := getattr(leaf, "__dataclass_fields__", None):
            values = tree_leaves([getattr(leaf, name, None) for name in fields])
            yield from (value for value in values if isinstance(value, Tensor))


def _search(roots: list[Node]) -> None:
    """Reading what a node has saved is slow, so that is done only where a copy may have reached it."""
    oldest, new, carriers = LEDGER.oldest, [], set()
    while roots:
        node = roots.pop()
        if node is None or not oldest < (order := nodes.order_of(node)) < nodes.LEAF_ORDER:
            continue
        if _CARRIES not in (metadata := node.metadata):
            metadata[_CARRIES], inputs = False, [earlier for earlier, _ in node.next_functions]
            new.append((order, node, inputs))
            roots += inputs
        elif metadata[_CARRIES]:
            carriers.add(node)
    for _, node, inputs in sorted(new, key=itemgetter(0)):
        is_reached = not carriers.isdisjoint(inputs)
        slots = list(nodes.plain_slots(node)) if is_reached else []
        for slot, saved in slots:
            if are_bare((saved,)) and saved.untyped_storage().nbytes() >= FEWEST_ELEMENTS:
                _replace_if_copy(slot, saved)
        if (is_reached and not slots) or _original_of(node):  # views and casts save nothing
            node.metadata[_CARRIES] = True
            carriers.add(node)


def _original_of(node: Node) -> _Original | None:
    """None unless it is the dropout of a noted input."""
    if type(node) is not DROPOUT.node_type:
        return None
    producer, place = node.next_functions[0]
    return producer and producer.metadata.get((_ORIGINAL, place))


def _replace_if_copy(slot: Slot, saved: Tensor) -> None:
    base = nodes.base_of(saved)
    dropout, steps = nodes.source_of(base.grad_fn)
    if (original := _original_of(dropout)) is None:
        return
    storage, bits = original.storage(), [each for _, each in nodes.plain_slots(dropout)]
    if storage is None or not bits or original.layout[0] != nodes.result_shape(dropout):
        return
    if not (saved.is_cpu and base.dtype == saved.dtype and type_name(base) in FLOATS):
        return
    if not (base.untyped_storage() is saved.untyped_storage() and _fills_its_storage(base)):
        return
    size, stride, offset = original.layout
    kept = torch.empty(0, dtype=original.dtype, device="cpu").set_(storage, offset, size, stride)
    known = bits[0], dropout.step.options, steps, _layout(base), _layout(saved), checksum(base)
    recipe = _Recipe(kept, storage.nbytes(), *known)
    if recipe.holds():
        original.copies.append(weakref.ref(saved.untyped_storage()))
        slot.register_hooks(lambda _: recipe, _unpack)
