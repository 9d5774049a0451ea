"""Have the compiler make a dropped copy again in backward, where it would keep that beside its original.

The compiler traces both passes into one graph, and then cuts it in two. It saves any result of ours that
backward reads, unless that node is marked as a checkpoint's are. Only its tracer imports this file.
"""

import operator
from typing import Any

from torch import Tensor, fx
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils.checkpoint import CheckpointPolicy

from keepbit.torch import _nodes


def _is_read_in_backward(node: fx.Node) -> bool:
    return any(
        user.meta.get("partitioner_tag") == "is_backward"
        or (getattr(user.target, "is_view", False) and _is_read_in_backward(user))
        for user in node.users
    )


def _input_is_saved(dropout: Any) -> bool:
    producer, _ = _nodes.source_of(dropout.next_functions[0][0])
    return _nodes.saves_its_result(producer)


def mark_dropped_copy(dropout: Any, bits: Tensor) -> None:
    """Call this as a dropout's backward is traced, by when its result's users have been."""
    mode = get_proxy_mode()
    slot: Any = mode and get_proxy_slot(mb_unwrap_functional_tensor(bits), mode.tracer, None)
    if not slot or slot.proxy.node.target is not operator.getitem:
        return
    call = slot.proxy.node.args[0]
    _, seed, bias, residual = call.args[:4]
    if bias or residual or (seed and dropout.step.options.seed_is_given):
        return  # Backward would have to keep these, and the caller may write to them before then.
    copies = [result for result in call.users if result.args[1] == 0]
    if "recompute" not in call.meta and _input_is_saved(dropout) and any(map(_is_read_in_backward, copies)):
        for node in (call, *call.users):  # The seed is saved, so the mask is the same.
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
