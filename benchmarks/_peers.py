"""Each peer in its fastest usual form, as a call that has finished when it returns."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from .harness.timing import Race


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


def _onnx_call(
    node: onnx.NodeProto,
    inputs: dict[str, torch.Tensor],
    outputs: dict[str, torch.Tensor],
    *constants: object,
) -> Callable[[], torch.Tensor]:
    """One node in ONNX Runtime, with its arrays bound so that nothing is copied."""
    arrays = {name: x.detach().numpy() for name, x in (inputs | outputs).items()}
    described = {
        name: helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    }
    graph = helper.make_graph(
        [node], node.op_type, [*map(described.get, inputs)], [*map(described.get, outputs)], constants
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The optimiser may strip a Dropout node, and has nothing to gain on one operator.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, x in arrays.items():
        bind = binding.bind_ortvalue_input if name in inputs else binding.bind_ortvalue_output
        bind(name, onnxruntime.OrtValue.ortvalue_from_numpy(x))
    result = outputs[node.output[0]]

    def call() -> torch.Tensor:
        session.run_with_iobinding(binding)
        return result

    return call


def onnx_operator(operator: str, x: torch.Tensor, *constants: np.generic) -> Callable[[], torch.Tensor]:
    """A standard operator whose result has its input's shape."""
    named = [numpy_helper.from_array(np.array(value), f"constant{i}") for i, value in enumerate(constants)]
    node = helper.make_node(operator, ["x", *(constant.name for constant in named)], ["y"])
    return _onnx_call(node, {"x": x}, {"y": torch.empty(x.shape)}, *named)


def onnx_attentions(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> dict[str, Callable[[], torch.Tensor]]:
    """ONNX Runtime's fused attentions that take this mask, on inputs of shape (B, H, L, D).

    Each gets its inputs in the layout that it likes best, arranged beforehand. The standard `Attention`
    gives a result of that shape, and the others one of (B, L, H * D).
    """
    batch, heads, length, _ = q.shape
    by_token = {
        name: x.transpose(1, 2).flatten(2).contiguous() for name, x in zip("qkv", (q, k, v), strict=True)
    }

    def fused(operator: str, inputs: dict, caches: dict, **attributes: int) -> Callable[[], torch.Tensor]:
        outputs = {"y": torch.empty_like(by_token["q"])} | caches
        names = [*"qkv", "", "", "last", "length"] if caches else [*"qkv"]
        node = helper.make_node(
            operator, names, outputs, domain="com.microsoft", num_heads=heads, **attributes
        )
        return _onnx_call(node, inputs, outputs)

    by_head = {name: x.contiguous() for name, x in zip("qkv", (q, k, v), strict=True)}
    standard = helper.make_node("Attention", [*"qkv"], ["y"], is_causal=int(causal))
    peers = {
        "Attention": _onnx_call(standard, by_head, {"y": torch.empty(q.shape)}),
        "MultiHeadAttention": fused(
            "MultiHeadAttention", by_head | {"q": by_token["q"]}, {}, unidirectional=int(causal)
        ),
    }
    if causal:
        sizes = {"last": torch.full((batch,), length - 1).int(), "length": torch.tensor(length).int()}
        caches = {name: torch.empty(q.shape) for name in ("cached_k", "cached_v")}
        peers["GroupQueryAttention"] = fused(
            "GroupQueryAttention", by_token | sizes, caches, kv_num_heads=heads
        )
    return peers


class Products:
    """Large matrix products in PyTorch and NumPy. The fastest is the most that attention could reach."""

    def __init__(self) -> None:
        self.contenders: dict[str, Callable[[], object]] = {}
        self._flops: dict[str, int] = {}
        for batch, side in (8, 512), (1, 1024):
            x, out = torch.randn(batch, side, side), torch.empty(batch, side, side)
            for library, arrays in (
                (torch, (x, x.clone(), out)),
                (np, (x.numpy(), x.numpy().copy(), out.numpy())),
            ):
                name = f"{library.__name__} product of {side}"
                self.contenders[name] = partial(library.matmul, *arrays[:2], out=arrays[2])
                self._flops[name] = 2 * batch * side**3

    def share(self, result: Race, name: str, flops: float) -> float:
        """The rate of the contender `name`, as a percentage of the fastest product's in the same race."""
        return min(100 * flops / own * result.ratio(product, name) for product, own in self._flops.items())


def backward_of(y: torch.Tensor, x: torch.Tensor, dy: torch.Tensor) -> Callable[[], torch.Tensor]:
    """The backward pass alone, through autograd's engine."""
    return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]


def as_tensor(result: torch.Tensor | jax.Array) -> torch.Tensor:
    """Any contender's result, for checking."""
    return result.to_dense() if isinstance(result, torch.Tensor) else torch.tensor(np.asarray(result))
