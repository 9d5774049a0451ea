"""Free each dropped copy that backward would keep beside its original.

ReLU and softmax save their result, and the product after a dropout saves the dropped copy of it. So each
large input of a dropout is noted. At the next dropout, and as each patched module returns, the graph's new
nodes are searched. Where one has saved a dropped copy whose original is saved too, that one slot gets hooks
that make the copy again in backward. No other saved tensor is touched, and nor is one that has hooks already.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling

from keepbit._contract.dropout import DropoutOptions
from keepbit.torch import _internals, _nodes
from keepbit.torch._nodes import Node, Rearrange, Slot
from keepbit.torch._operators.attention import ATTENTION
from keepbit.torch._operators.autograd import WriteWatch
from keepbit.torch._operators.dropout import DROPOUT
from keepbit.torch._operators.masks import apply_bits
from keepbit.torch._tensors import memory_order

FEWEST_ELEMENTS = 2**15  # for less, the search takes more time than the memory is worth

_SEARCHED = "keepbit.searched"


class _Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    storage_offset: int


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class _Original:
    """A dropout's input. This does not keep its memory alive."""

    def __init__(self, input: Tensor) -> None:
        self.storage = weakref.ref(input.untyped_storage())
        self.dtype, self.layout, self.watch = input.dtype, _layout(input), WriteWatch(input)
        self.order = _nodes.order_of(_nodes.base_of(input).grad_fn or input.grad_fn)
        self.copies: list[weakref.ref[UntypedStorage]] = []  # those that slots have given up
        self.retries = 4  # for a later layer to save it, if its own node does not

    def is_settled(self) -> bool:
        """Whether it has been freed, or else its copies have."""
        return self.storage() is None or (bool(self.copies) and all(copy() is None for copy in self.copies))

    def tensor(self) -> Tensor:
        size, stride, offset = self.layout
        storage: Any = self.storage()
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, offset, size, stride)


class _Recipe(NamedTuple):
    """What a slot holds in the place of a dropped copy."""

    original: Tensor
    watch: WriteWatch
    bits: Tensor
    options: DropoutOptions
    steps: list[Rearrange]
    base: _Layout  # of the steps' result
    view: _Layout  # of the saved tensor, in that memory

    def remake(self) -> Tensor:
        if self.watch.has_seen_a_write() or not self.original.untyped_storage().nbytes():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a dropout's input of shape {tuple(self.original.shape)}; write to a clone of it"
            )
        copy = apply_bits(self.options, self.original, self.bits)
        for step in self.steps:
            copy = step(copy)
        if _layout(copy) != self.base:
            copy = copy.new_empty_strided(self.base.size, self.base.stride).copy_(copy)
        return copy.as_strided(*self.view)


class _Ledger(threading.local):
    def __init__(self) -> None:
        self.originals: dict[
            tuple[int, int], _Original
        ] = {}  # by their node's order, and place in its results
        self.is_only_watched = False


LEDGER = _Ledger()


@contextmanager
def despite_dispatch_mode() -> Iterator[None]:
    """For a mode that only watches. Any other may be a tracer, which would take a recipe for a constant."""
    LEDGER.is_only_watched = True
    try:
        yield
    finally:
        LEDGER.is_only_watched = False


def _is_plain_call() -> bool:
    return (_internals.is_bare_call() or LEDGER.is_only_watched) and not _internals.is_transformed()


def note(input: Any) -> None:
    """Call this before a dropout of `input`."""
    if is_dynamo_compiling() or type(input) is not Tensor or input.numel() < FEWEST_ELEMENTS:
        return
    with _internals.without_function_modes():
        # A copy is compared before it is freed, and on a GPU that would wait for the device.
        if not (input.is_cpu and _internals.are_bare((input,)) and input.grad_fn and torch.is_grad_enabled()):
            return
        if _is_plain_call() and not (_internals.has_saved_tensor_hooks() or _internals.is_in_backward()):
            release(input)
            LEDGER.originals[_nodes.order_of(input.grad_fn), input.output_nr] = _Original(input)


@_internals.runs_uncompiled
def release(results: Any) -> None:
    """Free the dropped copies that were saved on the way to the tensors in `results`."""
    originals = LEDGER.originals = {
        key: each for key, each in LEDGER.originals.items() if not each.is_settled()
    }
    if not (originals and _is_plain_call()):
        return
    with _internals.without_function_modes():
        oldest = min(each.order for each in originals.values())
        for tensor in _tensors_in(results):
            _search(_new_nodes(_nodes.node_of(tensor), oldest))


def _tensors_in(results: Any) -> Iterator[Tensor]:
    for leaf in _internals.tree_leaves(results):
        fields = getattr(leaf, "__dataclass_fields__", ())
        for value in (leaf, *_internals.tree_leaves([getattr(leaf, name, None) for name in fields])):
            if isinstance(value, Tensor):
                yield value


def _new_nodes(root: Node, oldest: int) -> list[Node]:
    found, roots = [], [root]
    while roots:
        node = roots.pop()
        if node is not None and _nodes.order_of(node) >= oldest and _SEARCHED not in node.metadata:
            node.metadata[_SEARCHED] = True
            roots.extend(earlier for earlier, _ in node.next_functions)
            found.append(node)
    return found


def _large_slots(nodes: Iterable[Node]) -> Iterator[tuple[Slot, Tensor]]:
    for node in nodes:
        for slot, saved in _nodes.plain_slots(node):
            if _internals.are_bare((saved,)) and saved.untyped_storage().nbytes() >= FEWEST_ELEMENTS:
                yield slot, saved


def _guarded(nodes: Iterable[Node]) -> set[UntypedStorage]:
    """What they keep, and so forbid writes to. keepbit's attention lets its result be written to."""
    strict = (node for node in nodes if not isinstance(node, ATTENTION.node_type))
    return {saved.untyped_storage() for _, saved in _large_slots(strict)}


def _search(nodes: list[Node]) -> None:
    """The nodes lead to one tensor, so a backward pass that runs one of them will run them all."""
    for slot, saved in _large_slots(nodes):
        dropout, steps = _nodes.source_of(_nodes.node_of(saved))
        if not isinstance(dropout, DROPOUT.node_type):
            continue
        producer, place = dropout.next_functions[0]
        if not (original := producer and LEDGER.originals.get((_nodes.order_of(producer), place))):
            continue
        storage = original.storage()
        if storage in _guarded([_nodes.source_of(producer)[0]]) or storage in _guarded(nodes):
            _replace(slot, saved, dropout, steps, original)
        elif original.retries > 0:
            original.retries -= 1
            for node in nodes:
                node.metadata.pop(_SEARCHED, None)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """They have one layout. PyTorch compares an element at a time, so wider ones are quicker."""
    order = memory_order(first)
    first, second = first.permute(order), second.permute(order)
    if first.is_contiguous() and first.storage_offset() == 0 and first.nbytes % 8 == 0:
        first, second = (each.view(-1).view(torch.int64) for each in (first, second))
    return torch.equal(first, second)


def _replace(slot: Slot, saved: Tensor, dropout: Node, steps: list[Rearrange], original: _Original) -> None:
    base, bits = _nodes.base_of(saved), [each for _, each in _nodes.plain_slots(dropout)]
    fits = original.layout.size == _nodes.result_shape(dropout) and base.dtype == saved.dtype and saved.is_cpu
    if not (fits and bits) or original.watch.has_seen_a_write():
        return
    options = dropout.step.options
    recipe = _Recipe(
        original.tensor(), original.watch, bits[0], options, steps, _layout(base), _layout(saved)
    )
    # A write through `.data` or NumPy leaves no trace but the values.
    if _are_equal(recipe.remake(), saved.detach()):
        original.copies.append(weakref.ref(saved.untyped_storage()))
        slot.register_hooks(lambda _: recipe, _Recipe.remake)
