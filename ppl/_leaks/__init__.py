"""Find out which distributions read which outcomes, by shuffling the outcomes among a model's arguments.

A cell is one value of a column among the arguments, and an entry one value of an outcome.
"""
