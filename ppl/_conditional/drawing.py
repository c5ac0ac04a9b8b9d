"""Draw the unknowns that a fit lacks, given the observed outcomes, by a short run of independence Metropolis.

A *unit* is a set of unknowns that is independent of the others, given one draw of the fit. Each has its own chain,
whose proposals come from a Laplace approximation. A *position* has the units' continuous coordinates. The number of
steps is chosen on the *pilot*, a few draws from all over the fit.
"""

from collections.abc import Sequence

import numpy as np

from ppl._conditional.batches import over_all_draws, pilot
from ppl._conditional.joint import Programs, UnitDensity, log_sum
from ppl._conditional.proposal import Proposal, survey
from ppl._conditional.units import Units
from ppl._fit.replaying import Arrays
from ppl._utils.errors import ModelError, some
from ppl._utils.memory import require_memory

# In total variation, between a unit's draws and its conditional: a quarter of the error of a share among 4,000 draws.
_TOLERANCE = 0.002
_MIN_EFFECTIVE = 12  # effective proposals needed to judge a unit's weights; with fewer, one or two weights decide
_PROPOSALS = (32, 128, 512)  # counts tried in turn to reach that; if the last fails, under 1 in 40 is effective


def conditional_draws(units: Units, count: int, seed: Sequence[int]) -> tuple[Arrays, float]:
    """Draws of the sites that the units cover, one for each draw of the fit; and their error in total variation."""
    sites = units.unknowns.sites_of(units.needed)
    size = 8 * count * sum(units.unknowns.flags[site.name].size for site in sites)
    require_memory(size, "the new unknowns", "use fewer draws, as with draws=, or fewer rows at a time")
    programs = Programs(units, count, seed)
    steps = 0
    error = 0.0
    with np.errstate(all="ignore"):
        modes = survey(programs)
        if units.dimension:
            density = pilot(programs)
            weights = _importance_weights(density, Proposal(density, modes), np.random.default_rng(seed))
            steps, error = _steps_needed(weights)

    def work(density: UnitDensity, generator: np.random.Generator) -> Arrays:
        if units.dimension:
            position, log_weight = _metropolis(density, Proposal(density, modes), steps, generator)
        else:
            position = np.zeros((density.size, units.count, 0))
            log_weight = density(position)
        if not (log_weight > -np.inf).all():
            raise ModelError(
                f"at some draws of the fit, no value of {some(site.where for site in sites)} allows the outcomes that "
                "are given; check those, or fit the model again with the new rows among the old"
            )
        return density.values(position, generator)

    values = {site.name: np.empty((count, *site.shape)) for site in sites}
    for draws, found in over_all_draws(programs, work):
        for name, batch in found.items():
            values[name][draws] = batch
    return values, error


def _importance_weights(density: UnitDensity, proposal: Proposal, generator: np.random.Generator) -> np.ndarray:
    """Importance weights of mean 1, by proposal, draw and unit.

    Proposals are added until every unit has `_MIN_EFFECTIVE` effective ones at its median draw. If that fails, it
    refuses.
    """
    log_weights: list[np.ndarray] = []
    for count in _PROPOSALS:
        while len(log_weights) < count:
            position, log_proposal = proposal.draw(generator)
            log_weights.append(density(position) - log_proposal)
        weights = count * np.nan_to_num(np.exp(log_weights - log_sum(np.array(log_weights))), nan=1)
        effective = count / (weights**2).mean(0)
        if np.median(effective, 0).min() >= _MIN_EFFECTIVE:
            return weights
    raise density.units.refusal("their conditional is far from normal")


def _steps_needed(weights: np.ndarray) -> tuple[int, float]:
    """How many Metropolis steps are needed, and the distance in total variation that is left after them.

    A point of weight w > 1 starts short of mass by w − 1, and each step makes up 1 / w of what it lacks.
    """
    count = len(weights)
    # One large weight hides itself in the mean, so each is taken against the mean of the others.
    weights = np.minimum(weights * (count - 1) / np.maximum(count - weights, 1), count)
    lacking = np.maximum(weights - 1, 0)
    decay = 1 - 1 / np.maximum(weights, 1)
    steps = 0
    while True:
        distance = float(lacking.mean((0, 1)).max())
        if not distance > _TOLERANCE:
            return steps, distance
        lacking = lacking * decay
        steps += 1


def _metropolis(
    density: UnitDensity, proposal: Proposal, steps: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The position after a first proposal and `steps` Metropolis steps, and its log importance weight.

    A unit that has found no point of positive density by then goes on proposing, for some hundreds of tries at most.
    """
    position = np.zeros((density.size, *density.units.is_real.shape))
    log_weight = np.full(position.shape[:2], -np.inf)
    for step in range(steps + _PROPOSALS[-1]):
        is_open = (step <= steps) | (log_weight == -np.inf)
        if not is_open.any():
            break
        proposed, log_proposal = proposal.draw(generator)
        proposed_log_weight = density(proposed) - log_proposal
        is_accepted = is_open & (generator.standard_exponential(log_weight.shape) > log_weight - proposed_log_weight)
        position = np.where(is_accepted[..., None], proposed, position)
        log_weight = np.where(is_accepted, proposed_log_weight, log_weight)
    return position, log_weight
