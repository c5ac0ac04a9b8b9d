"""Three kinds of spline, each given by its values at some knots, and their penalty on bending.

A cardinal spline is 1 at one knot and 0 at the others. A line is a function other than the constant that has no
penalty, and a shape is one that bends. "By row and knot" gives the axes of an array, where a row is one input x.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from scipy.interpolate import CubicSpline


class Spline(Protocol):
    """A family of smooth functions, of which one passes through any values at the knots."""

    @property
    def knots(self) -> np.ndarray: ...

    def cardinal(self, x: np.ndarray) -> np.ndarray:
        """By row and knot, the splines that are each 1 at one knot and 0 at the others."""

    def penalty(self) -> np.ndarray:
        """The matrix S for which vᵀ S v is the integrated squared curvature of the spline with the values v."""

    def lines(self) -> np.ndarray:
        """By knot, the values of each function that has no penalty, other than the constant."""


class NaturalSpline(NamedTuple):
    """A cubic spline that is straight beyond its knots."""

    knots: np.ndarray

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return (x - self.knots[0]) / np.ptp(self.knots)

    def _interpolants(self) -> "CubicSpline":
        """The cardinal splines, with the range of the knots scaled to run from 0 to 1."""
        from scipy.interpolate import CubicSpline

        return CubicSpline(self._scaled(self.knots), np.eye(len(self.knots)), bc_type="natural")

    def cardinal(self, x: np.ndarray) -> np.ndarray:
        interpolants = self._interpolants()
        scaled = self._scaled(x)
        inside = scaled.clip(0, 1)
        slopes = interpolants(inside, 1)  # the first derivatives
        return interpolants(inside) + (scaled - inside)[:, None] * slopes

    def penalty(self) -> np.ndarray:
        return _curvature(self._interpolants())

    def lines(self) -> np.ndarray:
        return self._scaled(self.knots)[:, None]


class CyclicSpline(NamedTuple):
    """A cubic spline that joins its own start, one period after its first knot."""

    knots: np.ndarray
    period: float

    def _interpolants(self) -> "CubicSpline":
        """The cardinal splines, as functions of the phase from 0 to 1."""
        from scipy.interpolate import CubicSpline

        phases = np.append((self.knots - self.knots[0]) / self.period, 1)
        values = np.eye(len(self.knots))
        return CubicSpline(phases, np.vstack([values, values[0]]), bc_type="periodic")

    def cardinal(self, x: np.ndarray) -> np.ndarray:
        return self._interpolants()((x - self.knots[0]) / self.period % 1)

    def penalty(self) -> np.ndarray:
        return _curvature(self._interpolants())

    def lines(self) -> np.ndarray:
        return np.zeros((len(self.knots), 0))


def _curvature(interpolants: "CubicSpline") -> np.ndarray:
    """∫ f″ g″ for each pair of splines. It is exact, as a second derivative is straight from knot to knot."""
    bends = interpolants(interpolants.x, 2)  # the second derivatives at the knots
    widths = np.diff(interpolants.x)[:, None]
    means = (bends[1:] + bends[:-1]) / 2
    changes = np.diff(bends, axis=0)
    return means.T @ (widths * means) + changes.T @ (widths * changes) / 12


class ThinPlateSpline(NamedTuple):
    """The surface through its knots that bends least: a plane, plus multiples of r² log r (Duchon 1977)."""

    knots: np.ndarray  # by knot and input
    spreads: np.ndarray  # the unit in which each input is measured

    def _terms(self, x: np.ndarray) -> np.ndarray:
        """By row, r² log r² for each knot, and then the terms of the plane."""
        from scipy.spatial.distance import cdist
        from scipy.special import xlogy

        squares = cdist(self._scaled(x), self._scaled(self.knots), "sqeuclidean")
        return np.column_stack([xlogy(squares, squares), np.ones(len(x)), self._scaled(x)])

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return (x - self.knots.mean(0)) / self.spreads

    def _multiples(self) -> np.ndarray:
        """The coefficient of each term in each cardinal spline. Those of r² log r are orthogonal to every plane."""
        count = len(self.knots)
        at_knots = self._terms(self.knots)
        constraints = np.pad(at_knots[:, count:].T, ((0, 0), (0, 3)))
        return np.linalg.solve(np.vstack([at_knots, constraints]), np.eye(count + 3, count))

    def cardinal(self, x: np.ndarray) -> np.ndarray:
        return self._terms(x) @ self._multiples()

    def penalty(self) -> np.ndarray:
        return self._multiples()[: len(self.knots)]

    def lines(self) -> np.ndarray:
        return self._scaled(self.knots)


def modes(spline: Spline, x: np.ndarray) -> np.ndarray:
    """The spline's Demmler-Reinsch basis (1975), as a table with a column for each function.

    The lines come first, and then ever wigglier shapes. Over x they have a mean of 0 and are orthonormal. The table has
    a row for each knot, with the functions' values there, and a last row of prior scales, which is 1 for a line.
    Independent normal weights with the shapes' scales amount to the penalty, and give the shapes' sum a variance of 1.
    """
    from scipy.linalg import eigh

    cardinal = spline.cardinal(x)
    gram = cardinal.T @ cardinal / len(x)  # uᵀ gram v is the mean product over x of the splines with the values u and v
    centred_lines = spline.lines() - cardinal.mean(0) @ spline.lines()
    root = np.linalg.cholesky(centred_lines.T @ gram @ centred_lines)
    lines = centred_lines @ np.linalg.inv(root).T
    # The lines are taken out first, as a penalty of 0 does not tell them from the constant.
    unpenalised = np.column_stack([np.ones(len(lines)), lines])
    # The columns of `others` span the splines that are orthogonal, over x, to the constant and the lines.
    others = np.linalg.qr(gram @ unpenalised, "complete").Q[:, unpenalised.shape[1] :]
    variances, vectors = eigh(others.T @ gram @ others, others.T @ spline.penalty() @ others)
    variances = np.maximum(variances[::-1], 1e-15 * variances[-1])  # below that they are rounding
    shapes = others @ vectors[:, ::-1] / variances**0.5
    scales = np.append(np.ones(lines.shape[1]), (variances / variances.sum()) ** 0.5)
    return np.vstack([np.column_stack([lines, shapes]), scales])
