"""A cheap gradient for binary outcomes and counts whose predictor has large crossed factors.

Each log density is y η − n A(η), where A is exp, or log(1 + exp). Then:

- Σ y η is a dot product of the coefficients with totals of y.
- exp η is a product of the factors' exponentials, so a row needs no `exp` unless it has a continuous predictor.
- Σ log(1 + e) is the log of a product, so a run of rows needs one `log`.
- The gradient is summed over padded runs, in place of a scatter for each row.

The products could overflow where the sums would not, so beyond a safe range the plain formula takes over.

A factor groups the rows into levels. For padded runs, the rows are sorted by level, and each level is padded to whole
runs of a few rows (`_speedups/runs.py`). A layout is the data in such runs.

A *grouping* divides the rows into *cells*, and serves one or more factors, its *members*, each of which has one level
in each cell. *The level*, by itself, is the overall intercept. y is the successes and n the trials.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.expression import Expression
from ppl._regression.regression import Factor, Regression
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite
from ppl._rewrites.likelihood.sufficient import total_of_parts
from ppl._speedups.blocks import with_gradients
from ppl._speedups.cells import Cells, joint_cells
from ppl._speedups.runs import Runs, by_run, taken
from ppl._utils.arrays import Tensor
from ppl.distributions._base import Canonical

_MIN_LEVELS = 32  # of the largest factor. A smaller table stays in the cache, where a scatter into it is cheap
_MAX_COLUMNS = 16  # dense ones, and the factors'. Each is unrolled, so beyond that a product of matrices is the better
_RUNS_IN_A_LOG = 8  # so 64 rows at most, whose product overflows only if their η averages over 11
_ROWS_IN_A_CELL = 200  # on average, where small factors are joined: their table is then tiny beside the rows


class Crossed(LikelihoodRewrite):
    name = "padded runs"

    def total(self, site: LargeSite) -> Total | None:
        """The site's total by padded runs, or None where that would not pay.

        It needs one CPU device, a regression of counts or binary outcomes with few columns and a large factor, and rows
        that do not merge.
        """
        if not site.hardware.on_cpu or site.hardware.devices > 1 or site.canonical is None:
            return None
        rows = site.rows
        family, predictor = site.canonical
        widths = [sum(each.unknown.width for each in summands) for summands in (predictor.dense, predictor.grouped)]
        if not predictor.grouped or max(widths) > _MAX_COLUMNS:
            return None
        # The log of a dispersion is subtracted from the level, so that needs a column even if the model has no level.
        regression = replace(predictor.regression(site.weights), constants=np.ones(1))
        function = site.function([rows.total(term for term in predictor.form if term.lookups)])
        if max(factor.count for factor in regression.factors) < _MIN_LEVELS or function is None:
            return None
        if site.cells(function, rows.size / GAIN) is not None:  # merging the rows does better
            return None
        groupings = _groupings(regression.factors)
        if groupings[0].cells.count > rows.size / 2:  # the runs would be too short to gain
            return None
        others = total_of_parts(site, site.reductions[: family.others], must_merge=False)
        if others is None:
            return None
        coefficients = Expression(predictor.variables, predictor.coefficients)
        dispersions = map(Expression.at, family.arguments[1:])
        own = Expression.made(_CrossedLikelihood(regression, groupings, family).total, coefficients, *dispersions)
        constant = site.constant(family.constant() + family.successes * regression.offset)
        return Total(others.sums, Expression.added(own, constant, others.rest), rows.size)


class _Grouping(NamedTuple):
    """Cells of rows, in each of which some of the regression's factors have one level."""

    cells: Cells
    members: tuple[int, ...]  # the numbers of those factors


def _groupings(factors: Sequence[Factor]) -> list[_Grouping]:
    """A few groupings that hold all the factors between them.

    The factors are taken from the largest down. Each joins the first grouping that it adds no cells to, or that stays
    small beside the rows, and otherwise starts a new one. So the grouping of the largest factor comes last.
    """
    groupings: list[_Grouping] = []
    for number, factor in sorted(enumerate(factors), key=lambda pair: -pair[1].count):
        rows = len(factor.codes)
        for place, (cells, members) in enumerate(groupings):
            joint = joint_cells([cells.codes, factor.codes], rows)
            if joint.count <= max(cells.count, rows / _ROWS_IN_A_CELL):
                groupings[place] = _Grouping(joint, (*members, number))
                break
        else:
            groupings.append(_Grouping(factor, (number,)))
    return groupings[::-1]


class _RunUnknowns(NamedTuple):
    """The unknowns of the likelihood, or a gradient in them."""

    intercepts: list[Array]  # by grouping and cell. Those of the first include the overall level
    slopes: list[Array]  # by factor that has a column of data, and cell of its grouping
    coefficients: Array  # of the dense columns
    dispersions: list[Array]  # one or none


class _PaddedData:
    """A layout: the data in padded runs, each of which lies within one of these `cells`.

    `own` is the number of the grouping that has those cells, or None if none has. Sums over that grouping are quick.
    """

    def __init__(self, likelihood: "_CrossedLikelihood", cells: Cells, own: int | None) -> None:
        self.runs = runs = Runs.of(cells.codes, cells.count)
        self._own = own
        self._cells = likelihood.cells
        self._offset = likelihood.regression.offset
        self._codes = [runs.codes if k == own else each.codes[runs.rows] for k, each in enumerate(self._cells)]
        self.columns = [column[runs.rows] for column in likelihood.regression.dense.T]
        self.slopes = [(k, column[runs.rows]) for k, column in likelihood.slopes]

    def laid_out(self, by_row: np.ndarray) -> np.ndarray:
        """Numbers by row, in runs, with 0 in the padding."""
        return by_row[self.runs.rows] * self.runs.is_real

    def totals(self, grouping: int, values: Array) -> Array:
        """By cell of a grouping, the sum of values that are in runs."""
        if grouping == self._own:
            return self.runs.totals(values)
        codes = self._codes[grouping].ravel()
        return jax.ops.segment_sum(values.ravel(), codes, self._cells[grouping].count, mode="promise_in_bounds")

    def _intercepts(self, unknowns: _RunUnknowns) -> list[Array]:
        return [taken(table, codes) for table, codes in zip(unknowns.intercepts, self._codes, strict=True)]

    def _sloped(self, unknowns: _RunUnknowns) -> list[Array]:
        """The terms of η that have a continuous predictor."""
        fixed = [column * unknowns.coefficients[number] for number, column in enumerate(self.columns)]
        pairs = zip(self.slopes, unknowns.slopes, strict=True)
        return fixed + [column * taken(table, self._codes[k]) for (k, column), table in pairs]

    def predictor(self, unknowns: _RunUnknowns) -> Array:
        """η of each row, in runs."""
        return sum(self._intercepts(unknowns) + self._sloped(unknowns), jnp.asarray(self._offset[self.runs.rows]))

    def exponentials(self, unknowns: _RunUnknowns, times: np.ndarray) -> Array:
        """`times` × exp η, and 0 in the padding. The intercepts are given as their exponentials."""
        factors = self._intercepts(unknowns)
        if sloped := self._sloped(unknowns):
            factors.append(jnp.exp(sum(sloped)))
        known = times * np.exp(self._offset)
        product = math.prod(factors[1:], start=factors[0])
        return jnp.where(self.runs.is_real, product, 0) if (known == 1).all() else product * self.laid_out(known)


class _CrossedLikelihood:
    """Σ y η − n A(η) over the rows, less the offset's part of the first term."""

    def __init__(self, regression: Regression, groupings: list[_Grouping], family: Canonical) -> None:
        self.regression = regression
        self.cells = [grouping.cells for grouping in groupings]
        self.slopes: list[tuple[int, np.ndarray]] = []  # each column of data that a factor has, after its grouping
        self._is_logistic = family.is_logistic
        # For each factor: its grouping, its own number, its level in each cell, and whether it is an intercept.
        self._members = []
        for k, (cells, members) in enumerate(groupings):
            for number in members:
                factor = regression.factors[number]
                is_intercept = (factor.columns[0] == 1).all()
                levels = None if cells is factor else factor.codes[cells.examples]
                self._members.append((k, number, levels, is_intercept))
                if not is_intercept:
                    self.slopes.append((k, factor.columns[0]))
        # A second layout repeats each row's arithmetic. That beats a scatter only if it is one product.
        has_two = len(groupings) == 2 and not (regression.dense.size or self.slopes)
        self._layouts = [_PaddedData(self, self.cells[k], k) for k in range(2 if has_two else 1)]
        weights = regression.weights
        self._successes = regression.transposed(weights * family.successes)
        self._trials = weights * family.trials
        # Trials of 0 or 1 can multiply exp η, inside the log. Any others need runs of equal trials.
        has_unit_trials = len(family.arguments) == 1 and np.isin(self._trials, (0, 1)).all()
        self._trials_multiply = has_unit_trials or not family.is_logistic
        if not self._trials_multiply:
            pairs, codes = np.unique(self._trials + 1j * weights, return_inverse=True)  # complex, to sort as pairs
            self._by_trials = _PaddedData(self, Cells(codes, len(pairs)), None)
            self._run_trials = pairs.real[self._by_trials.runs.codes]
            self._run_weights = pairs.imag[self._by_trials.runs.codes]

    def total(self, beta: list[Array], *arguments: Array) -> Array:
        """The log likelihood, from the parts of β, and from `arguments`, which hold a dispersion r or nothing.

        Σ n A(η) and its gradient are computed by products if that is safe and gives a finite result, and otherwise by
        the plain formula. A total of NaN becomes −∞.
        """
        level, coefficients, *effects = beta
        dispersions = [jnp.ravel(each)[0] for each in arguments]
        level -= sum(map(jnp.log, dispersions))  # a negative binomial is a binomial of y + r trials, with odds μ / r
        parts = [level, coefficients, *effects]
        successes = np.split(self._successes, np.cumsum([part.size for part in parts[:-1]]))
        linear = sum(jnp.sum(total * part) for total, part in zip(successes, parts, strict=True))
        unknowns = _RunUnknowns(*self._by_grouping(level[0], effects), coefficients, dispersions)
        fixed = lax.stop_gradient(unknowns)
        overflow = jnp.array(np.inf, level.dtype)  # unsafe unknowns count as an overflow, so one test serves for both
        quickly = lax.cond(self._is_safe(fixed), self._by_products, lambda same: (overflow, same), fixed)
        value, gradient = lax.cond(jnp.isfinite(quickly[0]), lambda: quickly, lambda: self._plainly(fixed))
        total = linear - with_gradients(value, jax.tree.leaves(gradient), jax.tree.leaves(unknowns))
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def _by_grouping(self, level: Array, effects: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The intercepts and the slopes of each cell, from each factor's effects."""
        intercepts = [jnp.full(cells.count, level * (k == 0)) for k, cells in enumerate(self.cells)]
        slopes = []
        for k, number, levels, is_intercept in self._members:
            by_cell = effects[number] if levels is None else taken(effects[number], levels)
            if is_intercept:
                intercepts[k] += by_cell
            else:
                slopes.append(by_cell)
        return intercepts, slopes

    def _is_safe(self, unknowns: _RunUnknowns) -> Array:
        """Whether no row's product can leave the range of floats, and 1 + μ / r is not mostly rounding.

        `reach` bounds |η|. The margins, half the range of the exponent and 60% of the digits, are judgements.
        """
        columns = [self.regression.offset, *self.regression.dense.T, *(column for _, column in self.slopes)]
        multipliers = [jnp.ones(()), *unknowns.coefficients, *unknowns.slopes]
        sloped = [each * np.abs(column).max(keepdims=True) for column, each in zip(columns, multipliers, strict=True)]
        reach = sum(abs(each).max() for each in sloped + unknowns.intercepts)
        limits = jnp.finfo(unknowns.coefficients.dtype)
        return (reach < np.log(limits.max) / 2) & (sum(unknowns.dispersions) < limits.eps**-0.4)

    def _all_trials(self, layout: _PaddedData, unknowns: _RunUnknowns) -> Tensor:
        """The weighted n of each row, with any dispersion."""
        weights = layout.laid_out(self.regression.weights)
        return sum((r * weights for r in unknowns.dispersions), layout.laid_out(self._trials))

    def _by_products(self, unknowns: _RunUnknowns) -> tuple[Array, _RunUnknowns]:
        """Σ n A(η) and its gradient, by products of exponentials."""
        unknowns = unknowns._replace(intercepts=lax.optimization_barrier(list(map(jnp.exp, unknowns.intercepts))))
        times = self._trials if self._trials_multiply else np.ones(len(self._trials))
        exponentials = [layout.exponentials(unknowns, times) for layout in self._layouts]
        if not self._is_logistic:
            return self._of_counts(exponentials)
        shares = [each / (1 + each) for each in exponentials]
        if self._trials_multiply:
            return _sum_of_logs(_products(exponentials[0])), self._gradient(shares, [])
        logs = jnp.log(_products(self._by_trials.exponentials(unknowns, times)))
        value = logs @ (self._run_trials + sum(unknowns.dispersions) * self._run_weights)
        trials = [self._all_trials(layout, unknowns) for layout in self._layouts]
        expected = [share * n for share, n in zip(shares, trials, strict=True)]
        return value, self._gradient(expected, [logs @ self._run_weights for _ in unknowns.dispersions])

    def _plainly(self, unknowns: _RunUnknowns) -> tuple[Array, _RunUnknowns]:
        """Σ n A(η) and its gradient, from η itself."""
        pairs = [(self._all_trials(layout, unknowns), layout.predictor(unknowns)) for layout in self._layouts]
        if not self._is_logistic:
            return self._of_counts([jnp.where(trials > 0, trials * jnp.exp(eta), 0) for trials, eta in pairs])
        expected = [jax.nn.sigmoid(eta) * trials for trials, eta in pairs]
        trials, eta = pairs[0]
        logs = jax.nn.softplus(eta)
        weights = self._layouts[0].laid_out(self.regression.weights)
        return jnp.sum(trials * logs), self._gradient(expected, [jnp.sum(weights * logs) for _ in unknowns.dispersions])

    def _of_counts(self, expected: list[Array]) -> tuple[Array, _RunUnknowns]:
        """Σ n exp η and its gradient, from each row's n exp η in each layout.

        The sum equals its own derivative in the level, so it is read from the gradient.
        """
        gradient = self._gradient(expected, [])
        return gradient.intercepts[0].sum(), gradient

    def _gradient(self, expected: list[Array], by_dispersion: list[Array]) -> _RunUnknowns:
        """The gradient of Σ n A(η), from each row's n A′(η) in each layout."""
        first = self._layouts[0]
        if len(expected) == 1:
            expected = lax.optimization_barrier(expected)  # or XLA would work it out again for each sum
        by_grouping = zip(range(len(self.cells)), itertools.cycle(self._layouts), itertools.cycle(expected))
        intercepts = [layout.totals(k, each) for k, layout, each in by_grouping]
        slopes = [first.totals(k, column * expected[0]) for k, column in first.slopes]
        by_column = [lax.optimization_barrier(by_run(column * expected[0])).sum() for column in first.columns]
        return _RunUnknowns(intercepts, slopes, jnp.array(by_column, expected[0].dtype), by_dispersion)


def _products(exponentials: Array) -> Array:
    """Π (1 + e) in each run."""
    return lax.optimization_barrier(math.prod(jnp.unstack(1 + exponentials)))


def _sum_of_logs(values: Array) -> Array:
    """Σ log, with one log for the product of several values."""
    padded = jnp.pad(values, (0, -len(values) % _RUNS_IN_A_LOG), constant_values=1)
    return jnp.log(math.prod(jnp.unstack(padded.reshape(_RUNS_IN_A_LOG, -1)))).sum()
