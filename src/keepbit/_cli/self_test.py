"""Small calls whose answers are known."""

from collections.abc import Callable

import numpy as np

from keepbit._contract.shard import Shard
from keepbit._numpy.attention import attention
from keepbit._numpy.dropout import dropout, keep_mask
from keepbit._numpy.softmax import masked_softmax

# A seed, p and first index, and the stream's next 64 bits.
KNOWN_MASKS = [
    (0, 0.5, 0, "d5 d2 87 d1 e6 cc 83 93"),
    (42, 0.1, 0, "ff ef bd fe f7 ff ff ff"),
    (42, 0.9, 0, "0c 40 00 04 00 00 00 a0"),
    (2**64 - 1, 0.3, 0, "46 6d bf fa e7 f2 84 fd"),
    (42, 0.1, 2**37 - 32, "ff f3 9f ff 7f ff f5 7f"),
]
LOGITS = np.log(np.array([[1, 3, 5], [1, 3, 5]], np.float32))
WHERE = np.array([[True, True, False], [False, False, False]])
WEIGHTS = np.array([[0.25, 0.75, 0], [0, 0, 0]])


def _mask_stream() -> bool:
    return all(
        keep_mask(64, p, seed=seed, shard=Shard(first + 64, first)).bits.tobytes().hex(" ") == answer
        for seed, p, first, answer in KNOWN_MASKS
    )


def _dropout() -> bool:
    seed, p, _, answer = KNOWN_MASKS[0]
    keep = np.unpackbits(np.frombuffer(bytes.fromhex(answer), np.uint8), bitorder="little")
    x = np.arange(1, 65, dtype=np.float32)
    return np.array_equal(dropout(x, p, seed=seed), keep * x / (1 - p))


def _softmax() -> bool:
    return np.allclose(masked_softmax(LOGITS, WHERE), WEIGHTS, rtol=1e-6, atol=0)


def _attention() -> bool:
    identity = np.eye(3, dtype=np.float32)  # as keys it makes the scores `q`, and as values shows the weights
    return np.allclose(attention(LOGITS, identity, identity, WHERE, scale=1.0), WEIGHTS, rtol=1e-6, atol=0)


CHECKS: dict[str, Callable[[], bool]] = {
    "mask stream": _mask_stream,
    "dropout": _dropout,
    "softmax": _softmax,
    "attention": _attention,
}
