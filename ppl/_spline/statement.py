"""`ppl.spline`, and the parameters of any penalised smooth.

A smooth is a curve or a surface, written as a weighted sum of basis functions. Its lines have no penalty, and its other
functions bend. The wiggliness is the parameter that scales the prior of the weights of those that bend.
"""

import jax.numpy as jnp
import numpy as np

from ppl._language.inputs import require_fitted_kind
from ppl._language.statements import Dims, deterministic, index, param
from ppl._spline.bases import MAX_KNOTS, SmoothBasis, curve_basis
from ppl._utils.arrays import Numbers, Tensor, as_float, is_traced, positions_in_space
from ppl._utils.errors import ModelError, whole_number
from ppl.distributions import Distribution, HalfStudentT, Normal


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
    where = f'spline("{name}")'
    inputs = positions_in_space(x, where)
    scale = as_float(scale, f"{where}: scale")
    if is_traced(inputs):
        raise ModelError(
            f"{where}: x depends on a parameter, as an imputed predictor does, and a spline reads only data; "
            "give it a linear or polynomial term"
        )
    if inputs.ndim != 1:
        raise ModelError(f"{where}: x must be one column of data")
    if scale.ndim or not (is_traced(scale) or 0 < scale < np.inf):
        raise ModelError(f"{where}: scale must be one positive number, roughly how far the curve may vary")
    if whole_number(f"{where}: size", size, 3) > MAX_KNOTS:
        raise ModelError(f"{where}: size must be at most {MAX_KNOTS}")
    require_fitted_kind(name, x, where)
    try:
        smooth = penalised(name, curve_basis(name, inputs, size), scale, by=by, dim=f"{name}.by")
    except ModelError as error:
        error.args = (f"{where}: {error}",)
        raise
    return deterministic(name, smooth, dims=dims)


def penalised(
    name: str,
    basis: SmoothBasis,
    scale: Tensor,
    *,
    by: Numbers | None,
    dim: str,
    wiggliness: Distribution | None = None,
) -> Tensor:
    """Declare a smooth's parameters, and return its value in each row.

    The lines, which have no penalty, have the coefficients `name.slope`, and the other functions `name.weights`. With
    `by`, each of its labels has its own of both, along `dim`. `wiggliness` is the prior of the weights' overall scale.
    """
    codes = None if by is None else index(dim, by)
    if codes is not None and len(codes) != len(basis.features):
        raise ModelError(f"by has {len(codes)} labels, but x has {len(basis.features)} rows; give one for each row")

    def term(site: str, prior: Distribution, features: np.ndarray, along: str) -> Tensor:
        """Declare the coefficients `name.site`, and return each row's sum of its features times those coefficients.

        `features` is by row, and by function if there are several. With `by`, the functions' dimension is `name.along`.
        """
        if codes is None:
            coefficients = param(f"{name}.{site}", prior)
            return features * coefficients if features.ndim == 1 else features @ coefficients
        dims = (dim,) if features.ndim == 1 else (dim, f"{name}.{along}")
        by_level = param(f"{name}.{site}", prior, dims=dims)
        row_coefficients = by_level[codes]
        by_row = features * row_coefficients
        return by_row if features.ndim == 1 else by_row.sum(1)

    lines, bends = np.hsplit(basis.features, [basis.line_count])
    straight = None
    if basis.line_count == 1:
        straight = term("slope", Normal(0, scale), lines[:, 0], "line")
    elif basis.line_count:
        straight = term("slope", Normal(np.zeros(basis.line_count), scale), lines, "line")
    spread = _spread_of_weights(f"{name}.wiggliness", wiggliness or HalfStudentT(3, scale), basis.scales)
    bent = term("weights", Normal(0, spread), bends, "bend")
    return bent if straight is None else straight + bent


def _spread_of_weights(name: str, prior: Distribution, scales: np.ndarray) -> Tensor:
    """Declare the wiggliness as `name`, and return the prior sd of each weight. `scales` is by penalty and weight.

    Each penalty has a wiggliness of its own, and a weight's precision is the sum of those that the penalties give it.
    """
    if len(scales) == 1:
        return param(name, prior) * scales[0]
    wiggliness = param(name, prior, shape=len(scales))
    sign = jnp.sign(wiggliness.min())  # so that a negative one, which a user's prior may allow, has no density
    return sign / jnp.sqrt(wiggliness**-2 @ scales**-2)
