"""See a site as a regression: each row's log density reads one linear predictor η, and a few shared values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.expression import Expression, Values
from ppl._graph.linear import RULES
from ppl._rewrites.design import Design, canonical_regression, design_of
from ppl._rewrites.large_site import LargeSite
from ppl._speedups.runs import taken
from ppl.distributions._base import Canonical
from ppl.special._elementary import log_sigmoid

_MAX_SHARED, _MAX_OUTCOMES = 12, 2000


class Regression(NamedTuple):
    design: Design
    shared: Expression  # a vector
    terms: Callable[[Array, Array, Sequence[Array]], Array]  # by row, of η, the shared values and `data`
    data: list[np.ndarray]  # with their rows first
    constant: Any = 0.0  # by row, what `terms` leaves out of the density
    is_binary: bool = False  # whether the terms are y η − log(1 + exp η), where y is the first of the data
    is_concave: bool = False

    @property
    def features(self) -> Expression:
        """All that the rows read of the unknowns, as one vector: level, coefficients, effects, shared values."""

        def vector(values: Values) -> Array:
            level, coefficients, tables = self.design.unknowns(values)
            return jnp.concatenate([level[None], coefficients, *tables, self.shared.of(values)])

        return Expression((*self.design.variables, *self.shared.variables), vector)


def regression_of(site: LargeSite) -> Regression | None:
    if len(site.shape) != 1:
        return None
    canonical = canonical_regression(site)
    return (canonical and _canonical(site, canonical.family, canonical.design)) or _any_family(site)


def _canonical(site: LargeSite, family: Canonical, design: Design) -> Regression | None:
    """Counts and binary outcomes, whose gamma functions are taken once for each distinct outcome."""
    dispersion = list(family.arguments[1:])
    if (shared := _fewest_shared(site, dispersion, None)) is None:
        return None
    outcomes, codes = np.unique(family.successes, return_inverse=True) if family.others else (np.zeros(0), 0)
    if len(outcomes) > _MAX_OUTCOMES:
        return None
    dispersion_of = _from_shared(site, shared, dispersion)

    def terms(predictor: Array, vector: Array, data: Sequence[Array]) -> Array:
        successes, trials, *codes = data
        by_outcome: Any = 0.0
        for each in map(jnp.ravel, dispersion_of(vector)):
            predictor, trials = predictor - jnp.log(each[0]), trials + each[0]
            for part in others:
                by_outcome += taken(lax.optimization_barrier(part.log_density(each[0], outcomes, 1.0)), *codes)
        cumulant = -log_sigmoid(-predictor) if family.is_logistic else jnp.exp(predictor)
        return successes * predictor - trials * cumulant + by_outcome

    others: list[Any] = site.reductions[: family.others]
    data = [np.broadcast_to(np.asarray(each, float), site.shape) for each in (family.successes, family.trials)]
    is_binary = family.is_logistic and not dispersion and bool((data[1] == 1).all())
    data += [np.asarray(codes, np.int32)] if others else []
    return Regression(design, _as_vector(shared), terms, data, family.constant(), is_binary, is_concave=not dispersion)


def _any_family(site: LargeSite) -> Regression | None:
    """η is the earliest linear vector that leaves the fewest shared values."""
    rows, graph = site.rows, site.rows.graph
    vectors = [
        variable
        for equation in graph.only(site.terms).equations
        for variable in equation.outputs
        if equation.name in RULES and variable in rows.live and graph.types[variable].shape == site.shape
    ]
    cuts = [(each, shared) for each in vectors if (shared := _fewest_shared(site, [site.terms], each)) is not None]
    found = (_cut_at(site, *cut) for cut in sorted(cuts, key=lambda cut: _size(site, cut[1])))
    return next(filter(None, found), None)


def _cut_at(site: LargeSite, predictor: int, shared: list[int]) -> Regression | None:
    rows = site.rows
    function = rows.function(site.terms, given=[predictor])
    design = function and design_of(rows, rows.linear.checked(predictor))
    if function is None or not design:
        return None
    shared_of = _from_shared(site, shared, function.shared)
    known = [variable for variable in function.data if variable != predictor]

    def terms(value: Array, vector: Array, data: Sequence[Array]) -> Array:
        by_row = {each: jnp.moveaxis(array, 0, rows.axis(each) or 0) for each, array in zip(known, data, strict=True)}
        return function.graph(shared_of(vector), [by_row.get(each, value) for each in function.data])

    return Regression(design, _as_vector(shared), terms, list(map(rows.by_row, known)))


def _size(site: LargeSite, variables: Sequence[int]) -> int:
    return sum(site.rows.graph.types[variable].size for variable in variables)


def _fewest_shared(site: LargeSite, outputs: Sequence[int], predictor: int | None) -> list[int] | None:
    """The fewest numbers through which the outputs read the unknowns, besides η. None if they are too many.

    The search goes back as far as the parameters' own unconstrained values, which no centring changes.
    """
    rows = site.rows
    frontier = {variable for variable in outputs if variable in rows.live} - {predictor}
    cuts = [sorted(frontier)]
    for equation in reversed(rows.graph.only(outputs).equations):
        if reached := frontier.intersection(equation.outputs).difference(site.parameters):
            frontier = (frontier - reached | rows.live.intersection(equation.inputs)) - {predictor}
            cuts.append(sorted(frontier))
    real = [cut for cut in reversed(cuts) if all(rows.graph.types[each].dtype.kind == "f" for each in cut)]
    fewest = min(real, key=lambda cut: _size(site, cut))
    return fewest if frontier.issubset(site.parameters) and _size(site, fewest) <= _MAX_SHARED else None


def _as_vector(variables: Sequence[int]) -> Expression:
    parts = map(Expression.at, variables)
    return Expression.made(lambda *values: jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, values)]), *parts)


def _from_shared(site: LargeSite, shared: list[int], outputs: Sequence[int]) -> Callable[[Array], list[Any]]:
    """From the vector of shared values to these variables, which have no rows."""
    rows = site.rows
    known = {variable: rows.known(variable) for variable in outputs if variable not in rows.live}
    graph = replace(rows.graph, outputs=list(outputs)).cut([*shared, *known])
    kinds: list[jax.ShapeDtypeStruct] = rows.graph.shapes(shared)
    ends = np.cumsum([math.prod(kind.shape) for kind in kinds], dtype=int)

    def values(vector: Array) -> list[Any]:
        pieces = zip(shared, jnp.split(vector, ends), kinds, strict=False)
        given = known | {variable: piece.reshape(kind.shape).astype(kind.dtype) for variable, piece, kind in pieces}
        return graph([given[variable] for variable in graph.inputs])

    return values
