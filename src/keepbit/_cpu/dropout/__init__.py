"""Dropout, with a drawn mask or a given one."""
