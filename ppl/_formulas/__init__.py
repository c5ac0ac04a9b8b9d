"""Linear predictors from formulas in lme4's notation.

formulaic parses them, and decides the coding of their columns.
"""
