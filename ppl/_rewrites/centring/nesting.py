"""Find the batches of effects that are added to each other or to an intercept, as in `mu + a[school] + b[class_]`.

A *batch* is a vector of effects whose centring warm-up tunes. If each class lies in one school, `b` is *nested* in `a`:
`b` is the *child* and `a` its *parent*. Two batches are *crossed* if neither is nested in the other.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from ppl._graph.linear import Linear
from ppl._language.layout import Layout
from ppl._rewrites.predictor import LinearPredictor
from ppl._speedups.cells import Cells
from ppl.distributions._base import Scaled

Codes = dict[str, np.ndarray]  # by site, one of its elements for each element of another array


class InterceptElements(NamedTuple):
    """The site that a batch's mean can move into."""

    name: str
    elements: np.ndarray  # whether each of the site's is an intercept of the batch


class Nesting(NamedTuple):
    parents: dict[str, Codes]  # by child
    intercepts: dict[str, InterceptElements]  # by batch


def find_nesting(layout: Layout) -> Nesting:
    """Each batch's parents, which are the coarser batches that it is nested in, and its intercept.

    An intercept is a number or a vector that is sampled as written, and is added to the batch. If there are several,
    the batch takes the one of which the fewest elements are used.
    """
    sites = [site for name, site in layout.of_kind("param").items() if name in layout.unconstrained]
    tuned = [site for site in sites if site.name in layout.tunable and layout.prior_types[site.name] is Scaled]
    sizes = {site.name: site.shape[0] for site in tuned if len(site.shape) == 1}
    if not sizes:
        return Nesting({}, {})
    untuned = [site.name for site in sites if site.name not in layout.tunable and site.centered and len(site.shape) < 2]
    pairs: dict[tuple[str, str], np.ndarray | None] = {}  # by child and parent, the parent's element for each child
    intercepts: dict[str, InterceptElements] = {}
    for added in _sums(layout, [*sizes, *untuned]):
        batches = [name for name in added if name in sizes]
        for child, parent in permutations(batches, 2):
            if sizes[child] > sizes[parent] and (child, parent) not in pairs:
                pairs[child, parent] = added[child].parents(added[parent])
        for batch, name in product(batches, (name for name in added if name not in sizes)):
            elements = np.bincount(added[name].codes, minlength=added[name].count) > 0
            known = intercepts.get(batch)
            is_better = known is None or (known.name != name and elements.sum() < known.elements.sum())
            if sizes[batch] > 1 and is_better:
                intercepts[batch] = InterceptElements(name, elements.reshape(layout.sites[name].shape))
    return Nesting(_lines({pair: table for pair, table in pairs.items() if table is not None}, sizes), intercepts)


def _sums(layout: Layout, names: Collection[str]) -> Iterator[dict[str, Cells]]:
    """Yield each sum in the model that adds two or more of these sites with coefficient 1.

    A sum is given as a dict that has, by site, the element that each row adds.
    """
    graph = layout.graph
    sites = {graph.outputs[name].value: name for name in names}
    linear = Linear(layout.dependence, layout.dependence.sources)
    body = graph.only([(each.value, each.arguments) for each in graph.outputs.values()])
    live = body.depending_on(sites)
    for output in (equation.outputs[0] for equation in body.equations if equation.name == "add"):
        if output not in live or graph.types[output].ndim > 1:
            continue
        predictor = LinearPredictor(linear(output), graph.types[output].size)
        found = {
            sites[variable]: Cells(codes, graph.types[variable].size)
            for variable, codes in predictor.intercepts(among=sites)
        }
        if len(found) > 1:
            yield found


def _lines(pairs: Mapping[tuple[str, str], np.ndarray], sizes: Mapping[str, int]) -> dict[str, Codes]:
    """Choose each child's parents, from the (child, parent) pairs that are nested.

    Under each parent only one line of descent is kept, in which each batch is nested in all the coarser ones. Otherwise
    two crossed batches could both be centred on the same parent.
    """
    found: dict[str, Codes] = {}
    for parent in sizes:
        line = [parent]
        for child in sorted(sizes, key=sizes.__getitem__):
            if all((child, elder) in pairs for elder in line):
                found.setdefault(child, {})[parent] = pairs[child, parent]
                line.append(child)
    return found
