"""The processor that kernels are compiled for, and loading their machine code."""

import os
from typing import Any

import llvmlite
import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()

TRIPLE: str = llvm.get_process_triple()
# Numba's own settings, so that one switch governs all its code in a process.
CPU: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
# LLVM also calls a processor "generic" if it is newer than LLVM, and that one keeps its features.
FEATURES: str = os.environ.get(
    "NUMBA_CPU_FEATURES",
    "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else llvm.get_host_cpu_features().flatten(),
)

_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
IS_X86 = TRIPLE.startswith("x86_64")
HAS_FMA = not IS_X86 or "fma" in _ENABLED
HAS_FLOAT16 = "f16c" in _ENABLED or TRIPLE.startswith(("aarch64", "arm64"))
HAS_MASK_REGISTERS = "avx512f" in _ENABLED
REGISTERS = 16 if IS_X86 and not HAS_MASK_REGISTERS else 32
# The variable is for tests: LLVM can build any width from the host's registers.
VECTOR_BITS = int(
    os.environ.get("_KEEPBIT_VECTOR_BITS", 512 if HAS_MASK_REGISTERS else 256 if "avx2" in _ENABLED else 128)
)

# Numba's version is left out: an object file needs nothing of Numba, and asking would slow a cached start.
IDENTITY = f"{TRIPLE} {CPU} {FEATURES} {VECTOR_BITS} {llvm.llvm_version_info} {llvmlite.__version__}"


def machine() -> Any:
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(cpu=CPU, features=FEATURES, opt=3, codemodel="jitdefault", jit=True)


def add_symbol(name: str, address: int) -> None:
    llvm.add_symbol(name, address)


def load_function(object_code: bytes, name: str) -> int:
    """Link `object_code` into the process for good, and return the address of its function `name`."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    address: int = engine.get_function_address(name)
    engine.detach()  # helper threads may still run this code while Python exits
    return address
