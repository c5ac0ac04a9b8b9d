"""Find the parameters whose posterior lies far outside their own prior.

Such a posterior pays so much to be where it is that another mode may pay less, by leaving the parameter at its prior
and blaming the data on a large scale. No start need lead there, so the chains may all agree.
"""

from collections.abc import Mapping

import numpy as np

from ppl._graph import host
from ppl._language.layout import Layout
from ppl._target import Centring, Target
from ppl._utils.errors import element, some

_COST = 18  # in log density, which is 6 sds of a normal. With less, a chain can cross to the other mode
_COMPARED = 4  # chains, at most
_STEP = 0.05  # the share of the way to the prior's centre over which its pull is measured


def far_from_their_priors(layout: Layout, target: Target, positions: np.ndarray, centring: Centring) -> str:
    """The elements that are so wherever a chain stands. A body that runs in Python shows none."""
    if target.unconstrained is None:
        return ""
    unconstrained = [target.unconstrained(x, centring) for x in positions[:_COMPARED]]
    found = []
    for name in layout.coordinates:
        flags = np.all([_is_far(layout, name, draw) for draw in unconstrained], 0)
        found += [element(name, index) for index in np.argwhere(flags)]
    return some(found)


def _is_far(layout: Layout, name: str, draw: Mapping[str, np.ndarray]) -> np.ndarray:
    """A heavy tail may cost as much, but it hardly pulls, and so makes no other mode.

    Under a prior that is learnt, one effect among many is only an outlier, so they must be as far on average.
    """
    variables = layout.graph.outputs[name]
    centre = variables.loc if variables.bulk is None else variables.bulk[0]
    if centre is None or variables.terms is None:
        return np.array(False)
    names = {layout.graph.outputs[each].input: each for each in draw}
    prior = layout.graph.only((variables.terms, centre)).cut(layout.graph.inputs)
    if not names.keys() >= set(prior.inputs):  # it reads a discrete parameter
        return np.array(False)

    def at(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return host.evaluate(prior, [value if names[each] == name else draw[names[each]] for each in prior.inputs])

    with np.errstate(all="ignore"):
        here, middle = at(draw[name])
        nearer, at_centre = (at(draw[name] + share * (middle - draw[name]))[0] for share in (_STEP, 1))
        pull = (nearer - here) / (2 * _STEP)  # for a normal, as much as the cost
        cost = np.minimum(at_centre - here, pull)
        return (cost > _COST) & (variables.bulk is not None or cost.sum() > _COST * cost.size)
