"""Run rows that do not merge in blocks that fit the cache, or that devices share."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression
from ppl._graph.rows import RowFunction
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import LargeSite
from ppl._rewrites.likelihood.least_squares import has_rows, normal_log_density, weight_and_constant

_CACHED_NUMBERS = 2**15  # so few need no blocks
_MATRIX_COLUMNS, _CACHED_MATRIX = 16, 2**21  # a wide matrix is quicker read twice from the outer cache than copied


class InBlocks(LikelihoodRewrite):
    name, merges = "blocks", False

    def total(self, site: LargeSite) -> Total | None:
        if (function := _worth_blocks(site)) is None:
            return None
        weights = [np.moveaxis(site.weights, site.rows.axis(site.terms) or 0, 0)] if site.weights.ndim else []
        summed = site.summed(function, site.weighted, weights)
        return summed and Total([summed], cells=site.rows.size)


class SumOfSquares(LikelihoodRewrite):
    """Blocks of a normal likelihood. With the scale taken out of the sum, its gradient needs no pass over the rows."""

    name, merges = "blocks", False

    def total(self, site: LargeSite) -> Total | None:
        if site.squares is None or _worth_blocks(site) is None:
            return None
        (loc, scale), (y, constant) = site.squares.arguments, site.squares.response()
        known, spread = site.without_factor(scale)
        if (function := site.rows.function(loc)) is None or has_rows(site.rows, spread):
            return None

        def squares(loc: Array, y: Array, precision: Array | None = None) -> Array:
            return (loc - y) ** 2 if precision is None else precision * (loc - y) ** 2

        precision = site.weights / known**2
        arrays = [y, np.broadcast_to(precision, y.shape)] if np.ndim(precision) else [y]
        if (summed := site.summed(function, squares, arrays)) is None:
            return None
        count, normalising = weight_and_constant(site.weights, known, y.shape)
        spread = Expression.made(lambda scale: jnp.ravel(scale)[0], spread)
        factor = Expression.made(lambda scale: -0.5 / scale**2, spread)
        rest = Expression.made(
            lambda scale, constant: jnp.sum(normal_log_density(jnp.zeros(()), scale, count) + normalising) + constant,
            spread,
            site.constant(constant),
        )
        return Total([summed._replace(factor=factor)], rest, site.rows.size)


def _worth_blocks(site: LargeSite) -> RowFunction | None:
    """The function of a row, if the site's rows stand apart and are too many for the cache or for one device."""
    rows = site.rows
    if (function := rows.function(site.terms)) is None or site.hardware.devices > 1:
        return function
    numbers = sum(rows.graph.types[variable].size for variable in function.data)
    cached = _CACHED_MATRIX if numbers >= _MATRIX_COLUMNS * rows.size else _CACHED_NUMBERS
    return function if site.hardware.on_cpu and numbers > cached else None
