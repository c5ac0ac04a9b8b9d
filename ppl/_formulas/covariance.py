"""The covariance of a group's correlated effects.

By default, the design's columns are made orthonormal, and the effects of those columns have half-t standard deviations
and uniform correlations. In the data's units, the standard deviations and the correlations then depend on each other:
far from the origin of x, an intercept must all but cancel its slope. If the user gives a prior for only one of `sd` and
`corr`, the other gets an independent prior with the median that it has by default. That median is simulated, since the
exact marginal has no closed form.

A *root* is a Cholesky factor. The *leanings* of a root of correlations are unbounded coordinates for it: each entry
below the diagonal is divided by its row's diagonal entry, and its arcsinh is taken. A *tilt* shifts and stretches the
leanings. *Standard* quantities are those that are sampled, before the change to the data's units.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl._formulas.coding import DesignMatrix
from ppl._formulas.names import restate
from ppl._formulas.priors import lower_root, orthonormalising
from ppl._language.kept import kept
from ppl._language.statements import deterministic, dim, param
from ppl._utils.arrays import Tensor, namespace
from ppl._utils.errors import ModelError
from ppl.distributions import LKJ, Distribution, HalfStudentT, LKJCholesky
from ppl.distributions._vector_supports import correlation_factor

DEGREES = 3  # of freedom, of the default prior of a standard deviation, as in brms
_SIMULATED = 20_000  # rows of Cholesky factors drawn from the default prior; for two effects, a median to about 1%


class GroupCovariance(NamedTuple):
    """The covariance of one level's effects."""

    root: Tensor  # the Cholesky factor, for the effects of `columns @ transform`
    transform: np.ndarray


def group_covariance(
    prefix: str, design: DesignMatrix, scale: Tensor, sd_prior: Distribution | None, corr_prior: Distribution | None
) -> GroupCovariance:
    """Declare the parameters that `prefix.sd` and `prefix.corr` are made of. A prior of None is the default.

    The fit does not store these parameters. `restate` tells it how to recover them from `sd` and `corr`.
    """
    size = len(design.labels)
    transform = np.eye(size)
    shift_and_stretch = None
    if sd_prior is None:
        make_transform = orthonormalising if corr_prior is None else _scaling_to_default_sds
        transform = kept(f"{prefix}.basis", lambda: make_transform(design.values), only_shapes_priors=True)
    elif corr_prior is None:
        shift_and_stretch = kept(f"{prefix}.tilt", lambda: _tilt_to_default(design.values), only_shapes_priors=True)
    standard_sd = param(f"{prefix}.standard_sd", sd_prior or HalfStudentT(DEGREES, scale), shape=size)
    corr_root = param(f"{prefix}.standard_root", _prior_of_a_root(corr_prior or LKJCholesky(size, 1), size))
    if shift_and_stretch is not None:
        shift, stretch = shift_and_stretch
        corr_root = _root_with(shift + stretch * _leanings(corr_root))
    root = standard_sd[:, None] * corr_root
    reported = [f"{prefix}.sd", f"{prefix}.corr"]
    restate(f"{prefix}.standard_sd", reported, partial(_recovered_sd, transform))
    restate(f"{prefix}.standard_root", reported, partial(_recovered_root, transform, shift_and_stretch))
    return GroupCovariance(root, transform)


def report_covariance(prefix: str, covariance: GroupCovariance, labels: list[str]) -> None:
    """Store the standard deviations and the correlations, in the data's units."""
    term_dim = f"{prefix}.term"
    root = covariance.transform @ covariance.root
    sd = deterministic(f"{prefix}.sd", jnp.linalg.norm(root, axis=1), dims=term_dim)
    dim(f"{term_dim}_2", labels)
    deterministic(f"{prefix}.corr", root @ root.T / (sd[:, None] * sd), dims=(term_dim, f"{term_dim}_2"))


def _prior_of_a_root(prior: Distribution, size: int) -> Distribution:
    """A prior of correlations, as the prior of their Cholesky factor. It is refused if it is of no such factor."""
    root_prior = LKJCholesky(prior.event_shape[0], prior.eta) if type(prior) is LKJ else prior
    if root_prior.support is not correlation_factor or tuple(root_prior.event_shape) != (size, size):
        raise ModelError(
            f"the prior of the correlations of {size} effects must be LKJ({size}, eta) or LKJCholesky({size}, eta), "
            f"not {prior!r}"
        )
    return root_prior


def _leanings(root: Tensor) -> Tensor:
    """The leanings of a Cholesky factor, with zeros on and above the diagonal. For two effects it is Fisher's z."""
    xp = namespace(root)
    diagonal = xp.diagonal(root, axis1=-2, axis2=-1)
    return xp.arcsinh(xp.tril(root / diagonal[..., None], -1))


def _root_with(leanings: Tensor) -> Tensor:
    """The Cholesky factor of the correlations that have these leanings: the inverse of `_leanings`."""
    xp = namespace(leanings)
    rows = np.eye(leanings.shape[-1]) + xp.sinh(leanings)
    return rows / xp.linalg.norm(rows, axis=-1, keepdims=True)


def _default_roots(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Seeded draws of the covariance's root under the default prior: for orthonormal columns, and for `columns`."""
    size = columns.shape[1]
    generator = np.random.default_rng(0)
    count = _SIMULATED // size
    directions = generator.normal(size=(count, size, size + 1))  # whose cosines are uniform correlations
    sds = abs(generator.standard_t(DEGREES, (count, size, 1)))
    rows = sds * directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    return lower_root(rows), lower_root(orthonormalising(columns) @ rows)


def _scaling_to_default_sds(columns: np.ndarray) -> np.ndarray:
    """The diagonal transform that gives each standard deviation the median that it has under the default prior."""
    standard, own = (np.median(np.linalg.norm(roots, axis=-1), 0) for roots in _default_roots(columns))
    return np.diag(own / standard)


def _tilt_to_default(columns: np.ndarray) -> np.ndarray:
    """The shift and the stretch, stacked, that make uniform correlations resemble those of the default prior.

    The tilted leanings have the median and the spread that the default prior gives them in the data's units.
    """
    standard_roots, own_roots = _default_roots(columns)
    standard_median, standard_spread = _median_and_spread(_leanings(standard_roots))
    own_median, own_spread = _median_and_spread(_leanings(own_roots))
    is_used = np.tri(columns.shape[1], k=-1, dtype=bool)
    stretch = np.divide(own_spread, standard_spread, out=np.ones(is_used.shape), where=is_used)
    return np.stack([own_median - stretch * standard_median, stretch])


def _median_and_spread(draws: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The median of some draws along their first axis, and the width of their central 80%."""
    low, median, high = np.quantile(draws, [0.1, 0.5, 0.9], axis=0)
    return median, high - low


def _standard_root(transform: np.ndarray, sd: np.ndarray, corr: np.ndarray) -> np.ndarray:
    """Draws of the Cholesky factor for `columns @ transform`, from those of the reported `sd` and `corr`.

    It goes by eigenvalues, since rounding may have left `corr` singular.
    """
    variances, directions = np.linalg.eigh(np.nan_to_num(corr))
    lengths = np.sqrt(np.maximum(variances, np.finfo(float).eps))
    reported_root = sd[..., None] * directions * lengths[..., None, :]  # of the covariance, though not triangular
    return lower_root(np.linalg.inv(transform) @ reported_root)


def _recovered_sd(transform: np.ndarray, sd: np.ndarray, corr: np.ndarray) -> np.ndarray:
    """The draws of `standard_sd`, from the reported standard deviations and correlations."""
    return np.linalg.norm(_standard_root(transform, sd, corr), axis=-1)


def _recovered_root(
    transform: np.ndarray, shift_and_stretch: np.ndarray | None, sd: np.ndarray, corr: np.ndarray
) -> np.ndarray:
    """The draws of `standard_root`, from the reported standard deviations and correlations."""
    leanings = _leanings(_standard_root(transform, sd, corr))
    if shift_and_stretch is not None:
        shift, stretch = shift_and_stretch
        leanings = (leanings - shift) / stretch
    return np.asarray(_root_with(leanings))
