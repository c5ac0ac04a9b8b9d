"""Offer each site of many rows to the likelihood rewrites, and put the log density together again.

A *site* is one statement of a model, and its *terms* are the log densities of its events. A *reduction* is a simpler
form of a log density that a distribution declares, such as by sufficient statistics. A *part* is a share of the rows,
for one thread. The parts' log densities add up to the model's. A *surrogate* is a cheap approximate likelihood that
the sampler corrects, and its *features* are the coefficients and other unknowns that the rows read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression
from ppl._graph.graph import PLAIN_CALLS, Graph, trace
from ppl._graph.rows import RowGraph
from ppl._language.interpreter import Site
from ppl._rewrites.composition import rewritten_total
from ppl._rewrites.interfaces import Total
from ppl._rewrites.large_site import LargeSite
from ppl._rewrites.likelihood.surrogate import SurrogateRequest, surrogate_total
from ppl._speedups.blocks import Hardware, count_parts
from ppl._target import Notes, Rewritten
from ppl._utils.arrays import PyTree, Tensor
from ppl._utils.errors import warn
from ppl._utils.memory import release_copies
from ppl.distributions._base import Reduction

MIN_ROWS = 2000  # with fewer, the rewriting takes longer than it saves
_WIDE = 2**16  # if an array of data has so many numbers, such as 500 rows by 130, a quarter of MIN_ROWS is enough


class SiteArrays(NamedTuple):
    """The traced arrays of a large site; in a graph, their variables."""

    total: Any
    terms: Any  # before any weights
    arguments: list[tuple[Any, ...]]  # of each of its reductions


class Declared(NamedTuple):
    """What is known of a large site while it is traced."""

    rows: int
    weights: np.ndarray  # with 0 for a missing term
    reductions: list[Reduction]


class Pieces(NamedTuple):
    """A model's log density, with its large sites apart; in a graph, their variables."""

    small: Any  # the total of all the other sites
    large: dict[str, SiteArrays]
    unconstrained: dict[str, Any]  # each parameter's own coordinates


def is_large(site: Site, largest: int) -> bool:
    """Whether a site is worth rewriting, in a model whose largest array of data has so many numbers."""
    return max(site.batch_shape, default=0) >= (MIN_ROWS // 4 if largest >= _WIDE else MIN_ROWS)


def declared(site: Site) -> tuple[SiteArrays, Declared]:
    """The traced arrays of a site and what else a rewrite needs of it. It is called while the model is traced.

    A missing outcome that is not imputed gets weight 0. The site has no reductions if it has imputed values, if its
    outcome is outside the support, or if its longest axis is not the first.
    """
    terms, total = site.terms_and_total()
    is_imputed = site.completed is not None and site.absent.any()
    weights = np.ones(()) if site.weights is None else site.weights
    if site.missing is not None and not is_imputed:
        weights = weights * ~site.missing
    reductions = []
    if site.is_inside and not is_imputed and terms.shape[0] == max(terms.shape):
        y = site.value if site.missing is None else np.nan_to_num(site.value, nan=1)  # a stand-in, of weight 0
        reductions = site.distribution._reduction(y.astype(float, copy=False))
    arguments = [tuple(map(jnp.asarray, part.arguments)) for part in reductions]
    return SiteArrays(total, terms, arguments), Declared(max(terms.shape), weights, reductions)


def rewrite_rows(
    graph: Graph,
    data: tuple[Tensor, ...],
    arguments: PyTree,
    sites: Mapping[str, Declared],
    hardware: Hardware,
    merges: bool,
    request: SurrogateRequest | None,
) -> Rewritten | None:
    """Rewrite the large sites of a graph that maps `(data, *arguments)` to `Pieces`; or None if no rewrite suits any.

    If there is a `request`, the site with the most rows is first offered a surrogate. `merges` allows the rewrites that
    merge rows. A site that no rewrite suits is kept as written, with a warning if rows were to be split over devices.
    """
    graph = trace(graph, data, *arguments, inline=PLAIN_CALLS)
    pieces = graph.outputs
    largest = max(sites, key=lambda name: sites[name].rows)
    totals = [Total(rest=Expression.at(pieces.small))]
    notes = Notes()
    features = Expression((), lambda _: ())
    surrogate = None
    for name, (size, weights, reductions) in sites.items():
        variables = pieces.large[name]
        reductions = [each._replace(arguments=own) for each, own in zip(reductions, variables.arguments, strict=True)]
        site = LargeSite(RowGraph(_with_data(graph, data), size), variables.terms, weights, reductions, hardware)
        with np.errstate(all="ignore"):
            found = None
            if request and name == largest:
                found = surrogate_total(site, request, set(pieces.unconstrained.values()), jax.tree.leaves(arguments))
            if found:
                total, features, surrogate = found
            rewrite = ("surrogate", total) if found else rewritten_total(site, merges)
        del site  # it holds copies of the data
        if rewrite:
            method, total = rewrite
            notes[name] = {"method": method, "rows": size, "cells": total.cells}
            totals.append(total)
            continue
        totals.append(Total(rest=Expression.at(variables.total)))
        if hardware.devices > 1:
            warn(
                f'shard="rows": the rows of "{name}" read each other or have unknowns of their own, so each '
                "device holds all of them"
            )
    if not notes:
        return None
    release_copies(sum(array.nbytes for array in data))
    return Rewritten(*_assembled(graph, data, arguments, totals, hardware, features), notes, surrogate)


def _with_data(graph: Graph, data: Sequence[Tensor]) -> Graph:
    """The graph with its first inputs fixed at these arrays."""
    pairs = zip(graph.inputs, data, strict=False)
    known = {variable: np.asarray(array, graph.types[variable].dtype) for variable, array in pairs}
    return replace(graph, inputs=graph.inputs[len(data) :], constants=graph.constants | known)


def _assembled(
    graph: Graph, data: PyTree, arguments: PyTree, totals: list[Total], hardware: Hardware, features: Expression
) -> tuple[Graph, tuple[Tensor, ...], list[tuple[np.ndarray, ...]]]:
    """The graph that adds up the totals over one part of the rows, its constants, and the arrays of each part.

    The graph returns a log density and the features. Whatever is not split into parts is computed by every part, and
    divided by their number.
    """
    sums = [each for total in totals for each in total.sums]
    is_sharded = hardware.devices > 1
    count = count_parts(sums) if hardware.on_cpu and not is_sharded else hardware.devices
    split = [each for each in sums if 1 < count <= each.blocks]
    unsplit = [each.whole() for each in sums if not 1 < count <= each.blocks]
    common = Expression.added(*(total.rest for total in totals), *unsplit)
    variables = [*common.variables, *(variable for each in split for variable in each.variables), *features.variables]
    shared = graph.only({variable: variable for variable in variables}, effects=True)
    tables, structure = jax.tree.flatten([each.data(count) for each in split])
    parts = list(zip(*tables, strict=True)) or [()]
    if is_sharded:  # one part, whose arrays are by block and device
        parts = [tuple(table.swapaxes(0, 1) for table in tables)]

    def log_density(data: PyTree, part: list[Array], *arguments: PyTree) -> tuple[Array, PyTree]:
        values = shared(data, arguments)
        total = common.of(values) / len(parts)
        for each, blocks in zip(split, jax.tree.unflatten(structure, part), strict=True):
            total += each.sharded(values, blocks) if is_sharded else each.part(values, blocks)
        return total, features.of(values)

    return *trace(log_density, data, parts[0], *arguments, inline=()).lifted(), parts
