"""A latent Gaussian process, written with the statements that any model has.

The same code runs to fit and to predict. A `constant` keeps its value from the fit, so the fitted inputs are still
known when x holds new ones. The box is the range of each column on which a basis is defined.
"""

import math
from collections.abc import Sequence
from numbers import Real

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from ppl._language.inputs import require_fitted_columns, require_fitted_kind
from ppl._language.statements import Dims, check, constant, deterministic, draw, param, require
from ppl._utils.arrays import Numbers, Tensor, is_traced
from ppl._utils.errors import ModelError, brief, whole_number
from ppl._utils.memory import require_memory
from ppl.distributions import MultivariateNormal, Normal
from ppl.gp._covariances import Basis, BasisExpansion, Covariance, as_columns

_MAX_EXACT = 5000  # inputs, whose matrix takes 200 MB and is factored at every gradient
_MAX_CENTRED = 300  # inputs. A judgement: with more, choosing their centring in warm-up costs more than it gains
_MAX_BASIS = 20_000  # functions, each of which is a parameter
_JITTER = 1.5e-8  # the least share of the variance that is added to the diagonal: the root of float64's epsilon
_VARIANCE_TOLERANCE = 0.1  # a judgement: the standard deviation is then within 5% of the kernel's
_CHECKED_INPUTS = 50  # whose variance is checked besides that of the outermost, which lose theirs first


def latent(
    name: str,
    k: Covariance,
    x: Numbers,
    *,
    basis: int | Sequence[int] | None = None,
    boundary: float = 2,
    dims: Dims = None,
) -> Tensor:
    """f(x) under a process of mean 0, stored as `name`. `predict` at new inputs conditions on the fit.

    Args:
        name: of the result; its other sites start with `name.`.
        k: a covariance function.
        x: numbers or dates, of shape (n,) or (n, columns). They may repeat.
        basis: None for the exact process, up to 5,000 distinct inputs; or how many Hilbert-space functions each column
            has.
        boundary: how many times the fitted range those functions span.
        dims: the name of the rows' dimension.

    Returns:
        A value for each row.

    Example:
        >>> model = ppl.model(lambda: ppl.gp.latent("f", ppl.gp.ExpQuad(1, 2), [0, 1, 1]))()
        >>> ppl.prior_predictive(model, seed=1).prior["f"].shape
        (1, 1000, 3)
    """
    where = f'gp.latent("{name}")'
    if not isinstance(k, Covariance):
        raise ModelError(f"{where}: k must be a covariance function, such as ppl.gp.ExpQuad(1, 2), not {brief(k)}")
    if is_traced(x):
        raise ModelError(f"{where}: x must be data; for unknown inputs use MultivariateNormal(0, cov=k(x) + …)")
    inputs = as_columns(x, where)
    require_fitted_kind(name, x, where)
    if inputs.shape[1] > 1:
        require_fitted_columns(name, x, inputs.shape[1], where)
    f = _exact(name, k, inputs, where) if basis is None else _by_basis(name, k, inputs, basis, boundary, where)
    return deterministic(name, f, dims=dims)


def _fitted(name: str, table: np.ndarray, where: str) -> np.ndarray:
    """While fitting, keep and return `table`. Later, return the kept one, or raise if the two differ in width."""
    kept = constant(name, table)
    if kept.shape[1] != table.shape[1]:
        raise ModelError(f"{where}: x has {table.shape[1]} columns, but {kept.shape[1]} were fitted")
    return kept


def _exact(name: str, k: Covariance, x: np.ndarray, where: str) -> Tensor:
    """The exact process at each row of x.

    Its values at the distinct fitted inputs are a parameter. At any other inputs it is drawn given those values.
    """
    fitted = _fitted(f"{name}.inputs", np.unique(x, axis=0), where)
    # `old`, `rows` and `new` are places in `every`: of the fitted inputs, of each row of x, and of the other inputs.
    every, places = np.unique(np.vstack([fitted, x]), axis=0, return_inverse=True)
    if not 0 < len(fitted) <= len(every) <= _MAX_EXACT:
        raise ModelError(
            f"{where}: the exact process takes 1 to {_MAX_EXACT:,} distinct inputs, not {len(every):,}; fit with "
            "basis=, or predict at fewer at a time"
        )
    old, rows = np.split(places.ravel(), [len(fitted)])
    new = np.setdiff1d(np.arange(len(every)), old)
    cov = k(fitted)
    rounding = 4 * len(every) ** 0.5 * float(jnp.finfo(jnp.result_type(float)).eps)  # of a Cholesky factor
    jitter = cov[0, 0] * max(_JITTER, rounding)
    root = jnp.linalg.cholesky(cov + jitter * np.eye(len(fitted)))
    centered = "auto" if is_traced(cov) and len(fitted) <= _MAX_CENTRED else False
    values = param(f"{name}.values", MultivariateNormal(0, chol=root), centered=centered)
    if len(new):
        loadings = solve_triangular(root, k(fitted, every[new]), lower=True).T
        conditional_cov = k(every[new]) + jitter * np.eye(len(new)) - loadings @ loadings.T
        noise = jnp.linalg.cholesky(conditional_cov) @ draw(f"{name}.noise", Normal(np.zeros(len(new)), 1))
        conditional_mean = loadings @ solve_triangular(root, values, lower=True)
        values = jnp.append(values, conditional_mean + noise)
    place_among_values = np.argsort(np.append(old, new))
    return values[place_among_values[rows]]


def _by_basis(
    name: str, k: Covariance, x: np.ndarray, basis: int | Sequence[int], boundary: float, where: str
) -> Tensor:
    """The process at each row of x, as a sum of Hilbert-space functions on a box around the fitted inputs.

    It validates `basis` and `boundary`, and declares three checks of the approximation: that the inputs lie in the box,
    that the basis is fine enough for the length scale, and that the sum has about the variance of k.
    """
    given = list(basis) if isinstance(basis, Sequence | np.ndarray) else [basis] * x.shape[1]
    sizes = [whole_number(f"{where}: basis", size, 1) for size in given]
    if len(sizes) != x.shape[1]:
        raise ModelError(f"{where}: basis must have a count for each of the {x.shape[1]} columns")
    count = k._count(sizes)
    if count > _MAX_BASIS:
        raise ModelError(
            f"{where}: this kernel would take {count:,} functions, and the limit is {_MAX_BASIS:,}; lower basis=, as "
            "the counts of columns multiply, and so do those of a product of kernels"
        )
    if not (isinstance(boundary, Real) and 1 < boundary < math.inf):
        raise ModelError(f"{where}: boundary must be a number above 1, not {brief(boundary)}")
    ends = np.array([x.min(0), x.max(0)]) if len(x) else np.zeros((2, x.shape[1]))
    middle = ends.mean(0)
    low, high = _fitted(f"{name}.box", middle + boundary * (ends - middle), where)
    if (high <= low).any():
        raise ModelError(f"{where}: a column of x has a single value, so it has no range for a basis; drop it")
    distinct, rows = np.unique(x, axis=0, return_inverse=True)
    # The bytes of three float64 copies of the features.
    require_memory(24 * len(distinct) * count, f"{where}: a basis of {len(distinct):,} by {count:,}", "lower basis=")
    expansion = k._expansion(distinct, Basis(sizes, low, high - low))
    require(
        f"{name}.inside",
        not expansion.has_box or ((x > low) & (x < high)).all(),
        f"{where} has inputs past the boundary of its basis, where its values mean nothing; fit again with a larger "
        "boundary=, and basis= raised in proportion",
    )
    check(
        f"{name}.fine",
        expansion.is_fine,
        f"{where} has a length scale too short for its basis, so it is smoother than its prior says; raise basis=, to "
        f"{2 * max(sizes)} at first, or give the length a prior that keeps it longer",
    )
    require(
        f"{name}.variance",
        abs(_variance_shares(k, expansion, distinct) - 1) < _VARIANCE_TOLERANCE,
        f"{where} lacks over {_VARIANCE_TOLERANCE:.0%} of its kernel's variance at some inputs, as they are too near "
        "the boundary for its length scale, or that is too short for its basis; fit with a larger boundary= and a "
        "basis= raised more than in proportion, or leave out basis= for the exact process",
    )
    f = expansion.features @ param(f"{name}.weights", Normal(0, expansion.scales))
    return f if np.array_equal(rows.ravel(), np.arange(len(x))) else f[rows.ravel()]


def _variance_shares(k: Covariance, expansion: BasisExpansion, x: np.ndarray) -> Tensor:
    """The expansion's variance over the kernel's, at the outermost inputs and a spread of the others."""
    if not len(x):
        return np.ones(0)
    rows = np.concatenate([x.argmin(0), x.argmax(0), np.linspace(0, len(x) - 1, _CHECKED_INPUTS).astype(int)])
    variances = expansion.features[rows] ** 2 @ expansion.scales**2
    no_differences: list[Tensor] = [np.zeros(())] * x.shape[1]
    return variances / k._at(no_differences)
