"""Take each start a short way uphill by L-BFGS, into the bulk of the posterior.

A point's *height* is its log density, and its *widths* are each coordinate's local sd. A *climb* goes uphill from one
start in a few *rounds*, each of which runs L-BFGS in the units of the latest widths.
"""

from functools import partial
from itertools import islice

import numpy as np

from ppl._target import Point
from ppl.inference._adaptation.starts import Init, count_starts, find_starts
from ppl.inference._compiled import CompiledTarget
from ppl.inference._lbfgs import iterates, local_scale

# A climb has a few short rounds, since the units at a far start soon stop suiting it. Warm-up does the rest.
_ITERATIONS = 50
_ROUNDS = 5
_TOGETHER = 2**16  # the coordinates of the starts that climb side by side; a round's path then takes about 50 MB


def where_starts_lead(compiled: CompiledTarget, chains: int, init: Init, seed: int) -> np.ndarray:
    """A position in the bulk for each distinct start of a run, those that the user gave included."""
    count = count_starts(chains, init)
    starts = find_starts(compiled, count, init, seed)
    ends, _ = into_the_bulk(compiled, starts, np.ones_like(starts.position), np.ones(count, bool))
    return ends.position


@np.errstate(all="ignore")
def into_the_bulk(
    compiled: CompiledTarget, starts: Point, scale: np.ndarray, should_climb: np.ndarray
) -> tuple[Point, np.ndarray]:
    """Move each flagged start to a typical point on its climb, and replace its scale by the widths there."""
    scale = scale.copy()
    climbers = np.flatnonzero(should_climb)
    size = max(1, _TOGETHER // compiled.dim)
    for first in range(0, len(climbers), size):
        group = climbers[first : first + size]
        typical, scale[group] = _typical_points(compiled, starts.rows(group))
        starts = starts.with_rows(group, typical)
    return starts, scale


def _typical_points(compiled: CompiledTarget, starts: Point) -> tuple[Point, np.ndarray]:
    """A typical point on the climb from each start, and the widths there.

    The top of a climb is no typical point, and in a funnel it is deep in the neck. So candidates are judged by their
    log mass, which is the height plus the log widths, and the earliest whose log mass is near the best is taken. The
    candidates are the start and two points of each round: the first that is near the round's top, and that top. A climb
    ends with the first round that gains little mass.
    """
    target = compiled.target
    evaluate = partial(compiled.evaluate, centring=target.centring)
    widths_at = partial(local_scale, evaluate, dtype=compiled.placement.dtype, greatest=target.greatest_widths)
    slack = 5 + compiled.dim / 2  # a normal's draws lie dim / 2 below its top, give or take a few
    start_numbers = np.arange(len(starts.position))
    is_rising = np.ones(len(start_numbers), bool)
    # These are indexed by candidate, and then by start.
    points = [starts]
    widths = [widths_at(starts)]
    log_masses = [starts.log_density + np.log(widths[0]).sum(1)]
    for _ in range(_ROUNDS):
        # L-BFGS stops once it gains under 1, which is within the spread of the draws' own log densities.
        ascent = iterates(evaluate, points[-1], widths[-1], 1.0, is_rising, target.has_open_loops)
        path = _stacked([points[-1], *islice(ascent, _ITERATIONS)])
        is_near_top = path.log_density >= path.log_density[-1] - slack
        first_near_top = path.rows((is_near_top.argmax(0), start_numbers))
        pair = _stacked([first_near_top, path.rows(-1)])
        pair_widths = widths_at(pair, scale=np.stack([widths[-1]] * 2))
        log_mass_before = log_masses[-1]
        points.extend(pair.each())
        widths.extend(pair_widths)
        log_masses.extend(np.where(is_rising, pair.log_density + np.log(pair_widths).sum(2), -np.inf))
        is_rising &= log_masses[-1] >= log_mass_before + slack
        if not is_rising.any():
            break
    is_near_best = np.array(log_masses) >= np.max(log_masses, 0) - 2 * slack  # a slack each for height and widths
    chosen = is_near_best.argmax(0), start_numbers
    return _stacked(points).rows(chosen), np.stack(widths)[chosen]


def _stacked(points: list[Point]) -> Point:
    """The points along a new first axis."""
    return Point(*map(np.stack, zip(*points, strict=True)))
