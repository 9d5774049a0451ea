"""A block's seeds in a compiled graph. Importing this loads the compiler."""

import itertools

import torch
from torch import Tensor

from keepbit.torch._patching.sampling.seeds import SeedStream

_sites = itertools.count()


@torch.compiler.assume_constant_result
def _new_site() -> int:
    return next(_sites)


@torch.library.custom_op(
    "keepbit_models::next_seed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def _next_seed(token: Tensor, site: int, may_be_replayed: bool) -> Tensor:
    return token.new_tensor(SeedStream.of(token).next(may_be_replayed))


_next_seed.register_fake(lambda token, site, may_be_replayed: torch.empty_like(token))


def next_seed(stream: SeedStream) -> Tensor:
    """Taken when the graph runs. Each site has a number, so that the compiler merges no two."""
    return _next_seed(stream.token, _new_site(), torch.is_grad_enabled())
