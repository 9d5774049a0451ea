"""Attention's programs and calls."""

import functools
from typing import NamedTuple

from keepbit._contract.attention import AttentionOptions
from keepbit._cpu.dropout.launch import drop_rule
from keepbit._cpu.program import PLAN_CACHE_SIZE, Program, make_program
from keepbit._cpu.records import Unsigned
from keepbit._cpu.softmax.launch import band_limits
from keepbit._layout.attention import plan_attention
from keepbit._layout.attention_records import Gradients, Inputs


class AttentionCall(NamedTuple):
    """An absent array has address 0. The addresses follow the order of `Inputs` and `Gradients`."""

    threshold: Unsigned
    keep_scale: float
    scale: float
    band_low: int
    band_high: int
    seed: Unsigned = 0
    first_index: int = 0
    query_start: int = 0
    q: int = 0
    k: int = 0
    v: int = 0
    bias: int = 0
    where: int = 0
    lengths: int = 0
    out: int = 0
    stats: int = 0  # contiguous (..., H, Q, 2) in the compute type: each row's maximum and sum
    dy: int = 0
    dq: int = 0
    dk: int = 0
    dv: int = 0
    dbias: int = 0


def attention_call(options: AttentionOptions, seed: int, *addresses: int) -> AttentionCall:
    rule = *drop_rule(options.p), options.scale, *band_limits(options.band)
    return AttentionCall(*rule, seed, options.box.first_index(), options.query_start, *addresses)


@functools.lru_cache(PLAN_CACHE_SIZE)
def attention_program(inputs: Inputs, gradients: Gradients | None, threads: int) -> Program:
    """Forward, or with `gradients` backward. It runs on any team, and best on one of `threads`."""
    module, name = ("backward", "attention_backward") if gradients else ("forward", "attention")
    plan = plan_attention(inputs, gradients, threads)
    return make_program(f"attention.{module}", name, inputs.q.dtype, plan, AttentionCall)
