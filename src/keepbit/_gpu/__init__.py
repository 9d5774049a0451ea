"""The Triton back end. Its functions are those that the PyTorch front end asks of a back end."""

from keepbit._gpu.attention import attention, attention_backward
from keepbit._gpu.dropout import apply_mask, dropout, keep_mask
from keepbit._gpu.softmax import softmax
from keepbit._gpu.softmax_backward import softmax_backward

__all__ = [
    "apply_mask",
    "attention",
    "attention_backward",
    "dropout",
    "keep_mask",
    "softmax",
    "softmax_backward",
]
