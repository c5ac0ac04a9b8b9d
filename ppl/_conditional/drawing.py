"""Draw the unknowns given the evidence, by a short run of independence Metropolis from the Laplace fit."""

from typing import Any

import numpy as np

from ppl._conditional.batches import in_batches, pilot
from ppl._conditional.joint import Programs, UnitDensity, log_sum
from ppl._conditional.proposal import Proposal, survey
from ppl._conditional.units import Units
from ppl._conditional.unknowns import too_large
from ppl._fit.replaying import Arrays
from ppl._utils.errors import ModelError, some
from ppl._utils.memory import require_memory

_TOLERANCE = 0.002  # in total variation, between a unit's draws and its conditional
_MIN_EFFECTIVE = 12  # proposals, for their weights to be judged by
_PROPOSALS = (32, 128, 512)


def _steps_needed(joint: UnitDensity, proposal: Proposal, generator: np.random.Generator) -> tuple[int, float]:
    """How many Metropolis steps are needed, and the distance that is left after them.

    A point of normalised weight w > 1 starts short of mass by w − 1, and each step makes up 1 / w of what it lacks.
    """
    found: list[np.ndarray] = []
    for count in _PROPOSALS:
        while len(found) < count:
            position, log_proposal = proposal.draw(generator)
            found.append(joint(position) - log_proposal)
        weights = count * np.nan_to_num(np.exp(found - log_sum(np.array(found))), nan=1)
        if np.median(count / (weights**2).mean(0), 0).min() >= _MIN_EFFECTIVE:
            break
    else:
        units = joint.units
        raise too_large(units.unknowns.sites_of(units.needed), "their conditional is far from normal")
    weights = (
        weights * (count - 1) / np.maximum(count - weights, 1)
    )  # against the others, as one large weight hides itself
    weights = np.minimum(weights, count)
    lacking, kept, steps = np.maximum(weights - 1, 0), 1 - 1 / np.maximum(weights, 1), 0
    while (distance := lacking.mean((0, 1)).max()) > _TOLERANCE:
        lacking, steps = lacking * kept, steps + 1
    return steps, float(distance)


def conditional_draws(units: Units, count: int, seed: Any) -> tuple[Arrays, float]:
    """The values of the sites that have needed entries, by draw; and the estimate of their error."""
    sites = units.unknowns.sites_of(units.needed)
    size = 8 * count * sum(units.unknowns.flags[site.name].size for site in sites)
    require_memory(size, "the new unknowns", "use fewer draws, as with draws=, or fewer rows at a time")
    programs, steps, error = Programs(units, count, seed), 0, 0.0
    with np.errstate(all="ignore"):
        modes, first = survey(programs, seed), pilot(programs)
        if units.dimension:
            steps, error = _steps_needed(first, Proposal(first, modes), np.random.default_rng(seed))

    def work(joint: UnitDensity, generator: np.random.Generator) -> Arrays:
        proposal = Proposal(joint, modes)
        position = np.zeros((joint.size, *units.is_real.shape))
        weight = np.full(position.shape[:2], -np.inf) if units.dimension else joint(position)
        for step in range(_PROPOSALS[-1] + steps if units.dimension else 0):
            if step > steps and (weight > -np.inf).all():
                break
            proposed, log_proposal = proposal.draw(generator)
            found = joint(proposed) - log_proposal
            is_accepted = generator.standard_exponential(found.shape) > weight - found
            is_accepted &= (step <= steps) | (weight == -np.inf)
            position, weight = (
                np.where(is_accepted[..., None], proposed, position),
                np.where(is_accepted, found, weight),
            )
        if not (weight > -np.inf).all():
            raise ModelError(
                f"at some draws of the fit, no value of {some(site.where for site in sites)} allows the outcomes that "
                "are given; check those, or fit the model again with the new rows among the old"
            )
        return joint.values(position, generator)

    values = {site.name: np.empty((count, *site.shape)) for site in sites}
    for rows, found in in_batches(programs, work, seed):
        for name, each in found.items():
            values[name][rows] = each
    return values, error
