"""The records of attention's plan. `keepbit._cpu.attention.plan` fills them in, and explains the terms."""

from typing import NamedTuple

from keepbit._contract.arrays import Shape
from keepbit._cpu.dropout.plan import StreamBuffers
from keepbit._cpu.schedule import Schedule
from keepbit._strides.axes import Strided, Walk


class Inputs(NamedTuple):
    """`lengths` has its aligned shape. `whole` is the mask's whole shape, with 1 on shared axes."""

    q: Strided
    k: Strided
    v: Strided
    bias: Strided | None
    where: Strided | None
    lengths: Strided | None
    out: Strided
    scores: Shape
    whole: Shape


class Gradients(NamedTuple):
    dy: Strided
    dq: Strided
    dk: Strided
    dv: Strided
    dbias: Strided | None


class Operand(NamedTuple):
    """For keys and values, `rows` walks the keys."""

    type_code: int
    groups: Walk
    rows: Walk
    stride: int


class Gradient(NamedTuple):
    """Chunks write `target`: the array, or where they would collide, copies that the last pass sums."""

    target: Operand
    in_scratch: bool
    offset: int
    split_stride: int  # from one part's or slice's copy to the next
    copies: int
    elements: int
    type_code: int  # of the array itself
    walk: Walk
    first_chunk: int  # within the last pass


class Buffers(NamedTuple):
    stream: int
    # For each of the chunk's rows.
    q: int
    dy: int
    result: int  # the output before it is normalised; backward: dq
    top: int
    total: int
    delta: int
    start: int
    end: int
    where_at: int
    bias_at: int
    index_at: int
    place_at: int
    dbias_at: int
    # For each key of a tile.
    k: int
    k_transposed: int
    v: int
    v_transposed: int
    dk: int
    dv: int
    key_at: int
    # For each row of a block.
    scores: int
    dscores: int
    where: int
    bias: int
    where_line: int
    bias_line: int
    first_bit: int
    new_top: int


class AttentionPlan(NamedTuple):
    schedule: Schedule
    buffers: Buffers
    stream: StreamBuffers
    rows: int
    keys: int
    depth: int  # D
    width: int  # E
    depth_pitch: int
    width_pitch: int
    key_pitch: int
    key_tile: int
    block_rows: int
    chunk_rows: int
    slices: int  # chunks that share out a group's rows
    parts: int  # chunks that share out its keys
    members: int  # groups that add to the same dbias, and so take turns
    teams: int  # chunks that share out the members, each with a copy of dbias
    team_stride: int
    sums_deltas: bool  # from the scores, because the output is rounded
    deltas_offset: int  # in the shared scratch
    q: Operand
    k: Operand
    v: Operand
    bias: Operand
    where: Operand
    lengths: Operand
    query: Operand  # its offset is the row's position among the queries
    stream_index: Operand  # its offset is the row's index in the stream, less the first
    out: Operand
    stats: Operand
    dy: Operand
    dq: Gradient
    dk: Gradient
    dv: Gradient
    dbias: Gradient
