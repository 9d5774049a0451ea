"""Runs benchmark suites, prints their tables, and rewrites what the docs show of them."""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

SUITES = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if not module.ispkg and not module.name.startswith("_")
]

# Page faults in fresh memory can cost several times a kernel, at random. These keep glibc from handing
# memory back. Whole programs are timed as their users run them, without.
STEADY_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
WHOLE_PROGRAMS = {
    "headline",
    "startup",
    "models",
    "architectures",
    "graphs",
    "language_models",
    "lora",
    "jax_models",
    "new_shapes",
    "padding",
    "recipes",
}

BUSY_CORES = 0.2  # More work than this beside a suite is owned up to under its tables.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--no-write", action="store_true", help="leave the docs alone")
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--published", action="store_true", help="only the rows that the docs show")
    rows.add_argument("--unpublished", action="store_true", help="only the other rows; implies --no-write")
    rows.add_argument(
        "-k",
        "--rows",
        action="append",
        default=[],
        metavar="TEXT",
        help='only rows with TEXT in "table title: row label"; may be repeated; implies --no-write',
    )
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    return arguments


def launch(suite: str, arguments: argparse.Namespace) -> int:
    command = [sys.executable, "-m", "benchmarks", suite, "--in-process"]
    command += [f"--rows={text}" for text in arguments.rows] + ["--no-write"] * arguments.no_write
    command += ["--published"] * arguments.published + ["--unpublished"] * arguments.unpublished
    allocator = {} if suite in WHOLE_PROGRAMS else STEADY_ALLOCATOR
    start = time.monotonic()
    status = subprocess.run(command, env=os.environ | allocator).returncode
    print(f"{suite} {'failed after' if status else 'took'} {time.monotonic() - start:.0f} s", flush=True)
    return status


def run_suite(suite: str, arguments: argparse.Namespace) -> None:
    # Imported here, so that the launching process does not load PyTorch.
    from ._published import EXCERPTS, publish
    from .harness import Report, Skip
    from .harness.page import describe_machine, foreign_cpu_seconds

    if arguments.published and suite not in EXCERPTS:
        return
    shown = [pattern for excerpt in EXCERPTS.get(suite, []) for pattern in excerpt.patterns()]
    report = Report(shown if arguments.published else arguments.rows, shown if arguments.unpublished else ())
    start, foreign_start = time.monotonic(), foreign_cpu_seconds()
    try:
        importlib.import_module(f"benchmarks.{suite}").run(report)
    except Skip as reason:
        print(f"Skipped {suite}: {reason}")
        return
    if not str(report):
        print(f"No row of {suite} was picked.")
        return
    foreign_load = (foreign_cpu_seconds() - foreign_start) / (time.monotonic() - start)
    caveat = ""
    if foreign_load > BUSY_CORES:
        caveat = f" **Other work took {foreign_load:.1f} cores meanwhile, so the times are rough.**"
    source = f"From `python -m benchmarks {suite}` on {describe_machine(report.devices)}.{caveat}"
    print(f"\n{report}\n\n{source}\n")
    if suite in EXCERPTS and not (arguments.no_write or arguments.rows or arguments.unpublished):
        publish(suite, report, source, caveat)


def main() -> None:
    arguments = parse_arguments()
    if arguments.in_process:
        run_suite(arguments.suites[0], arguments)
    elif failed := [suite for suite in arguments.suites or SUITES if launch(suite, arguments) != 0]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
