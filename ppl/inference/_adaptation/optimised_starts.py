"""Take each start a short way uphill, into the bulk of the posterior."""

from functools import partial
from itertools import islice

import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.starts import Init, count_starts, find_starts
from ppl.inference._compiled import CompiledTarget
from ppl.inference._lbfgs import iterates, local_scale, rows_of, with_rows

_ITERATIONS, _ROUNDS = 50, 5
_TOGETHER = 2**16  # coordinates


def _stacked(points: list[Point]) -> Point:
    return Point(*map(np.stack, zip(*points, strict=True)))


def where_starts_lead(compiled: CompiledTarget, chains: int, init: Init, seed: int) -> np.ndarray:
    """A position in the bulk for each distinct start of a run, those that the user gave included."""
    starts = find_starts(compiled, count_starts(chains, init), init, seed)
    every = np.ones(len(starts.position), bool)
    return into_the_bulk(compiled, starts, np.ones_like(starts.position), every)[0].position


def into_the_bulk(
    compiled: CompiledTarget, starts: Point, scale: np.ndarray, which: np.ndarray
) -> tuple[Point, np.ndarray]:
    """The starts and their scales, with those that are flagged moved to a point on their climb."""
    flagged, size, scale = np.flatnonzero(which), max(1, _TOGETHER // compiled.dim), scale.copy()
    for group in (flagged[first : first + size] for first in range(0, len(flagged), size)):
        with np.errstate(all="ignore"):
            found, scale[group] = _typical(compiled, rows_of(starts, group))
        starts = with_rows(starts, group, found)
    return starts, scale


def _typical(compiled: CompiledTarget, starts: Point) -> tuple[Point, np.ndarray]:
    """The top of a climb is no typical point, and in a funnel it is deep in the neck.

    So points are judged by their height times their widths, and the first that is near the best by that is taken.
    """
    evaluate, dtype = partial(compiled.evaluate, centring=compiled.target.centring), compiled.placement.dtype
    widths_at = partial(local_scale, evaluate, dtype=dtype, greatest=compiled.target.greatest_widths)
    slack, each = 5 + compiled.dim / 2, np.arange(len(starts.position))
    points, scales, is_rising = [starts], [widths_at(starts)], np.ones(len(each), bool)
    masses = [starts.log_density + np.log(scales[0]).sum(1)]
    for _ in range(_ROUNDS):
        ascent = iterates(evaluate, points[-1], scales[-1], 1.0, is_rising, compiled.target.has_open_loops)
        path = _stacked([points[-1], *islice(ascent, _ITERATIONS)])
        near = (path.log_density >= path.log_density[-1] - slack).argmax(0)
        pair = rows_of(path, (np.stack([near, np.full_like(near, -1)]), each))
        widths = widths_at(pair, scale=np.stack([scales[-1]] * 2))
        points += [rows_of(pair, 0), rows_of(pair, 1)]
        scales += list(widths)
        masses += list(np.where(is_rising, pair.log_density + np.log(widths).sum(2), -np.inf))
        if not (is_rising := is_rising & (masses[-1] >= masses[-3] + slack)).any():
            break
    chosen = (np.array(masses) >= np.max(masses, 0) - 2 * slack).argmax(0), each
    return rows_of(_stacked(points), chosen), np.stack(scales)[chosen]
