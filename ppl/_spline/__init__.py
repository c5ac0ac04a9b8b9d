"""Penalised splines, written with the statements that any model has.

`splines` has the mathematics of each kind, `bases` fits one to the rows, and `statement` declares its parameters.
"""
