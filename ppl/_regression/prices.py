"""The estimated cost, or price, of plain NUTS, which a faster method must beat to be chosen.

The unit is one arithmetic operation, as `Graph.operations` counts them. The weights were fitted to timings of ten mixed
models, and come within a factor of two of each timing.
"""

FOR_A_PRODUCT = 0.18  # of each multiplication in a product of matrices
FOR_AN_EVALUATION = 1000  # of any density within a loop, however small it is
_FOR_A_COORDINATE = 50  # in a step of NUTS, whatever the rows
_STEPS = 32  # for an effective draw: 16 for a draw, and about two draws


def step_of_nuts(coordinates: int, operations: float) -> float:
    """The price of one step, where the log density takes so many operations."""
    return _FOR_A_COORDINATE * coordinates + operations


def draw_of_nuts(coordinates: int, operations: float) -> float:
    """The price of an effective draw."""
    return _STEPS * step_of_nuts(coordinates, operations)
