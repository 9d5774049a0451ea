"""Each CPU kernel as a function of JAX arrays. Plans are made here, when a program is lowered."""

from typing import Any

import jax

from keepbit._contract.arrays import Shape
from keepbit._contract.attention import AttentionOptions
from keepbit._contract.bitmask import packed_size
from keepbit._contract.dropout import MaskBox
from keepbit._contract.softmax import Band, SoftmaxOptions
from keepbit._cpu.attention.launch import attention_call, attention_program
from keepbit._cpu.dropout.launch import DropoutCall, drop_rule, dropout_program
from keepbit._cpu.softmax.launch import (
    SoftmaxBackwardCall,
    softmax_backward_program,
    softmax_call,
    softmax_program,
)
from keepbit._cpu.threads.teams import get_num_threads
from keepbit._layout.attention_records import Gradients, Inputs
from keepbit._layout.axes import Strided, contiguous
from keepbit.jax._custom_call import custom_call
from keepbit.jax._task import Operands, Results

_BY_HEAD = frozenset({"q", "k", "v", "out", "dy", "dq", "dk", "dv"})


def _layout(array: Any) -> Strided:
    return contiguous(array.dtype.name, array.shape)


def _layouts(arrays: Operands, *names: str) -> list[Strided | None]:
    return [_layout(arrays[name]) if name in arrays else None for name in names]


def dropout(operands: Operands, box: MaskBox, p: float, dtype: str) -> Results:
    out = jax.ShapeDtypeStruct(operands["x"].shape, dtype)
    x, bias, residual = _layouts(operands, "x", "bias", "residual")
    program = dropout_program(x, _layout(out), bias, residual, box.shape, box.whole, False)
    return custom_call(f"dropout {dtype}", program, DropoutCall(*drop_rule(p)), operands, {"out": out})


def apply_mask(operands: Operands, mask_shape: Shape, p: float) -> Results:
    x = _layout(operands["x"])
    program = dropout_program(x, x, None, None, mask_shape, None, True)
    call = DropoutCall(*drop_rule(p))
    return custom_call(f"dropout {x.dtype}", program, call, operands, {"out": operands["x"]})


def keep_mask(operands: Operands, box: MaskBox, p: float) -> Results:
    bits = jax.ShapeDtypeStruct((*operands["seed"].shape[:-1], packed_size(box.shape)), "uint8")
    program = dropout_program(None, None, None, None, box.shape, box.whole, True)
    return custom_call("keep_mask", program, DropoutCall(*drop_rule(p)), operands, {"bits": bits})


def softmax(operands: Operands, options: SoftmaxOptions, log: bool) -> Results:
    x, masks = _layout(operands["x"]), _layouts(operands, "bias", "where", "lengths")
    program = softmax_program(x, x, *masks, options.axis, options.band != Band())
    call = softmax_call(options, log)
    return custom_call(f"softmax {x.dtype}", program, call, operands, {"out": operands["x"]})


def softmax_backward(dy: jax.Array, y: jax.Array, options: SoftmaxOptions, log: bool) -> Results:
    layout = _layout(y)
    program = softmax_backward_program(layout, layout, layout, options.axis)
    call = SoftmaxBackwardCall(options.scale, options.temperature, log, accumulate=False)
    return custom_call(f"softmax_backward {layout.dtype}", program, call, {"dy": dy, "y": y}, {"out": y})


def _heads_swapped(sizes: Shape) -> Shape:
    return (*sizes[:-3], sizes[-2], sizes[-3], sizes[-1])


def attention(operands: Operands, results: Operands, options: AttentionOptions, heads_last: bool) -> Results:
    """Forward, or backward if there is a `dy`. `results` holds their types, by name."""
    layouts = {name: _layout(array) for name, array in (operands | results).items()}
    # XLA cancels these swaps against the caller's, so the kernel works on the caller's own buffers.
    swapped = _BY_HEAD & layouts.keys() if heads_last else frozenset()
    operands, results = dict(operands), dict(results)
    for name in swapped:
        dtype, shape, _ = layouts[name]
        stored = contiguous(dtype, _heads_swapped(shape))
        layouts[name] = Strided(dtype, shape, _heads_swapped(stored.strides))
        if name in operands:
            operands[name] = operands[name].swapaxes(-2, -3)
        else:
            results[name] = jax.ShapeDtypeStruct(stored.shape, dtype)
    fields: dict[str, Any] = layouts | {"scores": options.scores, "whole": options.box.whole}
    inputs = Inputs._make(map(fields.get, Inputs._fields))
    gradients = Gradients._make(map(fields.get, Gradients._fields)) if "dy" in operands else None
    program = attention_program(inputs, gradients, get_num_threads())
    kernel_name = f"{'attention_backward' if gradients else 'attention'} {inputs.q.dtype}"
    arrays = custom_call(kernel_name, program, attention_call(options, seed=0), operands, results)
    return [
        array.swapaxes(-2, -3) if name in swapped else array
        for name, array in zip(results, arrays, strict=True)
    ]
