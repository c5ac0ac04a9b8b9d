"""A quicker way to sum the log likelihood of binary outcomes, at points near a centre.

A point is a vector of *features*, the regression's coefficients. Near the centre, each row's linear predictor η has
moved by only a small δ. The terms of the log likelihood up to δ² are a quadratic in the features. What is left is a
short series in δ, and so small that single precision gives it to the last digit of the whole. A *pass* reads all the
rows once, to sum that series at several points.
"""

import math
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial
from scipy.special import expit

from ppl.inference._surrogate.kernels import BLOCK, compiled, on_cpu
from ppl.inference._surrogate.passes import Passes, RowBlock, in_passes, scratch

WIDTH = 64  # the points of a pass, which in single precision fill the scratch memory
# Within this δ, the terms of a row beyond this degree come to less than 1e-10.
_REACH = 0.25
_DEGREE = 8


@cache
def _coefficients() -> list[Polynomial]:
    """The coefficients of δ³ and higher powers in log(1 + exp(η + δ)), as polynomials in the probability p at η."""
    derivatives = [Polynomial([0, 1])]
    while len(derivatives) < _DEGREE:
        derivatives.append(derivatives[-1].deriv() * Polynomial([0, 1, -1]))
    return [each / math.factorial(order) for order, each in enumerate(derivatives, 1)][2:]


def _higher_terms(moves: Array, levels: Array, weights: Array, coefficients: Array) -> Array:
    """The sum over a block's rows of the terms from δ³ on, at each point; NaN where some δ is beyond `_REACH`.

    δ is `moves`, by row and point, plus `levels`, the part that is the same in every row.
    """
    delta = moves + levels
    series = jnp.zeros((), moves.dtype)
    for coefficient in coefficients[::-1, :, None]:
        series = series * delta + coefficient
    is_in_reach = (abs(delta) < _REACH) | (weights[:, None] == 0)
    first, *others = jnp.split(jnp.where(is_in_reach, series * delta**3, np.nan), 8)
    return jax.lax.optimization_barrier(sum(others, first)).sum(0)  # XLA fuses additions, and not a reduction


class BinarySeries:
    """The log likelihood of binary outcomes, expanded about a centre."""

    def __init__(self, passes: Passes, centre: np.ndarray) -> None:
        self._passes = passes
        self._centre = centre
        self._higher: dict[RowBlock, tuple[Array, Array]] = {}  # the weights, and each row's coefficients
        self._value = 0.0
        self._slope = np.zeros(len(centre))
        self._information = np.zeros((len(centre), len(centre)))
        for value, slope, information in passes.map(self._expand):
            self._value += value
            self._slope += slope
            self._information += information
        shapes = (BLOCK, WIDTH), (WIDTH,), (BLOCK,), (len(_coefficients()), BLOCK)
        self._kernel = compiled(_higher_terms, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])

    def _expand(self, block: RowBlock) -> tuple[float, np.ndarray, np.ndarray]:
        """A block's value, slope and information at the centre. Its higher coefficients are kept."""
        regression = block.regression
        weights = regression.weights
        successes = regression.data[0]
        eta = regression.predictor(self._centre)
        p = expit(eta)
        table = np.vstack([weights, *(weights * each(p) for each in _coefficients())], dtype=np.float32)
        table = np.pad(table, [(0, 0), (0, BLOCK - block.count)])
        self._higher[block] = on_cpu((table[0], table[1:]))
        value = weights @ (successes * eta - np.logaddexp(0, eta))
        return value, regression.transposed(weights * (successes - p)), regression.gram(weights * p * (1 - p))

    def totals(self, points: np.ndarray) -> np.ndarray:
        """The log likelihood at each point, with NaN for any that is too far from the centre."""
        gaps = points - self._centre
        quadratic = [self._value + gap @ (self._slope - self._information @ gap / 2) for gap in gaps]
        return quadratic - in_passes(self._higher_totals, gaps.astype(np.float32), WIDTH)

    def _higher_totals(self, gaps: np.ndarray) -> np.ndarray:
        """The terms from δ³ on, summed over all rows. Each column of `gaps` is a point less the centre."""
        levels = on_cpu(self._passes.regression.level(gaps))

        def total(block: RowBlock) -> np.ndarray:
            moves = scratch.array((BLOCK, WIDTH), np.float32)
            block.regression.varying(gaps, moves[: block.count])
            moves[block.count :] = 0
            return np.asarray(self._kernel(moves, levels, *self._higher[block]), float)

        return np.sum(list(self._passes.map(total)), 0)
