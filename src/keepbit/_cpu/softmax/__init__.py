"""Masked softmax and its log form, along any axis.

Read `forward` and `backward` first; `plan` defines row, tile, segment, line and stage. A sweep is one loop
over a row, and a pass visits every segment. `when` and `count_up` are a kernel's `if` and `range`.
`for flag in either(condition)` is no loop but an `if/else`: its body is compiled twice, with `flag` a
constant.
"""
