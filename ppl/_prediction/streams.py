"""The streams of a seed, which keep apart the random numbers that are drawn for different uses."""

from enum import IntEnum


class Stream(IntEnum):
    """A run takes 0 for its starts and 1 for its transitions. To change a number changes what a seed gives."""

    DERIVED = 2
    INFERRED = 3
    REPLICATED = 4
    FORECAST = 6
    AVERAGED = 7
