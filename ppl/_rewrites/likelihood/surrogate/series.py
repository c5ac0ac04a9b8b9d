"""A quicker pass for binary outcomes near the centre, where each η has moved by only a small δ.

The terms of the log likelihood up to δ² are a quadratic in the features. What is left is a short series in δ, and so
small that single precision gives it to the last digit of the whole.
"""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial

from ppl._rewrites.likelihood.surrogate.passes import Block, Passes, compiled, on_cpu, scratch

WIDTH, _LENGTH = 64, 2**13  # the points of a pass, and the rows of a block
_DEGREE, _REACH = 8, 0.25  # within that δ, the later terms of a row come to less than 1e-10


@cache
def _coefficients() -> list[Polynomial]:
    """Of δ³ and so on in log(1 + exp(η + δ)), as polynomials in the probability p at η."""
    derivatives = [Polynomial([0, 1])]
    while len(derivatives) < _DEGREE:
        derivatives.append(derivatives[-1].deriv() * Polynomial([0, 1, -1]))
    return [each / math.factorial(order) for order, each in enumerate(derivatives, 1)][2:]


def _higher_terms(moves: Array, levels: Array, weights: Array, coefficients: Array) -> Array:
    """Their sum at each point, or NaN if some row is out of reach."""
    delta, series = moves + levels, jnp.zeros((), moves.dtype)
    for coefficient in coefficients[::-1, :, None]:
        series = series * delta + coefficient
    is_in_reach = (abs(delta) < _REACH) | (weights[:, None] == 0)
    parts = jnp.split(jnp.where(is_in_reach, series * delta**3, np.nan), 8)
    return jax.lax.optimization_barrier(sum(parts[1:], parts[0])).sum(0)


class Series:
    def __init__(self, passes: Passes, centre: np.ndarray) -> None:
        from scipy.special import expit

        def expand(block: Block) -> tuple[Any, ...]:
            predictor, weights = block.predictor(centre), block.table.weights
            successes, p = block.table.data[0], expit(predictor)
            higher = [weights * each(p) for each in _coefficients()]
            padded = np.pad(np.vstack([weights, *higher], dtype=np.float32), [(0, 0), (0, _LENGTH - block.count)])
            self._higher[block] = on_cpu((padded[0], padded[1:]))
            value = weights @ (successes * predictor - np.logaddexp(0, predictor))
            return (
                value,
                block.transposed((weights * (successes - p))[:, None])[:, 0],
                block.gram(weights * p * (1 - p)),
            )

        self._passes, self._centre, self._higher = passes, centre, dict[Block, Any]()
        parts = zip(*passes.map(expand, _LENGTH), strict=True)
        self._value, self._slope, self._information = (np.sum(each, 0) for each in parts)
        shapes = (_LENGTH, WIDTH), (WIDTH,), (_LENGTH,), (len(_coefficients()), _LENGTH)
        self._kernel = compiled(_higher_terms, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])

    def totals(self, points: np.ndarray) -> np.ndarray:
        """The log likelihood at each point, with NaN for any that is too far from the centre."""
        return np.concatenate([self._one_pass(points[start : start + WIDTH]) for start in range(0, len(points), WIDTH)])

    def _one_pass(self, points: np.ndarray) -> np.ndarray:
        gaps = points - self._centre
        columns = np.ascontiguousarray(np.resize(gaps, (WIDTH, gaps.shape[1])).T, np.float32)
        levels = on_cpu(np.float32(self._passes.table.ones[0]) * columns[0])

        def higher(block: Block) -> np.ndarray:
            moves = scratch.array((_LENGTH, WIDTH), np.float32)
            block.without_level(columns, moves[: block.count])
            moves[block.count :] = 0
            return np.asarray(self._kernel(moves, levels, *self._higher[block]), float)

        quadratic = [self._value + gap @ (self._slope - self._information @ gap / 2) for gap in gaps]
        return quadratic - np.sum(self._passes.map(higher, _LENGTH), 0)[: len(points)]
