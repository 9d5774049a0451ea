"""Each operator once in plain, differentiable operators, for what no kernel serves.

That is second derivatives, forward mode, ONNX export, and JAX off the CPU. Arguments are already
checked, and masks are in their aligned shape. A hidden or dropped value is selected away before any
nonlinear step and never multiplied by 0, so a NaN in it reaches neither a result nor a derivative.
"""

from keepbit._formulas.attention import attention, attention_backward
from keepbit._formulas.dropout import apply_mask, dropout_add
from keepbit._formulas.namespace import Namespace
from keepbit._formulas.softmax import softmax, softmax_backward, softmax_tangent

__all__ = [
    "Namespace",
    "apply_mask",
    "attention",
    "attention_backward",
    "dropout_add",
    "softmax",
    "softmax_backward",
    "softmax_tangent",
]
