"""A cheap gradient for binary outcomes and counts whose predictor has large crossed factors.

Each log density is y η − n A(η), where A is exp, or log(1 + exp). Then:

- Σ y η is a dot product of the effects with totals by level.
- exp η is a product of the factors' exponentials, so a row needs no `exp` unless it has a continuous predictor.
- Σ log(1 + e) is the log of a product, so a run of rows needs one `log`.
- The gradient is summed over padded runs, in place of a scatter for each row.

The products could overflow where the sums would not, so beyond a safe range the plain formula takes over.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.expression import Expression, Values
from ppl._graph.linear import parents
from ppl._rewrites.design import Design, Table, canonical_regression
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite
from ppl._rewrites.likelihood.sufficient import total_of_parts
from ppl._speedups.blocks import with_gradients
from ppl._speedups.runs import Runs, by_run, taken
from ppl.distributions._base import Canonical

_MIN_LEVELS, _MAX_COLUMNS, _MAX_TABLES = 32, 16, 16
_RUNS_IN_A_LOG = 8
_ROWS_IN_A_CELL = 200  # small factors are joined while their cells have so many rows, on average


class Crossed(LikelihoodRewrite):
    name = "padded runs"

    def total(self, site: LargeSite) -> Total | None:
        if not site.hardware.on_cpu or site.hardware.devices > 1 or not (regression := canonical_regression(site)):
            return None
        rows, (family, form, design) = site.rows, regression
        if not 0 < len(design.tables) <= _MAX_TABLES or len(design.columns) > _MAX_COLUMNS:
            return None
        function = site.function([rows.total(term for term in form if term.lookups)])
        if max(table.size for table in design.tables) < _MIN_LEVELS or function is None:
            return None
        if site.cells(function, rows.size / GAIN) is not None:  # merging the rows does better
            return None
        factors = _factors(design.tables)
        if factors[0].size > rows.size / 2:  # the runs would be too short to gain
            return None
        others = total_of_parts(site, site.reductions[: family.others], must_merge=False)
        if others is None or others.rest is None:
            return None
        likelihood = _Likelihood(design, factors, family, np.broadcast_to(site.weights, site.shape))
        own = Expression((*design.variables, *family.arguments[1:]), likelihood.total)
        constant = site.constant(family.constant() + family.successes * design.offset)
        return Total(others.sums, Expression.made(lambda *parts: sum(parts), own, constant, others.rest), rows.size)


class _Factor(NamedTuple):
    """A grouping of the rows, in each level of which some of the design's tables are constant."""

    codes: np.ndarray
    size: int
    tables: tuple[int, ...]


def _factors(tables: Sequence[Table]) -> list[_Factor]:
    """The fewest groupings that are cheap to find: a table joins one that is nested in it, or one that is small."""
    factors: list[_Factor] = []
    for number in sorted(range(len(tables)), key=lambda number: -tables[number].size):
        table = tables[number]
        for place, factor in enumerate(factors):
            cells, codes = np.unique(factor.codes.astype(np.int64) * table.size + table.codes, return_inverse=True)
            if len(cells) <= max(factor.size, len(codes) / _ROWS_IN_A_CELL):
                factors[place] = _Factor(codes.astype(np.int32), len(cells), (*factor.tables, number))
                break
        else:
            factors.append(_Factor(table.codes, table.size, (number,)))
    return factors[::-1]  # the first has the least padding


class _Effects(NamedTuple):
    """The unknowns of η, or a gradient in them."""

    intercepts: list[Array]  # by factor and level. Those of the first factor include the overall level
    slopes: list[Array]  # by table that has a column, and level of its factor
    coefficients: Array
    dispersion: list[Array]


class _Layout:
    """The data in padded runs, in each of which `factor` has one level."""

    def __init__(self, runs: Runs, factor: int | None, of: "_Likelihood") -> None:
        self.runs, self.factor, self._of = runs, factor, of
        self._codes = [runs.codes if k == factor else each.codes[runs.rows] for k, each in enumerate(of.factors)]
        self.columns = [column[runs.rows] for column in of.columns]
        self.slopes = [(k, column[runs.rows]) for k, column in of.slopes]

    def real(self, by_row: np.ndarray) -> np.ndarray:
        """The numbers by row, with 0 in the padding."""
        return by_row[self.runs.rows] * self.runs.is_real

    def totals(self, factor: int, values: Array) -> Array:
        """By level of a factor, the sum of values by row."""
        if factor == self.factor:
            return self.runs.totals(values)
        size = self._of.factors[factor].size
        return jax.ops.segment_sum(values.ravel(), self._codes[factor].ravel(), size, mode="promise_in_bounds")

    def _intercepts(self, tables: Sequence[Array]) -> list[Array]:
        return [taken(table, codes) for table, codes in zip(tables, self._codes, strict=True)]

    def _sloped(self, effects: _Effects) -> list[Array]:
        """The terms of η that have a continuous predictor."""
        fixed = [column * effects.coefficients[number] for number, column in enumerate(self.columns)]
        pairs = zip(self.slopes, effects.slopes, strict=True)
        return fixed + [column * taken(table, self._codes[k]) for (k, column), table in pairs]

    def predictor(self, effects: _Effects) -> Array:
        terms = self._intercepts(effects.intercepts) + self._sloped(effects)
        return sum(terms, jnp.asarray(self._of.offset[self.runs.rows]))

    def exponentials(self, effects: _Effects, times: np.ndarray) -> Array:
        """`times` × exp η, and 0 in the padding. The intercepts are given as their exponentials."""
        factors = self._intercepts(effects.intercepts)
        if sloped := self._sloped(effects):
            factors.append(jnp.exp(sum(sloped)))
        known = times * np.exp(self._of.offset)
        product = math.prod(factors[1:], start=factors[0])
        return jnp.where(self.runs.is_real, product, 0) if (known == 1).all() else product * self.real(known)


class _Likelihood:
    def __init__(self, design: Design, factors: list[_Factor], family: Canonical, weights: np.ndarray) -> None:
        self._design, self._family, self._weights = design, family, weights
        self.factors, self.columns = factors, design.columns
        self.offset = np.broadcast_to(design.offset, weights.shape)
        self._members = [(k, number) for k, factor in enumerate(factors) for number in factor.tables]
        self.slopes = [(k, column) for k, n in self._members if (column := design.tables[n].column) is not None]
        # A second layout repeats each row's arithmetic. That beats a scatter only if it is one product.
        laid_out = factors if len(factors) == 2 and not (self.columns or self.slopes) else factors[:1]
        self._layouts = [_Layout(Runs.of(each.codes, each.size), k, self) for k, each in enumerate(laid_out)]
        self._totals = design.transposed(weights * family.successes)
        self._trials = weights * family.trials
        # Trials of 0 or 1 multiply exp η. Any others need runs of equal trials, for the logs.
        self._is_folded = not family.is_logistic or (len(family.arguments) == 1 and np.isin(self._trials, (0, 1)).all())
        if not self._is_folded:
            pairs, codes = np.unique(weights * (family.trials + 1j), return_inverse=True)
            self._equal = _Layout(runs := Runs.of(codes, len(pairs)), None, self)
            self._run_trials, self._run_weights = pairs.real[runs.codes], pairs.imag[runs.codes]

    def total(self, values: Values) -> Array:
        level, coefficients, tables = self._design.unknowns(values)
        dispersion = [jnp.ravel(values[variable])[0] for variable in self._family.arguments[1:]]
        level -= sum(map(jnp.log, dispersion))  # a negative binomial is a binomial of y + r trials, with odds μ / r
        pairs = zip(self._totals, [level, coefficients, *tables], strict=True)
        linear = sum(jnp.sum(total * unknown) for total, unknown in pairs)
        effects = _Effects(*self._by_factor(level, tables), coefficients, dispersion)
        fixed = lax.stop_gradient(effects)
        quickly = lax.cond(
            self._is_safe(fixed), self._by_products, lambda same: (jnp.array(np.inf, level.dtype), same), fixed
        )
        value, gradient = lax.cond(jnp.isfinite(quickly[0]), lambda: quickly, lambda: self._plainly(fixed))
        total = linear - with_gradients(value, jax.tree.leaves(gradient), jax.tree.leaves(effects))
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def _by_factor(self, level: Array, tables: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        intercepts = [jnp.full(factor.size, level * (k == 0)) for k, factor in enumerate(self.factors)]
        slopes = []
        for k, number in self._members:
            factor, table = self.factors[k], self._design.tables[number]
            codes = parents(factor.codes, table.codes, factor.size)
            assert codes is not None
            by_level = tables[number] if factor.codes is table.codes else taken(tables[number], codes)
            if table.column is None:
                intercepts[k] += by_level
            else:
                slopes.append(by_level)
        return intercepts, slopes

    def _is_safe(self, effects: _Effects) -> Array:
        """Whether no row's product can leave the range of floats, and r is not so large that 1 + μ / r is mostly
        rounding.
        """
        columns = [np.abs(column).max(keepdims=True) for column in (*self.columns, *(c for _, c in self.slopes))]
        sloped = [size * each for size, each in zip(columns, [*effects.coefficients, *effects.slopes], strict=True)]
        terms = [jnp.asarray(np.abs(self.offset).max(keepdims=True)), *effects.intercepts, *sloped]
        reach = sum(abs(each).max() for each in terms)
        limits = jnp.finfo(effects.coefficients.dtype)
        return (reach < np.log(limits.max) / 2) & (sum(effects.dispersion) < limits.eps**-0.4)

    def _all_trials(self, layout: _Layout, effects: _Effects) -> Array | np.ndarray:
        return sum((r * layout.real(self._weights) for r in effects.dispersion), layout.real(self._trials))

    def _by_products(self, effects: _Effects) -> tuple[Array, _Effects]:
        effects = effects._replace(intercepts=lax.optimization_barrier([jnp.exp(each) for each in effects.intercepts]))
        times = self._trials if self._is_folded else np.ones(len(self._trials))
        exponentials = [layout.exponentials(effects, times) for layout in self._layouts]
        if not self._family.is_logistic:
            gradient = self._gradient(exponentials, [])
            return gradient.intercepts[0].sum(), gradient
        shares = [each / (1 + each) for each in exponentials]
        if self._is_folded:
            return _sum_of_logs(_products(exponentials[0])), self._gradient(shares, [])
        logs = jnp.log(_products(self._equal.exponentials(effects, times)))
        value = logs @ (self._run_trials + sum(effects.dispersion) * self._run_weights)
        expected = [
            self._all_trials(layout, effects) * each for layout, each in zip(self._layouts, shares, strict=True)
        ]
        return value, self._gradient(expected, [logs @ self._run_weights for _ in effects.dispersion])

    def _plainly(self, effects: _Effects) -> tuple[Array, _Effects]:
        pairs = [(self._all_trials(layout, effects), layout.predictor(effects)) for layout in self._layouts]
        if not self._family.is_logistic:
            gradient = self._gradient([jnp.where(n > 0, n * jnp.exp(predictor), 0) for n, predictor in pairs], [])
            return gradient.intercepts[0].sum(), gradient
        trials, logs = pairs[0][0], jax.nn.softplus(pairs[0][1])
        by_dispersion = [jnp.sum(self._layouts[0].real(self._weights) * logs) for _ in effects.dispersion]
        expected = [n * jax.nn.sigmoid(predictor) for n, predictor in pairs]
        return jnp.sum(trials * logs), self._gradient(expected, by_dispersion)

    def _gradient(self, expected: list[Array], by_dispersion: list[Array]) -> _Effects:
        """The gradient of Σ n A(η), from each row's n A′(η) in each layout."""
        layouts = self._layouts
        if len(layouts) == 1:
            expected = lax.optimization_barrier(expected)  # or XLA would work it out again for each sum
        by_factor = zip(range(len(self.factors)), itertools.cycle(layouts), itertools.cycle(expected))
        intercepts = [layout.totals(k, each) for k, layout, each in by_factor]
        slopes = [layouts[0].totals(k, column * expected[0]) for k, column in layouts[0].slopes]
        by_column = [lax.optimization_barrier(by_run(column * expected[0])).sum() for column in layouts[0].columns]
        return _Effects(intercepts, slopes, jnp.array(by_column, expected[0].dtype), by_dispersion)


def _products(exponentials: Array) -> Array:
    """Π (1 + e) in each run."""
    return lax.optimization_barrier(math.prod(jnp.unstack(1 + exponentials)))


def _sum_of_logs(values: Array) -> Array:
    padded = jnp.pad(values, (0, -len(values) % _RUNS_IN_A_LOG), constant_values=1)
    return jnp.log(math.prod(jnp.unstack(padded.reshape(_RUNS_IN_A_LOG, -1)))).sum()
