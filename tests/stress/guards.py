"""Arrays beside pages that cannot be touched, so that a stray read or write ends the process."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

PAGE = mmap.PAGESIZE
ROOM = 2**28  # only the pages in use take memory
PROT_NONE = 0
STEPS = (1, 1, 1, 2, -1, -3)
# glibc checks each block's end when it is freed, and fills new blocks with noise.
CHECKED_HEAP = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3", "MALLOC_PERTURB_": "165"}

_libc = ctypes.CDLL(None, use_errno=True)


def _guarded_room():
    """`ROOM` bytes between two guard pages."""
    whole = np.frombuffer(mmap.mmap(-1, ROOM + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + ROOM):
        if _libc.mprotect(ctypes.c_void_p(whole.ctypes.data + offset), ctypes.c_size_t(PAGE), PROT_NONE):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return whole[PAGE:-PAGE]


class Arena:
    """Gives each array a room of its own, flush with the guard before it or the one after, by chance."""

    def __init__(self, random, steps=STEPS):
        self._steps = steps
        self._random, self._rooms, self._used = random, [], 0

    def clear(self):
        self._used = 0

    def empty(self, shape, dtype, order=None, steps=None):
        """`order` lists the axes from the outermost in memory, and `steps` spreads or reverses each."""
        shape, dtype = (shape,) if isinstance(shape, int) else tuple(shape), np.dtype(dtype)
        steps = steps or [1] * len(shape)
        strides, stride = [0] * len(shape), dtype.itemsize
        for axis in reversed(order or range(len(shape))):
            strides[axis] = stride * steps[axis]
            stride *= max(shape[axis], 1) * abs(steps[axis])
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        below, span = -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + dtype.itemsize
        if 0 in shape:
            below = span = 0
        if self._used == len(self._rooms):
            self._rooms.append(_guarded_room())
        room = self._rooms[self._used]
        self._used += 1
        return np.ndarray(shape, dtype, room, self._random.choice((0, ROOM - span)) + below, strides)

    def strided(self, shape, dtype):
        """Row-major half of the time, and otherwise with the axes in any order, spread or reversed."""
        random, rank = self._random, len(shape)
        if random.random() < 0.5:
            return self.empty(shape, dtype)
        spread = [1] * rank
        for axis in random.sample(range(rank), min(rank, 2)):
            spread[axis] = random.choice(self._steps)
        return self.empty(shape, dtype, random.sample(range(rank), rank), spread)

    def holding(self, values):
        array = self.strided(values.shape, values.dtype)
        array[...] = values
        return array

    def _laid_out(self, shape, dtype, buffer, offset, strides):
        return self.empty(shape, dtype, sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])))

    def _empty_like(self, model, order):
        if order == "K":
            return self._laid_out(model.shape, model.dtype, None, 0, model.strides)
        return self.empty(model.shape, model.dtype)

    @contextlib.contextmanager
    def guarding_results(self):
        """Put what the NumPy front end allocates itself in the arena too: results, bits and statistics."""
        with contextlib.ExitStack() as stack:
            for module, own in (
                ("arrays", {"empty_like": self._empty_like}),
                ("launch", {"ndarray": self._laid_out}),
            ):
                numpy = type(np)("numpy")
                vars(numpy).update(vars(np), **own)
                stack.enter_context(mock.patch(f"keepbit._numpy.{module}.np", numpy))
            yield
