"""The rewrite: where a surrogate pays, and the log density that the sampler then moves on."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph import host
from ppl._graph.expression import Expression
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import LargeSite
from ppl._rewrites.likelihood.least_squares import has_rows
from ppl._rewrites.likelihood.surrogate.mode import Mode, common_mode, concave_mode, expanded_at
from ppl._rewrites.likelihood.surrogate.passes import TERM_COST, Kernels, Passes, Table
from ppl._rewrites.likelihood.surrogate.quadratic import Quadratic, Remainder, fitted
from ppl._rewrites.likelihood.surrogate.regression import Regression, regression_of
from ppl._speedups.blocks import with_gradients
from ppl._speedups.cells import find_cells
from ppl._speedups.logarithms import with_quick_logs
from ppl._speedups.runs import taken
from ppl._target import START_RADIUS

MIN_WORK = 10**6  # rows × (columns + what a row's term costs), below which plain NUTS takes only seconds
_MAX_FEATURES, _ROWS_PER_FEATURE = 600, 50
_MERGING_GAIN = 16  # rows that merge by so much are cheaper to differentiate than to score


class Surrogate(LikelihoodRewrite):
    name = "surrogate"

    def total(self, site: LargeSite) -> Total | None:
        if site.surrogate is None or not (site.surrogate.stored or _may_pay(site)):
            return None
        if (regression := regression_of(site)) is None:
            return None
        anywhere = np.random.default_rng(0).uniform(-START_RADIUS, START_RADIUS, len(site.example[0]))
        start = _features_at(site, regression, anywhere[None])[0]
        if not (site.surrogate.stored or _pays(site, regression, len(start))):
            return None
        table = Table.of(regression, np.broadcast_to(site.weights, site.shape).astype(float))
        effects = sum(each.size for each in regression.design.tables)
        kernels = Kernels(regression, table, len(start) - 1 - table.dense.shape[1] - effects)
        passes = Passes(table, kernels, effects)
        remainder = _remainder(site, regression, passes, start) if kernels.is_resizable else None
        if remainder is None:
            return None
        quadratic, features = remainder.quadratic, regression.features
        exact = table.rows(quadratic.exact_rows)
        own = Expression.made(lambda each: quadratic.at(each) + _exact_total(exact, kernels, effects, each), features)
        rest = Expression.made(jnp.add, own, site.constant(regression.constant))
        return Total((), rest, len(quadratic.exact_rows), (features, remainder))


def _may_pay(site: LargeSite) -> bool:
    """A quick test, by all the data that the site reads. Normal rows of one scale are least squares, and exact."""
    if site.squares and not has_rows(site.rows, site.without_factor(site.squares.arguments[1])[1]):
        return False
    numbers = sum(np.size(array) for array in site.rows.graph.only(site.terms).constants.values())
    return numbers + TERM_COST * site.rows.size >= MIN_WORK


def _pays(site: LargeSite, regression: Regression, features: int) -> bool:
    design, rows = regression.design, np.count_nonzero(np.broadcast_to(site.weights, site.shape))
    cost = TERM_COST + len(design.columns) + len(design.tables)
    if features > min(_MAX_FEATURES, rows / _ROWS_PER_FEATURE) or rows * cost < MIN_WORK:
        return False
    arrays = [*design.matrices, *(a for table in design.tables for a in (table.codes, table.column) if a is not None)]
    arrays += [] if site.reductions else regression.data  # without sufficient statistics, only equal rows merge
    return find_cells(arrays, site.rows.size, max(rows / _MERGING_GAIN, MIN_WORK / cost / 4)) is None


def _features_at(site: LargeSite, regression: Regression, positions: np.ndarray) -> np.ndarray:
    features = regression.features
    centring = site.example[1:]
    graph = site.rows.graph.only({variable: variable for variable in features.variables})
    return np.array([features.of(host.evaluate(graph, x, centring)) for x in positions])


def _remainder(site: LargeSite, regression: Regression, passes: Passes, start: np.ndarray) -> Remainder | None:
    assert site.surrogate is not None
    if site.surrogate.stored:
        return Remainder(passes, Quadratic(**site.surrogate.stored))
    mode = _centre(site, regression, passes, start)
    return mode and fitted(passes, mode, is_recentred=site.surrogate.centre is not None)


def _centre(site: LargeSite, regression: Regression, passes: Passes, start: np.ndarray) -> Mode | None:
    """Where to expand the likelihood. If it may have several modes, that must be in the one that plain NUTS finds."""
    assert site.surrogate is not None
    centre = site.surrogate.centre
    given = None if centre is None else expanded_at(passes, centre, expanded_at(passes, centre))
    if regression.is_concave:
        return concave_mode(passes, start) if centre is None else given
    bulk = _features_at(site, regression, site.surrogate.bulk())
    if centre is None:
        return common_mode(passes, bulk)
    return given if given and all(map(given.holds, bulk)) else None


def _exact_total(table: Table, kernels: Kernels, effects: int, features: Array) -> Array:
    columns = table.dense.shape[1]
    level, coefficients, by_level, shared = jnp.split(features, np.cumsum([1, columns, effects]))
    predictor = table.offset + level + table.dense @ coefficients
    if cells := table.cells():
        by_cell = lax.optimization_barrier(_effects(table.rows(cells.examples), by_level))
        predictor += taken(by_cell, cells.codes.astype(np.int32))
    else:
        predictor += _effects(table, by_level)
    fixed = lax.stop_gradient((predictor, shared))
    terms, *slopes = with_quick_logs(kernels.for_rows(len(table.weights)))(fixed, table.weights, table.data)
    return with_gradients(terms.sum(), slopes, [predictor, shared])


def _effects(table: Table, by_level: Array) -> Array | int:
    factors = zip(table.codes.T, table.loadings.T, strict=True)
    return sum(loadings * taken(by_level, codes) for codes, loadings in factors)
