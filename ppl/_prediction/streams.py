"""The streams of a seed, which keep apart the random numbers that are drawn for different uses."""

from enum import IntEnum


class Stream(IntEnum):
    """The number that goes with the seed for each use. Changing one changes what a seed gives.

    Sampling takes 0 for its starts and 1 for its transitions, and the refits of `loo` and `cross_validate` take 5.
    """

    DERIVED = 2  # the sites that a fit gets after sampling
    INFERRED = 3  # unknowns that a fit lacks, drawn given new outcomes
    REPLICATED = 4  # fresh draws of outcomes that served as evidence for others
    FORECAST = 6  # the times of a series after the fitted ones
    AVERAGED = 7  # what `effect` draws afresh and averages over
