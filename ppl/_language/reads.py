"""Which terms of a density read which entries of a site, and which entries that ties together.

A *site* is what one statement of a model makes, and a *term* is the log density of one of its rows or events.
Summing out discrete parameters, and inferring the unknowns of a prediction, both start from this.
"""

from collections.abc import Mapping

import numpy as np

from ppl._graph import numpy_rules
from ppl._graph.dependence import Read
from ppl._utils.arrays import Shape


def numbered(flags: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], int]:
    """Number the flagged entries of all the arrays in turn, with −1 elsewhere. Return those arrays and the count.

    The flags {"a": [1, 0, 1], "b": [1]} give {"a": [0, -1, 1], "b": [2]} and 3.
    """
    numbers = {}
    count = 0
    for name, is_flagged in flags.items():
        running = np.cumsum(is_flagged).reshape(np.shape(is_flagged))
        numbers[name] = np.where(is_flagged, count + running - 1, -1)
        count += int(np.sum(is_flagged))
    return numbers, count


def slabs(read: Read, term_shape: Shape, site_shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The slab of a site that each term reads, or −1; and the slab that each entry of the site lies in.

    A term reads one place along some axes of a site, and all of the other axes. That is a *slab*, and its number is the
    flat position of its first entry. The first array has the rank of the terms, and broadcasts to their shape.
    """
    of_term = np.zeros((1,) * len(term_shape), int)
    of_entry = np.zeros(site_shape, int)
    for axis, (place, size) in enumerate(zip(read.places(term_shape), site_shape, strict=True)):
        of_term = of_term * size
        of_entry = of_entry * size
        if place is not None:
            of_term = of_term + place
            of_entry = of_entry + numpy_rules.positions(size, axis, len(site_shape))
    return np.where(read.where, of_term, -1), np.asarray(of_entry)


def connected(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """For each of so many nodes, the number of its connected component under the links from `starts` to `ends`."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    links = sparse.coo_array((np.ones(len(starts), bool), (starts, ends)), (count, count))
    return connected_components(links, directed=False)[1]


def ranks(labels: np.ndarray) -> np.ndarray:
    """For each entry of a vector, how many equal ones come before it."""
    order = np.argsort(labels, kind="stable")
    in_order = labels[order]
    found = np.empty(len(labels), int)
    found[order] = np.arange(len(labels)) - np.searchsorted(in_order, in_order)
    return found
