"""Bridge sampling, with the optimal bridge of Meng and Wong (1996) and the error of Frühwirth-Schnatter (2004).

A normal distribution, the *proposal*, is fitted to the first half of each chain, and the second half is bridged to it.
A *log ratio* is the log of the posterior's unnormalised density over the proposal's. Below, *draws* are from the
posterior, and *proposals* are from the normal.
"""

import numpy as np
from scipy.special import expit

from ppl._target import Point
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._curvature import Evaluate

# Below this spread of the log ratios, a proposal is so near the truth that the mean ratios of two differ by less than
# their noise. Their spreads still tell them apart.
_NEAR_THE_TRUTH = 0.1


def bridge(evaluate: Evaluate, points: Point, generator: np.random.Generator) -> tuple[float, float]:
    """The log of the density's integral and its standard error, from posterior draws by chain and draw."""
    from scipy.optimize import brentq

    half = points.position.shape[1] // 2
    proposal = _proposal(points, half)
    # The log ratios at the draws, and at twice as many proposals.
    at_draws = proposal.log_ratios(points.rows(np.s_[:, half:]))
    proposed = evaluate(proposal.draw(generator, 2 * at_draws.size))
    at_proposals = np.nan_to_num(proposal.log_ratios(proposed), nan=-np.inf)
    log_odds = np.log(_ess(at_draws) / at_proposals.size)  # of a draw against a proposal, by their effective numbers

    def confusions(estimate: float) -> tuple[np.ndarray, np.ndarray]:
        """The terms of the two means in the bridge identity, at an estimate of the log integral.

        They are the chance that each draw would be classed as a proposal, times the odds, and the chance that each
        proposal would be classed as a draw.
        """
        return expit(estimate - at_draws - log_odds) * np.exp(log_odds), expit(at_proposals + log_odds - estimate)

    def imbalance(estimate: float) -> float:
        """The difference of the two means, which is zero at the bridge estimate."""
        of_draws, of_proposals = confusions(estimate)
        return of_draws.mean() - of_proposals.mean()

    # At 50 beyond the log ratios, one of the two means has vanished. The bound of 1e4 keeps the bracket finite.
    lowest = min(at_draws.min(), at_proposals.max()) - 50
    highest = max(at_draws.max(), at_proposals.max()) + 50
    estimate = brentq(imbalance, max(lowest, at_draws.min() - 1e4), highest)
    of_draws, of_proposals = confusions(estimate)
    variance = of_draws.var() / of_draws.mean() ** 2 / _ess(of_draws)
    variance += of_proposals.var() / of_proposals.mean() ** 2 / of_proposals.size
    rounding = 1e-12 * (1 + abs(estimate))  # for a normal posterior, this is the only error
    return float(estimate), float(np.nan_to_num(np.sqrt(variance), nan=np.inf)) + rounding


def _proposal(points: Point, half: int) -> NormalApproximation:
    """The best kind of normal among `_candidates`, fitted to the first `half` draws of each chain.

    To pick the kind, each is fitted to three quarters of those draws and scored on the last quarter.
    """
    cut = 3 * half // 4
    held_out = _pooled(points, cut, half)
    early_fits = _candidates(_pooled(points, 0, cut))
    ratios = np.nan_to_num([normal.log_ratios(held_out) for normal in early_fits], nan=np.inf)
    spreads = np.nan_to_num(ratios.std(1), nan=np.inf)
    # The mean log ratio is the KL divergence plus a constant.
    losses = spreads if spreads.min() < _NEAR_THE_TRUTH else ratios.mean(1)
    return _candidates(_pooled(points, 0, half))[losses.argmin()]


def _candidates(points: Point) -> list[NormalApproximation]:
    """The normals fitted to these points' gradients, and a copy of each with the points' own mean and spread.

    The copies are for a heavy-tailed posterior, whose gradients describe only its core.
    """
    by_gradients = NormalApproximation.fits(points)
    by_draws = []
    for normal in by_gradients:
        spread = normal.to_noise(points.position).std(0).mean()
        by_draws.append(normal._replace(mean=points.position.mean(0), scale=normal.scale * spread))
    return by_gradients + by_draws


def _pooled(points: Point, start: int, stop: int) -> Point:
    """These draws of every chain, as rows."""
    return Point(*(part[:, start:stop].reshape(-1, *part.shape[2:]) for part in points))


def _ess(series: np.ndarray) -> float:
    """The effective size of a series by chain and draw, up to its own size."""
    import arviz

    if np.ptp(series) > 1e-9:  # or else it is constant but for rounding, and has no autocorrelation
        return min(series.size, float(arviz.ess(series, method="mean")))
    return series.size
