"""Masked softmax and its log form, along any axis.

Read `forward` and `backward` first; `plan` defines row, tile, segment, line and stage. A sweep is one loop
over a row, and a pass visits every segment. `when`, `either` and `count_up` are a kernel's `if`, `if/else`
and `range`.
"""
