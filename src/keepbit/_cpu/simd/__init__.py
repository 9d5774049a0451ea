"""The explicit-vector layer, and all use of LLVM.

Kernels are made of two kinds of function. A `@routine`'s loops and branches, which Numba reads, become the
kernel's. A `@traced` function runs in Python while the kernel compiles, and leaves straight-line vector code,
so its own loops unroll, but for those of `loops`. Routines call both kinds, and traced functions only
their own.

A cached kernel needs only `target`, which loads without Numba.
"""
