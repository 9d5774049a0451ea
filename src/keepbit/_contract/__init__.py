"""The checks that the front ends share. Only `BitMask` and the checks of an index read data."""
