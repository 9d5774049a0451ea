"""Softmax within segments, and sums and dot products along a graph's edges.

Work is shared out by edges, since one hub may have most of them. How sums are cut follows from the shapes
alone, so the bits are the same at any thread count.
"""
