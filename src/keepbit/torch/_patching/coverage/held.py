"""Counting the memory that a forward pass leaves for backward."""

import weakref
from itertools import chain
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import get_gradient_edge

from keepbit.torch._private.modes import without_function_modes
from keepbit.torch._private.nodes import base_of
from keepbit.torch._private.trees import storages_in, tree_leaves


class Allocations:
    """Follows the memory that operators allocate. A saved-tensor hook would change what is kept."""

    def __init__(self) -> None:
        self.is_new: weakref.WeakKeyDictionary[UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self.tensors: list[weakref.ref[Tensor]] = []

    def note(self, operands: Any, results: Any) -> None:
        with without_function_modes():
            for values, is_new in ((operands, False), (results, True)):
                for storage in storages_in(values):
                    self.is_new.setdefault(storage, is_new)
        self.tensors += [weakref.ref(each) for each in tree_leaves(results) if isinstance(each, Tensor)]

    def graph(self, outputs: Any) -> list[Any]:
        """Edges that keep the whole graph alive, whatever kind of object the outputs come in."""
        tensors = chain(tree_leaves(outputs), (reference() for reference in self.tensors))
        bases = [base_of(each) for each in tensors if isinstance(each, Tensor)]
        # In PyTorch 2.11, the bare node of an `autograd.Function` does not own the nodes before it.
        return [get_gradient_edge(each) for each in bases if each.grad_fn is not None]

    def held_bytes(self, model: nn.Module) -> int:
        own = set(storages_in([*model.parameters(), *model.buffers()]))
        return sum(each.nbytes() for each, is_new in self.is_new.items() if is_new and each not in own)
