"""Data that a kernel finds by name, since machine code that is kept on disk can hold no address."""

from llvmlite import ir

from keepbit._cpu.simd.bridge import traced
from keepbit._cpu.simd.values import U8, Pointer, builder


@traced
def provided(name: str) -> Pointer:
    """The address that `cache.provide_symbol` gave for `name` before the kernel was loaded."""
    module = builder().module
    return Pointer(U8, module.globals.get(name) or ir.GlobalVariable(module, U8.llvm(), name))
