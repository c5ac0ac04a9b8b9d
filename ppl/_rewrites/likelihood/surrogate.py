"""Put a sampler's surrogate in place of a regression's likelihood.

A surrogate is a cheap approximation, whose error the sampler corrects with an accept step.

A site is a regression if each row's log density reads one linear predictor η, and a few values that all rows share. The
features are all that the rows read of the unknowns, as one vector: the coefficients, and then those shared values.

A parameter's *own coordinates* are its unconstrained values, before any reparameterisation or *centring*. A *position*
is a point in the sampler's coordinates. A variable is *live* if it depends on a parameter.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph import host
from ppl._graph.expression import Expression, Values
from ppl._graph.linear import RULES
from ppl._regression.regression import Regression, RowLikelihood
from ppl._rewrites.interfaces import Total
from ppl._rewrites.large_site import LargeSite
from ppl._rewrites.predictor import LinearPredictor
from ppl._speedups.runs import taken
from ppl._target import START_RADIUS, Correction
from ppl.distributions._base import Sufficient
from ppl.special._elementary import log_sigmoid

_MAX_OUTCOMES = 2000  # distinct ones. Each block of some thousands of rows makes their table, so more would not gain


class Surrogate(Correction, Protocol):
    """A cheap log likelihood, with what corrects it."""

    @property
    def exact_rows(self) -> np.ndarray:
        """The rows whose own terms it keeps."""

    def log_likelihood(self, features: Array) -> Array:
        """The cheap one, in a trace."""


class SurrogateRequest(Protocol):
    """A sampler's request for a surrogate, which it can correct."""

    def may_pay(self, rows: int, numbers: int) -> bool:
        """Whether to look for a regression at all, in a site that reads so many numbers of data."""

    def fitted(
        self, regression: Regression, start: np.ndarray, features_at: Callable[[np.ndarray], np.ndarray]
    ) -> Surrogate | None:
        """A surrogate, if one suits and pays.

        `start` has the features at an arbitrary position, and `features_at` gives them at any other.
        """


class _Recognised(NamedTuple):
    """A site as a regression."""

    predictor: LinearPredictor
    shared: list[int]  # the variables that hold the shared values
    likelihood: RowLikelihood
    data: list[np.ndarray]  # with their rows first
    constant: np.ndarray | float = 0.0  # by row, what the likelihood's terms leave out of the density


def surrogate_total(
    site: LargeSite, request: SurrogateRequest, parameters: Collection[int], example: Sequence[np.ndarray]
) -> tuple[Total, Expression, Surrogate] | None:
    """A site's total under a surrogate, the features, and that surrogate. None if the site gets none.

    `parameters` are the variables of each parameter's own coordinates. `example` has a value for each input.
    """
    graph = site.rows.graph
    numbers = sum(map(np.size, graph.only(site.terms).constants.values()))
    if len(site.shape) != 1 or not request.may_pay(site.rows.size, numbers) or _is_least_squares(site):
        return None
    found = _canonical(site, parameters) or _any_family(site, parameters)
    if found is None:
        return None
    predictor, shared, likelihood, data, constant = found

    def vector(values: Values) -> Array:
        return jnp.concatenate([*predictor.coefficients(values), *(jnp.ravel(values[each]) for each in shared)])

    features = Expression((*predictor.variables, *shared), vector)
    up_to_features = graph.only({variable: variable for variable in features.variables})
    position, *centring = example

    def features_at(position: np.ndarray) -> np.ndarray:
        return np.asarray(vector(host.evaluate(up_to_features, position, centring)))

    regression = replace(predictor.regression(site.weights), data=data, likelihood=likelihood)
    anywhere = np.random.default_rng(0).uniform(-START_RADIUS, START_RADIUS, len(position))
    surrogate = request.fitted(regression, features_at(anywhere), features_at)
    if surrogate is None:
        return None
    total = Expression.added(Expression.made(surrogate.log_likelihood, features), site.constant(constant))
    return Total((), total, len(surrogate.exact_rows)), features, surrogate


def _is_least_squares(site: LargeSite) -> bool:
    """Whether the rows are normal with one unknown scale. Those have an exact rewrite, and need no surrogate."""
    if site.squares is None:
        return False
    _, scale = site.without_factor(site.squares.arguments[1])
    return not site.rows.any_has_rows(scale.variables)


def _canonical(site: LargeSite, parameters: Collection[int]) -> _Recognised | None:
    """The site as a regression of counts or binary outcomes, or None if it is not one.

    The gamma functions of a negative binomial are computed once for each distinct outcome and looked up by row, so it
    also gives None if there are too many of those outcomes.
    """
    if site.canonical is None:
        return None
    family, predictor = site.canonical
    dispersions = list(family.arguments[1:])
    shared = _fewest_shared(site, parameters, dispersions, None)
    data = [np.broadcast_to(np.asarray(each, float), site.shape) for each in (family.successes, family.trials)]
    gamma_functions = [each for each in site.reductions[: family.others] if isinstance(each, Sufficient)]
    outcomes = np.zeros(0)
    if gamma_functions:
        outcomes, codes = np.unique(family.successes, return_inverse=True)
        data.append(codes.astype(np.int32))
    if shared is None or len(outcomes) > _MAX_OUTCOMES:
        return None
    dispersions_of = _from_shared(site, shared, dispersions)

    def terms(eta: Array, vector: Array, data: Sequence[Array]) -> Array:
        successes, trials, *codes = data
        by_outcome = []
        for dispersion in (jnp.ravel(each)[0] for each in dispersions_of(vector)):
            eta = eta - jnp.log(dispersion)  # a negative binomial is a binomial of y + r trials, with odds μ / r
            trials = trials + dispersion
            tables = (part.log_density(dispersion, outcomes, 1.0) for part in gamma_functions)
            by_outcome += [taken(lax.optimization_barrier(table), *codes) for table in tables]
        cumulant = -log_sigmoid(-eta) if family.is_logistic else jnp.exp(eta)
        return sum(by_outcome, successes * eta - trials * cumulant)

    is_binary = family.is_logistic and not dispersions and bool(np.all(family.trials == 1))
    likelihood = RowLikelihood(terms, True, is_binary, is_concave=not dispersions)
    return _Recognised(predictor, shared, likelihood, data, family.constant())


def _any_family(site: LargeSite, parameters: Collection[int]) -> _Recognised | None:
    """The site as a regression of any family, or None if no variable can serve as η.

    Each live vector that a linear operation makes is a candidate. Those that leave the fewest shared values are tried
    first, and among equals the earliest.
    """
    graph = site.rows.graph
    vectors = [
        variable
        for equation in graph.only(site.terms).equations
        for variable in equation.outputs
        if equation.name in RULES and variable in site.rows.live and graph.types[variable].shape == site.shape
    ]
    cuts = []
    for eta in vectors:
        shared = _fewest_shared(site, parameters, [site.terms], eta)
        if shared is not None:
            cuts.append((eta, shared))
    cuts.sort(key=lambda cut: _size(site, cut[1]))
    return next(filter(None, (_cut_at(site, eta, shared) for eta, shared in cuts)), None)


def _cut_at(site: LargeSite, eta: int, shared: list[int]) -> _Recognised | None:
    """The regression whose η is this variable, if the rest of the likelihood goes row by row."""
    rows = site.rows
    function = rows.function(site.terms, given=[eta])
    if function is None:
        return None
    predictor = site.regression_predictor(rows.linear.checked(eta))
    if predictor is None:
        return None
    shared_of = _from_shared(site, shared, function.shared)
    known = [variable for variable in function.data if variable != eta]

    def terms(value: Array, vector: Array, data: Sequence[Array]) -> Array:
        by_row = {each: jnp.moveaxis(array, 0, rows.axis(each) or 0) for each, array in zip(known, data, strict=True)}
        return function.graph(shared_of(vector), [by_row.get(each, value) for each in function.data])

    return _Recognised(predictor, shared, RowLikelihood(terms, bool(site.reductions)), list(map(rows.by_row, known)))


def _size(site: LargeSite, variables: Sequence[int]) -> int:
    """The number of elements in these variables."""
    return sum(site.rows.graph.types[variable].size for variable in variables)


def _fewest_shared(
    site: LargeSite, parameters: Collection[int], outputs: Sequence[int], eta: int | None
) -> list[int] | None:
    """The variables, with the fewest elements in all, through which the outputs read the unknowns other than by η.

    It walks back from the outputs one equation at a time, as far as the parameters' own coordinates, and takes the
    smallest frontier of floats on the way. It gives None if the walk ends anywhere but at those coordinates, or if the
    chosen variables have rows.
    """
    rows = site.rows
    frontier = rows.live.intersection(outputs) - {eta}
    cuts = [sorted(frontier)]  # each is a set of variables that every way from the unknowns passes through
    for equation in reversed(rows.graph.only(outputs).equations):
        if reached := frontier.intersection(equation.outputs).difference(parameters):
            frontier = (frontier - reached | rows.live.intersection(equation.inputs)) - {eta}
            cuts.append(sorted(frontier))
    real = [cut for cut in reversed(cuts) if all(rows.graph.types[each].dtype.kind == "f" for each in cut)]
    fewest = min(real, key=lambda cut: _size(site, cut))
    return fewest if frontier.issubset(parameters) and not rows.any_has_rows(fewest) else None


def _from_shared(site: LargeSite, shared: list[int], outputs: Sequence[int]) -> Callable[[Array], list[Array]]:
    """The function from the vector of shared values to these variables, which have no rows."""
    rows = site.rows
    known = {variable: rows.known(variable) for variable in outputs if variable not in rows.live}
    graph = replace(rows.graph, outputs=list(outputs)).cut([*shared, *known])
    kinds = rows.graph.shapes(shared)
    ends = np.cumsum([kind.size for kind in kinds], dtype=int)

    def values(vector: Array) -> list[Array]:
        pieces = zip(shared, jnp.split(vector, ends), kinds, strict=False)
        given = known | {variable: piece.reshape(kind.shape).astype(kind.dtype) for variable, piece, kind in pieces}
        return graph([given[variable] for variable in graph.inputs])

    return values
