"""The NumPy and PyTorch front ends behind one face: NumPy arrays in, NumPy arrays out.

Each operator returns its output and a function from `dy` to the gradients. NumPy gets those from its
backward functions, and PyTorch from autograd.
"""

import numpy as np
import torch
from torch.utils._pytree import tree_map

import keepbit
import keepbit.torch
from tests.cases.judges import DIFFERENTIABLE
from tests.cases.tensors import to_array, to_tensor, to_tensors


def _softmax_name(log):
    return "masked_log_softmax" if log else "masked_softmax"


class NumpyFrontEnd:
    module = keepbit
    own = staticmethod(lambda value: value)
    array = staticmethod(np.asarray)

    def call(self, name, **arguments):
        return getattr(keepbit, name)(**arguments)

    def dropout(self, **arguments):
        """Also returns the `BitMask`."""
        y, keep = keepbit.dropout(**arguments, return_mask=True)
        return y, keep, lambda dy: keepbit.dropout_backward(dy, keep, arguments["p"])

    def apply_mask(self, x, keep, p):
        return keepbit.apply_mask(x, keep, p), lambda dy: keepbit.dropout_backward(dy, keep, p)

    def softmax(self, log=False, **arguments):
        """Backward gives `(dx, dbias)`; NumPy has no `dbias`."""
        y = self.call(_softmax_name(log), **arguments)
        options = {name: arguments[name] for name in arguments.keys() & {"axis", "scale", "temperature"}}
        return y, lambda dy: (self.call(f"{_softmax_name(log)}_backward", dy=dy, y=y, **options), None)

    def attention(self, **arguments):
        """Backward gives `(dq, dk, dv)`, and then `dbias` and `dsinks` if there are such inputs.

        With `return_lse`, the output and its gradient are pairs.
        """

        def backward(dy):
            given = {name: value for name, value in arguments.items() if name != "return_lse"}
            dy, dlse = dy if isinstance(dy, tuple) else (dy, None)
            wanted = {f"return_d{name}": name in arguments for name in ("bias", "sinks")}
            return keepbit.attention_backward(dy, **given, dlse=dlse, **wanted)

        return keepbit.attention(**arguments), backward

    def masked_log_prob(self, **arguments):
        """Gives the entropy too."""
        return keepbit.masked_log_prob(**arguments, return_entropy=True), lambda dy: (
            keepbit.masked_log_prob_backward(dy[0], **arguments, dentropy=dy[1]),
        )

    def masked_entropy(self, **arguments):
        return keepbit.masked_entropy(**arguments), lambda dy: (
            keepbit.masked_entropy_backward(dy, **arguments),
        )

    def segment_softmax(self, x, **segments):
        y = keepbit.segment_softmax(x, **segments)
        return y, lambda dy: (keepbit.segment_softmax_backward(dy, y, **segments),)

    def graph_attention(self, **arguments):
        return keepbit.graph_attention(**arguments), lambda dy: keepbit.graph_attention_backward(
            dy, **arguments
        )


class TorchFrontEnd:
    module = keepbit.torch
    own = staticmethod(to_tensor)
    array = staticmethod(to_array)

    def call(self, name, **arguments):
        arguments = to_tensors(arguments)
        first = [arguments.pop("x")] if "x" in arguments else []
        return getattr(keepbit.torch, name)(*first, **arguments)

    def _differentiate(self, name, wanted, arguments):
        arguments = to_tensors(arguments)
        inputs = [arguments[name].requires_grad_() for name in wanted if name in arguments]
        result = self.call(name, **arguments)
        y, *rest = result if arguments.get("return_mask") else [result]

        def backward(dy):
            dy = tree_map(to_tensor, dy)
            return tuple(map(to_array, torch.autograd.grad(y, inputs, dy, retain_graph=True)))

        return tree_map(to_array, y), *rest, backward

    def dropout(self, **arguments):
        y, keep, backward = self._differentiate("dropout", ["x"], {**arguments, "return_mask": True})
        return y, keep, lambda dy: backward(dy)[0]

    def apply_mask(self, **arguments):
        y, backward = self._differentiate("apply_mask", ["x"], arguments)
        return y, lambda dy: backward(dy)[0]

    def softmax(self, log=False, **arguments):
        y, backward = self._differentiate(_softmax_name(log), ["x", "bias"], arguments)
        return y, lambda dy: (*backward(dy), None)[:2]

    def attention(self, **arguments):
        return self._differentiate("attention", DIFFERENTIABLE, arguments)

    def masked_log_prob(self, **arguments):
        return self._differentiate("masked_log_prob", ["x"], arguments | {"return_entropy": True})

    def masked_entropy(self, **arguments):
        return self._differentiate("masked_entropy", ["x"], arguments)

    def segment_softmax(self, **arguments):
        return self._differentiate("segment_softmax", ["x"], arguments)

    def graph_attention(self, **arguments):
        return self._differentiate("graph_attention", ["scores", "values"], arguments)


def saved_bytes(call):
    """How many bytes of storage autograd keeps for the backward of `call()`."""
    sizes = {}

    def record(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        call()
    return sum(sizes.values())
