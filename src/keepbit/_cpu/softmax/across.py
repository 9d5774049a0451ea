"""Forward's three sweeps, with a row in each lane. A line is then one column of the tile."""

from keepbit._cpu.logits import HIDDEN, Scores, logits_at
from keepbit._cpu.simd.exp import if_stepped
from keepbit._cpu.simd.lanes import maximum, select
from keepbit._cpu.simd.loops import Variable, count_up, if_else, traced_apart, vector_steps, when
from keepbit._cpu.simd.memory import address, pointer
from keepbit._cpu.softmax.rows import SegmentPass, results_of, set_normalizers, set_origins, weights_of
from keepbit._cpu.softmax.tiles import LINES_AHEAD


@traced_apart
def sweep_across(work: SegmentPass) -> None:
    _find_maxima(work)
    with when(work.needs_weights):
        for is_quick in if_else(set_origins(work, 0, work.tile.rows)):
            for step in [work.rate.step] if is_quick else if_stepped(work.rate.step):
                _exponentiate(work._replace(rate=work.rate._replace(step=step)), is_quick)
    with when(work.writes_out):
        set_normalizers(work, 0, work.tile.rows)
        for is_log in if_else(work.is_log):
            _normalize(work, is_log)


def _find_maxima(work: SegmentPass) -> None:
    state, no_ceilings = work.state, pointer(work.ceilings, 0)
    for column in count_up(0, work.tile.columns):
        scores = Scores(
            work.x.line(column), work.bias.line(column), work.where.line(column), no_ceilings, work.scale
        )
        position = work.tile.first_column + column
        for rows in vector_steps(work.compute, 0, work.tile.rows):
            rows.prefetch(work.x.line(column + LINES_AHEAD))
            with when(address(scores.where) != 0):
                rows.prefetch(work.where.line(column + LINES_AHEAD))
            logits = Variable(logits_at(scores, rows, nan_as_inf=True))
            with when(work.is_limited):
                visible = (rows.load(state.start) <= position) & (rows.load(state.end) > position)
                logits.value = select(visible, logits.value, HIDDEN)
            rows.store(work.logits.line(column), logits.value)
            rows.store(state.row_max, maximum(logits.value, rows.load(state.row_max)))


def _exponentiate(work: SegmentPass, is_quick: bool) -> None:
    for column in count_up(0, work.tile.columns):
        logits = work.logits.line(column)
        for rows in vector_steps(logits, 0, work.tile.rows, registers=4 if is_quick else 1):
            work.prefetch(column, rows)
            weights = weights_of(rows.load(logits), work.state.origin(rows), work.rate, is_quick)
            with when(~work.is_log):
                rows.store(logits, weights)
            with when(work.adds_to_sum):
                work.state.row_sum.add(rows.at, weights)


def _normalize(work: SegmentPass, is_log: bool) -> None:
    for column in count_up(0, work.tile.columns):
        values, out = work.logits.line(column), work.out.line(column)
        for rows in vector_steps(values, 0, work.tile.rows, registers=1):
            rows.prefetch(work.out.line(column + LINES_AHEAD))
            rows.store(out, results_of(work, rows.load(values), work.state.normalizer_of(rows), is_log))
