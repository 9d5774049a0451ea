"""The random campaign: `python -m tests.stress.campaign --calls 1000`.

Each call depends only on its number, so `--first N --calls 1` repeats call N alone.
"""

import argparse
import collections
import faulthandler
import importlib
import json
import mmap
import random
import struct
import traceback
import warnings

import numpy as np

import keepbit
from tests import reference
from tests.stress import calls
from tests.stress.draws import Draws
from tests.stress.guards import Arena


def _describe(value):
    return f"{value.dtype}{value.shape} strides {value.strides}" if isinstance(value, np.ndarray) else value


def _one_call(front_end, draw, judged_share):
    """Make one call, and say what became of it."""
    keepbit.set_num_threads(draw.pick((1, 1, 2, 3, 5)))
    name, arguments, judge = draw.pick(front_end.ALL)(draw)
    spoiled = draw.chance(0.12)
    if spoiled:
        arguments = calls.spoil(draw, arguments)
    judged = draw.chance(judged_share) and not spoiled
    given = {key: a.copy() if judged and isinstance(a, np.ndarray) else a for key, a in arguments.items()}
    try:
        result = front_end.call(draw, name, arguments)
        if judged:
            judge(result, given)
    except Exception as error:
        if spoiled and isinstance(error, (TypeError, ValueError, NotImplementedError)):
            return "refused"
        error.add_note(f"{name}: { ({key: _describe(value) for key, value in arguments.items()}) }")
        raise
    return "judged" if judged else "ran"


def run(front_end, numbers, floats, judged_share, progress):
    source, outcomes = random.Random(), collections.Counter()
    arena = Arena(source) if front_end is calls else Arena(source, front_end.STEPS)
    draw = Draws(source, arena, floats)
    with arena.guarding_results():
        for number in numbers:
            struct.pack_into("q", progress, 0, number)
            source.seed(number)
            arena.clear()
            try:
                outcomes[_one_call(front_end, draw, judged_share)] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"call {number} failed: {traceback.format_exc(-2)}", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--floats", nargs="+", default=reference.FLOATS)
    parser.add_argument("--judged", type=float, default=0.1, help="the share compared with the reference")
    parser.add_argument("--progress", help="a file of 8 bytes, to keep the call's number through a crash")
    parser.add_argument("--torch", action="store_true", help="call keepbit.torch, forward and backward")
    options = parser.parse_args()
    front_end = importlib.import_module("tests.stress.torch_calls") if options.torch else calls
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    faulthandler.enable()
    warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
    progress = bytearray(8)
    if options.progress:
        with open(options.progress, "r+b") as file:
            progress = mmap.mmap(file.fileno(), 8)
    numbers = range(options.first, options.first + options.calls)
    print(json.dumps(run(front_end, numbers, list(options.floats), options.judged, progress)))


if __name__ == "__main__":
    main()
