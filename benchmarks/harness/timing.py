"""Times several contenders in turns, so that a machine's drift reaches all of them alike."""

import gc
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

Contender = Callable[[], object]

SAMPLE_SECONDS = 0.001  # Shorter calls are timed in batches.
WARM_UP_SECONDS = 0.005
TURN_SECONDS = 0.015
LONG_CALL_SECONDS = 0.1  # Waking a pool and filling the caches are lost in a call this long.
IDLE_SECONDS = 0.01  # A scheduler tick at least: a running thread's CPU time is booked no more often.
IDLE_ATTEMPTS = 200
RACE_SECONDS, FEWEST_ROUNDS = 20, 3  # A race of long steps ends early, so that a suite takes minutes.


@dataclass(frozen=True)
class Race:
    """Each contender's seconds a call, round by round."""

    rounds: Mapping[str, list[float]]

    def seconds(self, name: str) -> float:
        return median(self.rounds[name])

    def ratio(self, name: str, other: str) -> float:
        """The median over the rounds of `name`'s time divided by `other`'s in the same round."""
        return median(a / b for a, b in zip(self.rounds[name], self.rounds[other], strict=True))


def race(
    contenders: Mapping[str, Contender], *, rounds: int = 9, synchronize: Callable[[], object] = lambda: None
) -> Race:
    """Gives each contender one turn a round, after two untimed calls in which it may compile.

    A contender must have finished when it returns (JAX: `block_until_ready`), or else by the time that
    `synchronize` does (`torch.cuda.synchronize`).
    """

    def sample(name: str, calls: int) -> float:
        contender = contenders[name]
        start = time.perf_counter()
        for _ in range(calls):
            contender()
        synchronize()
        return (time.perf_counter() - start) / calls

    def repeat(name: str, seconds: float) -> float:
        deadline = time.perf_counter() + seconds
        samples: list[float] = []
        while not samples or time.perf_counter() < deadline:
            samples.append(sample(name, math.ceil(SAMPLE_SECONDS / latest[name])))
            latest[name] = samples[-1]
        return median(samples)

    names = list(contenders)
    latest = {name: min(sample(name, 1), sample(name, 1)) for name in names}
    results: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + RACE_SECONDS
    gc.disable()
    try:
        for round_ in range(rounds):
            if round_ >= FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            # Reversing the order keeps anyone from always following the same rival.
            for name in reversed(names) if round_ % 2 else names:
                wait_until_idle()
                if latest[name] < LONG_CALL_SECONDS:
                    repeat(name, WARM_UP_SECONDS)
                results[name].append(repeat(name, TURN_SECONDS))
    finally:
        gc.enable()
    return Race(results)


def wait_until_idle() -> None:
    """Sleeps until this process's thread pools have stopped spinning.

    OpenMP, ONNX Runtime and XLA all spin for a while after their work, on the cores that the next
    contender needs. Turning that off would slow their own calls, so it is waited out instead.
    """
    for _ in range(IDLE_ATTEMPTS):
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - before < 0.05 * IDLE_SECONDS:
            return
    raise RuntimeError("a thread of this process never stops working; is OMP_WAIT_POLICY=ACTIVE set?")
