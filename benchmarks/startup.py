"""What a new process pays: the import, and a kernel's first call with and without the disk cache."""

import os
import subprocess
import sys
import tempfile
from statistics import median

from .harness import Figure, Report, at_most, under

RUNS = 3
NUMPY = "import keepbit, numpy; x = numpy.ones((4, 4, 256, 256), 'float32')"
TORCH = "import torch, keepbit.torch; x = torch.ones(4, 4, 256, 256, requires_grad=True)"
ENCODER = """import torch, keepbit.torch
layer, x = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), torch.randn(8, 128, 256)
model = keepbit.torch.patch(torch.nn.TransformerEncoder(layer, 2))"""
NOTICE = "keepbit is compiling"


def seconds_in_new_process(setup: str, statement: str, cache: str) -> float:
    """The process must say so, once, if it compiles."""
    script = f"import time\n{setup}\nstart = time.time()\n{statement}\nprint(time.time() - start)"
    environment, before = os.environ | {"KEEPBIT_CACHE_DIR": cache}, len(os.listdir(cache))
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    has_compiled = len(os.listdir(cache)) > before
    if done.returncode or done.stderr.count(NOTICE) != int(has_compiled):
        raise AssertionError(f"`{statement}` failed, or gave the wrong notice:\n{done.stderr}")
    return float(done.stdout)


def run(report: Report) -> None:
    table = report.table(
        "A new process",
        ["first statement", "empty kernel cache", "filled kernel cache"],
        "`import keepbit` includes NumPy's import. A call's time starts once the framework and keepbit's "
        f"front end are imported, and includes compiling or loading the kernel. Medians of {RUNS} processes.",
    )
    first_call = (under(4), under(1.5))
    rows = {
        "`import keepbit`": ("", "import keepbit", (under(0.3), under(0.3))),
        "`keepbit.dropout`": (NUMPY, "keepbit.dropout(x, 0.1)", first_call),
        "`keepbit.torch.dropout`": (TORCH, "keepbit.torch.dropout(x, 0.1)", first_call),
        "`keepbit.torch.masked_softmax`": (TORCH, "keepbit.torch.masked_softmax(x, x > 0)", first_call),
        "`keepbit.torch.attention`": (TORCH, "keepbit.torch.attention(x, x, x, dropout_p=0.1)", (None, None)),
        "a patched encoder's first step": (ENCODER, "model(x).square().sum().backward()", (at_most(6), None)),
    }
    for label in filter(table.wants, rows):
        setup, statement, (cold_target, cached_target) = rows[label]
        cold, cached = [], []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as cache:
                cold.append(seconds_in_new_process(setup, statement, cache))
                cached.append(seconds_in_new_process(setup, statement, cache))
        table.add(label, Figure(median(cold), " s", cold_target), Figure(median(cached), " s", cached_target))
