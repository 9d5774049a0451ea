"""Dropout inside the products of a narrow linear layer."""
