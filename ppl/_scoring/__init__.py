"""Score a model: the pointwise likelihood, leave-one-out, cross-validation and the evidence.

These words have one meaning throughout:

    entry   one number of an outcome
    event   the entries that have one joint density: a number, a vector or a whole series
    term    what gets one score: an event, or one time of a series
    place   the position of a term among all of its outcome's terms, flattened
    copy    one of the rows that a whole weight stands for
"""
