"""Find the parameters whose posterior lies far outside their own prior.

Such a posterior pays so much to be where it is that another mode may pay less, by leaving the parameter at its prior
and blaming the data on a large scale. No start need lead there, so the chains may all agree.
"""

from collections.abc import Mapping

import numpy as np

from ppl._errors import element, some
from ppl._graph import host
from ppl._model.layout import Layout

_COST = 18  # in log density, which is 6 sds of a normal. With less, a chain can cross to the other mode
_STEP = 0.05  # the share of the way to the prior's centre over which its pull is measured


def far_from_their_priors(layout: Layout, unconstrained: list[Mapping[str, np.ndarray]]) -> str:
    """The elements that are so at each of these draws, among the parameters whose priors read no others."""
    found = []
    for name in layout.coordinates:
        flags = np.all([_is_far(layout, name, draw[name]) for draw in unconstrained], 0)
        found += [element(name, index) for index in np.argwhere(flags)]
    return some(found)


def _is_far(layout: Layout, name: str, value: np.ndarray) -> np.ndarray:
    """A heavy tail may cost as much, but it hardly pulls, and so makes no other mode."""
    variables = layout.graph.outputs[name]
    if variables.bulk is None or variables.terms is None:
        return np.array(False)
    prior = layout.graph.only(variables.terms).cut([variables.input])
    if prior.inputs != [variables.input]:
        return np.array(False)
    centre = np.asarray(layout.dependence.known(variables.bulk[0]))
    with np.errstate(all="ignore"):
        here, nearer, at_centre = (host.evaluate(prior, value + share * (centre - value)) for share in (0, _STEP, 1))
        pull = (nearer - here) / (2 * _STEP)  # for a normal, as much as the cost
        return np.minimum(at_centre - here, pull) > _COST
