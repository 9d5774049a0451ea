"""Fused attention's launches, for the calls that `plan.is_fused` accepts."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from keepbit._contract.dropout import keep_scale
from keepbit._contract.masks import BOUNDS
from keepbit._contract.scalars import fitted_factor
from keepbit._gpu.attention.dbias import attention_dbias_kernel
from keepbit._gpu.attention.dk_dv import attention_dk_dv_kernel
from keepbit._gpu.attention.dq import attention_dq_kernel
from keepbit._gpu.attention.forward import attention_kernel
from keepbit._gpu.attention.plan import Form, Sheets, Tile, choose_tiles
from keepbit._gpu.attention.scores import Inputs
from keepbit._gpu.launch import Launch, index_type, is_amd
from keepbit._gpu.philox import stream_arguments
from keepbit._gpu.visibility import band_limits
from keepbit._gpu.walks import Rows, is_wide, mask_strides, needs_wide, strides_in
from keepbit._operators.attention import AttentionOptions
from keepbit._strides.axes import ceil_div

_INPUT_ARRAYS = ("q", "k", "v", "where", "bias", "lengths", "starts", "sinks")
_BY_GROUP = ("k", "v", "dk", "dv")


class _Call:
    """What the launches of one pass share. `arrays` are those that may have any strides."""

    def __init__(self, options: AttentionOptions, arrays: Mapping[str, Tensor], tf32: bool) -> None:
        q, k, v = (arrays[name] for name in "qkv")
        self.queries, self.keys = options.scores[-2:]
        self.sheets = sheets = Sheets(options.scores, k.shape)
        has_gaps = any(name in arrays for name in ("where", "bias", *BOUNDS))
        self.tiles = choose_tiles(self.queries, max(q.shape[-1], v.shape[-1]), q.itemsize, has_gaps)
        self.rows: dict[str, Rows] = {}
        # Beside the arrays' offsets, the largest numbers are a place in scratch and a position plus a limit.
        wide = is_wide(max(3 * sheets.count * self.queries, 2 * (self.queries + self.keys)))
        for name, tensor in arrays.items():
            packed = options.where_shape if name == "where" else None
            strides = strides_in(sheets.rank, tensor, packed)
            shape = tensor.shape if packed is None else packed
            self.rows[name] = Rows(tensor, sheets.walk(strides, name in _BY_GROUP))
            wide |= needs_wide(shape, [strides[len(strides) - len(shape) :]])

        box = options.box
        mask = sheets.walk(mask_strides(box.shape, box.whole, sheets.rank)) if options.p > 0.0 else None
        row_steps = () if mask is None else (box.first_index(), mask.row_stride, *mask.sheets.strides)
        low, high = band_limits(options.band, self.queries, self.keys, options.query_start)
        self.arguments: dict[str, Any] = {"low": low, "high": high, **stream_arguments(box, options.p)}
        self.arguments["inputs"] = Inputs(
            **{name: self.rows.get(name) for name in _INPUT_ARRAYS},  # type: ignore[arg-type]
            mask=mask,
            queries=self.queries,
            keys=self.keys,
            scale=fitted_factor(options.scale, "float32"),
            softcap=options.softcap and fitted_factor(options.softcap, "float32"),
            tanh_scale=fitted_factor(options.scale / (options.softcap or 1.0), "float32"),
            keep_scale=keep_scale(options.p),
        )
        self.form: dict[str, Any] = {
            "key_size": q.shape[-1],
            "value_size": v.shape[-1],
            "precision": "tf32" if tf32 else "ieee",
            "has_bounds": any(name in arrays for name in BOUNDS),
            "has_masks": "where" in arrays or "bias" in arrays,
            "where_is_packed": options.where_shape is not None,
            "where_has_rows": "where" in arrays and self.rows["where"].walk.row_stride != 0,
            "bias_has_rows": "bias" in arrays and self.rows["bias"].walk.row_stride != 0,
            "drops": mask is not None,
            "rows_start_words": all(step % 32 == 0 for step in row_steps),
            "index": index_type(wide),
        }

    def launch(self, kernel: Any, programs: int, tile: Tile, **own: Any) -> Launch:
        """The kernel gets those of the call's arguments that it has parameters for."""
        form = Form(tile.queries, tile.keys, keys_down=kernel is attention_dk_dv_kernel, **self.form)
        own |= {name: each for name, each in (self.arguments | self.rows).items() if name in kernel.arg_names}
        # AMD's compiler fails on a pipeline that reads `where`.
        stages = 1 if "where" in self.rows and is_amd() else tile.stages
        return Launch(kernel, programs, **own, FORM=form, num_warps=tile.warps, num_stages=stages)


def attention(
    options: AttentionOptions,
    *,
    stats: Tensor,
    lse: Tensor | None = None,
    tf32: bool = False,
    **arrays: Tensor,
) -> Iterator[Launch]:
    call = _Call(options, arrays, tf32)
    tile = call.tiles.forward
    programs = call.sheets.count * ceil_div(call.queries, tile.queries)
    yield call.launch(attention_kernel, programs, tile, stats=stats, lse=lse)


def attention_backward(
    options: AttentionOptions,
    *,
    stats: Tensor,
    dlse: Tensor | None = None,
    dsinks: Tensor | None = None,
    tf32: bool = False,
    repeats_forward: bool = False,
    **arrays: Tensor,
) -> Iterator[Launch]:
    if repeats_forward:
        stats, arrays["out"] = torch.empty_like(stats), arrays["out"].new_empty(arrays["out"].shape)
        yield from attention(options, stats=stats, lse=None, tf32=tf32, **arrays)
    call = _Call(options, arrays, tf32)
    sheets, tiles = call.sheets, call.tiles
    query_tiles = ceil_div(call.queries, tiles.dq.queries)
    row_terms, reaches = stats.new_empty((sheets.count, 3, call.queries)), None
    if call.form["has_bounds"] or "where" in arrays:
        reaches = stats.new_empty((sheets.count, query_tiles, 2), dtype=torch.int64)
    call.arguments |= {"row_terms": row_terms, "reaches": reaches, "REACH_QUERIES": tiles.dq.queries}
    programs = sheets.count * query_tiles
    yield call.launch(attention_dq_kernel, programs, tiles.dq, stats=stats, dlse=dlse, dsinks=dsinks)

    sharing = sheets.sharing(arrays["k"].shape, by_group=True)
    programs = sheets.count // sharing.member_count * ceil_div(call.keys, tiles.dk_dv.keys)
    yield call.launch(attention_dk_dv_kernel, programs, tiles.dk_dv, sharing=sharing)

    if "dbias" in arrays:
        *_, rows, columns = 1, 1, *arrays["dbias"].shape
        sharing = sheets.sharing(arrays["dbias"].shape)
        own_tiles = ceil_div(rows, tiles.dq.queries) * ceil_div(columns, tiles.dq.keys)
        programs = sheets.count // sharing.member_count * own_tiles
        sums = {"SUMS_QUERIES": rows == 1, "SUMS_KEYS": columns == 1}
        yield call.launch(attention_dbias_kernel, programs, tiles.dq, sharing=sharing, **sums)
