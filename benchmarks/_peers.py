"""Each peer in its fastest usual form, as a call that has finished when it returns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper


def compiled(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Callable[[], torch.Tensor]:
    """`function(*inputs)`, compiled by Inductor for exactly these shapes."""
    torch.compiler.reset()  # Earlier rows would count toward the limit on recompiling.
    optimized = torch.compile(function, fullgraph=True, dynamic=False)
    return lambda: optimized(*inputs)


def jitted(function: Callable[..., jax.Array], *inputs: torch.Tensor | jax.Array) -> Callable[[], jax.Array]:
    """`function(*inputs)`, compiled by XLA, on inputs that JAX already holds."""
    optimized = jax.jit(function)
    arrays = [jnp.array(x.detach().numpy()) if isinstance(x, torch.Tensor) else x for x in inputs]
    return lambda: optimized(*arrays).block_until_ready()


def onnx_operator(operator: str, x: torch.Tensor, *constants: np.generic) -> Callable[[], torch.Tensor]:
    """One float32 operator in ONNX Runtime, with its input and output bound so that nothing is copied."""
    named = [numpy_helper.from_array(np.array(value), f"constant{i}") for i, value in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *(constant.name for constant in named)], ["y"])],
        operator,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, x.shape)],
        named,
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The optimiser may strip a Dropout node, and has nothing to gain on one operator.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    y = torch.empty(x.shape)
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x.detach().numpy()))
    binding.bind_output("y", "cpu", 0, np.float32, tuple(y.shape), y.data_ptr())

    def call() -> torch.Tensor:
        session.run_with_iobinding(binding)
        return y

    return call


def backward_of(y: torch.Tensor, x: torch.Tensor, dy: torch.Tensor) -> Callable[[], torch.Tensor]:
    """The backward pass alone, through autograd's engine."""
    return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]


def as_tensor(result: torch.Tensor | jax.Array) -> torch.Tensor:
    """Any contender's result, for checking."""
    return result.to_dense() if isinstance(result, torch.Tensor) else torch.tensor(np.asarray(result))
