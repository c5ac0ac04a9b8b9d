"""Find batches of effects that are added to each other or to an intercept, as in `mu + a[school] + b[class_]`.

The data sees only the sum, so a school's effect can move only as all its classes' make up for it. Warm-up therefore
centres each class on the sum, as if its prior had been written around its school's effect (Gelfand, Sahu and Carlin
1995). Likewise the mean of any batch, nested or crossed, is swept into the intercept (Vines, Gilks and Wild 1996).

Both are shears, so any choice gives the same posterior, provided that no site comes to depend on itself.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import permutations, product

import numpy as np

from ppl._compiler import host
from ppl._compiler.graph import Step
from ppl._modeling.layout import Intercept, Layout, Nesting

_MAX_RUNS = 4
_ADDING = ("add", "sub", "broadcast_in_dim", "convert_element_type", "name", "squeeze")
Summands = dict[str, np.ndarray]  # by site, the element of it that each element of a value has added in


def find_nesting(layout: Layout) -> Nesting:
    sites = [site for name, site in layout.of_kind("param").items() if name in layout.unconstrained]
    sizes = {s.name: s.shape[0] for s in sites if layout.tunable.get(s.name) == "elements" and len(s.shape) == 1}
    if not sizes:
        return Nesting({}, {})
    fixed = [s.name for s in sites if s.name not in layout.tunable and s.centered and len(s.shape) < 2]
    pairs: dict[tuple[str, str], np.ndarray | None] = {}  # by child and parent, the parent's element for each child
    intercepts: dict[str, Intercept] = {}
    for found in _sums(layout, [*sizes, *fixed]):
        batches = [name for name in found if name in sizes]
        for child, parent in permutations(batches, 2):
            if sizes[child] > sizes[parent] and (child, parent) not in pairs:
                table = np.zeros(sizes[child], int)
                table[found[child]] = found[parent]
                pairs[child, parent] = table if (table[found[child]] == found[parent]).all() else None
        for batch, name in product(batches, (name for name in found if name not in sizes)):
            if sizes[batch] > 1 and (batch not in intercepts or intercepts[batch].name != name):
                shape = layout.sites[name].shape
                elements = np.bincount(found[name], minlength=np.prod(shape, dtype=int)).reshape(shape) > 0
                if batch not in intercepts or elements.sum() < intercepts[batch].elements.sum():
                    intercepts[batch] = Intercept(name, elements)
    parents = _lines({pair: table for pair, table in pairs.items() if table is not None}, sizes)
    for nesting in Nesting(parents, intercepts), Nesting(parents, {}):
        if runs := _runs(layout, nesting):
            return nesting._replace(runs=runs)
    return Nesting({}, {})


def _sums(layout: Layout, names: Collection[str]) -> Iterator[Summands]:
    """Each value in the model that adds up elements of several of these sites."""
    graph, known = layout.graph, host.Known(layout.graph)
    values = {graph.outputs[name].value: name for name in names}
    sums: dict[int, Summands] = {slot: {name: np.arange(graph.types[slot].size)} for slot, name in values.items()}
    for step in (step for step in graph.steps if step.outputs and not sums.keys().isdisjoint(step.inputs)):
        output, parts = graph.types[step.outputs[0]], [sums.get(slot, {}) for slot in step.inputs]
        if output.ndim > 1:
            continue
        if step.name in _ADDING:
            added = parts[:1] if step.name == "sub" else parts
            sums[step.outputs[0]] = {n: np.broadcast_to(a, output.size) for part in added for n, a in part.items()}
            if sum(map(bool, added)) > 1:
                yield sums[step.outputs[0]]
        elif step.name == "unstack":
            sums |= {slot: {n: a[[place]] for n, a in parts[0].items()} for place, slot in enumerate(step.outputs)}
        elif (index := _picked(step, output.size, known)) is not None:
            source = parts[step.name == "dot_general"]
            sums[step.outputs[0]] = {name: each.take(index, mode="clip") for name, each in source.items()}


def _picked(step: Step, size: int, known: host.Known) -> np.ndarray | None:
    """The element of a vector that a step takes for each of its own: by an index, or by a design's column of ones."""
    if step.name == "slice":
        return step.equation.params["start_indices"][0] + np.arange(size) * (step.equation.params["strides"] or [1])[0]
    if step.name == "gather" and (index := known(step.inputs[1])) is not None and index.shape == (size, 1):
        return index[:, 0]
    if step.name == "dot_general" and (design := known(step.inputs[0])) is not None and design.shape[:-1] == (size,):
        ones = np.flatnonzero((design == 1).all(0))
        return np.full(size, ones[0]) if len(ones) and step.equation.params["dimension_numbers"][0][0] == (1,) else None
    return None


def _lines(pairs: Mapping[tuple[str, str], np.ndarray], sizes: Mapping[str, int]) -> dict[str, Summands]:
    """Two crossed batches must not both make up for one parent, so each keeps a single line of descent."""
    parents: dict[str, Summands] = {}
    for parent in sizes:
        line = [parent]
        for child in sorted(sizes, key=sizes.__getitem__):
            if all((child, elder) in pairs for elder in line):
                parents.setdefault(child, {})[parent] = pairs[child, parent]
                line.append(child)
    return parents


def _runs(layout: Layout, nesting: Nesting) -> tuple[frozenset[str], ...] | None:
    """A value is final once all that it reads are: what its prior reads in the same run, and what it is sheared by."""
    if not (nesting.parents or nesting.intercepts):
        return nesting.runs
    slots, final, runs = layout.graph.outputs, set[str](), []
    names = {slots[name].value: name for name in layout.coordinates}
    reads = {
        name: layout.structure.sources_of([slots[name].terms, slots[name].log_jacobian]) for name in layout.coordinates
    }
    for _ in range(_MAX_RUNS):
        for name in layout.coordinates:
            shears = *nesting.parents.get(name, ()), *nesting.swept_into(name)
            if {names.get(slot, name) for slot in reads[name]}.union(shears) <= final | {name}:
                final.add(name)
        runs.append(frozenset(final))
        if len(final) == len(names):
            return tuple(runs)
    return None
