"""A penalised spline, written with the statements that any model has."""

import numpy as np

from ppl._arrays import Numbers, Tensor, as_float, is_traced, positions_in_space
from ppl._errors import ModelError, whole_number
from ppl._model.inputs import require_fitted_kind
from ppl._model.statements import Dims, constant, deterministic, index, param
from ppl.distributions import HalfStudentT, Normal

_MAX_SIZE = 500
_NEAREST = 2e-4  # of the range; the prior of the bends between two nearer knots is all but a point


def spline(
    name: str, x: Numbers, scale: Numbers, *, size: int = 10, dims: Dims = None, by: Numbers | None = None
) -> Tensor:
    """A penalised natural cubic spline, stored as `name`. It sums to 0 over the fitted x, and is straight beyond them.

    Args:
        name: of the result; its other sites start with `name.`.
        x: a number or a date for each row, in any units.
        scale: roughly how far the curve may vary, in the units of the result.
        size: the number of knots, which lie at quantiles of the distinct x. How much of that freedom it uses is learnt.
        dims: the name of the rows' dimension.
        by: a label for each row. Each label gets a curve of its own, along `name.by`, and all share one wiggliness.

    Returns:
        A value for each row.

    Example:
        >>> model = ppl.model(lambda: ppl.spline("f", np.arange(20), 1))()
        >>> print(abs(ppl.prior_predictive(model, seed=1).prior["f"].values.sum(-1)).max().round(6))
        0.0
    """
    return deterministic(name, curve(name, x, scale, size, by, f"{name}.by"), dims=dims)


def curve(name: str, x: Numbers, scale: Numbers, size: int, by: Numbers | None, dim: str) -> Tensor:
    """A spline that is not stored. `dim` is the dimension of the labels in `by`."""
    where = f'spline("{name}")'
    given, x, scale = x, positions_in_space(x, where), as_float(scale, f"{where}: scale")
    if is_traced(x):
        raise ModelError(
            f"{where}: x depends on a parameter, as an imputed predictor does, and a spline reads only data; "
            "give it a linear or polynomial term"
        )
    if x.ndim != 1:
        raise ModelError(f"{where}: x must be one column of data")
    if scale.ndim or not (is_traced(scale) or 0 < scale < np.inf):
        raise ModelError(f"{where}: scale must be one positive number, roughly how far the curve may vary")
    if whole_number(f"{where}: size", size, 3) > _MAX_SIZE:
        raise ModelError(f"{where}: size must be at most {_MAX_SIZE}")
    require_fitted_kind(name, given, where)
    own = _knots(x, size)
    knots = constant(f"{name}.knots", own)
    is_fitted = np.array_equal(own, knots)
    if len(knots) < 3:
        raise ModelError(f"{where}: x has fewer than 3 distinct values; use a linear term")
    if is_fitted and np.diff(knots).min() < _NEAREST * np.ptp(knots):
        raise ModelError(
            f"{where}: x runs from {knots[0]:.3g} to {knots[-1]:.3g}, but two of its {len(knots)} knots are only "
            f"{np.diff(knots).min():.3g} apart, so the curve could not bend there; take the logarithm or the ranks "
            "of x, correct any value far from the rest, or lower size="
        )
    curves = constant(f"{name}.curves", _curves(own, x) if is_fitted else 0)
    spectrum = curves[-1, 1:]
    features = _cardinal(knots, x) @ curves[:-1]
    codes = None if by is None else index(dim, by)
    if codes is not None and len(codes) != len(x):
        raise ModelError(f"{where}: by has {len(codes)} labels, but x has {len(x)} rows; give one for each row")
    slope = param(f"{name}.slope", Normal(0, scale), dims=None if codes is None else dim)
    prior = Normal(0, param(f"{name}.wiggliness", HalfStudentT(3, scale)) * spectrum)
    if codes is None:
        return features[:, 0] * slope + features[:, 1:] @ param(f"{name}.weights", prior)
    weights = param(f"{name}.weights", prior, dims=(dim, f"{name}.bend"))
    return features[:, 0] * slope[codes] + (features[:, 1:] * weights[codes]).sum(1)


def _knots(x: np.ndarray, size: int) -> np.ndarray:
    distinct = np.unique(x)
    distinct = distinct[np.diff(distinct, prepend=-np.inf) > 1e-14 * abs(distinct)]  # 0.1 + 0.2 is 0.3
    return distinct if len(distinct) <= size else np.quantile(distinct, np.linspace(0, 1, size))


def _cardinal(knots: np.ndarray, x: np.ndarray, derivative: int = 0) -> np.ndarray:
    """By row, the natural splines that are each 1 at one knot and 0 at the others. The knots span a length of 1."""
    from scipy.interpolate import CubicSpline

    knots, x = ((each - knots[0]) / np.ptp(knots) for each in (knots, x))
    splines, inside = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), x.clip(0, 1)
    return splines(inside, derivative) + (x - inside)[:, None] * splines(inside, 1)


def _curves(knots: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The knots' values of a line and of ever wigglier curves, orthonormal over x; and a last row of prior scales.

    Independent weights of those scales penalise ∫f″² (Demmler and Reinsch 1975), and give the curve a variance of 1.
    """
    from scipy.linalg import eigh

    values, bends, widths = _cardinal(knots, x), _cardinal(knots, knots, 2), np.diff(knots)[:, None] / np.ptp(knots)
    means, changes = (bends[1:] + bends[:-1]) / 2, np.diff(bends, axis=0)
    penalty = means.T @ (widths * means) + changes.T @ (widths * changes) / 12
    products = values.T @ values / len(x)
    # The line's own weights are taken out first, as a penalty of 0 does not tell it from the constant.
    line = (knots - x.mean()) / x.std()
    others = np.linalg.qr(products @ np.column_stack([np.ones(len(knots)), line]), "complete")[0][:, 2:]
    variances, vectors = eigh(others.T @ products @ others, others.T @ penalty @ others)
    variances = np.maximum(variances[::-1], 1e-15 * variances[-1])
    curves = np.column_stack([line, others @ vectors[:, ::-1] / variances**0.5])
    return np.vstack([curves, np.append(1, (variances / variances.sum()) ** 0.5)])
