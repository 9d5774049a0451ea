"""Each operator on `DTensor`s: every rank runs it on its own piece, with the mask of the whole.

The arguments have passed their checks as wholes, and no seed has been drawn. The modules in here are
imported only once a `DTensor` arrives, because PyTorch's own are slow to import.
"""
