"""The function mode of a module that an `mc_dropout` block chose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from keepbit.torch._arguments.seeds import Seed, draw_seed
from keepbit.torch._arguments.tensors import uncovered
from keepbit.torch._functions.dropout import namesake_probability
from keepbit.torch._patching.routing import calls
from keepbit.torch._patching.routing.calls import Args, Kwargs
from keepbit.torch._patching.routing.router import Router
from keepbit.torch._patching.sampling.seeds import SeedStream, with_default_generator_at
from keepbit.torch._patching.watches import choices_of
from keepbit.torch._private.compiler import is_exporting, runs_uncompiled
from keepbit.torch._private.dispatch import is_transformed
from keepbit.torch._private.modes import count_modes, exchange, reset
from keepbit.torch._private.modules import children_of

_RANDOM_FUNCTIONS = frozenset(
    {"bernoulli", "bernoulli_", "multinomial", "normal", "normal_", "random_", "randperm", "uniform_"}
    | {"rand", "rand_like", "randint", "randint_like", "randn", "randn_like"}
)
_NOT_FOLLOWED = "it is inside another library's checkpoint, or a function that was compiled on its own"
_GATED = (
    "it read `training` as False, and so may drop only in training; to sample it, call the dropout either "
    "way and pass it training=self.training"
)


class SamplingRouter(Router):
    """Turns every dropout call on, with the block's rate and seeds, and notes what drew."""

    took_softmax = has_dropped = was_given_zero = False
    open_reads = 0  # of the module's flag as False, less those that it passed on to a dropout

    @runs_uncompiled
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        dropper = calls.find(function) or calls.find_recurrent(function, args)
        if dropper is not None:
            return self._sample(dropper, args, kwargs)
        name = getattr(function, "__name__", "")
        if name == "softmax":
            self.took_softmax = True
        elif self.choices[-1].is_dropout and name in _RANDOM_FUNCTIONS:
            return self._draw_by_hand(function, args, kwargs)
        return self.pass_on(function, args, kwargs)

    def shows_flag(self, module: nn.Module) -> bool:
        """Whether this call is to read `module.training` as True."""
        if module is not self.module:  # as in `dropout_p=self.dropout.p if self.dropout.training else 0.0`
            return any(watch.is_dropout for watch in choices_of(module)) and self.follows_into_backward()
        watch = self.choices[-1]
        is_written_out = self.took_softmax and watch.traits.needs_flag_after_softmax
        if (watch.is_dropout or watch.traits.needs_flag or is_written_out) and self.follows_into_backward():
            return True
        self.open_reads += 1
        return False

    @runs_uncompiled
    def note_return(self, method: str) -> None:
        """A read that went to no dropout may have hidden one, unless it is layer dropping's or the like."""
        traits = self.choices[-1].traits
        names = traits.dropouts.get(method, ())
        if self.open_reads > 0 and (names or self.was_given_zero):
            has_called_all = self.has_dropped or all(name in children_of(self.module) for name in names)
            if not (traits.has_other_use and has_called_all):
                self.note_trouble(_GATED)

    def adjust(self, op: str, data: Any, p: Any, training: Any, seed: Any) -> tuple[Any, Any, Any]:
        Router.adjust(self, op, data, p, training, seed)
        rate = self._rate(p, training)
        if rate is None:
            return p, training, seed
        if rate > 0.0 and not uncovered("input", data, any_device=True):  # or PyTorch's comes to this mode
            self._note_draw()
            seed = self._seed(data) if seed is None else seed
        return rate, True, seed

    def note_trouble(self, trouble: str) -> None:
        for watch in self.choices:
            watch.trouble = trouble

    def _note_draw(self) -> None:
        for watch in self.choices:
            watch.drew = True

    def _rate(self, own: Any, training: Any) -> float | None:
        """The chance to drop in the call in hand, or None if the call must stay as it is."""
        self.has_dropped = True
        if not training and self.open_reads > 0:
            self.open_reads -= 1
        own, given = namesake_probability("p", own), self.choices[-1].p
        if own > 0.0 and not self.follows_into_backward():
            self.note_trouble(_NOT_FOLLOWED)
            return None
        rate = own if given is None or own == 0.0 else given
        self.was_given_zero = self.was_given_zero or own == 0.0
        if rate == 0.0:
            for watch in self.choices:
                watch.saw_zero_rate = True
        return rate

    def _sample(self, dropper: calls.Dropper, args: Args, kwargs: Kwargs) -> Any:
        rate = self._rate(dropper.p.read(args, kwargs), dropper.is_training(args, kwargs))
        if rate is None:
            return dropper.function(*args, **kwargs)
        args, kwargs = dropper.p.replace(args, kwargs, rate)
        if rate == 0.0:
            return dropper.function(*args, **kwargs)
        if dropper.training is not None:
            args, kwargs = dropper.training.replace(args, kwargs, True)
        if dropper is calls.MULTI_HEAD and not is_exporting():
            depth = count_modes()
            try:  # The call inside it needs a seed. After an interrupt, `with self` would pop too much.
                exchange((), [self])
                return dropper.serve(*args, **kwargs)
            finally:
                reset(depth, [])
        self._note_draw()
        if is_exporting() or not dropper.has_kernel(args, kwargs, self.choices[-1].seeds is not None):
            return self._leave_to_pytorch(dropper.function, args, kwargs)
        return dropper.serve(*args, **kwargs, seed=self._seed(dropper.data.read(args, kwargs)))

    def _draw_by_hand(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        self._note_draw()
        if self.choices[-1].p is not None:
            self.choices[-1].trouble = "it makes its mask by hand, and so kept its own rate"
        return self._leave_to_pytorch(function, args, kwargs)

    def _stream(self) -> SeedStream | None:
        stream = self.choices[-1].seeds
        if stream is not None and is_exporting():
            raise NotImplementedError("an exported program cannot follow mc_dropout's seed; leave seed= out")
        return stream

    def _seed(self, data: Tensor) -> Seed | None:
        stream = self._stream()
        if stream is None:
            return None
        if is_dynamo_compiling():
            from keepbit.torch._patching.sampling import traced

            return traced.next_seed(stream)
        seed = stream.next()
        if is_transformed():  # so that vmap's `randomness` decides
            return with_default_generator_at(seed, data.device, lambda: draw_seed(device=data.device))
        return seed

    def _leave_to_pytorch(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        stream = self._stream()
        if stream is None:
            return function(*args, **kwargs)
        call = torch.compiler.disable(_call_seeded) if is_dynamo_compiling() else _call_seeded
        return call(stream, function, args, kwargs)


def _call_seeded(stream: SeedStream, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    like = args[0].device if args and isinstance(args[0], Tensor) else torch.get_default_device()
    device = torch.device(kwargs.get("device") or like)
    return with_default_generator_at(stream.next(), device, lambda: function(*args, **kwargs))
