"""The one handler through which XLA runs any program, with no Python in between."""
