"""Drawing a seed under `activation_memory_budget`. Only Dynamo imports this, since it loads the compiler.

To meet a budget, the compiler may run any forward operator again in backward, a random one too, and so
give backward another mask. It saves and replays the generator's state only for a random operator inside
a checkpoint, and Inductor's own stand-ins for `randint` lose that mark. Hence an operator of our own.
"""

import warnings

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from keepbit.torch._private.autograd import checkpoints_are_allowed
from keepbit.torch._private.compiler import may_recompute_anything


@torch.library.custom_op("keepbit::seed_like", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _seed_like(like: Tensor) -> Tensor:
    return torch.empty_like(like).random_(-(2**63), None)


_seed_like.register_fake(torch.empty_like)
_seed_like.register_vmap(lambda info, in_dims, like: (_seed_like(like), in_dims[0]))


@torch.compiler.assume_constant_result
def should_replay() -> bool:
    if not (torch.is_grad_enabled() and may_recompute_anything()):
        return False
    if not checkpoints_are_allowed():
        warnings.warn(
            "under activation_memory_budget < 1, a seed drawn inside torch.func.grad or vjp may be drawn "
            "again if the compiled function's own result is differentiated, which gives wrong gradients; "
            "draw the seed outside the transform with draw_seed, and pass it as seed=",
            stacklevel=1,
        )
    return checkpoints_are_allowed()


def draw_replayably(device: torch.device | str | int | None) -> Tensor:
    # A random argument, though never read, stops the compiler from merging two draws into one.
    return checkpoint(_seed_like, torch.randint(2, (), device=device), use_reentrant=False)
