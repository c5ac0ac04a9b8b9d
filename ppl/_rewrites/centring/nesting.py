"""Find the batches of effects that are added to each other or to an intercept, as in `mu + a[school] + b[class_]`."""

from collections.abc import Collection, Iterator, Mapping
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from ppl._graph.linear import Linear, parents
from ppl._language.layout import Layout
from ppl.distributions._base import Scaled

Codes = dict[str, np.ndarray]  # by site, one of its elements for each element of another array


class InterceptElements(NamedTuple):
    name: str
    elements: np.ndarray  # whether each of the site's is an intercept of the batch


class Nesting(NamedTuple):
    parents: dict[str, Codes]  # by child
    intercepts: dict[str, InterceptElements]  # by batch


def find_nesting(layout: Layout) -> Nesting:
    sites = [site for name, site in layout.of_kind("param").items() if name in layout.unconstrained]
    tuned = [site for site in sites if site.name in layout.tunable and layout.prior_types[site.name] is Scaled]
    if not (sizes := {site.name: site.shape[0] for site in tuned if len(site.shape) == 1}):
        return Nesting({}, {})
    fixed = [site.name for site in sites if site.name not in layout.tunable and site.centered and len(site.shape) < 2]
    pairs: dict[tuple[str, str], np.ndarray | None] = {}  # by child and parent, the parent's element for each child
    intercepts: dict[str, InterceptElements] = {}
    for codes in _sums(layout, [*sizes, *fixed]):
        batches = [name for name in codes if name in sizes]
        for child, parent in permutations(batches, 2):
            if sizes[child] > sizes[parent] and (child, parent) not in pairs:
                pairs[child, parent] = parents(codes[child], codes[parent], sizes[child])
        for batch, name in product(batches, (name for name in codes if name not in sizes)):
            if sizes[batch] > 1 and (batch not in intercepts or intercepts[batch].name != name):
                shape = layout.sites[name].shape
                elements = np.bincount(codes[name], minlength=np.prod(shape, dtype=int)).reshape(shape) > 0
                if batch not in intercepts or elements.sum() < intercepts[batch].elements.sum():
                    intercepts[batch] = InterceptElements(name, elements)
    return Nesting(_lines({pair: table for pair, table in pairs.items() if table is not None}, sizes), intercepts)


def _sums(layout: Layout, names: Collection[str]) -> Iterator[Codes]:
    """Each vector of the model that adds up elements of several of these sites, with a coefficient of 1."""
    graph = layout.graph
    sites = {graph.outputs[name].value: name for name in names}
    linear = Linear(layout.dependence, layout.dependence.sources)
    body = graph.only([(each.value, each.arguments) for each in graph.outputs.values()])
    live = body.depending_on(sites)
    for output in (equation.outputs[0] for equation in body.equations if equation.name == "add"):
        if output not in live or graph.types[output].ndim > 1:
            continue
        found: Codes = {}
        for term in linear(output):
            is_plain = len(term.lookups) == 1 and not term.lookups[0].function and (term.known or term.width == 1)
            if is_plain and (name := sites.get(term.lookups[0].variable)):
                is_one = np.broadcast_to(np.atleast_2d(term.coefficient == 1).all(0), term.width)
                if is_one.any():
                    found[name] = np.broadcast_to(term.lookups[0].codes, (graph.types[output].size, term.width))[
                        :, is_one.argmax()
                    ]
        if len(found) > 1:
            yield found


def _lines(pairs: Mapping[tuple[str, str], np.ndarray], sizes: Mapping[str, int]) -> dict[str, Codes]:
    """Two crossed batches must not both make up for one parent, so each keeps a single line of descent."""
    found: dict[str, Codes] = {}
    for parent in sizes:
        line = [parent]
        for child in sorted(sizes, key=sizes.__getitem__):
            if all((child, elder) in pairs for elder in line):
                found.setdefault(child, {})[parent] = pairs[child, parent]
                line.append(child)
    return found
