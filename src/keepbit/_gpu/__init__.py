"""The Triton back end: for each operator that it serves, the module that plans its launches."""

from keepbit._gpu.attention import launch as attention_launch
from keepbit._gpu.choice import launch as choice_launch
from keepbit._gpu.dropout import launch as dropout_launch
from keepbit._gpu.softmax import launch as softmax_launch

OPERATORS = {
    "attention": attention_launch,
    "choice": choice_launch,
    "dropout": dropout_launch,
    "softmax": softmax_launch,
}
