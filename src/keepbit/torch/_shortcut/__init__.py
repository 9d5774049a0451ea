"""The commonest calls, in the fewest Python steps: plain eager ones, on contiguous CPU tensors.

On a small tensor those steps are all of the cost. The mask, the draw and what is saved are the same as
on the general path, which takes every call that this one declines, the wrong ones too.
"""
