"""The runner. It needs no Python while it runs."""

from keepbit._cpu.schedule import CACHE_LINE, FLOAT_MODE_BYTES, AnyPlan
from keepbit._cpu.simd.bridge import routine
from keepbit._cpu.simd.lanes import minimum
from keepbit._cpu.simd.memory import address, field, on_stack, record_at, record_on_stack
from keepbit._cpu.simd.system import atomic_add, atomic_load, atomic_replace, atomic_swap, call_c, pause
from keepbit._cpu.simd.values import U8, Pointer
from keepbit._cpu.threads.records import (
    BUSY,
    FINISHED,
    HELPER_BYTES,
    IDLE,
    MAX_THREADS,
    Helper,
    Job,
    OpenMP,
    Scratch,
    Team,
)

_STACK_BYTES = 4096  # a small call's scratch needs no malloc
_SPINS = 4000  # about 0.1 ms: calls that follow one another find the helpers awake


@routine
def _take_chunks(job: Job) -> None:
    scratch = record_on_stack(Scratch)
    scratch.own = atomic_add(field(job, "next_scratch"), job.own_bytes)
    scratch.shared = job.shared
    chunk = atomic_add(field(job, "next_chunk"), 1)
    while chunk < job.end_chunk:
        # A kernel that knows its next chunk can prefetch it. The last chunks go to whoever is free.
        claimed = atomic_add(field(job, "next_chunk"), 1) if chunk < job.end_of_claims else -1
        scratch.next_chunk = claimed if claimed < job.end_chunk else -1
        call_c(job.kernel, job.plan, job.call, chunk, scratch)
        chunk = claimed if claimed >= 0 else atomic_add(field(job, "next_chunk"), 1)


@routine
def work(job: Job) -> None:
    """One thread's share of a pass, under the caller's rounding and flushing."""
    own_mode = on_stack(U8, FLOAT_MODE_BYTES)
    call_c("fegetenv", own_mode)
    call_c("fesetenv", job.float_mode)
    _take_chunks(job)
    call_c("fesetenv", own_mode)


@routine
def serve(helper: Helper) -> None:
    """A helper's whole life."""
    mailbox, spins = field(helper, "mailbox"), 0
    while spins >= 0:
        letter = atomic_load(mailbox)
        if letter > FINISHED and atomic_replace(mailbox, letter, BUSY):
            call_c(record_at(Job, letter).work, letter)
            atomic_swap(mailbox, FINISHED)
            call_c("PyThread_release_lock", helper.done)
            spins = 0
        elif spins < _SPINS:
            pause()
            spins += 1
        else:
            # Whoever clears `asleep` owes a release, unless this thread clears it itself.
            atomic_swap(field(helper, "asleep"), 1)
            if atomic_load(mailbox) <= FINISHED or atomic_swap(field(helper, "asleep"), 0) == 0:
                call_c("PyThread_acquire_lock", helper.wake, 1)
            spins = 0


@routine
def _dismiss(helper: Helper, job: Job) -> None:
    mailbox = field(helper, "mailbox")
    if not atomic_replace(mailbox, address(job), IDLE):
        spins = 0
        while spins < _SPINS and atomic_load(mailbox) != FINISHED:
            pause()
            spins += 1
        call_c("PyThread_acquire_lock", helper.done, 1)
        atomic_swap(mailbox, IDLE)


@routine
def _share_with_pool(job: Job, pool: int, helpers: int, invited: Pointer) -> None:
    """Helpers that serve another caller are passed over."""
    for number in range(helpers):
        helper = record_at(Helper, pool + number * HELPER_BYTES)
        invited[number] = 0
        if atomic_replace(field(helper, "mailbox"), IDLE, address(job)):
            invited[number] = 1
            if atomic_swap(field(helper, "asleep"), 0) != 0:
                call_c("PyThread_release_lock", helper.wake)
    _take_chunks(job)
    for number in range(helpers):
        if invited[number] != 0:
            _dismiss(record_at(Helper, pool + number * HELPER_BYTES), job)


@routine
def _share_with_openmp(job: Job, openmp: OpenMP, threads: int) -> None:
    if openmp.gomp_parallel != 0:
        call_c(openmp.gomp_parallel, job.work, job, threads, 0)
    else:
        call_c(openmp.vcomp_set_threads, threads)
        call_c(openmp.vcomp_fork, 1, 1, job.work, job)  # in parallel, with one argument


@routine
def run(kernel: int, plan: AnyPlan, call: int, team: Team) -> int:
    """Run every pass of `plan`. Return 0, or the bytes of scratch that could not be had."""
    schedule, team_size = plan.schedule, team.threads
    threads = minimum(team_size, schedule.pass_ends[schedule.passes - 1])
    # An OpenMP team keeps its full size, because shrinking it ends threads that PyTorch needs again.
    if team.openmp != 0 and threads > 1:
        threads = team_size
    size = schedule.shared_bytes + threads * schedule.own_bytes + CACHE_LINE
    memory = address(on_stack(U8, _STACK_BYTES)) if size <= _STACK_BYTES else call_c("malloc", size)
    if memory == 0:
        return size
    job = record_on_stack(Job)
    job.work, job.kernel, job.plan, job.call = team.work, kernel, address(plan), call
    job.shared, job.own_bytes = (memory + CACHE_LINE - 1) & -CACHE_LINE, schedule.own_bytes
    job.float_mode, job.end_chunk = address(on_stack(U8, FLOAT_MODE_BYTES)), 0
    for number in range(schedule.passes):
        job.next_chunk, job.end_chunk = job.end_chunk, schedule.pass_ends[number]
        job.next_scratch = job.shared + schedule.shared_bytes
        helpers = minimum(threads, job.end_chunk - job.next_chunk) - 1
        job.end_of_claims = job.end_chunk - 4 * helpers
        if helpers == 0:
            _take_chunks(job)
        elif helpers > 0:
            call_c("fegetenv", job.float_mode)
            if team.openmp != 0:
                _share_with_openmp(job, record_at(OpenMP, team.openmp), threads)
            else:
                _share_with_pool(job, team.pool, helpers, on_stack(U8, MAX_THREADS))
    if size > _STACK_BYTES:
        call_c("free", memory)
    return 0
