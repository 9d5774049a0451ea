"""Compiling a routine for a test, and running keepbit in a fresh process."""

import ctypes
import os
import subprocess
import sys

from keepbit._cpu.simd import target
from keepbit._cpu.simd.compiler import compile_object


def as_function(routine, parameters, *fixed):
    """Pass arrays by address, and records as their packed bytes."""
    address = target.load_function(compile_object(routine, "under_test", parameters, *fixed), "under_test")
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(parameters))(address)


def start_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def output_of(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output.strip()
