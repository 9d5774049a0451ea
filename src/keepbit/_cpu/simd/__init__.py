"""The explicit-vector layer, and all use of LLVM.

Kernels are made of two kinds of function. A `@routine` has loops and branches, and Numba compiles it. A
`@traced` function runs in Python while the kernel compiles, and leaves straight-line vector code, so its
own loops unroll, but for those of `loops`. Routines call both kinds, and traced functions only
their own.

Only `target` loads without Numba, which a cached kernel does not need.
"""
