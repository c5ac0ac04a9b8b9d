"""Fit the quadratic, choose the rows that stay exact, and judge the result by its weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppl._rewrites.likelihood.surrogate import series
from ppl._rewrites.likelihood.surrogate.mode import WIDTH, Mode
from ppl._rewrites.likelihood.surrogate.passes import TERM_COST, Passes

_FEW_EXACT_ROWS, _MANY_EXACT_ROWS, _MAX_EXACT_SHARE = 256, 4096, 1 / 8
# Of the log weights. At 0.35 about 80% of draws are accepted; much beyond that the chains stick, and plain NUTS is
# better.
_GOOD_SPREAD, _MAX_SPREAD = 0.05, 0.35
_WORTH_MORE_ROWS = 0.75  # more rows stay exact if they leave at most this share of the spread
_DRAWS = 48
_PROBE_SDS, _MAX_PROBE = 4, 2.5  # how far out the tails are probed, and the most that a log weight may rise there
_NODE = 3**0.5  # of Gauss and Hermite's rule, in sds
_ROUNDING = 1e-13  # of the log likelihood
_WIDTH_AT_UNIT_SPREAD, _MAX_WIDTH = 4, 64


class Quadratic(NamedTuple):
    """The surrogate for all but the exact rows. The fields' names are part of the checkpoint format."""

    centre: np.ndarray
    value: np.ndarray
    slope: np.ndarray
    information: np.ndarray
    exact_rows: np.ndarray
    probes: np.ndarray  # moves far out into the tails
    spread: np.ndarray  # of the log weights, as expected
    is_recentred: np.ndarray  # whether the centre is the posterior's, and not the likelihood's

    def at(self, features: np.ndarray) -> np.ndarray:
        """The value at one point, which may be traced."""
        gap = features - self.centre
        rise = gap @ (self.slope - self.information @ gap / 2)
        return (self.value + rise)[0]  # a scalar of the data would be compiled in, so each fit would compile again


class Remainder:
    """The exact log likelihood less the surrogate: the log of a draw's weight."""

    def __init__(self, passes: Passes, quadratic: Quadratic) -> None:
        self._passes, self.quadratic = passes.without(quadratic.exact_rows), quadratic

    @property
    def width(self) -> int:
        """So many draws are best scored together: that shares a pass's overhead, but wastes what follows a rejection.

        The waste grows with the width times the spread, so the best width goes as one over the spread's root.
        """
        best = _WIDTH_AT_UNIT_SPREAD / np.sqrt(self.quadratic.spread + 1e-9)
        return 2 ** round(np.log2(np.clip(best, _WIDTH_AT_UNIT_SPREAD, _MAX_WIDTH)))

    @property
    def cost(self) -> float:
        table = self._passes.table
        return self._passes.size * (TERM_COST + table.dense.shape[1] + table.codes.shape[1])

    @property
    def stored(self) -> Mapping[str, np.ndarray]:
        return self.quadratic._asdict()

    @cached_property
    def _series(self) -> series.Series | None:
        """If the rows suit one, and it gives the plain pass's numbers. Columns far from 0 would lose its digits."""
        if not self._passes.is_binary or self.width < series.WIDTH:
            return None
        quick = series.Series(self._passes, self.quadratic.centre)
        points = self.quadratic.centre + self.quadratic.probes[:WIDTH]
        errors = abs(quick.totals(points) - (plain := self._passes.totals(points, WIDTH)))
        return quick if (errors < _ROUNDING * abs(plain)).all() else None

    def _totals(self, points: np.ndarray, width: int) -> np.ndarray:
        if self._series is None:
            return self._passes.totals(points, width)
        found = self._series.totals(points)
        if (is_far := np.isnan(found)).any():
            found[is_far] = self._passes.totals(points[is_far], WIDTH)
        return found

    def log_weights(self, features: np.ndarray, width: int = WIDTH) -> np.ndarray:
        points = features.reshape(-1, features.shape[-1])
        with np.errstate(all="ignore"):
            found = self._totals(points, width) - [self.quadratic.at(point) for point in points]
        return np.where(np.isnan(found), -np.inf, found).reshape(features.shape[:-1])

    def judged(self, draws: np.ndarray, centre: np.ndarray) -> tuple[float, str | None]:
        """The spread of the log weights over some draws, and why the surrogate will not do, if so."""
        inside, outside = np.split(self.log_weights(np.vstack([draws, centre + self.quadratic.probes])), [len(draws)])
        spread = float(inside.std()) if np.isfinite(inside).all() else np.inf
        if spread > _MAX_SPREAD:
            return spread, f"its log weights have an sd of {spread:.2g}"
        return spread, "its tails are too light" if outside.max() > inside.mean() + _MAX_PROBE else None


def fitted(passes: Passes, mode: Mode, is_recentred: bool) -> Remainder | None:
    """The surrogate about a point, with the fewest exact rows that do; or None if none would."""
    (root, projection), generator = mode.approximation(passes.coefficients), np.random.default_rng(0)
    row_sds, shared_sds = passes.norms(root), np.linalg.norm(root[passes.coefficients :], axis=1)
    steps = np.maximum(_NODE * row_sds, 1e-300), _NODE * shared_sds
    misfits = passes.expansion(mode.point, *steps).misfits
    worst_first = np.argsort(-np.nan_to_num(misfits, nan=np.inf), kind="stable")
    draws = mode.point + generator.normal(size=(_DRAWS, len(root))) @ root.T
    best = None
    most = min(_MANY_EXACT_ROWS, int(_MAX_EXACT_SHARE * passes.size))
    for count in sorted({min(_FEW_EXACT_ROWS, most), most}):
        exact = np.sort(worst_first[:count])
        others = passes.without(exact)
        value, slope, information, *_ = others.expansion(mode.point, *steps)
        if not np.isfinite([value, *slope, information.sum()]).all():
            continue
        probes = _probes(others, root, row_sds)
        information = _concave(projection.T @ information @ projection, mode.units)
        parts = np.array([value]), slope @ projection, information, exact, probes
        trial = Remainder(passes, Quadratic(mode.point, *parts, np.array(np.inf), np.array(is_recentred)))
        spread, fault = trial.judged(draws, mode.point)
        if not fault and (best is None or spread < _WORTH_MORE_ROWS * best.quadratic.spread):
            best = Remainder(passes, trial.quadratic._replace(spread=np.array(spread)))
        if best and best.quadratic.spread < _GOOD_SPREAD:
            break
    return best


def _concave(information: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The nearest information with no negative eigenvalue, so that the sampler cannot run away."""
    values, vectors = np.linalg.eigh(information * np.outer(units, units))
    vectors = vectors / units[:, None]
    return information - (vectors * np.minimum(values, 0)) @ vectors.T


def _probes(passes: Passes, root: np.ndarray, row_sds: np.ndarray) -> np.ndarray:
    """The likeliest moves that take far out each shared value, and η of the least certain rows and of some others."""
    least_certain_first = np.argsort(np.where(passes.table.weights == 0, 0, -row_sds), kind="stable")
    ranks = 2 ** np.arange(int(np.log2(np.count_nonzero(passes.table.weights)))) - 1
    rows = passes.design_rows(least_certain_first[ranks]) @ root[: passes.coefficients]
    directions = np.vstack([rows, root[passes.coefficients :]])
    moves = _PROBE_SDS * (directions / np.linalg.norm(directions, axis=1, keepdims=True)) @ root.T
    return np.vstack([moves, -moves])
