"""Masked softmax and its log form, along any axis."""
