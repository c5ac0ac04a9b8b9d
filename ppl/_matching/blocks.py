"""How a model's graph takes its rows: how many there are, which of them go together, and what they look up."""

import math

import numpy as np

from ppl._graph import host
from ppl._graph.graph import Equation, Graph
from ppl._language.layout import Layout


def row_counts(layout: Layout) -> list[int]:
    """The lengths of the first axes of the outcomes, or of the derived values in a model that has none."""
    sites = layout.likelihoods or layout.of_kind("deterministic", "draw")
    return list(dict.fromkeys(site.shape[0] for site in sites.values() if site.shape and site.shape[0]))


def block_starts(layout: Layout, size: int) -> np.ndarray:
    """The first row of each block among `size` rows. A *block* is consecutive rows that the model takes together.

    The alternatives of one choice are a block. It shows as a sum over segments, a reshape into a table, or one outcome
    for several rows. If all the rows would be one block, each is taken as its own.
    """
    graph = layout.graph
    known = host.Known(graph)
    widths = [size // count for count in row_counts(layout)[:1] if size % count == 0]
    is_start = np.ones(size, bool)
    for equation in graph.equations:
        if equation.name == "reshape" or equation.name.startswith(("reduce_", "scan")):
            shapes = [graph.types[variable].shape for variable in equation.inputs]
            widths += [shape[1] for shape in shapes if len(shape) > 1 and shape[0] > 1 and shape[0] * shape[1] == size]
        segments = _codes_by_row(known, graph, equation, size) if equation.name.startswith("scatter") else None
        if segments is not None:
            starts_segment = np.append(True, np.diff(segments) != 0)
            if starts_segment.sum() == len(np.unique(segments)):  # each segment's rows are consecutive
                is_start &= starts_segment
    is_start &= np.arange(size) % math.lcm(*widths) == 0
    starts = np.flatnonzero(is_start)
    return starts if len(starts) > 1 else np.arange(size)


def lookup_codes(layout: Layout, size: int) -> list[np.ndarray]:
    """The codes of each lookup such as a[codes] that has one code for each of `size` rows.

    Only lookups in an array that depends on parameters count, and not those in a sum over rows, such as totals by
    group.
    """
    graph = layout.graph
    known = host.Known(graph)
    sums = [variable for each in graph.equations if each.name.startswith("scatter") for variable in each.outputs]
    made_of_rows = graph.depending_on(sums)
    found = []
    for equation in graph.equations:
        codes = _codes_by_row(known, graph, equation, size) if equation.name == "gather" else None
        if codes is not None:
            table = equation.inputs[0]
            if table not in made_of_rows and known(table) is None:
                found.append(codes)
    return found


def _codes_by_row(known: host.Known, graph: Graph, equation: Equation, size: int) -> np.ndarray | None:
    """The index of a gather or a scatter, if the data decides it and it has one code for each of `size` rows."""
    index = equation.inputs[1]
    codes = known(index) if graph.types[index].shape == (size, 1) else None
    return None if codes is None else codes[:, 0]
