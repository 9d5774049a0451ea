"""Sending a module's dropout calls to keepbit, in forward and when a checkpoint runs them again."""
