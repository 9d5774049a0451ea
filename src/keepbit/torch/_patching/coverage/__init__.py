"""Watching one forward pass, for `coverage`."""
