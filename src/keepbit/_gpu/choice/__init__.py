"""Choosing among the visible in Triton, on softmax's tiles and its scan of a row."""
