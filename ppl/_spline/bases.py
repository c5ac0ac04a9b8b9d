"""The basis of a curve or a surface. Its knots and shapes come from the fitted rows, and the fit keeps them.

A basis has lines, which have no penalty, and then shapes, which bend. `modes` in `splines` makes both. The wiggliness
is the parameter that scales the prior of the shapes' weights. A margin is the curve's basis for one input of a tensor
product. `kept(name, f)` calls f while fitting, and returns that same value when the fit is used to predict.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl._language.kept import kept
from ppl._spline.splines import CyclicSpline, NaturalSpline, Spline, ThinPlateSpline, modes
from ppl._utils.errors import ModelError
from ppl._utils.memory import require_memory
from ppl._utils.warnings import warnings_ignored

MAX_KNOTS = 500  # with more, the roughest shapes have penalties that a float cannot tell apart
_NEAREST = 2e-4  # the least gap between knots, over their range. Between nearer ones the prior allows almost no bend
_DIGITS = 6  # the decimals of a standardised input that count, so that a change of units cannot move a knot
_CLUSTERED = 5000  # the most rows that are clustered to place the knots of a surface: ten times `MAX_KNOTS`
_FLAT = 1e-8  # 1 − r² for two inputs that lie on one line, but for rounding


class SmoothBasis(NamedTuple):
    """Functions whose mean over the fitted rows is 0. The first are lines, which have no penalty."""

    features: np.ndarray  # by row and function
    knots: np.ndarray  # by knot and input
    at_knots: np.ndarray  # by knot and function
    line_count: int
    scales: np.ndarray  # the prior sd at a wiggliness of 1, by penalty and shape; infinite where that penalty is 0


def curve_basis(name: str, x: np.ndarray, size: int) -> SmoothBasis:
    """A natural cubic spline, with its knots at quantiles of the distinct x."""
    knots = kept(f"{name}.knots", lambda: _checked(_quantiles(_distinct(x), size)))
    return _basis(name, NaturalSpline(knots), x)


def cyclic_basis(name: str, x: np.ndarray, size: int, period: float) -> SmoothBasis:
    """A cubic spline that repeats, with its knots at quantiles of the distinct phases."""

    def knots_in_one_period() -> np.ndarray:
        """Knots from the least x on. The period's end counts as one more knot while they are placed and checked."""
        start = x.min(initial=np.inf)
        offsets = np.append(np.unique((x - start) % period), period)
        is_distinct = np.diff(offsets, append=np.inf) > period * 10.0**-_DIGITS
        knots = start + _quantiles(offsets[is_distinct], size + 1)
        return _checked(knots, least=4)[:-1]  # the last is the first again

    return _basis(name, CyclicSpline(kept(f"{name}.knots", knots_in_one_period), period), x)


def surface_basis(name: str, x: np.ndarray, size: int) -> SmoothBasis:
    """A thin-plate spline. Distances are measured in each input's standard deviation, so that units do not matter."""
    knots = kept(f"{name}.knots", lambda: _scattered(x, size))
    return _basis(name, ThinPlateSpline(knots, kept(f"{name}.spreads", lambda: x.std(0))), x)


def tensor_basis(name: str, x: np.ndarray, sizes: Sequence[int]) -> SmoothBasis:
    """The products of a curve's functions for each input, with a penalty on bending along each (Wood 2006)."""
    _require_room(len(x), int(np.prod(sizes)))
    margins = [curve_basis(f"{name}.{place + 1}", x[:, place], size) for place, size in enumerate(sizes)]
    # Each margin gets the constant as its function 0, so that its line is function 1.
    # A column of `grid` picks one knot, or one function, of each margin.
    grid = np.indices([len(margin.knots) for margin in margins]).reshape(len(margins), -1)
    is_line = (grid <= 1).all(0)
    lines = grid[:, is_line][:, 1:]  # the first is the constant
    functions = np.hstack([lines, grid[:, ~is_line]])

    def products(factors: list[np.ndarray]) -> np.ndarray:
        """The tensor product's functions at some points, from each margin's functions at them."""
        with_constant = (np.insert(each, 0, 1, axis=1) for each in factors)
        chosen = (each[:, picks] for each, picks in zip(with_constant, functions, strict=True))
        return functools.reduce(np.multiply, chosen)

    features = products([margin.features for margin in margins])
    means = kept(f"{name}.means", lambda: features.mean(0))
    at_knots = products([margin.at_knots[picks] for margin, picks in zip(margins, grid, strict=True)])
    knots = np.hstack([margin.knots[picks] for margin, picks in zip(margins, grid, strict=True)])
    # A margin's constant and its line have no penalty, so their scales are infinite.
    margin_scales = [np.append([np.inf, np.inf], margin.scales) for margin in margins]
    scales = [each[picks] for each, picks in zip(margin_scales, functions, strict=True)]
    line_count = lines.shape[1]
    return SmoothBasis(features - means, knots, at_knots - means, line_count, np.array(scales)[:, line_count:])


def _require_room(rows: int, count: int) -> None:
    # Building a basis holds about four copies of it, in float64.
    require_memory(32 * rows * count, f"a basis of {rows:,} by {count:,}", "lower size=")


def _basis(name: str, spline: Spline, x: np.ndarray) -> SmoothBasis:
    """The lines and shapes of a spline, at the rows x. The fit keeps their values at the knots, and their scales."""
    _require_room(len(x), len(spline.knots))
    table = kept(f"{name}.curves", lambda: modes(spline, x))
    at_knots, scales = np.vsplit(table, [-1])
    line_count = spline.lines().shape[1]
    knots = spline.knots.reshape(len(at_knots), -1)
    return SmoothBasis(spline.cardinal(x) @ at_knots, knots, at_knots, line_count, scales[:, line_count:])


def _distinct(x: np.ndarray) -> np.ndarray:
    """The sorted values, less those that differ from the one before only by rounding."""
    distinct = np.unique(x)
    return distinct[np.diff(distinct, prepend=-np.inf) > 1e-14 * abs(distinct)]  # 0.1 + 0.2 is 0.3


def _quantiles(distinct: np.ndarray, size: int) -> np.ndarray:
    """`size` evenly spaced quantiles of some sorted values, or all the values if there are no more than that."""
    return distinct if len(distinct) <= size else np.quantile(distinct, np.linspace(0, 1, size))


def _checked(knots: np.ndarray, least: int = 3) -> np.ndarray:
    """Return the knots, or raise if there are fewer than `least`, or if two are too near each other."""
    if len(knots) < least:
        raise ModelError("an input has fewer than 3 distinct values; give it a linear term")
    nearest = np.diff(knots).min()
    if nearest < _NEAREST * np.ptp(knots):
        raise ModelError(
            f"an input runs from {knots[0]:.3g} to {knots[-1]:.3g}, but two of its {len(knots)} knots are only "
            f"{nearest:.3g} apart, so the curve could not bend there; take the logarithm or the ranks of it, correct "
            "any value far from the rest, or lower size="
        )
    return knots


def _scattered(x: np.ndarray, size: int) -> np.ndarray:
    """Choose up to `size` rows as a surface's knots: those nearest to the centres of k-means clusters of the rows.

    A knot that crowds another is dropped. It raises if fewer than 4 remain, or if the rows or the knots span no area.
    """
    from scipy.cluster.vq import kmeans2, vq

    _require_an_area(x)
    points, rows = np.unique(np.round((x - x.mean(0)) / x.std(0), _DIGITS), axis=0, return_index=True)
    thinned = np.linspace(0, len(points) - 1, min(len(points), _CLUSTERED)).astype(int)
    points = points[thinned]
    with warnings_ignored():  # a cluster that comes to be empty keeps its centre
        centres = kmeans2(points, points[_far_apart(points, size)], minit="matrix")[0]
    nearest = np.unique(vq(centres, points)[0])
    chosen = np.sort(nearest[_far_apart(points[nearest], size)])
    if len(chosen) < 4:
        raise ModelError("its inputs have fewer than 4 distinct pairs; give them linear terms")
    knot_rows = rows[thinned][chosen]
    knots = x[knot_rows]
    _require_an_area(knots)
    return knots


def _require_an_area(x: np.ndarray) -> None:
    """Refuse two inputs that lie on a line, or of which one is bunched in a sliver of its range."""
    both_vary = all(len(_distinct(column)) > 1 for column in x.T)
    if len(x) < 3 or not both_vary or 1 - np.corrcoef(x.T)[0, 1] ** 2 < _FLAT:
        raise ModelError("its inputs lie on one line, so they have no surface; use a curve of one of them")
    for column in x.T:
        low, high = np.quantile(_distinct(column), [0.25, 0.75])
        if high - low < _NEAREST * np.ptp(column):
            raise ModelError(
                f"an input runs from {column.min():.3g} to {column.max():.3g}, but half of its values lie within "
                f"{high - low:.3g}, so the surface could not bend there; take the logarithm or the ranks of it, or "
                "correct any value far from the rest"
            )


def _far_apart(points: np.ndarray, count: int) -> list[int]:
    """The indices of up to `count` points: the first, and then each time the one farthest from those before.

    It stops early once every other point is too near a chosen one to be a knot.
    """
    least = _NEAREST * np.linalg.norm(np.ptp(points, axis=0))
    chosen = [0]
    distances = np.linalg.norm(points - points[0], axis=1)
    while len(chosen) < count and distances.max() > least:
        chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return chosen
