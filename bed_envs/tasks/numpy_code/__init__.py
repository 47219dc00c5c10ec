"""Calling a model's functions where they are NumPy or SciPy code, such as an ODE solver, and seldom if that is slow.

Such a function takes the parameters and some *items*, which are designs or decisions, and returns a distribution or
numbers. Shapes: B problems, Q items and S draws of the parameters.
"""
