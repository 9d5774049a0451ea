"""The seeds of a block that was given one. They come from a stream of its own, not the default generator."""

import random
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

from keepbit.torch._internals import is_in_backward, may_run_again
from keepbit.torch._seeds import draw_on_host, signed_seed

_GENERATOR_LOCK = threading.RLock()


class SeedStream:
    """Gives each dropout call the next seed, and a call that is run again the seed that it had.

    Every kind of checkpoint rewinds the default generator. So a call that may be run again draws a ticket
    from that generator, and the same ticket gets the same seed. `close` gives those draws back.
    """

    _by_token: ClassVar[weakref.WeakValueDictionary[int, "SeedStream"]] = weakref.WeakValueDictionary()

    def __init__(self, seed: int) -> None:
        self.numbers = random.Random(seed % 2**64)
        self._by_ticket: dict[int, int] = {}
        self._before_tickets = self._after_tickets = torch.empty(0, dtype=torch.uint8, device="cpu")
        with torch.inference_mode(False):
            self.token = torch.tensor(id(self), device="cpu")  # stands for the stream in a compiled graph
        self._by_token[id(self)] = self

    @classmethod
    def of(cls, token: Tensor) -> "SeedStream":
        if int(token) not in cls._by_token:
            raise RuntimeError(
                "backward needs the seeds of an mc_dropout block that has ended; call it inside"
            )
        return cls._by_token[int(token)]

    def next(self, may_be_replayed: bool = False) -> int:
        if is_in_backward():
            return self._replayed(draw_on_host())
        with _GENERATOR_LOCK:
            seed = signed_seed(self.numbers.getrandbits(64))
            if not (may_be_replayed or may_run_again()):
                return seed
            if not self._drew_last():
                self._before_tickets = torch.get_rng_state()
            ticket = draw_on_host()
            self._after_tickets = torch.get_rng_state()
            if ticket in self._by_ticket:
                warnings.warn(
                    "mc_dropout(seed=) repeats a mask: the default generator was rewound, and under a "
                    "checkpoint or saved-tensor hooks that means a replay; do not seed it in the block",
                    stacklevel=1,
                )
            return self._by_ticket.setdefault(ticket, seed)

    def close(self) -> None:
        with _GENERATOR_LOCK:
            if self._drew_last():  # or else it would repeat the numbers that other code has drawn since
                torch.set_rng_state(self._before_tickets)

    def _drew_last(self) -> bool:
        return bool(self._by_ticket) and torch.equal(torch.get_rng_state(), self._after_tickets)

    def _replayed(self, ticket: int) -> int:
        if ticket not in self._by_ticket:
            raise RuntimeError(
                "a dropout of mc_dropout(seed=) ran in backward, where it cannot repeat its mask; a "
                "checkpoint must run both passes inside the block, and preserve the random state"
            )
        return self._by_ticket[ticket]


@contextmanager
def default_generator_at(seed: int, device: torch.device) -> Iterator[None]:
    """For the masks that PyTorch draws. Afterwards the generator is as it was."""
    on_host = device.type in ("cpu", "meta")
    state = torch.Generator("cpu" if on_host else device).manual_seed(seed).get_state()
    kind = "cpu" if on_host else device.type
    with _GENERATOR_LOCK, torch.random.fork_rng([] if on_host else [device], device_type=kind):
        if on_host:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(kind).set_rng_state(state, device)
        yield
