"""What the kernels are given: the call holds each array's address, and the plan its layout."""

from typing import NamedTuple

from keepbit._cpu.records import Unsigned
from keepbit._cpu.schedule import Schedule
from keepbit._cpu.stream import StreamBuffers
from keepbit._strides.axes import Walk


class AttentionCall(NamedTuple):
    """An absent array has address 0."""

    threshold: Unsigned
    keep_scale: float
    scale: float
    softcap: float  # 0 for none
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
    starts: int = 0
    sinks: int = 0
    out: int = 0
    stats: int = 0  # each row's `row_max` and `row_sum`
    lse: int = 0
    dy: int = 0
    dlse: int = 0
    dq: int = 0
    dk: int = 0
    dv: int = 0
    dbias: int = 0
    dsinks: int = 0


class Layout(NamedTuple):
    """An array seen as (groups, rows, columns). For keys and values, `rows` walks the keys."""

    type_code: int
    groups: Walk
    rows: Walk
    column_stride: int


class Gradient(NamedTuple):
    """Chunks write the array, or where they would collide, copies in scratch that the last pass sums."""

    target: Layout  # of what the chunks write
    in_scratch: bool
    offset: int  # of the copies, in the shared scratch
    split_stride: int  # from one split's copy to the next
    copies: int
    elements: int
    type_code: int  # of the array itself
    walk: Walk
    first_chunk: int  # within the last pass


class Splits(NamedTuple):
    """How many ways the work is cut, or which of those ways a chunk takes."""

    groups: int  # backward only: those that add to the same rows of dbias
    rows: int
    keys: int


class Buffers(NamedTuple):
    """Offsets in a thread's scratch. `keepbit._cpu.attention.scratch` says what each buffer holds."""

    stream: int
    addresses: int
    lookahead: int
    # For each of the chunk's rows.
    q: int
    out: int
    dy: int
    dq: int
    row_max: int
    row_sum: int
    sink: int
    delta: int
    start: int
    end: int
    where_address: int
    bias_address: int
    dbias_address: int
    stream_index: int
    # For each stretch of rows.
    reach_start: int
    reach_end: int
    # For each key of the tile.
    k: int
    k_transposed: int
    v: int
    v_transposed: int
    dk: int
    dv: int
    # For each row of the block.
    products: int
    scores: int
    dscores: int
    block_max: int
    correction: int
    first_bit: int
    where_row: int
    bias_row: int
    where: int
    bias: int


class AttentionPlan(NamedTuple):
    schedule: Schedule
    buffers: Buffers
    stream: StreamBuffers
    rows: int  # of one group
    keys: int
    head_dim: int
    value_dim: int
    head_pitch: int
    value_pitch: int
    key_pitch: int
    tile_keys: int
    block_rows: int
    chunk_rows: int
    splits: Splits
    groups_per_dbias: int  # neighbouring groups that add to the same rows of dbias
    group_sets: int  # how many such sets there are
    dbias_stride: int  # from one group split's copy of dbias to the next
    turns: int  # 1, or `splits.groups` if those take turns instead of having a copy each
    reads_in_place: bool  # the rows are too few to repay packing. Backward does so for the logits alone.
    has_delta_pass: bool
    deltas_offset: int  # in the shared scratch
    q: Layout
    k: Layout
    v: Layout
    bias: Layout
    where: Layout
    lengths: Layout
    starts: Layout
    sinks: Layout
    out: Layout
    stats: Layout
    row_numbers: Layout  # of lse, dlse and dsinks
    dy: Layout
    dq: Gradient
    dk: Gradient
    dv: Gradient
    dbias: Gradient
    # These lay out no array. Their offsets are a row's position among the queries, and in the mask stream.
    query: Layout
    stream_index: Layout
