"""Each operator once, for every framework: its checks, its kernels, its formula and its derivatives.

A formula takes checked arguments, with masks in their aligned shape. It selects a hidden or dropped value
away before any nonlinear step and never multiplies it by 0, so a NaN there reaches no result or derivative.
"""
