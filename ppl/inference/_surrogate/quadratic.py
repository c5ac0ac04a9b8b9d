"""Fit the quadratic, choose the rows that stay exact, and judge the result by its weights.

The *surrogate* stands in for a regression's log likelihood. It is a quadratic, plus the true log densities of the
*exact rows*, which are those that a quadratic suits least. A point is a vector of *features*: the coefficients of the
linear predictor η, and then the *shared values*, such as a dispersion, which every row reads.

A point's *weight* is its true likelihood over the surrogate's, and to *score* a point is to find that. The *spread* is
the sd of the log weights. A *probe* is a move far into the tails, where the weight must not be large. A *pass* reads
all the rows once, and an *expansion* is the log likelihood to second order.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._regression.regression import Factor, Regression
from ppl._speedups.blocks import with_gradients
from ppl._speedups.cells import find_cells
from ppl._speedups.runs import taken
from ppl._utils.arrays import Tensor
from ppl.inference._surrogate import series
from ppl.inference._surrogate.costs import row_cost
from ppl.inference._surrogate.mode import WIDTH, Peak
from ppl.inference._surrogate.passes import Passes

# The number of exact rows is one of these two, so that only two programs are compiled. Even the larger is cheap.
_FEW_EXACT_ROWS = 256
_MANY_EXACT_ROWS = 4096
_MAX_EXACT_SHARE = 1 / 8
_WORTH_MORE_ROWS = 0.75  # the larger number is taken if it leaves at most this share of the spread
# At a spread of 0.35 about 80% of draws are accepted; much beyond that the chains stick, and plain NUTS is
# better. At 0.05, 97% are accepted, which leaves nothing to gain.
_MAX_SPREAD = 0.35
_GOOD_SPREAD = 0.05
_ROWS_IN_A_CELL = 4  # on average. With fewer, gathering the cells' effects costs about what it saves
_DRAWS = 48  # that the spread is estimated from, to about a tenth
_PROBE_SDS = 4  # how far out the tails are probed, which is as far as some thousands of draws go
_MAX_PROBE = 2.5  # the most that a log weight may rise there. A chain would stay for about exp of that many draws
_NODE = 3**0.5  # of Gauss and Hermite's rule, in sds
_ROUNDING = 1e-13  # of the log likelihood, as a share: what a sum of very many rows loses anyway
_WIDTH_AT_UNIT_SPREAD = 4  # one draw for each of the usual four chains


class QuadraticLikelihood(NamedTuple):
    """The surrogate for all but the exact rows. The fields' names are part of the checkpoint format."""

    centre: np.ndarray
    value: np.ndarray
    slope: np.ndarray
    information: np.ndarray
    exact_rows: np.ndarray
    probes: np.ndarray  # moves far out into the tails
    spread: np.ndarray  # of the log weights, as expected
    is_recentred: np.ndarray  # whether the centre is the posterior's, and not the likelihood's

    def at(self, features: Tensor) -> Tensor:
        """The value at one point, which may be traced."""
        gap = features - self.centre
        rise = gap @ (self.slope - self.information @ gap / 2)
        return (self.value + rise)[0]  # `value` is an array, since a scalar would be compiled in anew for each fit


class Remainder:
    """A surrogate, and the exact log likelihood less that: the log of a draw's weight."""

    def __init__(self, passes: Passes, quadratic: QuadraticLikelihood) -> None:
        self.quadratic = quadratic
        self.exact_rows = quadratic.exact_rows
        self._exact = passes.regression.subset(self.exact_rows)
        self._passes = passes.without(self.exact_rows)

    def log_likelihood(self, features: Array) -> Array:
        """The surrogate in a trace: the quadratic, and the terms of the exact rows."""
        exact = self._exact
        sizes = [1, exact.dense.shape[1], *(factor.count for factor in exact.factors)]
        level, coefficients, *effects, shared = jnp.split(features, np.cumsum(sizes))
        eta = level + exact.offset + exact.dense @ coefficients + _of_factors(exact, effects)
        kernel = self._passes.kernels.for_rows(exact.rows)
        terms, *slopes = kernel(lax.stop_gradient((eta, shared)), exact.weights, exact.data)
        return with_gradients(terms.sum(), slopes, [eta, shared]) + self.quadratic.at(features)

    @property
    def width(self) -> int:
        """How many draws are best scored together. That shares a pass's overhead, but wastes what follows a rejection.

        The waste grows with the width times the spread, so the best width goes as one over the spread's root.
        """
        best = _WIDTH_AT_UNIT_SPREAD / np.sqrt(self.quadratic.spread + 1e-9)
        return 2 ** round(np.log2(np.clip(best, _WIDTH_AT_UNIT_SPREAD, series.WIDTH)))

    @property
    def cost(self) -> float:
        """The price of scoring a draw, in operations."""
        regression = self._passes.regression
        return regression.rows * row_cost(regression, len(self.quadratic.centre))

    @property
    def stored(self) -> Mapping[str, np.ndarray]:
        return self.quadratic._asdict()

    @cached_property
    def _series(self) -> series.BinarySeries | None:
        """The quicker series for binary outcomes, or None if it does not apply or is not accurate here.

        It applies if draws are scored in the widest batches. It is checked against a plain pass at some probes, since
        columns of data far from 0 make it lose digits.
        """
        if not self._passes.kernels.is_binary or self.width < series.WIDTH:
            return None
        quick = series.BinarySeries(self._passes, self.quadratic.centre)
        probes = self.quadratic.probes[:WIDTH]
        points = self.quadratic.centre + probes
        plain = self._passes.totals(points, WIDTH)
        return quick if (abs(quick.totals(points) - plain) < _ROUNDING * abs(plain)).all() else None

    def _totals(self, points: np.ndarray, width: int) -> np.ndarray:
        """The exact log likelihood of the rows that the quadratic stands for."""
        if self._series is None:
            return self._passes.totals(points, width)
        found = self._series.totals(points)
        is_far = np.isnan(found)
        if is_far.any():
            found[is_far] = self._passes.totals(points[is_far], WIDTH)
        return found

    def log_weights(self, features: np.ndarray, width: int = WIDTH) -> np.ndarray:
        """The log weight of each point, for features with any leading axes."""
        points = features.reshape(-1, features.shape[-1])
        with np.errstate(all="ignore"):
            found = self._totals(points, width) - [self.quadratic.at(point) for point in points]
        return np.where(np.isnan(found), -np.inf, found).reshape(features.shape[:-1])

    def judged(self, draws: np.ndarray, centre: np.ndarray) -> tuple[float, str | None]:
        """The spread over some draws, and the reason why the surrogate will not do, or None if it will.

        The spread must be small, and no probe's weight may be far above that of `centre`, where the probes start. They
        are not compared with the draws, since in many dimensions no draw is near the centre or has its weight.
        """
        log_weights = self.log_weights(np.vstack([draws, centre, centre + self.quadratic.probes]))
        inside, at_centre, outside = np.split(log_weights, [len(draws), len(draws) + 1])
        spread = float(inside.std()) if np.isfinite(inside).all() else np.inf
        if spread > _MAX_SPREAD:
            return spread, f"its log weights have an sd of {spread:.2g}"
        if outside.max() > at_centre.item() + _MAX_PROBE:
            return spread, "its tails are too light"
        return spread, None


def _of_factors(regression: Regression, effects: list[Array]) -> Array | int:
    """The factors' part of η, in a trace. Where many rows have the same effects, those are added up once."""

    def total(factors: Sequence[Factor]) -> Array | int:
        return sum(taken(table, each.codes) * each.columns[0] for each, table in zip(factors, effects, strict=True))

    arrays = [array for factor in regression.factors for array in (factor.codes, *factor.columns)]
    cells = find_cells(arrays, regression.rows, regression.rows / _ROWS_IN_A_CELL) if arrays else None
    if cells is None:
        return total(regression.factors)
    by_cell = lax.optimization_barrier(total(regression.subset(cells.examples).factors))
    return taken(jnp.asarray(by_cell), cells.codes.astype(np.int32))


def fitted(passes: Passes, peak: Peak, is_recentred: bool) -> Remainder | None:
    """The surrogate about the peak's point, or None if none passes `Remainder.judged`.

    It is fitted with few exact rows first. Unless that gives a very small spread, it is fitted with many too, and those
    are kept if the few failed or the spread falls clearly.
    """
    regression = passes.regression
    root, projection = peak.approximation(regression.size)
    row_sds = passes.norms(root)
    shared_sds = np.linalg.norm(root[regression.size :], axis=1)
    steps = np.maximum(_NODE * row_sds, 1e-300), _NODE * shared_sds
    misfits = passes.expansion(peak.point, *steps).misfits
    worst_first = np.argsort(-np.nan_to_num(misfits, nan=np.inf), kind="stable")
    draws = peak.point + np.random.default_rng(0).normal(size=(_DRAWS, len(root))) @ root.T
    best = None
    most = min(_MANY_EXACT_ROWS, int(_MAX_EXACT_SHARE * regression.rows))
    for count in sorted({min(_FEW_EXACT_ROWS, most), most}):
        exact_rows = np.sort(worst_first[:count])
        others = passes.without(exact_rows)
        expansion = others.expansion(peak.point, *steps)
        if not expansion.is_finite:
            continue
        candidate = QuadraticLikelihood(
            centre=peak.point,
            value=np.array([expansion.value]),
            slope=expansion.slope @ projection,
            information=_concave(projection.T @ expansion.information @ projection, peak.units),
            exact_rows=exact_rows,
            probes=_probes(others, root, row_sds),
            spread=np.array(np.inf),
            is_recentred=np.array(is_recentred),
        )
        spread, fault = Remainder(passes, candidate).judged(draws, peak.point)
        if not fault and (best is None or spread < _WORTH_MORE_ROWS * best.spread):
            best = candidate._replace(spread=np.array(spread))
        if best and best.spread < _GOOD_SPREAD:
            break
    return best and Remainder(passes, best)


def _concave(information: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The nearest information with no negative eigenvalue, so that the sampler cannot run away."""
    values, vectors = np.linalg.eigh(information * np.outer(units, units))
    vectors = vectors / units[:, None]
    negative_values = np.minimum(values, 0)
    negative_part = (vectors * negative_values) @ vectors.T
    return information - negative_part


def _probes(passes: Passes, root: np.ndarray, row_sds: np.ndarray) -> np.ndarray:
    """Moves of `_PROBE_SDS` sds, in both directions, that each change one shared value or one row's η the most.

    `root` is a root of the covariance. Every shared value gets such moves. So do the rows that rank 1st, 2nd, 4th, 8th
    and so on by the sd of their η, largest first.
    """
    regression = passes.regression
    least_certain_first = np.argsort(np.where(regression.weights == 0, 0, -row_sds), kind="stable")
    ranks = 2 ** np.arange(int(np.log2(np.count_nonzero(regression.weights)))) - 1
    uncertain_rows = regression.subset(least_certain_first[ranks])
    directions = np.vstack([uncertain_rows.times(root), root[regression.size :]])
    moves = _PROBE_SDS * (directions / np.linalg.norm(directions, axis=1, keepdims=True)) @ root.T
    return np.vstack([moves, -moves])
