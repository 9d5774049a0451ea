"""What the compiler runs again in backward: a dropped copy, which it should, and a seed's draw, which not.

The compiler traces both passes into one graph, and then cuts it in two. It saves any result of ours that
backward reads, unless that node is marked as a checkpoint's are, or it has a memory budget to meet.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from keepbit.torch._private import compiler, nodes
from keepbit.torch._private.autograd import checkpoints_are_allowed


def _is_read_in_backward(node: fx.Node) -> bool:
    return any(
        compiler.is_of_backward(user)
        or (getattr(user.target, "is_view", False) and _is_read_in_backward(user))
        for user in node.users
    )


def _input_is_saved(dropout: Any) -> bool:
    producer, _ = nodes.source_of(dropout.next_functions[0][0])
    return nodes.saves_its_result(producer)


def mark_dropped_copy(dropout: Any, bits: Tensor) -> None:
    """Call this as a dropout's backward is traced, by when its result's users have been."""
    node = compiler.traced_node(bits)
    if node is None or node.target is not operator.getitem:
        return
    call: Any = node.args[0]
    _, seed, bias, residual = call.args[:4]
    if bias or residual or (seed and dropout.step.options.seed_is_given):
        return  # Backward would have to keep these, and the caller may write to them before then.
    copies = [result for result in call.users if result.args[1] == 0]
    if compiler.is_checkpointed(call):
        return
    if _input_is_saved(dropout) and any(map(_is_read_in_backward, copies)):
        for node in (call, *call.users):  # The seed is saved, so the mask is the same.
            compiler.mark_to_recompute(node)


def _is_drawn_anew(seed: fx.Node) -> bool:
    """Whether it comes from a random operator whose generator the compiler would not rewind."""
    pending, seen = [seed], {seed}
    for node in pending:
        if compiler.is_checkpointed(node):  # as `draw_seed` is under a budget
            continue
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return True
        pending.extend(each for each in node.all_input_nodes if each not in seen)
        seen.update(node.all_input_nodes)
    return False


def refuse_redrawn_seed(seed: Tensor) -> None:
    """Call this as an operator's forward is traced. `draw_seed` has warned of a draw inside a transform."""
    node = compiler.traced_node(seed)
    if node is None or not (
        torch.is_grad_enabled() and checkpoints_are_allowed() and compiler.may_recompute_anything()
    ):
        return
    if compiler.has_backward(node.graph) and _is_drawn_anew(node):
        raise RuntimeError(
            "under activation_memory_budget < 1, backward may draw this seed again and so use another mask, "
            "because it comes from an exported program or a random function other than draw_seed; compile "
            "the model itself, or draw the seed outside with keepbit.torch.draw_seed and pass it as an input"
        )
