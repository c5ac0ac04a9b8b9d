"""Passes over a regression's rows, in blocks that the cores share. BLAS makes η, and a compiled kernel does the rest.

A *pass* reads all the rows once. A point is a vector of *features*: the regression's coefficients, and then the *shared
values*, such as a dispersion, which every row reads. η is the linear predictor, and its *level* is the part that is the
same in every row. A *term* is one row's log density. An *expansion* is the log likelihood to second order, from finite
differences.

The blocks depend on the data alone, so the rounding does not depend on the number of cores.
"""

import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial, reduce
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from ppl._regression.regression import Regression
from ppl._speedups.blocks import aligned_empty
from ppl._utils.threads import side_by_side
from ppl.inference._surrogate.kernels import BLOCK, RowKernels, on_cpu

_BLOCK_NUMBERS = 2**18  # of η, for all the points of a pass: 2 MB, which stays in the cache
Result = TypeVar("Result")


class _Scratch(threading.local):
    """Memory that each thread uses again and again, since fresh pages would cost as much as the arithmetic."""

    @cached_property
    def _memory(self) -> np.ndarray:
        return aligned_empty((_BLOCK_NUMBERS,), float)

    def array(self, shape: tuple[int, int], dtype: DTypeLike) -> np.ndarray:
        return self._memory.view(dtype)[: shape[0] * shape[1]].reshape(shape)


scratch = _Scratch()


class RowBlock:
    """Some consecutive rows of a regression. The last block is padded to the length of the others."""

    def __init__(self, whole: Regression, start: int, length: int) -> None:
        self.rows = slice(start, start + length)
        self.regression = whole.subset(self.rows)
        self.count = self.regression.rows
        self.has_offset = self.regression.offset.any()
        self._spare = length - self.count

    def padded(self, array: np.ndarray) -> np.ndarray:
        """An array by row, padded by repeating its last row, so that the padding is as valid as the data."""
        return np.pad(array, [(0, self._spare)] + [(0, 0)] * (array.ndim - 1), "edge") if self._spare else array

    @cached_property
    def data(self) -> list[Array]:
        """The weights and the data, as the kernels take them."""
        return on_cpu([np.pad(self.regression.weights, (0, self._spare)), *map(self.padded, self.regression.data)])


class Taylor(NamedTuple):
    """A log likelihood to second order about a point, from its slopes there and at a step either side.

    The point and the two either side of it are the *nodes*. With steps of √3 sds, they are those of Gauss–Hermite
    quadrature.
    """

    value: float
    slope: np.ndarray  # averaged over the nodes
    information: np.ndarray  # the negative Hessian
    row_information: float  # the mean size of a row's curvature in η
    misfits: np.ndarray  # by row, how far its term is from a quadratic over the nodes

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.value, *self.slope, self.information.sum()]).all())


class _Slopes(NamedTuple):
    """A block's terms at one point, and their derivatives."""

    terms: np.ndarray
    by_eta: np.ndarray  # by row
    by_shared: np.ndarray  # of their sum


class Passes:
    """A regression's log likelihood, and its expansions."""

    def __init__(self, regression: Regression, kernels: RowKernels) -> None:
        self.regression = regression
        self.kernels = kernels
        rows = regression.rows
        self._blocks = cache(lambda length: [RowBlock(regression, start, length) for start in range(0, rows, length)])

    def without(self, rows: np.ndarray) -> "Passes":
        """The passes in which these rows have no weight."""
        weights = np.array(self.regression.weights)
        weights[rows] = 0
        return Passes(replace(self.regression, weights=weights), self.kernels)

    def map(self, function: Callable[[RowBlock], Result], length: int = BLOCK) -> Iterator[Result]:
        """The function's result for each block of this length, in order."""

        def run(block: RowBlock) -> Result:
            with jax.enable_x64(True), np.errstate(all="ignore"):
                return function(block)

        return side_by_side.map(run, self._blocks(length))

    def totals(self, points: np.ndarray, width: int) -> np.ndarray:
        """The log likelihood at each point, with −inf in place of NaN.

        Each pass takes `width` points. A point's rounding does not depend on the others in its pass.
        """
        regression = self.regression
        length = min(_BLOCK_NUMBERS // width, 2 ** (regression.rows.bit_length() - 1))
        kernel = self.kernels.totals(length, width)

        def one_pass(columns: np.ndarray) -> np.ndarray:
            others = on_cpu((regression.level(columns), columns[regression.size :]))

            def total(block: RowBlock) -> np.ndarray:
                varying = block.regression.varying(columns, scratch.array((block.count, width), float))
                if block.has_offset:
                    varying += block.regression.offset[:, None]
                return np.asarray(kernel(block.padded(varying), *others, *block.data))

            return np.nan_to_num(sum(self.map(total, length)), nan=-np.inf, neginf=-np.inf)

        return in_passes(one_pass, points, width)

    def norms(self, matrix: np.ndarray) -> np.ndarray:
        """The norm of each row of the design times `matrix`. For a root of a covariance, that is the sd of each η."""
        return np.concatenate(list(self.map(lambda block: np.linalg.norm(block.regression.times(matrix), axis=1))))

    @cached_property
    def squares(self) -> np.ndarray:
        """The sum of squares of each column of the design, with 1 in each row for the level."""
        dense = self.regression.dense
        by_effect = [each.total(column**2) for each in self.regression.factors for column in each.columns]
        return np.concatenate([[len(dense)], np.einsum("ij,ij->j", dense, dense), *by_effect])

    def expansion(self, point: np.ndarray, row_steps: np.ndarray | float, shared_steps: np.ndarray) -> Taylor:
        """The expansion by differences over these steps, in each row's η and in each shared value."""
        steps = np.where(self.regression.weights == 0, 1e-300, row_steps)  # a row of no weight must not overflow
        expand = partial(_expanded, self.kernels.derivatives, point, steps, shared_steps)
        whole = reduce(_joined, self.map(expand))
        return whole._replace(row_information=whole.row_information / self.regression.rows)


def in_passes(one_pass: Callable[[np.ndarray], np.ndarray], points: np.ndarray, width: int) -> np.ndarray:
    """A number for each row of `points`, from a function that takes exactly `width` points as columns.

    The last batch is filled up with repeats.
    """
    found = []
    for start in range(0, len(points), width):
        batch = np.resize(points[start : start + width], (width, points.shape[1]))
        found.append(one_pass(np.ascontiguousarray(batch.T)))
    return np.concatenate(found)[: len(points)]


def _joined(one: Taylor, other: Taylor) -> Taylor:
    """The expansion of two sets of rows together."""
    return Taylor._make([*map(operator.add, one[:-1], other[:-1]), np.concatenate([one.misfits, other.misfits])])


def _expanded(
    kernel: Callable[..., list[Array]], point: np.ndarray, steps: np.ndarray, shared_steps: np.ndarray, block: RowBlock
) -> Taylor:
    """One block's expansion. Its `row_information` is a sum over its rows."""
    regression = block.regression
    eta = regression.predictor(point)
    shared = point[regression.size :]
    step = steps[block.rows]

    def at(eta: np.ndarray, shared: np.ndarray) -> _Slopes:
        terms, by_eta, by_shared = map(np.asarray, kernel(block.padded(eta), shared, *block.data))
        return _Slopes(terms[: block.count], by_eta[: block.count], by_shared)

    centre = at(eta, shared)
    above = at(eta + step, shared)
    below = at(eta - step, shared)
    curvature = (below.by_eta - above.by_eta) / (2 * step)
    bend = above.by_eta + below.by_eta - 2 * centre.by_eta  # the third derivative, times the step squared
    # The terms' second difference, less what the curvature explains of it, which leaves the fourth order.
    quartic = above.terms + below.terms - 2 * centre.terms + curvature * step**2
    # Each of the outer nodes has a weight of 1/6, in each direction.
    by_eta = centre.by_eta + bend / 6
    by_shared = centre.by_shared + (above.by_shared + below.by_shared - 2 * centre.by_shared) / 6
    mixed = np.empty((block.count, len(shared)))  # the negative derivatives in η and a shared value
    corner = np.empty((len(shared), len(shared)))  # and in two shared values
    for number, move in enumerate(np.diag(shared_steps)):
        up = at(eta, shared + move)
        down = at(eta, shared - move)
        by_eta += (up.by_eta + down.by_eta - 2 * centre.by_eta) / 6
        by_shared += (up.by_shared + down.by_shared - 2 * centre.by_shared) / 6
        mixed[:, number] = (down.by_eta - up.by_eta) / (2 * move[number])
        corner[number] = (down.by_shared - up.by_shared) / (2 * move[number])
    edge = regression.transposed(mixed)
    return Taylor(
        value=centre.terms.sum(),
        slope=np.concatenate([regression.transposed(by_eta), by_shared]),
        information=np.block([[regression.gram(curvature), edge], [edge.T, (corner + corner.T) / 2]]),
        row_information=abs(curvature).sum(),
        misfits=abs(bend) * step + abs(quartic),
    )
