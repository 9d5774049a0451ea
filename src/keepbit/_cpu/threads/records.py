"""What the runner shares with Python, with its threads and with the kernels."""

from typing import NamedTuple

MAX_THREADS = 1024
HELPER_BYTES = 128  # so that two helpers never spin on one cache line

# A helper's mailbox holds 0 (not started), IDLE, the address of a job, BUSY or FINISHED.
IDLE, BUSY, FINISHED = 1, 2, 3


class Team(NamedTuple):
    """The threads that a front end brings."""

    threads: int
    work: int  # the address of the routine `work`
    openmp: int  # the address of an OpenMP record, or 0 for the pool
    pool: int  # the address of the first Helper


class OpenMP(NamedTuple):
    """The addresses of a framework's OpenMP functions: GCC's one, or else Microsoft's two."""

    gomp_parallel: int
    vcomp_fork: int
    vcomp_set_threads: int  # for the next fork only


class Helper(NamedTuple):
    """A thread of the pool. All zeros means that it was never started."""

    mailbox: int
    asleep: int
    wake: int  # two of Python's plain locks, which need no interpreter and exist on every system
    done: int


class Job(NamedTuple):
    """One pass of a call."""

    work: int
    kernel: int
    plan: int
    call: int
    next_chunk: int
    end_chunk: int
    end_of_claims: int  # from this chunk on, no thread claims its next one early
    next_scratch: int
    own_bytes: int
    shared: int
    float_mode: int


class Scratch(NamedTuple):
    """A kernel's last argument. Both addresses start a cache line."""

    own: int
    shared: int
    next_chunk: int  # that this thread will take in this pass, or -1 if that is still open
