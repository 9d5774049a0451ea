"""The seeds of a block that was given one. They come from a stream of its own, not the default generator."""

import random
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from keepbit.torch._arguments.seeds import signed_seed
from keepbit.torch._patching.interrupts import Undoing
from keepbit.torch._private.autograd import is_in_backward, may_run_again
from keepbit.torch._private.generator import set_initial_seed

_GENERATOR_LOCK = threading.RLock()
_STEP = 0x9E3779B97F4A7C15  # between tickets; so large that they meet no seed that a person would choose


class SeedStream:
    """Gives each dropout call the next seed, and a call that is run again the seed that it had.

    Every kind of checkpoint rewinds the default generator, whose state holds its initial seed too. No draw
    depends on that. So a call that may be run again takes it as a ticket and steps it, and the same ticket
    gets the same seed. The last block to close puts it back.
    """

    _by_token: ClassVar[weakref.WeakValueDictionary[int, "SeedStream"]] = weakref.WeakValueDictionary()
    _holders: ClassVar[set["SeedStream"]] = set()  # the open streams that have taken a ticket
    _initial_seeds: ClassVar[dict[int, int]] = {}  # by the tickets that stand in their place

    def __init__(self, seed: int) -> None:
        self._numbers = random.Random(seed % 2**64)
        self._by_ticket: dict[int, int] = {}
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
        with _GENERATOR_LOCK:
            if is_in_backward():
                if torch.initial_seed() not in self._by_ticket:
                    raise RuntimeError(
                        "a dropout of mc_dropout(seed=) ran in backward, where it cannot repeat its mask; a "
                        "checkpoint must run both passes inside the block, and preserve the random state"
                    )
                return self._by_ticket[self._take_ticket()]
            seed = signed_seed(self._numbers.getrandbits(64))
            if not (may_be_replayed or may_run_again()):
                return seed
            self._holders.add(self)
            if (ticket := self._take_ticket()) in self._by_ticket:
                warnings.warn(
                    "mc_dropout(seed=) repeats a mask: the default generator was rewound, and under a "
                    "checkpoint or saved-tensor hooks that means a replay; do not seed it in the block",
                    stacklevel=1,
                )
            return self._by_ticket.setdefault(ticket, seed)

    def _take_ticket(self) -> int:
        ticket = torch.initial_seed()
        following = (ticket + _STEP) % 2**64
        self._initial_seeds[following] = self._initial_seeds.get(ticket, ticket)
        set_initial_seed(following)
        return ticket

    def restorer(self) -> Callable[[], None]:
        """Takes back the seeds that are given out later."""
        state, tickets = self._numbers.getstate(), dict(self._by_ticket)

        def restore() -> None:
            self._numbers.setstate(state)
            self._by_ticket = tickets

        return restore

    def close(self) -> None:
        with _GENERATOR_LOCK:
            self._holders.discard(self)
            if not self._holders:
                if torch.initial_seed() in self._initial_seeds:
                    set_initial_seed(self._initial_seeds[torch.initial_seed()])
                self._initial_seeds.clear()


def with_default_generator_at(seed: int, device: torch.device, draw: Callable[[], Any]) -> Any:
    """For the masks that PyTorch draws. Afterwards the generator is as it was."""
    on_host = device.type in ("cpu", "meta")
    owner, where = (torch, ()) if on_host else (torch.get_device_module(device.type), (device,))
    with _GENERATOR_LOCK:
        before = owner.get_rng_state(*where)
        with Undoing(lambda: owner.set_rng_state(before, *where)):
            owner.set_rng_state(
                torch.Generator("cpu" if on_host else device).manual_seed(seed).get_state(), *where
            )
            return draw()
