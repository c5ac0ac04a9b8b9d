"""Linear predictors from formulas in the notation of R, lme4 and mgcv.

A formula is data, and none of it is run as code. It goes through these files in turn:

    syntax                  its text as a tree
    algebra                 that tree as a list of terms
    variables               the value of each variable, from `columns` and the closed table in `functions`
    coding                  the terms as a design matrix
    fixed, groups, smooths  the parameters of each kind of term, and what they add to the predictor

"Under a fit" means that the model runs on new rows, with the levels and constants that a fit has kept.
"""
