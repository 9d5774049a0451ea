"""Tensors inside other objects, and the memory inside tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils import _pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

tree_leaves = _pytree.tree_leaves


def register_tree(kind: type, field: str, static_field: str, rebuild: Callable[[Any, Any], Any]) -> None:
    """Let `vmap` and export look inside objects that have one tensor, and one tuple to describe it."""
    _pytree.register_pytree_node(
        kind,
        lambda node: ([getattr(node, field)], getattr(node, static_field)),
        lambda leaves, static: rebuild(next(iter(leaves)), tuple(static)),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda node: (
            [(_pytree.GetAttrKey(field), getattr(node, field))],
            getattr(node, static_field),
        ),
    )


def storages_in(values: Any) -> Iterator[UntypedStorage]:
    for value in tree_leaves(values):
        if is_traceable_wrapper_subclass(value):  # such as a DTensor
            yield from storages_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        elif isinstance(value, Tensor) and value.layout is torch.sparse_coo:
            yield from storages_in([value._indices(), value._values()])
        elif isinstance(value, Tensor) and value.layout is torch.strided and not nn.parameter.is_lazy(value):
            yield value.untyped_storage()
