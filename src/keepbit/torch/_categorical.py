"""A categorical distribution over the visible elements."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, register_kl
from torch.distributions.utils import lazy_property

from keepbit._contract.bitmask import BitMask, rebuild_bitmask
from keepbit.torch._choice import Where, checked_choice, masked_entropy, masked_log_prob, masked_sample
from keepbit.torch._namespace import XP
from keepbit.torch._seeds import Seed
from keepbit.torch._softmax import masked_log_softmax, masked_softmax
from keepbit.torch._tensors import with_rank, without_broadcast


def _version(tensor: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


class MaskedCategorical(Categorical):
    """A `Categorical` in which hidden elements have no chance, and no gradient.

    `log_prob`, `entropy` and `sample` are `masked_log_prob`, `masked_entropy` and `masked_sample`, so a row
    with nothing visible samples -1, whose log-probability is 0. `logits` and `probs` are made only if asked
    for. The mask is copied, but the logits are not, so do not write to them while the distribution is in use.

    Args:
        logits: Of a float type, with the choices along the last axis. A -inf is hidden.
        where: As in `masked_softmax`.
        temperature: Divides the logits. It is finite and above 0.
        validate_args: If true, `log_prob` refuses a negative value, as `Categorical`'s does.
    """

    __module__ = "keepbit.torch"  # pickles name the public path

    def __init__(
        self,
        logits: Tensor,
        where: Where = None,
        *,
        temperature: float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        options, mask = checked_choice(logits, where, None, temperature)
        # An environment often writes its next mask over this one, even through NumPy.
        self._mask = None if mask is None else without_broadcast(mask).clone()
        self._param, self._num_events = logits, logits.shape[-1]
        self._temperature, self._mask_shape = options.temperature, options.where_shape
        self._version = _version(logits)
        Distribution.__init__(self, logits.shape[:-1], validate_args=bool(validate_args))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._version = _version(self._param)  # a copy counts its own writes

    def _inputs(self, rows: Sequence[int]) -> tuple[Tensor, Where]:
        """The logits, expanded to these rows, and their mask."""
        if self._version is not None and _version(self._param) not in (None, self._version):
            raise RuntimeError(
                "the logits of a MaskedCategorical were written in place after it was made; pass it a clone"
            )
        x = self._param if tuple(rows) == self._batch_shape else self._param.expand(*rows, self._num_events)
        if self._mask is None or self._mask_shape is None:
            return x, None if self._mask is None else with_rank(self._mask, x.ndim)
        mask: BitMask = rebuild_bitmask(
            self._mask, (1,) * (x.ndim - len(self._mask_shape)) + self._mask_shape
        )
        return x, mask

    def _normalized(self, softmax: Any) -> Tensor:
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

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "MaskedCategorical":
        """The same distribution, repeated to `batch_shape`."""
        new = self._get_checked_instance(MaskedCategorical, _instance)
        MaskedCategorical.__init__(new, *self._inputs(batch_shape), temperature=self._temperature)
        new._validate_args = self._validate_args
        return new

    def sample(self, sample_shape: Sequence[int] = (), *, seed: Seed | None = None) -> Tensor:
        """Draw `sample_shape` positions for each row."""
        x, where = self._inputs((*sample_shape, *self._batch_shape))
        return masked_sample(x, where, temperature=self._temperature, seed=seed)

    def log_prob(self, value: Tensor) -> Tensor:
        """`value` broadcasts with the rows. As in `Categorical`, it may be whole numbers of a float type."""
        if isinstance(value, Tensor) and (self._validate_args or value.is_floating_point()):
            self._validate_sample(value)
            value = value.long()
        rows = self._batch_shape
        if isinstance(value, Tensor) and value.shape != rows:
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
