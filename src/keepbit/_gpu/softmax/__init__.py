"""Masked softmax in Triton."""
