"""Offer each site of many rows to the likelihood rewrites, and put the log density together again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Expression, with_expressions
from ppl._graph.graph import PLAIN_CALLS, Graph, trace
from ppl._graph.rows import Rows
from ppl._language.interpreter import Site
from ppl._rewrites.composition import SURROGATE, rewritten_total
from ppl._rewrites.large_site import LargeSite
from ppl._rewrites.likelihood.lookups import folded
from ppl._speedups.blocks import Hardware, RowSum, count_parts
from ppl._target import Notes, Rewritten, Wanted
from ppl._utils.arrays import PyTree
from ppl._utils.errors import warn
from ppl._utils.memory import release_copies
from ppl.distributions._base import Reduction

MIN_ROWS = 2000  # with fewer, the rewriting takes longer than it saves
_WIDE = 2**16


class Traced(NamedTuple):
    """The traced arrays of a large site; in a graph, their variables."""

    total: Any
    terms: Any  # before any weights
    arguments: list[tuple[Any, ...]]  # of each of its reductions


class Declared(NamedTuple):
    """What is known of a large site while it is traced."""

    rows: int
    weights: np.ndarray  # with 0 for a missing term
    reductions: list[Reduction]


def is_large(site: Site, largest: int) -> bool:
    """`largest` is the size of the model's largest array of data. Fewer rows count as many if they may be that wide."""
    return max(site.batch_shape, default=0) >= (MIN_ROWS // 4 if largest >= _WIDE else MIN_ROWS)


def declared(site: Site) -> tuple[Traced, Declared]:
    terms, total = site.terms_and_total()
    is_plain = not (site.completed is not None and site.absent.any())
    weights = np.ones(()) if site.weights is None else site.weights
    weights = weights * ~site.missing if site.missing is not None and is_plain else weights
    reductions = []
    if site.is_inside and is_plain and terms.shape[0] == max(terms.shape):
        y = site.value if site.missing is None else np.nan_to_num(site.value, nan=1)
        reductions = site.distribution._reduction(y.astype(float, copy=False))
    arguments = [tuple(map(jnp.asarray, part.arguments)) for part in reductions]
    return Traced(total, terms, arguments), Declared(max(terms.shape), weights, reductions)


def with_data(graph: Graph, data: Sequence[Any]) -> Graph:
    """The graph with its first inputs fixed at these arrays."""
    pairs = zip(graph.inputs, data, strict=False)
    known = {variable: np.asarray(array, graph.types[variable].dtype) for variable, array in pairs}
    return replace(graph, inputs=graph.inputs[len(data) :], constants=graph.constants | known)


def rewrite_rows(
    graph: Graph,
    data: tuple[Any, ...],
    arguments: PyTree,
    sites: Mapping[str, Declared],
    hardware: Hardware,
    merges: bool,
    surrogate: Wanted | None,
) -> Rewritten | None:
    """Rewrite a graph from `(data, *arguments)` to three things.

    They are the log density of the small sites, a `Traced` for each large one, and the unconstrained parameters.
    """
    graph = trace(graph, data, *arguments, inline=PLAIN_CALLS)

    def site_in(graph: Graph, name: str) -> LargeSite:
        (size, weights, reductions), traced = sites[name], graph.outputs[1][name]
        reductions = [each._replace(arguments=given) for each, given in zip(reductions, traced.arguments, strict=True)]
        model = hardware, set(graph.outputs[2].values()), jax.tree.leaves(arguments), surrogate
        return LargeSite(Rows(with_data(graph, data), size), traced.terms, weights, reductions, *model)

    largest = max(sites, key=lambda name: sites[name].rows)
    with np.errstate(all="ignore"):
        cheap = SURROGATE.total(site_in(graph, largest)) if surrogate else None
    if merges and not cheap:  # a surrogate is better for having each factor's own effects
        graph = _with_folded_lookups(graph, data, arguments, {site.rows for site in sites.values()})
    small, variables, _ = graph.outputs
    expressions, sums, notes = [Expression.at(small)], list[RowSum](), Notes()
    for name, (size, *_) in sites.items():
        with np.errstate(all="ignore"):
            found = (
                (SURROGATE.name, cheap) if cheap and name == largest else rewritten_total(site_in(graph, name), merges)
            )
        if found:
            method, total = found
            notes[name] = {"method": method, "rows": size, "cells": total.cells}
            expressions += [total.rest] if total.rest else []
            sums += total.sums
            continue
        expressions.append(Expression.at(variables[name].total))
        if hardware.devices > 1:
            warn(
                f'shard="rows": the rows of "{name}" read each other or have unknowns of their own, so each '
                "device holds all of them"
            )
    if not notes:
        return None
    release_copies(sum(array.nbytes for array in data))
    features, remainder = (cheap and cheap.correction) or (Expression((), lambda _: ()), None)
    return Rewritten(*_assembled(graph, data, arguments, expressions, sums, hardware, features), notes, remainder)


def _with_folded_lookups(graph: Graph, data: PyTree, arguments: PyTree, sizes: Iterable[int]) -> Graph:
    quicker: dict[int, Expression] = {}
    for size in sizes:
        quicker |= folded(Rows(with_data(graph, data), size))
    if not quicker:
        return graph
    graph = trace(with_expressions(graph, quicker), data, *arguments, inline=PLAIN_CALLS)
    return graph.only(graph.outputs, effects=True)


def _assembled(
    graph: Graph,
    data: PyTree,
    arguments: PyTree,
    expressions: list[Expression],
    sums: list[RowSum],
    hardware: Hardware,
    features: Expression,
) -> tuple[Graph, tuple[Any, ...], list[Any]]:
    is_sharded = hardware.devices > 1
    count = hardware.devices if is_sharded else count_parts(sums) if hardware.on_cpu else 1
    split = [each for each in sums if count > 1 and each.blocks >= count]
    expressions = expressions + [
        Expression(each.variables, each.whole()) for each in sums if count == 1 or each.blocks < count
    ]
    readers: list[Expression | RowSum] = [*expressions, *split, features]
    variables = [variable for each in readers for variable in each.variables]
    shared = graph.only({variable: variable for variable in variables}, effects=True)
    tables, structure = jax.tree.flatten([each.data(count) for each in split])
    parts = [tuple(t.swapaxes(0, 1) for t in tables)] if is_sharded else list(zip(*tables, strict=True)) or [()]

    def log_density(data: PyTree, part: list[Array], *arguments: Any) -> tuple[Array, Any]:
        values, add = shared(data, arguments), RowSum.sharded if is_sharded else RowSum.part
        common = sum((expression.of(values) for expression in expressions[1:]), expressions[0].of(values))
        pairs = zip(split, jax.tree.unflatten(structure, part), strict=True)
        return sum((add(each, values, blocks) for each, blocks in pairs), common / len(parts)), features.of(values)

    return *trace(log_density, data, parts[0], *arguments, inline=()).lifted(), parts
