"""The coefficients of a formula's fixed terms.

By default the design's columns are made orthonormal, and their coefficients are independent normals. That gives the
coefficients in the data's units a joint normal prior. A coefficient is *named* if the user gives it a prior. It then
leaves the joint prior, and the unnamed ones keep their marginal. The default prior of the intercept is for the level at
the predictors' means, so that it holds whatever their origins.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import jax.numpy as jnp
import numpy as np

from ppl._formulas.algebra import Product, term_label
from ppl._formulas.coding import DesignMatrix, design_matrix
from ppl._formulas.columns import is_constant
from ppl._formulas.names import as_name, declare_terms, restate
from ppl._formulas.priors import Priors, lower_root, orthonormalising
from ppl._formulas.variables import Variables
from ppl._language.kept import kept
from ppl._language.statements import deterministic, param
from ppl._utils.arrays import Tensor
from ppl.distributions import Distribution, Normal


def fixed_effects(terms: Sequence[Product], variables: Variables, priors: Priors) -> Tensor:
    """Declare the coefficients, and return what they add to each row.

    The unnamed coefficients are sampled as `name.standard_b`, and the named ones as a parameter for each prior. The fit
    stores only `name.b`, which has them all in the data's units, and `restate` tells it how to recover the rest.
    """
    name = variables.name
    design = design_matrix(terms, variables)
    dimension = declare_terms(name, design.labels)
    given = {}
    for key in dict.fromkeys([*design.labels, *map(term_label, terms)]):
        prior = priors.of(key, shown_as=f"{name}.b[{key}]")
        if prior:
            given[key] = prior
    named = _places_by_prior(design, given)
    named_places = [place for places in named.values() for place in places]
    unnamed = np.setdiff1d(np.arange(len(design.labels)), named_places)
    has_default_intercept = _has_intercept(design) and 0 in unnamed
    means = kept(f"{name}.means", lambda: _means(design) * has_default_intercept, only_shapes_priors=True)
    columns = design.values - means
    coefficients = []  # of the centred columns: the unnamed ones, and then those of each prior
    parts = []
    if len(unnamed):
        default = cache(lambda: _default_prior(design, unnamed))  # lazy, since a fit's own values serve for new rows
        transform = kept(f"{name}.basis", lambda: default()[0], only_shapes_priors=True)
        level = kept(f"{name}.level", lambda: default()[1], only_shapes_priors=True)
        standard = param(f"{name}.standard_b", Normal(priors.centre * level, priors.scale))
        restate(f"{name}.standard_b", [f"{name}.b"], partial(_standardised, means, unnamed, transform))
        coefficients.append(transform @ standard)
        unnamed_columns = columns[:, unnamed] if named else columns  # which spares a copy
        parts.append((unnamed_columns @ transform) @ standard)
    for key, places in named.items():
        site = as_name(f"{name}.b.{key}")
        coefficients.append(param(site, given[key], shape=len(places)))
        restate(site, [f"{name}.b"], partial(np.take, indices=places, axis=-1))
        parts.append(columns[:, places] @ coefficients[-1])
    in_design_order = np.argsort(np.concatenate([unnamed, *named.values()]))
    centred = jnp.concatenate(coefficients)[in_design_order]
    is_first = np.arange(len(design.labels)) == 0  # the intercept takes up the means, which are 0 if there is none
    deterministic(f"{name}.b", centred - is_first * (means @ centred), dims=dimension)
    # The design holds a stand-in for an imputed predictor, and a correction is the true column less that.
    parts += [correction * centred[place] for place, correction in design.corrections.items()]
    return sum(parts[1:], parts[0])


def _places_by_prior(design: DesignMatrix, given: Mapping[str, Distribution]) -> dict[str, list[int]]:
    """For each key of the user's priors, the columns that it covers. A coefficient's prior overrides its term's."""
    places: dict[str, list[int]] = {}
    for place, (label, term) in enumerate(zip(design.labels, design.terms, strict=True)):
        key = label if label in given else term_label(term)
        if key in given:
            places.setdefault(key, []).append(place)
    return places


def _has_intercept(design: DesignMatrix) -> bool:
    return design.terms[0] == ()


def _means(design: DesignMatrix) -> np.ndarray:
    """What to subtract from each column to centre it: 0 for the intercept, and for all if there is no intercept."""
    means = np.zeros(len(design.labels))
    if _has_intercept(design) and len(design.values):
        predictors = design.values[:, 1:]
        averages = predictors.mean(0)
        centres = np.where(is_constant(predictors), predictors[0], averages)  # a constant's mean would be rounded
        means[1:] = centres
    return means


def _default_prior(design: DesignMatrix, unnamed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix T and the vector m of the default prior.

    The unnamed coefficients of the centred columns are T u, where u ~ Normal(centre × m, scale) with the user's
    `centre` and `scale`.
    """
    from scipy.linalg import solve_triangular

    columns = design.values - _means(design)
    if _has_intercept(design):  # centring leaves only rounding of a constant column, which must not be scaled up
        columns[:, 1:] *= ~is_constant(design.values[:, 1:])
    transform = orthonormalising(columns)
    level = columns.sum(0) / max(1, len(columns)) @ transform  # the u that comes nearest to 1 in every row
    if len(unnamed) == len(transform):
        return transform, level
    rows = transform[unnamed]
    # An upper triangular root of the marginal covariance, so that the first u moves the intercept alone.
    marginal = lower_root(rows[::-1])[::-1, ::-1]
    return marginal, solve_triangular(marginal, rows @ level)


def _standardised(means: np.ndarray, unnamed: np.ndarray, transform: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The draws of u in `_default_prior`, from those of the coefficients b."""
    from scipy.linalg import solve_triangular

    centred = b.reshape(-1, len(means)).copy()
    centred[:, 0] += centred @ means
    standard = solve_triangular(transform, centred[:, unnamed].T, check_finite=False)
    return standard.T.reshape(*b.shape[:-1], len(unnamed))
