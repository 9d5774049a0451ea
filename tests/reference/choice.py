"""Log-probability, entropy and sampling, from the reference softmax in extended precision."""

import numpy as np

from tests.reference.stream import planes


@np.errstate(all="ignore")
def distribution(x, where=None, temperature=1.0):
    """`p` and `log_p`, which is -inf where hidden."""
    x = x.astype(np.float64).astype(np.longdouble)
    visible = (x != -np.inf) & (
        True if where is None else np.asarray(getattr(where, "to_bool", lambda: where)()) != 0
    )
    logits = np.where(visible, x, -np.inf)
    shifted = (logits - logits.max(-1, keepdims=True, initial=-np.inf)) / temperature
    log_sum = np.log(np.where(visible, np.exp(shifted), 0).sum(-1, keepdims=True))
    log_p = np.where(visible, shifted - log_sum, -np.inf)
    return np.exp(log_p), log_p


@np.errstate(all="ignore")
def entropy(p, log_p):
    return -np.where(p == 0, 0, p * log_p).sum(-1)


def log_prob(log_p, index):
    padded = np.concatenate([log_p, np.zeros((*log_p.shape[:-1], 1))], -1)
    return np.take_along_axis(padded, np.maximum(index.astype(np.int64), -1)[..., None], -1)[..., 0]


@np.errstate(all="ignore")
def gradient(p, log_p, index, dlog_prob, dentropy, temperature=1.0):
    counts = (index >= 0) & (log_prob(log_p, index) != -np.inf)
    of_index = np.arange(p.shape[-1]) == index[..., None]
    dx = np.where(counts[..., None], dlog_prob[..., None] * (of_index - p), 0)
    slope = np.where(p == 0, 0, -p * (log_p + entropy(p, log_p)[..., None]))
    dx = dx + np.where(dentropy[..., None] == 0, 0, dentropy[..., None] * slope)
    return np.where(log_p == -np.inf, 0, dx / temperature)


def uniform(rows, seed):
    """Each row's stream number, as a fraction."""
    count = int(np.prod(rows))
    bits = (
        planes(np.arange(count // 32 + 1, dtype=np.uint64), seed)[..., None] >> np.arange(32, dtype=np.uint64)
        & 1
    )
    return np.tensordot(0.5 ** np.arange(1, 65), bits, 1).reshape(-1)[:count].reshape(rows)
