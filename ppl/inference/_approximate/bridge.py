"""Bridge sampling, with the optimal bridge of Meng and Wong (1996) and the error of Frühwirth-Schnatter (2004).

A normal distribution is fitted to the first half of each chain, and the second half is bridged to it.
"""

import jax
import numpy as np
from scipy.special import expit

from ppl._target import Point
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._curvature import Evaluate


def _rows(points: Point, draws: slice) -> Point:
    return jax.tree.map(lambda part: part[:, draws].reshape(-1, *part.shape[2:]), points)


def _proposal(points: Point, half: int) -> NormalApproximation:
    """The candidate that, fitted to some draws, gives the others the highest density."""

    def candidates(rows: Point) -> list[NormalApproximation]:
        by_gradients = NormalApproximation.fits(rows)
        noise = [
            (normal, normal.correlation.apply((rows.position - normal.mean) / normal.scale, -1))
            for normal in by_gradients
        ]
        # Gradients see the core of a heavy-tailed posterior, so each is also tried at the draws' own place and spread.
        mean = rows.position.mean(0)
        return by_gradients + [normal._replace(mean=mean, scale=normal.scale * z.std(0).mean()) for normal, z in noise]

    held = _rows(points, slice(3 * half // 4, half))
    trials = candidates(_rows(points, slice(3 * half // 4)))
    ratios = np.nan_to_num([held.log_density - normal.logpdf(held.position) for normal in trials], nan=np.inf)
    # Near the truth their means differ by less than their noise, but their spreads still tell them apart.
    spreads = np.nan_to_num(ratios.std(1), nan=np.inf)
    return candidates(_rows(points, slice(half)))[(spreads if spreads.min() < 0.1 else ratios.mean(1)).argmin()]


def bridge(evaluate: Evaluate, points: Point, generator: np.random.Generator) -> tuple[float, float]:
    """The log of the density's integral and its standard error, from posterior draws by chain and draw."""
    import arviz
    from scipy.optimize import brentq

    half = points.position.shape[1] // 2
    proposal = _proposal(points, half)
    at_draws = points.log_density[:, half:] - proposal.logpdf(points.position[:, half:])
    proposed = evaluate(proposal.draw(generator, 2 * at_draws.size))
    at_proposals = np.nan_to_num(proposed.log_density - proposal.logpdf(proposed.position), nan=-np.inf)

    def ess(series: np.ndarray) -> float:
        return min(series.size, float(arviz.ess(series, method="mean"))) if np.ptp(series) > 1e-9 else series.size

    # The estimate is the log odds at which each sample is as likely to be taken for the other.
    odds = np.log(ess(at_draws) / at_proposals.size)

    def confusions(estimate: float) -> tuple[np.ndarray, np.ndarray]:
        return expit(estimate - at_draws - odds) * np.exp(odds), expit(at_proposals + odds - estimate)

    ends = min(at_draws.min(), at_proposals.max()) - 50, max(at_draws.max(), at_proposals.max()) + 50
    estimate = brentq(
        lambda each: confusions(each)[0].mean() - confusions(each)[1].mean(),
        max(ends[0], at_draws.min() - 1e4),
        ends[1],
    )
    draws, proposals = confusions(estimate)
    relative = draws.var() / draws.mean() ** 2 / ess(draws) + proposals.var() / proposals.mean() ** 2 / proposals.size
    rounding = 1e-12 * (1 + abs(estimate))
    return float(estimate), float(np.nan_to_num(np.sqrt(relative), nan=np.inf)) + rounding
