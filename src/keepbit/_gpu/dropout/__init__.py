"""Dropout in Triton."""
