"""Philox4x32-10 and version 1 of the mask stream."""

import math
from fractions import Fraction

import numpy as np

LOW = 0xFFFFFFFF
STREAM_TAG = int.from_bytes(b"keep", "big")


def philox(counter, key):
    """Four 32-bit words for a counter of four and a key of two. The counter's words may be arrays."""
    c0, c1, c2, c3 = (np.asarray(word, np.uint64) for word in counter)
    k0, k1 = key
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & LOW, (first >> 32) ^ c3 ^ k1, first & LOW
        k0, k1 = (k0 + 0x9E3779B9) & LOW, (k1 + 0xBB67AE85) & LOW
    return c0, c1, c2, c3


def planes(words, seed):
    """The 64 planes of each of `words`, as (64, len(words))."""
    seed = int(seed) % 2**64
    calls = np.arange(16)[:, None]
    outputs = philox((words & LOW, words >> 32, calls, STREAM_TAG), (seed & LOW, seed >> 32))
    return np.stack(outputs, axis=1).reshape(64, len(words))


def uniform_at(index, seed):
    """The 64-bit number that element `index` compares with the threshold."""
    word, lane = divmod(index, 32)
    own = planes(np.array([word], np.uint64), seed)[:, 0].tolist()
    return sum((plane >> lane & 1) << (63 - i) for i, plane in enumerate(own))


def _keep_words(words, threshold, seed):
    # `u >= threshold` for 32 lanes at once, from the lowest bit up, so that each higher bit overrules.
    keep = np.full(len(words), LOW, np.uint64)
    for bit, plane in enumerate(planes(words, seed)[::-1]):
        keep = keep & plane if threshold >> bit & 1 else keep | plane
    return keep


def keep_at(indices, p, seed):
    """Whether the stream keeps each of `indices`."""
    indices = np.asarray(indices, np.uint64)
    if p in (0, 1) or indices.size == 0:
        return np.full(indices.shape, p == 0)
    threshold = math.floor(Fraction(float(p)) * 2**64)
    flat = indices.ravel()
    word = flat >> 5
    is_new = np.r_[True, word[1:] != word[:-1]]  # neighbours share their word
    words, word_of_index = word[is_new], is_new.cumsum() - 1
    batches = np.array_split(words, len(words) // 1024 + 1)  # small enough to stay in the cache
    keep = np.concatenate([_keep_words(batch, threshold, seed) for batch in batches])
    return (keep[word_of_index] >> (flat & 31) & 1).astype(bool).reshape(indices.shape)


def keep_mask(shape, p, *, seed, shared_axes=(), shard=None):
    """The mask as a bool array of `shape`, with the shared axes set to 1."""
    shared = {int(axis) % len(shape) for axis in np.atleast_1d(shared_axes)}
    whole, start = (shape, [0] * len(shape)) if shard is None else (shard.shape, shard.start)
    indices = np.zeros((), np.uint64)
    for axis, size in enumerate(shape):
        indices = np.expand_dims(indices, -1)
        if axis not in shared:
            indices = indices * whole[axis] + (np.arange(size, dtype=np.uint64) + int(start[axis]))
    return keep_at(indices, p, seed)


def pack(keep):
    """A bool mask as `BitMask.bits` holds it."""
    return np.packbits(keep, axis=None, bitorder="little")
