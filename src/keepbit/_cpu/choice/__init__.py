"""Choosing among the visible. Softmax's first two sweeps run as they are, and a choice replaces the third."""
