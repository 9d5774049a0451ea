"""Attention with dropout, in tiles, with an online softmax."""
