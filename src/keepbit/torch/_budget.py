"""Drawing a seed under `activation_memory_budget`. Only Dynamo imports this, since it loads the compiler.

To meet a budget, the compiler may run any forward operator again in backward, a random one too, and so
give backward another mask. It saves and replays the generator's state only for a random operator inside
a checkpoint, and Inductor's own stand-ins for `randint` lose that mark. Hence an operator of our own.
"""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from keepbit.torch._internals import may_recompute_anything


@torch.library.custom_op("keepbit::seed_like", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _seed_like(like: Tensor) -> Tensor:
    return torch.empty_like(like).random_(-(2**63), None)


_seed_like.register_fake(torch.empty_like)


@torch.compiler.assume_constant_result
def is_set() -> bool:
    return may_recompute_anything()


def draw_replayably(device: torch.device | str | int | None) -> Tensor:
    # A random argument, though never read, stops the compiler from merging two draws into one.
    return checkpoint(_seed_like, torch.randint(2, (), device=device), use_reentrant=False)
