"""Covariance functions, each with its expansion in basis functions (Solin and Särkkä 2020)."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl._utils.arrays import Numbers, Tensor, as_float, is_traced, namespace, positions_in_space
from ppl._utils.errors import ModelError, brief
from ppl._utils.memory import require_memory

_REACH = {0.5: 12.7, 1.5: 5.37, 2.5: 4.16, math.inf: 2.75}  # the frequency × length that a basis must reach, by ν


class Basis(NamedTuple):
    """A count of functions for each column, on a box."""

    sizes: Sequence[int]
    low: np.ndarray
    width: np.ndarray


class Expansion(NamedTuple):
    features: Any  # by row and function
    scales: Any  # of their weights
    is_fine: Any  # whether the basis can show the length scales
    has_box: bool = True


def as_columns(x: Numbers, where: str) -> Any:
    array = positions_in_space(x, where)
    if array.ndim > 2:
        raise ModelError(f"{where}: the inputs must have shape (n,) or (n, columns), not {array.shape}")
    return array if array.ndim == 2 else array.reshape(-1, 1)


def _by_row(a: Any, b: Any) -> Any:
    """All the products of an entry of each, along the last axis."""
    return (a[..., None] * b[..., None, :]).reshape(*a.shape[:-1], a.shape[-1] * b.shape[-1])


def _checks(a: Expansion, b: Expansion) -> tuple[Any, bool]:
    return a.is_fine & b.is_fine, a.has_box or b.has_box


class Covariance:
    __array_ufunc__ = None  # so that NumPy leaves `2.0 * k` to this class

    def __call__(self, x: Numbers, z: Numbers | None = None) -> Tensor:
        """The matrix between the rows of x and those of z, which is x unless given. Dates count in days."""
        x = as_columns(x, f"{type(self).__name__}: x")
        z = x if z is None else as_columns(z, f"{type(self).__name__}: z")
        if x.shape[1] != z.shape[1]:
            raise ModelError(f"{type(self).__name__}: x has {x.shape[1]} columns, but z has {z.shape[1]}")
        what = f"{type(self).__name__}: a matrix of {len(x):,} by {len(z):,}"
        require_memory(8 * len(x) * len(z) * (x.shape[1] + 2), what, "use ppl.gp.latent with basis=")
        return self._at([x[:, None, column] - z[:, column] for column in range(x.shape[1])])

    def __add__(self, other: "Covariance") -> "Covariance":
        return _Sum(self, other)

    def __mul__(self, other: "Covariance") -> "Covariance":
        return _Product(self, other)

    def __radd__(self, other: "Covariance | int") -> "Covariance":
        return self if isinstance(other, int) and not other else _Sum(self, other)  # `sum` starts from 0

    __rmul__ = __mul__

    def _at(self, differences: list[Any]) -> Any:
        """The covariance, from the differences in each column."""
        raise NotImplementedError

    def _expansion(self, x: np.ndarray, basis: Basis) -> Expansion:
        raise NotImplementedError

    def _count(self, sizes: Sequence[int]) -> int:
        """The functions of its expansion."""
        return math.prod(sizes)


class _Pair(Covariance):
    def __init__(self, one: Covariance, other: Any) -> None:
        if not isinstance(other, Covariance):
            raise ModelError(
                f"a covariance function combines with another, not {brief(other)}; scale it by its amplitude, and add "
                "noise to its matrix, k(x)"
            )
        self.parts = one, other


class _Sum(_Pair):
    def _count(self, sizes: Sequence[int]) -> int:
        counts = [part._count(sizes) for part in self.parts]
        return counts[0] if all(isinstance(part, _Stationary) for part in self.parts) else sum(counts)

    def _at(self, differences: list[Any]) -> Any:
        return self.parts[0]._at(differences) + self.parts[1]._at(differences)

    def _expansion(self, x: np.ndarray, basis: Basis) -> Expansion:
        a, b = (part._expansion(x, basis) for part in self.parts)
        if all(isinstance(part, _Stationary) for part in self.parts):
            return Expansion(a.features, jnp.hypot(a.scales, b.scales), *_checks(a, b))
        features = namespace(a.features, b.features).hstack([a.features, b.features])
        return Expansion(features, jnp.hstack([a.scales, b.scales]), *_checks(a, b))


class _Product(_Pair):
    def _count(self, sizes: Sequence[int]) -> int:
        return math.prod(part._count(sizes) for part in self.parts)

    def _at(self, differences: list[Any]) -> Any:
        return self.parts[0]._at(differences) * self.parts[1]._at(differences)

    def _expansion(self, x: np.ndarray, basis: Basis) -> Expansion:
        a, b = (part._expansion(x, basis) for part in self.parts)
        return Expansion(_by_row(a.features, b.features), _by_row(a.scales, b.scales), *_checks(a, b))


class _Scaled(Covariance):
    def __init__(self, amplitude: Numbers, length: Numbers) -> None:
        self.amplitude, self.length = self._positive("amplitude", amplitude, 0), self._positive("length", length, 1)

    def _positive(self, name: str, value: Numbers, ndim: int) -> Any:
        array = as_float(value, f"{type(self).__name__}: {name}")
        if array.ndim > ndim or not (is_traced(array) or np.all((array > 0) & (array < np.inf))):
            kind = "a positive number" + (", or one for each column" if ndim else "")
            raise ModelError(f"{type(self).__name__}: {name} must be {kind}, not {brief(value)}")
        return array

    def _by_column(self, name: str, columns: int) -> Any:
        value = getattr(self, name)
        if value.size not in (1, columns):
            raise ModelError(
                f"{type(self).__name__}: {name} has {value.size} entries, but the inputs have {columns} columns"
            )
        return namespace(value).broadcast_to(value, columns)


class _Stationary(_Scaled):
    nu = math.inf

    def _at(self, differences: list[Any]) -> Any:
        lengths = self._by_column("length", len(differences))
        if len(differences) == 1:
            return self.amplitude**2 * self._correlation(abs(differences[0]) / lengths[0])
        squares = sum((each / length) ** 2 for each, length in zip(differences, lengths, strict=True))
        xp = namespace(squares)
        return self.amplitude**2 * self._correlation(
            xp.where(squares > 0, xp.sqrt(xp.where(squares > 0, squares, 1)), 0)
        )

    def _correlation(self, r: Any) -> Any:
        raise NotImplementedError

    def _log_spectrum(self, squares: Any, columns: int) -> Any:
        """The log spectral density at these squared frequencies, for an amplitude and lengths of 1."""
        raise NotImplementedError

    def _expansion(self, x: np.ndarray, basis: Basis) -> Expansion:
        lengths = self._by_column("length", x.shape[1])
        frequencies = [
            np.pi * np.arange(1, size + 1) / width for size, width in zip(basis.sizes, basis.width, strict=True)
        ]
        sines = (
            np.sin(np.outer(x[:, k] - basis.low[k], each)) * (2 / basis.width[k]) ** 0.5
            for k, each in enumerate(frequencies)
        )
        grid = np.stack(np.meshgrid(*frequencies, indexing="ij"), -1).reshape(-1, x.shape[1])
        logs = self._log_spectrum(((grid * lengths) ** 2).sum(-1), x.shape[1]) + jnp.log(lengths).sum()
        # The weights are in the units of the process, whatever those of x.
        volume, floor = np.prod(basis.width), 0.3 * np.log(jnp.finfo(logs.dtype).tiny)
        scales = self.amplitude * jnp.exp(jnp.maximum((logs - np.log(volume)) / 2, floor))
        is_fine = (grid[-1] * lengths >= _REACH[self.nu]).all()
        return Expansion(functools.reduce(_by_row, sines) * volume**0.5, scales, is_fine)


class ExpQuad(_Stationary):
    """amplitude² exp(−r² / (2 length²)). Covariance functions add and multiply, and `k(x, z=None)` is the matrix.

    Args:
        amplitude: the standard deviation of the process.
        length: one, or one for each column of the inputs.

    Example:
        >>> print(ppl.gp.ExpQuad(2, 1)([0, 1]).round(2).tolist())
        [[4.0, 2.43], [2.43, 4.0]]
    """

    def _correlation(self, r: Any) -> Any:
        return namespace(r).exp(-(r**2) / 2)

    def _log_spectrum(self, squares: Any, columns: int) -> Any:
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

    def _correlation(self, r: Any) -> Any:
        r = (2 * self.nu) ** 0.5 * r
        return (1 if self.nu == 0.5 else 1 + r if self.nu == 1.5 else 1 + r + r**2 / 3) * namespace(r).exp(-r)

    def _log_spectrum(self, squares: Any, columns: int) -> Any:
        power = self.nu + columns / 2
        constant = columns / 2 * math.log(2 * math.pi / self.nu) + math.lgamma(power) - math.lgamma(self.nu)
        return constant - power * jnp.log1p(squares / (2 * self.nu))


class Periodic(_Scaled):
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

    def _at(self, differences: list[Any]) -> Any:
        lengths, periods = (self._by_column(name, len(differences)) for name in ("length", "period"))
        angles = (np.pi * each / period for each, period in zip(differences, periods, strict=True))
        total = sum((namespace(angle).sin(angle) / length) ** 2 for angle, length in zip(angles, lengths, strict=True))
        return self.amplitude**2 * namespace(total).exp(-2 * total)

    def _count(self, sizes: Sequence[int]) -> int:
        return math.prod(2 * size + 1 for size in sizes)

    def _expansion(self, x: np.ndarray, basis: Basis) -> Expansion:
        """A constant, and a sine and a cosine for each harmonic."""
        lengths, periods = (self._by_column(name, x.shape[1]) for name in ("length", "period"))
        features, scales, xp = [], [], namespace(periods)
        for column, size in enumerate(basis.sizes):
            harmonics, grid = np.arange(size + 1), np.pi * np.arange(8 * size) / (8 * size)
            angles = 2 * np.pi * (x[:, column, None] - basis.low[column]) / periods[column] * harmonics
            features.append(xp.hstack([xp.cos(angles), xp.sin(angles[:, 1:])]))
            transform = np.cos(2 * np.outer(harmonics, grid)) * np.minimum(harmonics + 1, 2)[:, None] / len(grid)
            variances = transform @ jnp.exp(-2 * (np.sin(grid) / lengths[column]) ** 2)
            roots = jnp.sqrt(jnp.abs(variances) + 100 * jnp.finfo(variances.dtype).eps)
            scales.append(jnp.append(roots, roots[1:]))
        is_fine = (np.array(basis.sizes) * lengths >= 3.72).all()  # Riutort-Mayol et al. 2023, as is _REACH
        return Expansion(
            functools.reduce(_by_row, features),
            self.amplitude * functools.reduce(_by_row, scales),
            is_fine,
            has_box=False,
        )
