"""What the user says of a formula's priors, and the orthonormal columns on which the default ones are put."""

from collections.abc import Mapping

import numpy as np

from ppl._formulas.names import as_name
from ppl._utils.arrays import Numbers, Tensor, as_float, is_traced
from ppl._utils.errors import ModelError, brief, some
from ppl.distributions import Distribution

_ALIASED = 1e-11  # a judgement: the earlier columns explain a column if they leave a smaller share of its norm
_BLOCK = 4096  # rows, which stay in the cache while they are factored


class Priors:
    """The arguments `scale`, `centre` and `priors` of `ppl.terms`."""

    def __init__(self, name: str, scale: Numbers, centre: Numbers, given: Mapping[str, Distribution]) -> None:
        if not isinstance(given, Mapping):
            raise ModelError(f"priors must be a dict of distributions by term, not {brief(given)}")
        self.scale = _one_number(scale, "scale", 0)
        self.centre = _one_number(centre, "centre", -np.inf)
        self._name = name
        self._given = given
        self._offered: list[str] = []  # the keys that `priors` may have, in order
        self._used: set[str] = set()

    def of(self, key: str, shown_as: str | None = None) -> Distribution | None:
        """The user's prior of a quantity, or None. Call it once for each quantity, as it marks the prior as used.

        The user may write `key`, or the quantity's name in the fit, which is `shown_as` or else `name.key`. It refuses
        both at once, a spelling that two quantities share, and a prior that is no distribution.
        """
        self._offered.append(key)
        spellings = (key, shown_as or as_name(f"{self._name}.{key}"))
        typed = [each for each in spellings if each in self._given]
        if not typed:
            return None
        if len(typed) > 1:
            raise ModelError(f"priors names one quantity twice, as {typed[0]!r} and {typed[1]!r}; leave one out")
        if typed[0] in self._used:
            raise ModelError(f"priors names {typed[0]!r}, which two quantities are called; rename a column")
        self._used.add(typed[0])
        prior = self._given[typed[0]]
        if not isinstance(prior, Distribution | None):
            raise ModelError(f"the prior of {key!r} must be a distribution, such as Normal(0, 1), not {brief(prior)}")
        return prior

    def require_all_used(self) -> None:
        """Refuse a key of `priors` that no quantity has asked for."""
        unknown = [key for key in self._given if key not in self._used]
        if unknown:
            raise ModelError(f"priors names {unknown[0]!r}, but it can name only {some(map(repr, self._offered), 20)}")


def _one_number(value: Numbers, what: str, least: float) -> Tensor:
    """An argument that must be one finite number above `least`. It may depend on a parameter."""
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
    blocks = [columns[start : start + _BLOCK] for start in range(0, rows, _BLOCK)]
    triangles = [np.linalg.qr(block, "r") for block in blocks]
    # A short stand-in for `columns`: condensed.T @ condensed equals columns.T @ columns / rows.
    condensed = np.vstack([np.zeros((0, count)), *triangles]) / max(1, rows) ** 0.5
    transform = np.eye(count)
    found = np.zeros_like(condensed)  # the orthonormal columns so far
    for place, column in enumerate(condensed.T):
        size = np.linalg.norm(column)
        for _ in range(2):  # Gram and Schmidt's step. The second time takes out what rounding left
            overlaps = found.T @ column
            column = column - found @ overlaps
            transform[:, place] -= transform @ overlaps
        remainder = np.linalg.norm(column)
        if remainder <= _ALIASED * size:
            transform[:, place] /= size or 1
        else:
            transform[:, place] /= remainder
            found[:, place] = column / remainder
    return transform


def lower_root(matrices: np.ndarray) -> np.ndarray:
    """The Cholesky factor of M Mᵀ for each matrix M, without the loss of digits in forming that product."""
    upper = np.linalg.qr(matrices.mT, "r")
    signs = np.where(np.diagonal(upper, axis1=-2, axis2=-1) < 0, -1, 1)
    return upper.mT * signs[..., None, :]
