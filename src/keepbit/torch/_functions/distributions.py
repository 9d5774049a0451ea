"""Categorical distributions over the visible elements, with one head or several."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints, register_kl
from torch.distributions.utils import lazy_property

from keepbit._contract.arrays import check_integers, is_masked_array
from keepbit._contract.bitmask import BitMask, rebuild_bitmask
from keepbit.torch._arguments.indices import checked, is_on_host
from keepbit.torch._arguments.seeds import Seed, signed_seed
from keepbit.torch._arguments.tensors import check_beside, check_tensor, info, with_rank, without_broadcast
from keepbit.torch._functions.choice import (
    Where,
    checked_choice,
    masked_entropy,
    masked_log_prob,
    masked_sample,
)
from keepbit.torch._functions.heads import check_sizes, joined, layout_of, take
from keepbit.torch._functions.softmax import masked_log_softmax, masked_softmax
from keepbit.torch._private.dispatch import is_bare_call
from keepbit.torch._runtime.namespace import XP

# From one group of heads' seed to the next's. Callers' own seeds are seldom so far apart.
_SEED_STRIDE = 0x1E3779B97F4A7C15


def _as_tensor(where: Any, logits: Any) -> Any:
    """Environments give their masks as NumPy arrays."""
    if isinstance(where, np.ndarray) and isinstance(logits, Tensor) and not is_masked_array(where):
        return torch.from_numpy(where.astype(where.dtype.newbyteorder("="), order="C")).to(logits.device)
    return where


def _without_repeats(logits: Tensor) -> Tensor:
    """Expanded axes get size 1 again, unless each element is to get a gradient of its own."""
    if 0 in logits.stride() and is_bare_call() and not (logits.requires_grad and torch.is_grad_enabled()):
        return without_broadcast(logits)
    return logits


def _expanded(tensor: Tensor, *shape: int) -> Tensor:
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _snapshot(logits: Tensor) -> Tensor:
    return _expanded(_without_repeats(logits).clone(), *logits.shape)


def _as_bool(where: Tensor | BitMask) -> Tensor:
    return where.to_bool() if isinstance(where, BitMask) else where.bool()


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
        spoils = spoils & _as_bool(where)
    zeros = checked("logits", spoils.any(-1, keepdim=True).cpu(), None, "logits")
    return logits if is_readable else logits - zeros  # a compiler would drop a check that nothing uses


def _normalized(softmax: Any, x: Tensor, where: Where, temperature: float) -> Tensor:
    return softmax(x.to(XP.compute_type(x)), where, temperature=temperature)


def _for_keeping() -> AbstractContextManager[Any]:
    """A result that is kept must not lose its gradient because it was first asked for in inference mode."""
    is_needed = is_bare_call() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_needed else nullcontext()


def _likeliest(probs: Tensor) -> Tensor:
    chance, position = probs.max(-1)
    return position.where(chance > 0, -1)


def _as_index(distribution: Distribution, value: Tensor, too_large: int) -> Tensor:
    if distribution._validate_args and is_bare_call():
        own = value.where((value != -1) | (distribution.mode != -1), 0)
        if own.numel():  # PyTorch's check of several heads cannot take an empty batch
            distribution._validate_sample(own)
    if not value.is_floating_point():
        return value.long() if value.dtype == torch.bool else value
    is_whole = (value % 1 == 0) & (value.abs() < 2.0**62)
    if is_on_host(value) and not is_whole.all():
        raise ValueError(f"value holds {value[~is_whole][0].item()}; the support is whole numbers")
    return value.long().where(is_whole, too_large)  # too large an index never passes for a choice


class MaskedCategorical(Categorical):
    """A `Categorical` in which hidden elements have no chance, and no gradient.

    `log_prob`, `entropy` and `sample` call `masked_log_prob`, `masked_entropy` and `masked_sample`, so a row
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
        with _for_keeping():
            return _normalized(softmax, *self._inputs(self._batch_shape), self._temperature)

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
        """The likeliest position, or -1 in a row with nothing visible or with a NaN."""
        return _likeliest(self.probs) if self._num_events else self.sample(seed=0)

    @property
    def deterministic_sample(self) -> Tensor:
        """`mode`, under the name that TorchRL asks for."""
        return self.mode

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaskedCategorical:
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

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of `value`, which broadcasts with the rows and may have a float type."""
        check_tensor("value", value)
        value, rows = _as_index(self, value, self._num_events), self._batch_shape
        if value.shape != rows:
            rows = torch.broadcast_shapes(value.shape, rows)
            value = value.expand(rows)
        x, where = self._inputs(rows)
        return masked_log_prob(x, value, where, temperature=self._temperature)

    def entropy(self) -> Tensor:
        """The entropy of each row, in nats."""
        return masked_entropy(*self._inputs(self._batch_shape), temperature=self._temperature)


class MaskedMultiCategorical(Distribution):
    """Several independent `MaskedCategorical` heads, as Gymnasium's `MultiDiscrete` needs.

    A sample has one position for each head, counted from that head's start, or -1 for a head with nothing
    visible. `log_prob` and `entropy` are sums over the heads. Each takes one kernel call for all heads, or
    a few if their sizes differ so much that padding them to one width would take over four times the memory.

    Args:
        logits: The last axis holds one head after another.
        sizes: The number of choices in each head, as in `MultiDiscrete.nvec`. They sum to the last axis.
        where: A mask for the whole of `logits`. See `MaskedCategorical` for this, `temperature` and
            `validate_args`.
    """

    arg_constraints = {"logits": constraints.real_vector}  # noqa: RUF012  As in PyTorch's own.

    def __init__(
        self,
        logits: Tensor,
        sizes: Sequence[int] | np.ndarray | Tensor,
        where: Where | np.ndarray = None,
        *,
        temperature: float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        # It checks and copies the arguments, and never normalises anything.
        self._whole = MaskedCategorical(logits, where, temperature=temperature, validate_args=validate_args)
        self._sizes = check_sizes(sizes, logits.shape[-1])
        self._layout = layout_of(self._sizes, logits.device)
        super().__init__(logits.shape[:-1], torch.Size([len(self._sizes)]), bool(validate_args))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no layout, so that one may change."""
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._layout = layout_of(self._sizes, self._whole._param.device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(logits: {self.param_shape}, sizes: {self._sizes})"

    def _inputs(self, rows: Sequence[int]) -> list[tuple[Tensor, Tensor | None]]:
        """Each group's logits, as `(*rows, heads, width)`, and their mask."""
        length = self._whole._num_events
        x, where = _without_repeats(self._whole._param), self._whole._where(1)
        x = _expanded(x, *x.shape[:-1], length)
        mask = None if where is None else _expanded(_as_bool(where), *where.shape[:-1], length)
        return [
            (_expanded(group.rows_of(x), *rows, *group.shape), group.mask_of(mask, len(rows) + 2))
            for group in self._layout.groups
        ]

    def _normalized(self, softmax: Any) -> list[Tensor]:
        inputs = self._inputs(self._batch_shape)
        return [_normalized(softmax, x, where, self._whole._temperature) for x, where in inputs]

    def _end_to_end(self, softmax: Any) -> Tensor:
        with _for_keeping():
            return joined([rows.flatten(-2) for rows in self._normalized(softmax)], self._layout.columns)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of choices in each head."""
        return self._sizes

    @property
    def param_shape(self) -> torch.Size:
        """The shape of `logits`."""
        return self._whole.param_shape

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        """From 0 to below each head's size."""
        return constraints.independent(constraints.integer_interval(0, self._layout.sizes - 1), 1)

    @lazy_property
    def logits(self) -> Tensor:
        """Each head's log-probabilities, one head after another, with -inf where hidden."""
        return self._end_to_end(masked_log_softmax)

    @lazy_property
    def probs(self) -> Tensor:
        """Each head's probabilities, one head after another, with 0 where hidden."""
        return self._end_to_end(masked_softmax)

    @property
    def mode(self) -> Tensor:
        """Each head's likeliest position, or -1 in a head with nothing visible or with a NaN."""
        return joined([_likeliest(rows) for rows in self._normalized(masked_softmax)], self._layout.heads)

    @property
    def deterministic_sample(self) -> Tensor:
        """`mode`, under the name that TorchRL asks for."""
        return self.mode

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaskedMultiCategorical:
        """The same distribution, repeated to `batch_shape`."""
        new = self._get_checked_instance(MaskedMultiCategorical, _instance)
        new._whole, new._sizes, new._layout = self._whole.expand(batch_shape), self._sizes, self._layout
        Distribution.__init__(new, new._whole.batch_shape, self._event_shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    def sample(self, sample_shape: Sequence[int] = (), *, seed: Seed | None = None) -> Tensor:
        """Draw positions, of shape `(*sample_shape, *batch_shape, heads)`."""
        parts: list[Tensor] = []
        for x, where in self._inputs((*sample_shape, *self._batch_shape)):
            if parts and seed is not None:  # under one seed, each group would read the same numbers
                seed = (seed if isinstance(seed, Tensor) else signed_seed(seed)) + _SEED_STRIDE
            parts.append(masked_sample(x, where, temperature=self._whole._temperature, seed=seed))
        return joined(parts, self._layout.heads)

    def _as_index(self, value: Tensor) -> Tensor:
        """A position past its own head's end must not pass for a hidden one in the padding."""
        check_beside("logits", self._whole._param, value=value)
        if value.shape[-1:] != self._event_shape:
            raise ValueError(
                f"value has shape {tuple(value.shape)}; its last axis must be {len(self._sizes)}, one "
                "position for each head"
            )
        too_large = max(self._sizes)
        index = _as_index(self, value, too_large)
        check_integers("value", info(index))
        if index.dtype != torch.int64:
            index = checked("value", index, too_large, "below")
        fits = index < self._layout.sizes
        if not is_on_host(index):
            return index.where(fits, too_large)
        if not fits.all():
            place = tuple((~fits).nonzero()[0].tolist())
            raise ValueError(
                f"value holds {int(index[place])} for head {place[-1]}; it must be below "
                f"{self._sizes[place[-1]]}, counted from that head's start, or negative to give 0"
            )
        return index

    def log_prob(self, value: Tensor) -> Tensor:
        """The sum over the heads, which lie on `value`'s last axis. Its other axes broadcast."""
        check_tensor("value", value)
        index, rows = self._as_index(value), self._batch_shape
        if index.shape[:-1] != rows:
            rows = torch.broadcast_shapes(index.shape[:-1], rows)
            index = index.expand(*rows, -1)
        parts = [
            masked_log_prob(x, take(index, group.heads), where, temperature=self._whole._temperature)
            for group, (x, where) in zip(self._layout.groups, self._inputs(rows), strict=True)
        ]
        return joined(parts).sum(-1)

    def entropy(self) -> Tensor:
        """The entropy of each row, in nats."""
        inputs, temperature = self._inputs(self._batch_shape), self._whole._temperature
        return joined([masked_entropy(x, where, temperature=temperature) for x, where in inputs]).sum(-1)


def _divergence(p: Categorical | MaskedMultiCategorical, q_logits: Tensor) -> Tensor:
    """PyTorch's own subtracts one -inf from another, and takes a chance that underflows for none."""
    return (p.probs * torch.where(p.probs != 0, p.logits - q_logits, 0.0)).sum(-1)


@register_kl(MaskedCategorical, MaskedCategorical)
@register_kl(MaskedCategorical, Categorical)
@register_kl(Categorical, MaskedCategorical)
def _kl_divergence(p: Categorical, q: Categorical) -> Tensor:
    was_given_probs = q._param is vars(q).get("probs")  # then its logits are clamped
    return _divergence(p, q.logits.masked_fill(q.probs == 0, -torch.inf) if was_given_probs else q.logits)


@register_kl(MaskedMultiCategorical, MaskedMultiCategorical)
def _kl_divergence_of_heads(p: MaskedMultiCategorical, q: MaskedMultiCategorical) -> Tensor:
    if p.sizes != q.sizes:
        raise ValueError(f"p has sizes {p.sizes}, but q has {q.sizes}; they must be the same")
    return _divergence(p, q.logits)
