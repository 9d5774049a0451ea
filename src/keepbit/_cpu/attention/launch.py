"""Attention's routines."""

from typing import NamedTuple

from keepbit._contract.attention import AttentionOptions
from keepbit._cpu.attention.plan import plan_attention
from keepbit._cpu.attention.records import Gradients, Inputs
from keepbit._cpu.dropout.launch import drop_rule
from keepbit._cpu.program import Launch, Routine, make_program
from keepbit._cpu.records import Unsigned
from keepbit._cpu.softmax.launch import band_limits
from keepbit._strides.axes import Strided


class AttentionCall(NamedTuple):
    """An absent array has address 0."""

    threshold: Unsigned
    keep_scale: float
    scale: float
    band_low: int
    band_high: int
    first_index: int
    query_start: int
    seed: Unsigned = 0
    q: int = 0
    k: int = 0
    v: int = 0
    bias: int = 0
    where: int = 0
    lengths: int = 0
    out: int = 0
    stats: int = 0
    dy: int = 0
    dq: int = 0
    dk: int = 0
    dv: int = 0
    dbias: int = 0


FORWARD = Routine("attention.forward", "attention", plan_attention, AttentionCall)
BACKWARD = Routine("attention.backward", "attention_backward", plan_attention, AttentionCall)
ROUTINES = (FORWARD, BACKWARD)


def attention(options: AttentionOptions, threads: int, **arrays: Strided) -> Launch:
    """Backward, if there is a `dy`."""
    fields = {**arrays, "scores": options.scores, "whole": options.box.whole}
    inputs = Inputs._make(map(fields.get, Inputs._fields))
    gradients = Gradients._make(map(fields.get, Gradients._fields)) if "dy" in arrays else None
    program = make_program(BACKWARD if gradients else FORWARD, inputs.q.dtype, inputs, gradients, threads)
    rule = *drop_rule(options.p), options.scale, *band_limits(options.band)
    return Launch(program, AttentionCall(*rule, options.box.first_index(), options.query_start))


attention_backward = attention
