"""Attention's routines."""

from keepbit._cpu.attention.plan import plan_attention
from keepbit._cpu.attention.records import AttentionCall
from keepbit._cpu.dropout.launch import drop_rule
from keepbit._cpu.program import Launch, Routine, make_program
from keepbit._cpu.softmax.launch import band_limits
from keepbit._operators.attention import AttentionOptions
from keepbit._strides.axes import Strided, where_layout

FORWARD = Routine("attention.forward", "attention", plan_attention, AttentionCall)
BACKWARD = Routine("attention.backward", "attention_backward", plan_attention, AttentionCall)
ROUTINES = (FORWARD, BACKWARD)


def attention(options: AttentionOptions, threads: int, **arrays: Strided) -> Launch:
    """Backward, if there is a `dy`."""
    routine, dtype = BACKWARD if "dy" in arrays else FORWARD, arrays["q"].dtype
    if where := where_layout(arrays.get("where"), options.where_shape):
        arrays["where"] = where
    shapes, is_capped = (options.scores, options.box.whole), options.softcap is not None
    program = make_program(routine, dtype, tuple(arrays.items()), *shapes, is_capped, threads)
    rule = *drop_rule(options.p), options.scale, options.softcap or 0.0, *band_limits(options.band)
    return Launch(program, AttentionCall(*rule, options.box.first_index(), options.query_start))


attention_backward = attention
