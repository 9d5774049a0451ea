"""Random arguments in guarded memory."""

import math

import numpy as np

from keepbit import BitMask, Shard

# The kernels work in bytes and words of bits, in vectors, and in blocks: all powers of two, or 3 times one.
EDGES = [
    edge + offset for edge in (8, 16, 32, 48, 64, 96, 128, 256, 512, 1024, 4096) for offset in (-1, 0, 1)
]
SMALL = [1, 1, 2, 2, 3, 4, 5, 6, 7]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


class Draws:
    def __init__(self, random, arena, floats):
        self.random, self.arena, self.floats = random, arena, floats
        self.pick = random.choice
        self._noise = np.random.default_rng(0).standard_normal(2**20, np.float32)

    def chance(self, p):
        return self.random.random() < p

    def size(self, limit):
        if self.chance(0.01):
            return 0
        sizes = self.pick((SMALL, EDGES, range(1, 300)))
        return self.pick([size for size in sizes if size <= limit] or [1])

    def shape(self, rank):
        """Now and then it is large enough to be shared among threads."""
        room, sizes = 400_000 if self.chance(0.01) else 6000, []
        for _ in range(rank):
            sizes.append(room if room > 6000 and len(sizes) == rank - 1 else self.size(room))
            room //= max(sizes[-1], 1)
        return tuple(self.random.sample(sizes, rank))

    def squeezed(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(1 if self.chance(0.35) else size for size in shape)

    def noise(self, shape):
        count = math.prod(shape)
        start = self.random.randrange(max(len(self._noise) - count, 1))
        return np.resize(self._noise[start : start + count], shape)

    def data(self, shape, dtype=None, size=1):
        stored = self.squeezed(shape) if self.chance(0.08) else shape
        array = self.arena.holding(np.asarray(self.noise(stored) * size, dtype or self.pick(self.floats)))
        return array if stored == shape else np.broadcast_to(array, shape)

    def addend(self, shape):
        return self.data(self.squeezed(shape)[self.pick((0, self.random.randint(0, len(shape)))) :])

    def out(self, x):
        return self.pick((None, self.arena.strided(x.shape, x.dtype), x if x.flags.writeable else None))

    def bitmask(self, keep):
        bits = np.packbits(keep, axis=None, bitorder="little")
        guarded = self.arena.empty(bits.shape, np.uint8)
        guarded[...] = bits
        return BitMask(guarded, keep.shape)

    def p(self):
        return self.pick((0.0, 0.1, 0.1, 0.5, 0.9, 1.0, 2.0**-40, self.random.random()))

    def stream(self, shape, free_axes):
        """`seed`, `shared_axes` and `shard`. Only the first `free_axes` axes are shared or cut."""
        options = {"seed": self.random.getrandbits(64)}
        if self.chance(0.3):
            options["shared_axes"] = tuple(axis for axis in range(free_axes) if self.chance(0.4))
        if self.chance(0.3):
            margins = [self.pick((0, 1, 31, 33)) if axis < free_axes else 0 for axis in range(len(shape))]
            if free_axes and self.chance(0.3):
                margins[0] = 2**20
            whole = [size + margin for size, margin in zip(shape, margins, strict=True)]
            options["shard"] = Shard(whole, [self.random.randint(0, margin) for margin in margins])
        return options

    def masks(self, shape, axis):
        """`where`, `lengths`, `starts`, `bias`, `causal` and `window`."""
        options, keys = {}, shape[axis]
        if self.chance(0.4):
            shown = self.noise(self.squeezed(shape)) > self.pick((-1, 0, 2))
            options["where"] = self.arena.holding(np.asarray(shown, self.pick(["bool"] * 7 + INTEGERS)))
            if self.chance(0.3):
                options["where"] = self.bitmask(np.asarray(shown))
        for name in (name for name in ("lengths", "starts") if self.chance(0.3)):
            rows = self.squeezed((*shape[:axis], *shape[axis + 1 :])[: self.random.randrange(len(shape))])
            # Some are negative, some too long, and some wrap round in their type.
            lengths = np.asarray((self.noise(rows) + 1) * keys / 2, np.int64)
            options[name] = self.arena.holding(lengths.astype(self.pick(INTEGERS)))
        if self.chance(0.3):
            options["bias"] = self.addend(shape)
        if axis == len(shape) - 1 > 0 and self.chance(0.4):
            options["causal"] = self.pick(("upper_left", "lower_right"))
            sides = (None, 0, 1, 17, 64, 2**40)
            if self.chance(0.5):
                options["window"] = self.pick(sides), self.pick(sides)
        return options
