"""How a model's graph takes its rows: how many there are, which of them go together, and what they look up."""

import math

import numpy as np

from ppl._graph import host
from ppl._language.layout import Layout


def row_counts(layout: Layout) -> list[int]:
    """The lengths of the first axes of the outcomes, or of the derived values in a model that has none."""
    sites = layout.likelihoods or layout.of_kind("deterministic", "draw")
    return list(dict.fromkeys(site.shape[0] for site in sites.values() if site.shape and site.shape[0]))


def block_starts(layout: Layout, size: int) -> np.ndarray:
    """Where the rows can be cut: not among consecutive ones that the model takes together, as in a choice.

    It does so by a sum over segments, by folding them into a table, or by having one outcome for several of them.
    """
    graph = layout.graph
    known = host.Known(graph)
    widths = [size // count for count in row_counts(layout)[:1] if not size % count]
    is_start = np.ones(size, bool)
    for equation in graph.equations:
        if equation.name == "reshape" or equation.name.startswith(("reduce_", "scan")):
            shapes = [graph.types[variable].shape for variable in equation.inputs]
            widths += [shape[1] for shape in shapes if len(shape) > 1 and shape[0] > 1 and shape[0] * shape[1] == size]
        is_by_row = equation.name.startswith("scatter") and graph.types[equation.inputs[1]].shape == (size, 1)
        if is_by_row and (segments := known(equation.inputs[1])) is not None:
            is_new = np.append(True, np.diff(segments[:, 0]) != 0)
            if is_new.sum() == len(np.unique(segments)):  # each segment's rows are consecutive
                is_start &= is_new
    starts = np.flatnonzero(is_start & (np.arange(size) % math.lcm(*widths) == 0))
    return starts if len(starts) > 1 else np.arange(size)


def lookup_codes(layout: Layout, size: int) -> list[np.ndarray]:
    """The codes by which so many rows pick from an array that is made of parameters, and not of those rows."""
    graph = layout.graph
    known = host.Known(graph)
    sums = [variable for each in graph.equations if each.name.startswith("scatter") for variable in each.outputs]
    of_rows = graph.depending_on(sums)
    found = []
    for equation in graph.equations:
        if equation.name == "gather" and graph.types[equation.inputs[1]].shape == (size, 1):
            table, index = equation.inputs
            if table not in of_rows and known(table) is None and (codes := known(index)) is not None:
                found.append(codes[:, 0])
    return found
