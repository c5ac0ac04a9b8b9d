"""Make a `Regression`, with its normal prior, of a model that is linear in its latent noise.

A parameter is *latent* if it is loc + scale × ε and only the outcome's mean reads it, linearly. The other parameters
are the hyperparameters θ, and the vector x has θ and each ε. The mean is a sum of terms, each known arrays times
*lookups*, which are elements of unknowns. The *pool* is a vector of the functions of θ that those terms read. A
*factor* groups the rows into *levels*.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph.expression import Values
from ppl._graph.linear import PRODUCT_RULES, Linear, Lookup
from ppl._language.layout import Interpret, Layout
from ppl._regression.normal_prior import FactorPrior, Hyper, Loading, NormalPrior, NotMixed
from ppl._regression.prices import FOR_AN_EVALUATION, draw_of_nuts
from ppl._regression.regression import Factor, Regression
from ppl._rewrites.mixed.analysis import NonCentredGraph
from ppl._rewrites.predictor import LinearPredictor
from ppl._speedups.cells import joint_cells
from ppl._target import Coordinates
from ppl._utils.arrays import digest

_FOR_A_HYPERPARAMETER = 10  # operations, about, in their log prior


def mixed_model(interpret: Interpret, layout: Layout) -> Regression:
    """The model as a linear mixed one. Otherwise it raises `NotMixed`, which names the site that stands in the way.

    The outcome is the largest observed site. Every parameter with a suitable prior is first taken as latent. Those that
    prove not to be linear become hyperparameters, and the model is traced again, until none is left to demote.
    """
    outcomes = layout.of_kind("observe").values()
    if not outcomes or not layout.is_traceable:
        raise NotMixed("it has no outcome, or its body branches on a parameter")
    if layout.summed:
        raise NotMixed(f"{layout.sites[layout.summed[0]].where} is discrete")
    outcome = max(outcomes, key=lambda site: math.prod(site.shape))
    shapes = layout.coordinates.shapes
    demoted: set[str] = set()  # sites with normal priors that must be hyperparameters all the same
    while True:
        model = NonCentredGraph(interpret, layout, outcome, demoted)
        more = model.not_linear()
        demoted |= more
        sizes = {name: math.prod(shapes[name]) for name in shapes if name in demoted or name not in model.degrees}
        if len(sizes) == len(shapes) or _are_too_many(sum(sizes.values()), layout):
            site = layout.sites[max(sizes, key=sizes.__getitem__)]
            raise NotMixed(
                f"{site.where} has no normal prior, or is read other than linearly in {outcome.where}'s mean"
            )
        if not more:
            return _regression(model)


def _are_too_many(hyperparameters: int, layout: Layout) -> bool:
    """Whether Gibbs would be slower than NUTS, from the cost of so many hyperparameters alone.

    It compares one evaluation of their prior for each hyperparameter with one effective draw of NUTS. That is generous,
    as a sweep of Gibbs takes about four evaluations for each.
    """
    evaluation = FOR_AN_EVALUATION + _FOR_A_HYPERPARAMETER * hyperparameters
    return hyperparameters * evaluation > draw_of_nuts(layout.coordinates.dim, layout.graph.operations())


class _HyperPool:
    """Every function of θ that a term looks up, side by side in one vector. Its first element is 1."""

    def __init__(self, model: NonCentredGraph) -> None:
        self._model = model
        self.starts: dict[tuple[int, str | None], int] = {}  # by variable and function
        hyperparameters = len(model.reads(model.graph.outputs.hyper_terms))
        self.reads = np.zeros((hyperparameters, 1), bool)  # whether each element depends on each of those

    def places(self, lookup: Lookup) -> np.ndarray:
        """Where a lookup's elements are in the pool, which grows to hold them."""
        key = lookup.variable, lookup.function
        if key not in self.starts:
            self.starts[key] = self.reads.shape[1]
            self.reads = np.hstack([self.reads, self._model.reads(lookup.variable)])
        return self.starts[key] + lookup.codes[..., 0]

    def values(self, values: Values) -> Array:
        """The pool, from the values of the graph's variables."""
        parts = [getattr(jnp, function or "asarray")(jnp.ravel(values[variable])) for variable, function in self.starts]
        return jnp.concatenate([jnp.ones(1), *parts])


def _regression(model: NonCentredGraph) -> Regression:
    """The regression of the rows that have any weight. Its weights include the known factor of their precision.

    It raises `NotMixed` if there are no such rows, if the scale is not a known positive factor times one unknown shared
    by all rows, or if a predictor cannot be squared.
    """
    where = model.outcome.where
    y, constant = model.response()
    is_kept = np.broadcast_to(model.weights > 0, y.shape)
    rows = np.count_nonzero(is_kept)
    if not rows:
        raise NotMixed(f"{where} has no rows")

    def by_row(array: np.ndarray, *width: int) -> np.ndarray:
        """The array with one first axis, for the elements of the outcome that are kept."""
        whole = np.broadcast_to(array, (*y.shape, *width))
        return whole.reshape(rows, *width) if rows == y.size else whole[is_kept]

    def flattened(array: np.ndarray) -> np.ndarray:
        """An array of a term, by row and width. One that is the same for all rows keeps one row."""
        width = array.shape[-1]
        return array.reshape(1, width) if array.size == width else by_row(array, width)

    form = Linear(model.dependence, model.sources, PRODUCT_RULES).checked(model.graph.outputs.scale)
    if len(form) != 1 or any(np.ptp(lookup.codes) for lookup in form[0].lookups):
        raise NotMixed(f"the scale of {where} differs by row in more than a known factor")
    (scale,) = form
    known = by_row(scale.coefficient[..., 0])
    if not (known > 0).all():
        raise NotMixed(f"the scale of {where} has a known factor that is not positive")
    weights = by_row(model.weights)
    precisions = weights / known**2
    log_constant = weights @ (by_row(constant) - np.log(known) - math.log(2 * math.pi) / 2)
    pool = _HyperPool(model)
    scale_places = np.array([pool.places(lookup).flat[0] for lookup in scale.lookups], int)
    predictor = LinearPredictor(tuple(term.mapped(flattened) for term in model.mean), int(rows))
    factors, priors = zip(*_factors(model, predictor, pool), strict=True)
    for factor, prior in zip(factors, priors, strict=True):
        if not all(0 < precisions @ column**2 < np.inf for column in factor.columns):
            raise NotMixed(f"{prior.site} multiplies a predictor that is not finite, or is too extreme to be squared")
    return Regression(
        offset=np.broadcast_to(predictor.offset, rows),
        constants=np.zeros(0),
        dense=np.reshape(factors[0].columns, (-1, rows)).T,
        factors=factors[1:],
        weights=precisions,
        data=[by_row(y)],
        prior=_normal_prior(model, list(priors), pool, scale_places, np.array([weights.sum(), log_constant])),
    )


def _normal_prior(
    model: NonCentredGraph, priors: list[FactorPrior], pool: _HyperPool, scale_places: np.ndarray, totals: np.ndarray
) -> NormalPrior:
    """The prior of the regression's coefficients, as a function of θ.

    `priors` has that of the dense columns first. The outcome's scale is the product of the pool's elements at
    `scale_places`. `totals` has the sum of the rows' weights, and the constant of their log density.
    """
    coordinates = model.layout.coordinates
    degrees = np.full(coordinates.dim, np.nan)
    for name, each in model.degrees.items():
        degrees[coordinates[name]] = np.broadcast_to(each, coordinates.shapes[name]).ravel()
    names = [name for name in coordinates if name not in model.degrees]
    of_theta = Coordinates({name: coordinates.shapes[name] for name in names})
    outputs = model.graph.outputs
    from_theta = model.graph.only((outputs.hyper_terms, {variable: variable for variable, _ in pool.starts}))
    from_theta = replace(from_theta, inputs=[model.inputs[name] for name in names])
    from_x = model.graph.only((outputs.unconstrained, outputs.log_prior))

    def hyper(theta: Array) -> Hyper:
        log_prior, values = from_theta([of_theta.take(theta, name) for name in names])
        pooled = pool.values(values)
        return Hyper(log_prior, math.prod((pooled[place] for place in scale_places), start=jnp.ones(())), pooled)

    return NormalPrior(
        of_dense=priors[0],
        of_factors=priors[1:],
        degrees=degrees,
        hyper=hyper,
        hyper_cost=from_theta.operations(),
        hyper_names=frozenset(names),
        scale_reads=pool.reads[:, scale_places].any(1),
        totals=totals,
        unconstrained=lambda x: from_x([coordinates.take(x, name) for name in coordinates]),
        heavy_tailed_noise=model.heavy_tailed_noise,
    )


class _Entry(NamedTuple):
    """One column of the mean: a column of data, times a number, elements of the pool, and an element of ε."""

    factor: Factor
    number: float
    places: np.ndarray  # in the pool, by multiplicand and level; or for one level, if all are alike
    noise: np.ndarray  # by level, the place in x; or −1 for the constant 1
    site: str  # that the noise is of, or else the outcome


def _entries(model: NonCentredGraph, predictor: LinearPredictor, pool: _HyperPool) -> Iterator[_Entry]:
    """Each column of the mean that is not 0. Its levels are numbered as they first appear in the rows.

    It raises `NotMixed` if a term reads a computed unknown that has as many elements as there are rows.
    """
    import pandas as pd

    for factor, unknown in (each for summand in predictor.summands for each in predictor.by_level(summand)):
        levels = np.zeros(1, int)
        if factor.count > 1:
            codes, levels = pd.factorize(factor.codes)
            factor = replace(factor, codes=codes)
        site = model.outcome.name
        noise = np.full(factor.count, -1)
        places = []
        for lookup in unknown.lookups:
            if lookup.variable in model.latent:
                site = model.latent[lookup.variable]
                noise[:] = model.layout.coordinates[site].start + lookup.codes[:, 0]
            elif lookup.variable not in model.sources and model.graph.types[lookup.variable].size >= predictor.rows > 1:
                raise NotMixed(f"the mean of {model.outcome.where} is not linear in its parameters")
            else:
                places.append(np.broadcast_to(pool.places(lookup), factor.count))
        table = np.array(places)[:, levels] if places else np.zeros((1, 1), int)
        if not np.ptp(table, axis=1).any():
            table = table[:, :1]
        number = unknown.coefficient.item()
        if number and factor.columns[0].any():
            yield _Entry(factor, number, table, noise[levels], site)


def _factors(
    model: NonCentredGraph, predictor: LinearPredictor, pool: _HyperPool
) -> Iterator[tuple[Factor, FactorPrior]]:
    """A factor for each grouping of the rows, with its prior. Effects that are not normal have factors of their own.

    The first factor has one level, and holds the dense columns.
    """
    groups: dict[tuple[str, bool] | None, list[_Entry]] = {None: []}
    for entry in _entries(model, predictor, pool):
        is_normal = bool(np.all(model.degrees.get(entry.site, 0) == np.inf))
        key = (digest([entry.factor.codes]), is_normal) if entry.factor.count > 1 else None
        groups.setdefault(key, []).append(entry)
    for key, entries in groups.items():
        cells = entries[0].factor if key else joint_cells([], predictor.rows)
        columns, column_numbers = _distinct([entry.factor.columns[0] for entry in entries])
        noises, noise_numbers = _distinct([entry.noise for entry in entries])
        numbered = zip(entries, column_numbers, noise_numbers, strict=True)
        loadings = [Loading(column, noise, entry.number, entry.places) for entry, column, noise in numbered]
        places = np.concatenate([np.zeros(0, int), *(entry.places.ravel() for entry in entries)])
        prior = FactorPrior(
            width=len(columns),
            noise=np.array(noises, int).reshape(-1, cells.count),
            loadings=loadings,
            reads=pool.reads[:, places].any(1),
            site=model.layout.sites[entries[0].site if entries else model.outcome.name].where,
        )
        yield Factor(cells.codes, cells.count, columns), prior


def _distinct(arrays: list[np.ndarray]) -> tuple[list[np.ndarray], list[int]]:
    """The distinct arrays, in order of first appearance, and for each given array its index among those."""
    keys = [digest([array]) for array in arrays]
    distinct = dict(zip(keys, arrays, strict=True))
    numbers = {key: number for number, key in enumerate(distinct)}
    return list(distinct.values()), [numbers[key] for key in keys]
