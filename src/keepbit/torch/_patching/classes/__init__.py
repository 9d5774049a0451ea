"""The subclass that a patched or sampled module has, and how a call enters keepbit through it."""
