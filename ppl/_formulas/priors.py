"""What the user says of a formula's priors, and the orthonormal columns on which the default ones are put."""

from collections.abc import Iterable, Mapping

import numpy as np

from ppl._arrays import Numbers, Tensor, as_float, is_traced
from ppl._errors import ModelError, brief, some
from ppl.distributions import Distribution

_ALIASED = 1e-11  # the share of a column's size below which what the earlier ones leave of it is rounding
_BLOCK = 4096  # rows, which stay in the cache while they are factored


class Priors:
    """The arguments `scale`, `centre` and `priors` of `ppl.terms`."""

    def __init__(self, scale: Numbers, centre: Numbers, given: Mapping[str, Distribution]) -> None:
        if not isinstance(given, Mapping):
            raise ModelError(f"priors must be a dict of distributions by term, not {brief(given)}")
        self.scale = _one_number(scale, "scale", 0)
        self.centre = _one_number(centre, "centre", -np.inf)
        self._given = given
        self._offered: dict[str, None] = {}  # the keys that `priors` may have, in order

    def among(self, keys: Iterable[str]) -> dict[str, Distribution]:
        """The priors that were given for some quantities, each of which is asked about once."""
        offered = dict.fromkeys(keys)
        found = {key: self._given[key] for key in offered if self._given.get(key) is not None}
        for key, prior in found.items():
            if key in self._offered:
                raise ModelError(f"priors names {key!r}, which two quantities are called; rename a column")
            if not isinstance(prior, Distribution):
                raise ModelError(
                    f"the prior of {key!r} must be a distribution, such as Normal(0, 1), not {brief(prior)}"
                )
        self._offered |= offered
        return found

    def of(self, key: str) -> Distribution | None:
        return self.among([key]).get(key)

    def require_all_used(self) -> None:
        if unknown := [key for key in self._given if key not in self._offered]:
            raise ModelError(f"priors names {unknown[0]!r}, but it can name only {some(map(repr, self._offered), 20)}")


def _one_number(value: Numbers, what: str, least: float) -> Tensor:
    number = as_float(value, what)
    if number.ndim or not (is_traced(number) or least < number < np.inf):
        raise ModelError(f"{what} must be one {'positive' if least == 0 else 'finite'} number, not {brief(value)}")
    return number


def orthonormalising(columns: np.ndarray) -> np.ndarray:
    """The upper triangular T for which `columns @ T` has orthogonal columns, each with a mean square of 1.

    Another unit or origin for a predictor only mixes earlier columns into later ones, so `columns @ T` stays the same.
    A column that the earlier ones explain comes out as 0 on these rows, and is scaled by its own size.
    """
    rows, count = columns.shape
    blocks = [np.linalg.qr(columns[start : start + _BLOCK], "r") for start in range(0, rows, _BLOCK)]
    condensed = np.vstack([np.zeros((0, count)), *blocks]) / max(1, rows) ** 0.5  # with the same inner products
    transform = np.eye(count)
    found = np.zeros_like(condensed)
    for place, column in enumerate(condensed.T):
        size = np.linalg.norm(column)
        for _ in range(2):  # Gram and Schmidt's step. The second time takes out what rounding left
            overlaps = found.T @ column
            column = column - found @ overlaps
            transform[:, place] -= transform @ overlaps
        left = np.linalg.norm(column)
        is_aliased = left <= _ALIASED * size
        transform[:, place] /= (size or 1) if is_aliased else left
        found[:, place] = 0 if is_aliased else column / left
    return transform


def lower_root(matrices: np.ndarray) -> np.ndarray:
    """The Cholesky factor of M Mᵀ for each matrix M, without the loss of digits in forming that product."""
    upper = np.linalg.qr(matrices.mT, "r")
    signs = np.where(np.diagonal(upper, axis1=-2, axis2=-1) < 0, -1, 1)
    return upper.mT * signs[..., None, :]
