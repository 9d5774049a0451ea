"""Tiles of rows, which softmax and the choices share. A tile is `(ROWS, COLUMNS)`, and a row is summed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keepbit._contract.arrays import Shape
from keepbit._gpu.floats import kernel_compute_type
from keepbit._gpu.launch import Launch, index_type, program_index
from keepbit._gpu.softmax.plan import RowPlan, plan_rows
from keepbit._gpu.walks import Rows, strides_in
from keepbit._strides.axes import row_major_strides

# Elements of a tile: the fewest worth a program, those of one step along long rows, and the most that the
# registers hold of a type below float64.
SMALL_TILE, STEP_TILE, FULL_TILE = 2048, 4096, 16384
WARP_ELEMENTS, MOST_WARPS = 512, 16


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def _choose_tile(plan: RowPlan, capacity: int) -> Tile:
    """Hold whole rows where the registers have the `capacity`, and otherwise step along them."""
    rows, columns = triton.next_power_of_2(plan.rows), triton.next_power_of_2(max(plan.length, 1))
    # Where the rows lie side by side, it takes many to fill a cache line.
    fewest_rows = min(rows, 32) if plan.across else 1
    if fewest_rows * columns > capacity:
        columns = STEP_TILE // fewest_rows
    rows = min(rows, max(fewest_rows, SMALL_TILE // columns))
    return Tile(rows, columns, warps=min(max(rows * columns // WARP_ELEMENTS, 1), MOST_WARPS))


def launch_rows(
    kernel: Any,
    tensors: dict[str, Tensor | None],
    axis: int,
    capacity: int = FULL_TILE,
    where_shape: Shape | None = None,
    by_row: dict[str, Tensor | None] | None = None,
    **arguments: Any,
) -> Iterator[Launch]:
    """Run `kernel` on the rows along `axis` of the first of `tensors`, to which the others broadcast.

    Those `by_row` are contiguous, and hold a few numbers for each row of the last axis, as their columns.
    """
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    data = next(iter(given.values()))
    rows = data.shape[:axis] + data.shape[axis + 1 :]
    if rows.numel() == 0 or (data.numel() == 0 and by_row is None):
        return
    strides = [
        strides_in(data.ndim, each, where_shape if name == "where" else None) for name, each in given.items()
    ]
    for name, numbers in (by_row or {}).items():
        if numbers is not None:
            given[name] = numbers
            strides.append(row_major_strides((*rows, numbers.numel() // rows.numel())))
    plan = plan_rows(tuple(data.shape), tuple(strides), axis, banded=arguments.get("BANDED", False))
    operands = {name: Rows(given[name], walk) for name, walk in zip(given, plan.walks, strict=True)}
    tile = _choose_tile(plan, STEP_TILE if data.dtype == torch.float64 or plan.across else capacity)
    if "WHOLE" in kernel.arg_names:
        arguments["WHOLE"] = tile.columns >= plan.length
    yield Launch(
        kernel,
        plan.sheets * triton.cdiv(plan.rows, tile.rows),
        **{**tensors, **(by_row or {}), **operands},
        **arguments,
        row_count=plan.rows,
        length=plan.length,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        INDEX=index_type(plan.wide),
        COMPUTE=kernel_compute_type(data.dtype),
        num_warps=tile.warps,
    )


@triton.jit
def _count_up(COUNT: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    # Claiming no more than 16 bytes of data in a row gives a bool mask the data's layout among the threads.
    # Otherwise the mask's layout wins, and each result crosses shared memory.
    VECTOR: tl.constexpr = min(COUNT, 128 // STORED.primitive_bitwidth)
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, COUNT), VECTOR), VECTOR)


@triton.jit
def locate_tile(
    first_program: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    STORED: tl.constexpr,
) -> tl.tuple:
    """This program's sheet, its rows there as a `(ROWS, 1)` block, and the first `(1, COLUMNS)` columns."""
    program = program_index(first_program, INDEX)
    tiles = (row_count - 1) // ROWS + 1  # a count just below 2**31 arrives in 32 bits
    row = program % tiles * ROWS + _count_up(ROWS, STORED)[:, None]
    return program // tiles, row, _count_up(COLUMNS, STORED).to(INDEX)[None, :]


@triton.jit
def sum_rows(values: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Each row's sum, in more digits than the `STORED` type has where there is such a type."""
    if STORED.primitive_bitwidth > 16:
        values = values.to(tl.float64)
    return tl.sum(values, 1, keep_dims=True)
