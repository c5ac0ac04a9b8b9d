"""Find the parameters whose posterior lies far outside their own prior.

Such a posterior loses much prior density by being where it is. Another mode may lose less, by leaving the parameter at
its prior and explaining the data as noise of a large scale. No start need lead there, so the chains may all agree.
"""

from collections.abc import Mapping

import numpy as np

from ppl._graph import host
from ppl._language.layout import Layout
from ppl._target import Centring, Target
from ppl._utils.errors import element, some

_COST = 18  # in log density, which is 6 sds of a normal. With less, a chain can cross to the other mode
_COMPARED = 4  # chains, at most: the default number, since each takes a run of the model on the host
_STEP = 0.05  # the share of the way to the prior's centre over which its pull is measured, small enough for a slope


def far_from_their_priors(layout: Layout, target: Target, positions: np.ndarray, centring: Centring) -> str:
    """As text, the elements that lie far outside their prior at each of the first few chains' `positions`.

    The text is empty if there are none, or if the model's body runs in Python and cannot be examined.
    """
    if target.unconstrained is None:
        return ""
    draws = [target.unconstrained(position, centring) for position in positions[:_COMPARED]]
    found = []
    for name in layout.coordinates:
        is_far = np.all([_is_far(layout, name, draw) for draw in draws], 0)
        found += [element(name, index) for index in np.argwhere(is_far)]
    return some(found)


def _is_far(layout: Layout, name: str, draw: Mapping[str, np.ndarray]) -> np.ndarray:
    """Flags for the elements of a parameter that are far out in one draw, which is in unconstrained coordinates.

    An element's *cost* is how far its log prior lies below that at the prior's centre. Its *pull* is the slope of the
    log prior towards the centre, times half the distance. Both must be large: a heavy tail hardly pulls, so it makes no
    other mode.
    """
    graph = layout.graph
    variables = graph.outputs[name]
    is_learnt = variables.bulk is None  # the prior reads other parameters, as in a hierarchy
    centre_variable = variables.loc if is_learnt else variables.bulk.centre
    if centre_variable is None or variables.terms is None:
        return np.array(False)
    prior = graph.only((variables.terms, centre_variable)).cut(graph.inputs)
    inputs = {graph.outputs[each].input: value for each, value in draw.items()}
    if not inputs.keys() >= set(prior.inputs):  # it reads a discrete parameter
        return np.array(False)

    def log_prior_and_centre(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved = inputs | {variables.input: value}
        return host.evaluate(prior, [moved[variable] for variable in prior.inputs])

    with np.errstate(all="ignore"):
        here, centre = log_prior_and_centre(draw[name])
        way = centre - draw[name]
        nearer, _ = log_prior_and_centre(draw[name] + _STEP * way)
        at_centre, _ = log_prior_and_centre(draw[name] + way)
        pull = (nearer - here) / (2 * _STEP)  # for a normal, as much as the cost
        cost = at_centre - here
        lesser = np.minimum(cost, pull)
        # Under a prior that is learnt, one effect among many is only an outlier, so the effects must be far on average.
        return (lesser > _COST) & (not is_learnt or lesser.sum() > _COST * lesser.size)
