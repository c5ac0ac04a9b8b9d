"""Find batches of effects that are nested in others and added to them, as in `by_school[school] + by_class[class_]`.

The data sees only the sum, so a school's effect can move only as all its classes' make up for it. Warm-up therefore
centres each class on the sum, as if its prior had been written around its school's effect (Gelfand, Sahu and Carlin
1995). An intercept is a batch of one, which all others are nested in.

That is a shear, so any nesting gives the same posterior, provided that no site comes to depend on itself.
"""

import numpy as np

from ppl._compiler import host
from ppl._modeling.layout import Layout, Nesting

_MAX_RUNS = 3
_ADDING = ("add", "broadcast_in_dim", "convert_element_type", "name")
Summands = dict[str, np.ndarray]  # by site, the element of it that each element of a value has added in


def find_nesting(layout: Layout) -> Nesting:
    sizes = {
        name: layout.sites[name].shape[0]
        for name, kind in layout.tunable.items()
        if kind == "elements" and len(layout.sites[name].shape) == 1 and name in layout.unconstrained
    }
    intercepts = [name for name in layout.coordinates if name in layout.unconstrained and not layout.sites[name].shape]
    if not sizes or len(sizes := dict.fromkeys(intercepts, 1) | sizes) < 2:
        return Nesting({})
    parents: dict[str, Summands] = {}
    pairs = _nested_pairs(layout, sizes)
    for parent in sizes:
        # Two crossed batches must not both make up for one parent, so it keeps a single line of descent.
        line = [parent]
        for child in sorted(sizes, key=sizes.__getitem__):
            if all((child, elder) in pairs for elder in line):
                parents.setdefault(child, {})[parent] = pairs[child, parent]
                line.append(child)
    return Nesting(parents, runs) if parents and (runs := _runs(layout, parents)) else Nesting({})


def _nested_pairs(layout: Layout, sizes: dict[str, int]) -> dict[tuple[str, str], np.ndarray]:
    """By child and parent, the parent's element for each of the child's."""
    graph, known = layout.graph, host.Known(layout.graph)
    sums: dict[int, Summands] = {graph.outputs[name].value: {name: np.arange(size)} for name, size in sizes.items()}
    pairs: dict[tuple[str, str], np.ndarray | None] = {}
    for step in (step for step in graph.steps if not sums.keys().isdisjoint(step.inputs)):
        output, parts = step.outputs[:1], [sums.get(slot, {}) for slot in step.inputs]
        if step.name == "gather" and graph.types[output[0]].ndim == 1:
            if (index := known(step.inputs[1])) is not None and index.shape == (*graph.types[output[0]].shape, 1):
                sums[output[0]] = {name: each.take(index[:, 0], mode="clip") for name, each in parts[0].items()}
        elif step.name in _ADDING and graph.types[output[0]].ndim <= 1:
            size = graph.types[output[0]].size
            sums[output[0]] = found = {
                name: np.broadcast_to(each, size) for part in parts for name, each in part.items()
            }
            for child, parent in ((a, b) for a in found for b in found if sizes[a] > sizes[b] and (a, b) not in pairs):
                table = np.zeros(sizes[child], int)
                table[found[child]] = found[parent]
                pairs[child, parent] = table if (table[found[child]] == found[parent]).all() else None
    return {pair: table for pair, table in pairs.items() if table is not None}


def _runs(layout: Layout, parents: dict[str, Summands]) -> int | None:
    """A value is final once all that it reads are: what its prior reads in the same run, and its parents."""
    slots, final = layout.graph.outputs, set[str]()
    names = {slots[name].value: name for name in layout.coordinates}
    reads = {
        name: layout.structure.sources_of([slots[name].terms, slots[name].log_jacobian]) for name in layout.coordinates
    }
    for run in range(1, _MAX_RUNS + 1):
        for name in layout.coordinates:
            if {names.get(slot, name) for slot in reads[name]}.union(parents.get(name, ())) <= final | {name}:
                final.add(name)
        if len(final) == len(names):
            return run
    return None
