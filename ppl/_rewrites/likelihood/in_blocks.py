"""Sum a likelihood whose rows cannot be merged in blocks of rows, which fit the cache or are split over devices."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression
from ppl._graph.rows import RowFunction
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import LargeSite
from ppl._rewrites.likelihood.least_squares import normal_constant, normal_log_density, total_weight

_CACHED_NUMBERS = 2**15  # data of no more numbers than this would make one block anyway
# A matrix of so many columns is quicker read twice from the outer cache than copied into blocks, up to 16 MB.
_MATRIX_COLUMNS = 16
_CACHED_MATRIX = 2**21


class InBlocks(LikelihoodRewrite):
    """Blocks of any likelihood whose rows do not read each other."""

    name = "blocks"
    merges = False

    def total(self, site: LargeSite) -> Total | None:
        function = _worth_blocks(site)
        if function is None:
            return None
        summed = site.summed(function, site.weighted, [site.weights_by_row] if site.weights.ndim else [])
        return summed and Total([summed], cells=site.rows.size)


class SumOfSquares(LikelihoodRewrite):
    """Blocks of a normal likelihood whose scale is a known factor times one unknown, `spread`.

    The blocks sum only the weighted squares. `spread` is applied afterwards, so its gradient needs no pass over rows.
    """

    name = "blocks"
    merges = False

    def total(self, site: LargeSite) -> Total | None:
        if site.squares is None or _worth_blocks(site) is None:
            return None
        loc, scale = site.squares.arguments
        differs_by_column = not {1, site.rows.size}.issuperset(site.rows.graph.types[scale].shape)
        if differs_by_column:
            return None
        known, spread = site.without_factor(scale)
        function = site.rows.function(loc)
        if function is None or site.rows.any_has_rows(spread.variables):
            return None

        def squares(loc: Array, y: Array, precision: Array | None = None) -> Array:
            return (loc - y) ** 2 if precision is None else precision * (loc - y) ** 2

        y, constant = site.squares.response()
        precision = site.weights / known**2
        summed = site.summed(function, squares, [y, np.broadcast_to(precision, y.shape)] if precision.ndim else [y])
        if summed is None:
            return None
        count = total_weight(site)
        spread = Expression.made(lambda scale: jnp.ravel(scale)[0], spread)
        factor = Expression.made(lambda scale: -0.5 / scale**2, spread)
        of_scale = Expression.made(lambda scale: jnp.sum(normal_log_density(jnp.zeros(()), scale, count)), spread)
        rest = Expression.added(of_scale, site.constant(constant + normal_constant(known)))
        return Total([summed._replace(factor=factor)], rest, site.rows.size)


def _worth_blocks(site: LargeSite) -> RowFunction | None:
    """The function that gives each row's log density, or None if blocks would not pay or the rows read each other.

    Blocks pay if there are several devices, or on a CPU if the data is too large for the cache.
    """
    rows = site.rows
    function = rows.function(site.terms)
    if function is None or site.hardware.devices > 1:
        return function
    numbers = sum(rows.graph.types[variable].size for variable in function.data)
    cached = _CACHED_MATRIX if numbers >= _MATRIX_COLUMNS * rows.size else _CACHED_NUMBERS
    return function if site.hardware.on_cpu and numbers > cached else None
