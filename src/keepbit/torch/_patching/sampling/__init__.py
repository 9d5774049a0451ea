"""Turning dropout on in eval, for `mc_dropout`."""
