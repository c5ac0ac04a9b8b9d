"""Covariance functions, each with its expansion in basis functions (Solin and Särkkä 2020).

Inputs are by row and column, with a column for each dimension. An expansion approximates the process as a weighted sum
of fixed functions, whose values at the inputs are its features. The box is the range of each column on which those
functions are defined. A length is a length scale.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._utils.arrays import Numbers, Tensor, as_float, is_traced, namespace, positions_in_space
from ppl._utils.errors import ModelError, brief
from ppl._utils.memory import require_memory
from ppl._utils.tables import column_names

# The highest frequency × length that a basis must reach, by ν, and likewise the harmonics × length of a periodic one.
# They follow the rules of thumb of Riutort-Mayol et al. (2023).
_REACH = {0.5: 12.7, 1.5: 5.37, 2.5: 4.16, math.inf: 2.75}
_PERIODIC_REACH = 3.72


class Basis(NamedTuple):
    """For each column of the inputs, the number of basis functions, and the start and the width of the box."""

    sizes: Sequence[int]
    low: np.ndarray
    width: np.ndarray


class BasisExpansion(NamedTuple):
    """A process as a weighted sum of functions, with independent normal weights."""

    features: Tensor  # by row and function
    scales: Tensor  # of their weights
    is_fine: Tensor  # whether its frequencies are high enough for the length scales
    has_box: bool = True  # whether it holds only within the box, which a periodic one need not


def as_columns(x: Numbers, where: str) -> Any:
    """The inputs as floats, by row and column. Dates count in days."""
    array = positions_in_space(x, where)
    if array.ndim > 2:
        raise ModelError(f"{where}: the inputs must have shape (n,) or (n, columns), not {array.shape}")
    return array if array.ndim == 2 else array.reshape(-1, 1)


def _all_products(a: Tensor, b: Tensor) -> Tensor:
    """Every product of an entry of a and an entry of b, on the last axis. Lengths m and n give a length of m n."""
    return (a[..., None] * b[..., None, :]).reshape(*a.shape[:-1], a.shape[-1] * b.shape[-1])


class Covariance:
    """A covariance function that depends only on the differences between its inputs."""

    __array_ufunc__ = None  # so that NumPy leaves `2.0 * k` to this class

    def __call__(self, x: Numbers, z: Numbers | None = None) -> Tensor:
        """The matrix between the rows of x and those of z, which is x unless given. Dates count in days."""
        x_names = column_names(x) or []
        z_names = column_names(z) or []
        if x_names != z_names and sorted(x_names) == sorted(z_names):
            raise ModelError(
                f"{type(self).__name__}: z has the columns of x in another order; pass z[{brief(x_names)}]"
            )
        x = as_columns(x, f"{type(self).__name__}: x")
        z = x if z is None else as_columns(z, f"{type(self).__name__}: z")
        if x.shape[1] != z.shape[1]:
            raise ModelError(f"{type(self).__name__}: x has {x.shape[1]} columns, but z has {z.shape[1]}")
        what = f"{type(self).__name__}: a matrix of {len(x):,} by {len(z):,}"
        # The bytes of a float64 matrix for each column's differences, and of two more.
        require_memory(8 * len(x) * len(z) * (x.shape[1] + 2), what, "use ppl.gp.latent with basis=")
        return self._at([x[:, None, column] - z[:, column] for column in range(x.shape[1])])

    def __add__(self, other: "Covariance") -> "Covariance":
        return _CovarianceSum(self, other)

    def __mul__(self, other: "Covariance") -> "Covariance":
        return _CovarianceProduct(self, other)

    def __radd__(self, other: "Covariance | int") -> "Covariance":
        is_start_of_sum = isinstance(other, int) and other == 0
        return self if is_start_of_sum else _CovarianceSum(self, other)

    __rmul__ = __mul__

    def _at(self, differences: list[Tensor]) -> Tensor:
        """The covariance, from the differences in each column."""
        raise NotImplementedError

    def _expansion(self, x: np.ndarray, basis: Basis) -> BasisExpansion:
        """The basis functions at the rows of x, and the prior sd of each one's weight."""
        raise NotImplementedError

    def _count(self, sizes: Sequence[int]) -> int:
        """How many functions its expansion has, given the size of the basis for each column."""
        return math.prod(sizes)


class _Pair(Covariance):
    """Two covariance functions that are combined."""

    def __init__(self, one: Covariance, other: object) -> None:
        if not isinstance(other, Covariance):
            raise ModelError(
                f"a covariance function combines with another, not {brief(other)}; scale it by its amplitude, and add "
                "noise to its matrix, k(x)"
            )
        self.one = one
        self.other = other

    def _expansion(self, x: np.ndarray, basis: Basis) -> BasisExpansion:
        a = self.one._expansion(x, basis)
        b = self.other._expansion(x, basis)
        features, scales = self._combined(a, b)
        return BasisExpansion(features, scales, a.is_fine & b.is_fine, a.has_box or b.has_box)

    def _combined(self, a: BasisExpansion, b: BasisExpansion) -> tuple[Tensor, Tensor]:
        """The features and the scales of the pair, from those of each."""
        raise NotImplementedError


class _CovarianceSum(_Pair):
    @property
    def _shares_features(self) -> bool:
        """Whether both parts are expanded in the same sines, so that only the variances of their weights add."""
        return isinstance(self.one, _Stationary) and isinstance(self.other, _Stationary)

    def _count(self, sizes: Sequence[int]) -> int:
        count = self.one._count(sizes)
        return count if self._shares_features else count + self.other._count(sizes)

    def _at(self, differences: list[Tensor]) -> Tensor:
        return self.one._at(differences) + self.other._at(differences)

    def _combined(self, a: BasisExpansion, b: BasisExpansion) -> tuple[Tensor, Tensor]:
        if self._shares_features:
            return a.features, jnp.hypot(a.scales, b.scales)
        return namespace(a.features, b.features).hstack([a.features, b.features]), jnp.hstack([a.scales, b.scales])


class _CovarianceProduct(_Pair):
    def _count(self, sizes: Sequence[int]) -> int:
        return self.one._count(sizes) * self.other._count(sizes)

    def _at(self, differences: list[Tensor]) -> Tensor:
        return self.one._at(differences) * self.other._at(differences)

    def _combined(self, a: BasisExpansion, b: BasisExpansion) -> tuple[Tensor, Tensor]:
        return _all_products(a.features, b.features), _all_products(a.scales, b.scales)


class _WithLength(Covariance):
    """A covariance function with an amplitude, and a length scale for each column."""

    def __init__(self, amplitude: Numbers, length: Numbers) -> None:
        self.amplitude = self._positive("amplitude", amplitude, ndim=0)
        self.length = self._positive("length", length, ndim=1)

    def _positive(self, name: str, value: Numbers, ndim: int) -> Array:
        """The value as floats. It raises if there are over `ndim` axes, or if data are not positive and finite."""
        array = as_float(value, f"{type(self).__name__}: {name}")
        if array.ndim > ndim or not (is_traced(array) or np.all((array > 0) & (array < np.inf))):
            kind = "a positive number" + (", or one for each column" if ndim else "")
            raise ModelError(f"{type(self).__name__}: {name} must be {kind}, not {brief(value)}")
        return array

    def _by_column(self, name: str, columns: int) -> Array:
        """The attribute of this name, with an entry for each column of the inputs."""
        value = getattr(self, name)
        if value.size not in (1, columns):
            raise ModelError(
                f"{type(self).__name__}: {name} has {value.size} entries, but the inputs have {columns} columns"
            )
        return namespace(value).broadcast_to(value, columns)


class _Stationary(_WithLength):
    """A function of the scaled distance alone, which is expanded in sines by its spectral density."""

    nu = math.inf

    def _at(self, differences: list[Tensor]) -> Tensor:
        lengths = self._by_column("length", len(differences))
        if len(differences) == 1:
            distance = namespace(differences[0]).abs(differences[0]) / lengths[0]
            return self.amplitude**2 * self._correlation(distance)
        squares = sum((each / length) ** 2 for each, length in zip(differences, lengths, strict=True))
        xp = namespace(squares)
        is_apart = squares > 0  # the root has an infinite slope at 0
        distance = xp.where(is_apart, xp.sqrt(xp.where(is_apart, squares, 1)), 0)
        return self.amplitude**2 * self._correlation(distance)

    def _correlation(self, r: Tensor) -> Tensor:
        """The correlation at a distance of r length scales."""
        raise NotImplementedError

    def _log_spectrum(self, squares: Tensor, columns: int) -> Tensor:
        """The log spectral density at these squared frequencies, for an amplitude and lengths of 1."""
        raise NotImplementedError

    def _expansion(self, x: np.ndarray, basis: Basis) -> BasisExpansion:
        lengths = self._by_column("length", x.shape[1])
        frequencies = []
        sines = []
        for column, size, low, width in zip(x.T, basis.sizes, basis.low, basis.width, strict=True):
            frequencies.append(np.pi * np.arange(1, size + 1) / width)
            sines.append(2**0.5 * np.sin(np.outer(column - low, frequencies[-1])))
        grid = np.stack(np.meshgrid(*frequencies, indexing="ij"), -1).reshape(-1, x.shape[1])
        squared_frequencies = ((grid * lengths) ** 2).sum(-1)
        log_spectrum = jnp.log(lengths).sum() + self._log_spectrum(squared_frequencies, x.shape[1])
        # The volume of the box goes into the weights, so that they are in the units of the process.
        log_scales = (log_spectrum - np.log(basis.width).sum()) / 2
        floor = 0.3 * np.log(jnp.finfo(log_scales.dtype).tiny)  # so that even a scale's cube does not underflow
        scales = self.amplitude * jnp.exp(jnp.maximum(log_scales, floor))
        highest_frequencies = grid[-1]
        is_fine = (highest_frequencies * lengths >= _REACH[self.nu]).all()
        return BasisExpansion(functools.reduce(_all_products, sines), scales, is_fine)


class ExpQuad(_Stationary):
    """amplitude² exp(−r² / (2 length²)). Covariance functions add and multiply, and `k(x, z=None)` is the matrix.

    Args:
        amplitude: the standard deviation of the process.
        length: one, or one for each column of the inputs.

    Example:
        >>> print(ppl.gp.ExpQuad(2, 1)([0, 1]).round(2).tolist())
        [[4.0, 2.43], [2.43, 4.0]]
    """

    def _correlation(self, r: Tensor) -> Tensor:
        return namespace(r).exp(-(r**2) / 2)

    def _log_spectrum(self, squares: Tensor, columns: int) -> Tensor:
        return (columns * math.log(2 * math.pi) - squares) / 2


class Matern(_Stationary):
    """The Matérn covariance function, whose draws are rougher the lower `nu` is.

    Args:
        amplitude, length: as for `ExpQuad`.
        nu: 0.5, 1.5 or 2.5.

    Example:
        >>> print(ppl.gp.Matern(1, 1, nu=0.5)([0], [1]).round(3))
        [[0.368]]
    """

    def __init__(self, amplitude: Numbers, length: Numbers, nu: float = 1.5) -> None:
        super().__init__(amplitude, length)
        if is_traced(nu) or np.ndim(nu) or nu not in (0.5, 1.5, 2.5):
            raise ModelError(f"Matern: nu must be 0.5, 1.5 or 2.5, not {brief(nu)}; for a smoother process use ExpQuad")
        self.nu = float(nu)

    def _correlation(self, r: Tensor) -> Tensor:
        r = (2 * self.nu) ** 0.5 * r
        decay = namespace(r).exp(-r)
        if self.nu == 0.5:
            return decay
        if self.nu == 1.5:
            return (1 + r) * decay
        return (1 + r + r**2 / 3) * decay

    def _log_spectrum(self, squares: Tensor, columns: int) -> Tensor:
        power = self.nu + columns / 2
        constant = columns / 2 * math.log(2 * math.pi / self.nu) + math.lgamma(power) - math.lgamma(self.nu)
        return constant - power * jnp.log1p(squares / (2 * self.nu))


class Periodic(_WithLength):
    """amplitude² exp(−2 sin²(πr / period) / length²), with the exponent summed over the columns.

    Args:
        amplitude: the standard deviation of the process.
        length: relative to the period; one, or one for each column.
        period: likewise, in the units of the inputs.

    Example:
        >>> print(ppl.gp.Periodic(1, 1, 12)([0], [6, 12]).round(3))
        [[0.135 1.   ]]
    """

    def __init__(self, amplitude: Numbers, length: Numbers, period: Numbers) -> None:
        super().__init__(amplitude, length)
        self.period = self._positive("period", period, 1)

    def _at(self, differences: list[Tensor]) -> Tensor:
        lengths, periods = (self._by_column(name, len(differences)) for name in ("length", "period"))
        angles = (np.pi * each / period for each, period in zip(differences, periods, strict=True))
        total = sum((namespace(angle).sin(angle) / length) ** 2 for angle, length in zip(angles, lengths, strict=True))
        return self.amplitude**2 * namespace(total).exp(-2 * total)

    def _count(self, sizes: Sequence[int]) -> int:
        return math.prod(2 * size + 1 for size in sizes)

    def _expansion(self, x: np.ndarray, basis: Basis) -> BasisExpansion:
        """Each column has a constant, and a cosine and a sine for each harmonic. The features are their products."""
        lengths, periods = (self._by_column(name, x.shape[1]) for name in ("length", "period"))
        xp = namespace(periods)
        features = []
        scales: list[Tensor] = []
        for column, size in enumerate(basis.sizes):
            harmonics = np.arange(size + 1)
            angles = 2 * np.pi * (x[:, column, None] - basis.low[column]) / periods[column] * harmonics
            features.append(xp.hstack([xp.cos(angles), xp.sin(angles[:, 1:])]))
            # The variances are the cosine series of the covariance, from eight points for each harmonic.
            grid = np.pi * np.arange(8 * size) / (8 * size)
            multiplicities = np.where(harmonics == 0, 1, 2)
            transform = np.cos(2 * np.outer(harmonics, grid)) * multiplicities[:, None] / len(grid)
            variances = transform @ jnp.exp(-2 * (np.sin(grid) / lengths[column]) ** 2)
            roots = jnp.sqrt(jnp.abs(variances) + 100 * jnp.finfo(variances.dtype).eps)  # lifted clear of rounding
            scales.append(jnp.append(roots, roots[1:]))  # a sine has the scale of its cosine
        is_fine = (np.array(basis.sizes) * lengths >= _PERIODIC_REACH).all()
        return BasisExpansion(
            functools.reduce(_all_products, features),
            self.amplitude * functools.reduce(_all_products, scales),
            is_fine,
            has_box=False,
        )
