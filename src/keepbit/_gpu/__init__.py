"""The Triton back end: for each operator that it serves, the module that launches its kernels."""

from keepbit._gpu.dropout import launch as dropout_launch
from keepbit._gpu.softmax import launch as softmax_launch

OPERATORS = {"dropout": dropout_launch, "softmax": softmax_launch}
