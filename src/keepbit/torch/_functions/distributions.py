"""A categorical distribution over the visible elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, register_kl
from torch.distributions.utils import lazy_property

from keepbit._contract.arrays import is_masked_array
from keepbit._contract.bitmask import BitMask, rebuild_bitmask
from keepbit.torch._arguments.indices import checked, is_on_host
from keepbit.torch._arguments.seeds import Seed
from keepbit.torch._arguments.tensors import check_tensor, with_rank, without_broadcast
from keepbit.torch._functions.choice import (
    Where,
    checked_choice,
    masked_entropy,
    masked_log_prob,
    masked_sample,
)
from keepbit.torch._functions.softmax import masked_log_softmax, masked_softmax
from keepbit.torch._private.dispatch import is_bare_call
from keepbit.torch._runtime.namespace import XP


def _as_tensor(where: Any, logits: Any) -> Any:
    """Environments give their masks as NumPy arrays."""
    if isinstance(where, np.ndarray) and isinstance(logits, Tensor) and not is_masked_array(where):
        return torch.from_numpy(where.astype(where.dtype.newbyteorder("="), order="C")).to(logits.device)
    return where


def _snapshot(logits: Tensor) -> Tensor:
    """A copy. Expanded axes stay so, unless each element is to get a gradient of its own."""
    if 0 in logits.stride() and is_bare_call() and not (logits.requires_grad and torch.is_grad_enabled()):
        return without_broadcast(logits).clone().expand_as(logits)
    return logits.clone()


def _validated_snapshot(logits: Tensor, where: Where, waits_for_device: bool) -> Tensor:
    is_readable = is_on_host(logits) or (
        waits_for_device and is_bare_call() and not (logits.is_cpu or logits.is_meta)
    )
    if is_readable:
        logits = _snapshot(logits)
        if logits.numel() == 0 or logits.detach().max().item() < math.inf:
            return logits
    elif not logits.is_cpu:
        return _snapshot(logits)
    spoils = ~(logits < math.inf)
    if where is not None:
        spoils = spoils & (where.to_bool() if isinstance(where, BitMask) else where != 0)
    zeros = checked("logits", spoils.any(-1, keepdim=True).cpu(), None, "logits")
    return logits if is_readable else logits - zeros  # a compiler would drop a check that nothing uses


class MaskedCategorical(Categorical):
    """A `Categorical` in which hidden elements have no chance, and no gradient.

    `log_prob`, `entropy` and `sample` are `masked_log_prob`, `masked_entropy` and `masked_sample`, so a row
    with nothing visible samples -1, whose log-probability is 0. `logits` and `probs` are made only if asked
    for. The logits and the mask are copied, so no later write to them changes the distribution.

    Args:
        logits: Of a float type, with the choices along the last axis. A -inf is hidden.
        where: As in `masked_softmax`, or a NumPy array.
        temperature: Divides the logits. It is finite and above 0.
        validate_args: Unless it is False, a visible NaN or +inf on the CPU is a `ValueError`. True waits for
            a GPU to check that too, and makes `log_prob` refuse a negative value that `sample` cannot give.
    """

    def __init__(
        self,
        logits: Tensor,
        where: Where | np.ndarray = None,
        *,
        temperature: float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        options, mask = checked_choice(logits, _as_tensor(where, logits), None, temperature, "logits")
        self._mask = None if mask is None else without_broadcast(mask).clone()
        self._num_events = logits.shape[-1]
        self._temperature, self._mask_shape = options.temperature, options.where_shape
        # PyTorch's default for `validate_args` is not followed, since `torch.compile` turns it off for good.
        if validate_args is None or validate_args:
            self._param = _validated_snapshot(logits, self._where(logits.ndim), bool(validate_args))
        else:
            self._param = _snapshot(logits)
        Distribution.__init__(self, logits.shape[:-1], validate_args=bool(validate_args))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_version" in state:  # such a pickle holds the caller's own logits, and perhaps their model too
            self._param = self._param.clone()
            del self.__dict__["_version"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(logits: {self.param_shape})"

    def _where(self, rank: int) -> Where:
        if self._mask is None or self._mask_shape is None:
            return None if self._mask is None else with_rank(self._mask, rank)
        return rebuild_bitmask(self._mask, (1,) * (rank - len(self._mask_shape)) + self._mask_shape)

    def _inputs(self, rows: Sequence[int]) -> tuple[Tensor, Where]:
        """The logits, expanded to these rows, and their mask."""
        x = self._param if tuple(rows) == self._batch_shape else self._param.expand(*rows, self._num_events)
        return x, self._where(x.ndim)

    def _normalized(self, softmax: Any) -> Tensor:
        if is_bare_call() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # the result is kept, and must not lose its gradient
                return self._normalized(softmax)
        x, where = self._inputs(self._batch_shape)
        return softmax(x.to(XP.compute_type(x)), where, temperature=self._temperature)

    @lazy_property
    def logits(self) -> Tensor:
        """The log-probabilities, with -inf where hidden."""
        return self._normalized(masked_log_softmax)

    @lazy_property
    def probs(self) -> Tensor:
        """The probabilities, with 0 where hidden."""
        return self._normalized(masked_softmax)

    @property
    def mode(self) -> Tensor:
        """The likeliest position, or -1 wherever `sample` gives that."""
        if self._num_events == 0:
            return self.sample(seed=0)
        chance, position = self.probs.max(-1)
        return position.where(chance > 0, -1)

    @property
    def deterministic_sample(self) -> Tensor:
        """`mode`, under the name that TorchRL asks for."""
        return self.mode

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "MaskedCategorical":
        """The same distribution, repeated to `batch_shape`."""
        new = self._get_checked_instance(MaskedCategorical, _instance)
        new._param, new._num_events = self._inputs(batch_shape)[0], self._num_events
        new._temperature, new._mask, new._mask_shape = self._temperature, self._mask, self._mask_shape
        Distribution.__init__(new, new._param.shape[:-1], validate_args=False)
        new._validate_args = self._validate_args
        return new

    def sample(self, sample_shape: Sequence[int] = (), *, seed: Seed | None = None) -> Tensor:
        """Draw `sample_shape` positions for each row."""
        x, where = self._inputs((*sample_shape, *self._batch_shape))
        return masked_sample(x, where, temperature=self._temperature, seed=seed)

    def _as_index(self, value: Tensor) -> Tensor:
        if self._validate_args and is_bare_call():
            self._validate_sample(value.where((value != -1) | (self.mode != -1), 0))
        if not value.is_floating_point():
            return value.long() if value.dtype == torch.bool else value
        is_whole = (value % 1 == 0) & (value.abs() < 2.0**62)
        if is_on_host(value) and not is_whole.all():
            raise ValueError(f"value holds {value[~is_whole][0].item()}; the support is whole numbers")
        return value.long().where(is_whole, self._num_events)  # too large an index never passes for a choice

    def log_prob(self, value: Tensor) -> Tensor:
        """`value` broadcasts with the rows. As in `Categorical`, it may be whole numbers of a float type."""
        check_tensor("value", value)
        value, rows = self._as_index(value), self._batch_shape
        if value.shape != rows:
            rows = torch.broadcast_shapes(value.shape, rows)
            value = value.expand(rows)
        x, where = self._inputs(rows)
        return masked_log_prob(x, value, where, temperature=self._temperature)

    def entropy(self) -> Tensor:
        """Each row's, in nats."""
        return masked_entropy(*self._inputs(self._batch_shape), temperature=self._temperature)


@register_kl(MaskedCategorical, MaskedCategorical)
@register_kl(MaskedCategorical, Categorical)
@register_kl(Categorical, MaskedCategorical)
def _kl_divergence(p: Categorical, q: Categorical) -> Tensor:
    """PyTorch's own subtracts one -inf from another, and takes a chance that underflows for none."""
    was_given_probs = q._param is vars(q).get("probs")  # then its logits are clamped
    q_logits = q.logits.masked_fill(q.probs == 0, -torch.inf) if was_given_probs else q.logits
    return (p.probs * torch.where(p.probs != 0, p.logits - q_logits, 0.0)).sum(-1)
