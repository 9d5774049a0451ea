"""Attention with dropout, after FlashAttention 2. Read `forward` and `backward` first.

group   one matrix of keys and one of values
row     a query. A group's rows are all that use it, from whichever heads and batch entries.
tile    up to 256 of a group's keys, packed into scratch
block   up to 96 neighbouring rows against one tile: all the scores that exist at one time
chunk   what a thread takes at once: some of a group's rows against some of its tiles
reach   the keys from the first that some rows can see to the last
split   one share of the rows, keys or groups, where several chunks share them out
turn    one of backward's passes, where chunks take turns to add to dbias
pitch   the elements from one row of a matrix in scratch to the next
"""
