"""The `keepbit` command."""

import argparse
import logging
from collections.abc import Sequence

from keepbit import __version__
from keepbit._cli import info, warmup
from keepbit._contract.arrays import FLOATS
from keepbit._cpu.operators import OPERATORS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="keepbit", description="Check and prepare this install of keepbit.")
    parser.add_argument("--version", action="version", version=f"keepbit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    describing = commands.add_parser(
        "info",
        help="describe this install, and test it",
        description="Show versions, vector width, threads, back ends and the cache folder, then check the "
        "CPU kernels against known answers. The exit status is 1 if a check fails.",
    )
    describing.add_argument(
        "--gpu",
        action="store_true",
        help="also check the GPU against known answers and the CPU, and time it beside PyTorch; the exit "
        "status is 2 if there is none",
    )
    warming = commands.add_parser(
        "warmup",
        help="compile the CPU kernels ahead of time",
        description="Compile the CPU kernels into the cache folder, which KEEPBIT_CACHE_DIR sets. The exit "
        "status is 1 if they could not be stored there.",
    )
    for option, choices in (("--dtype", sorted(FLOATS)), ("--operator", list(OPERATORS))):
        warming.add_argument(
            option, nargs="+", action="extend", choices=choices, help="compile only these (default: all)"
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if options.command == "info":
        return info.run(options.gpu)
    logging.getLogger("keepbit.compile").setLevel(logging.ERROR)  # the progress bar says as much
    return warmup.run(options.operator or list(OPERATORS), options.dtype or sorted(FLOATS))
