"""A cheap gradient for binary outcomes and counts whose predictor has large crossed factors.

Each log density is y η − n A(η), where A is exp, or log(1 + exp). Then:

- Σ y η is a dot product of the effects with totals by level.
- exp η is a product of the factors' exponentials, so a row needs no `exp` unless it has a continuous predictor.
- Σ log(1 + e) is the log of a product, so a run of rows needs one `log`.
- The gradient is summed over padded runs, with no scatter for each row.

The products could overflow where the sums would not, so beyond a safe range the plain formula takes over.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._graph.blocks import with_gradients
from ppl._graph.expression import Expression, Values
from ppl._graph.linear import Form
from ppl._graph.rows import Rows
from ppl._graph.runs import Runs, taken
from ppl._rewrites.design import Design, Table, design_of
from ppl._rewrites.interfaces import LikelihoodRewrite, Total
from ppl._rewrites.large_site import GAIN, LargeSite
from ppl._rewrites.likelihood.sufficient import total_of_parts
from ppl.distributions._base import Canonical

_MIN_LEVELS, _MAX_COLUMNS, _MAX_TABLES = 32, 16, 8


class Crossed(LikelihoodRewrite):
    name = "padded runs"

    def total(self, site: LargeSite) -> Total | None:
        rows = site.rows
        family = next((each for each in site.reductions if isinstance(each, Canonical)), None)
        if family is None or len(site.shape) > 1 or not site.hardware.on_cpu or site.hardware.devices > 1:
            return None
        if any(rows.graph.types[dispersion].size > 1 for dispersion in family.arguments[1:]):
            return None
        form = _predictor(rows, family)
        design = form and design_of(rows, form)
        if not design or not 0 < len(design.tables) <= _MAX_TABLES or len(design.columns) > _MAX_COLUMNS:
            return None
        function = site.function([rows.total(term for term in form or () if term.lookups)])
        if max(table.size for table in design.tables) < _MIN_LEVELS or function is None:
            return None
        if site.cells(function, rows.size / GAIN) is not None:  # merging the rows does better
            return None
        if (
            others := total_of_parts(site, site.reductions[: family.others], must_merge=False)
        ) is None or others.rest is None:
            return None
        likelihood = _Likelihood(design, family, np.broadcast_to(site.weights, site.shape))
        own = Expression((*design.variables, *family.arguments[1:]), likelihood.total)
        constant = site.constant(family.constant() + family.successes * design.offset)
        return Total(others.sums, Expression.made(lambda *parts: sum(parts), own, constant, others.rest), rows.size)


def _predictor(rows: Rows, family: Canonical) -> Form | None:
    """The form of η. The family's argument may be made of it by a link that was applied by hand."""
    linear = rows.linear
    form = linear.checked(family.arguments[0])
    if family.link == "log":
        return linear.logarithm(form)
    if family.link == "logit":
        is_plain = len(form) == 1 and not form[0].known and len(form[0].lookups) == 1
        return linear.argument(form[0].lookups[0], "logistic") if is_plain else None
    return form


class _Sums(NamedTuple):
    """Runs of their own for some sums by level, which take their rows from the main runs."""

    runs: Runs
    places: np.ndarray | None  # None for the main runs themselves
    weights: np.ndarray | None  # of the rows; 0 in the padding

    def __call__(self, by_row: Array) -> Array:
        values = by_row if self.places is None else taken(by_row.ravel(), self.places)
        return self.runs.totals(values if self.weights is None else self.weights * values)


class _Likelihood:
    """Arrays by row are laid out in the runs of one factor, which is the main one."""

    def __init__(self, design: Design, family: Canonical, weights: np.ndarray) -> None:
        self._design, self._family = design, family
        self._main = main = min(range(len(design.tables)), key=lambda number: _cost(design.tables, number))
        self._runs = runs = Runs.of(design.tables[main].codes, design.tables[main].size)
        self._places = np.empty(len(weights), np.int32)
        self._places[runs.rows[runs.is_real]] = np.flatnonzero(runs.is_real)
        self._offset = np.broadcast_to(design.offset, weights.shape)[runs.rows]
        self._columns = [column[runs.rows] for column in design.columns]
        self._codes = [table.codes[runs.rows] for table in design.tables]
        self._slopes = [None if table.column is None else table.column[runs.rows] for table in design.tables]
        self._sums = [self._sums_for(table) for table in design.tables]
        self._totals = design.transposed(weights * family.successes)
        self._weights, self._trials = (each[runs.rows] * runs.is_real for each in (weights, weights * family.trials))
        # Trials of 0 or 1 multiply exp η. Any others need runs of equal trials, for the logs.
        self._is_folded = not family.is_logistic or (len(family.arguments) == 1 and np.isin(self._trials, (0, 1)).all())
        if not self._is_folded:
            pairs, codes = np.unique(weights * (family.trials + 1j), return_inverse=True)
            self._equal = equal = Runs.of(codes, len(pairs))
            self._run_trials, self._run_weights = pairs.real[equal.codes], pairs.imag[equal.codes]

    def _sums_for(self, table: Table) -> _Sums:
        if self._is_main(table):
            return _Sums(self._runs, None, None if table.column is None else table.column[self._runs.rows])
        runs = Runs.of(table.codes, table.size)
        return _Sums(
            runs, self._places[runs.rows], runs.is_real * (1.0 if table.column is None else table.column[runs.rows])
        )

    def _is_main(self, table: Table) -> bool:
        main = self._design.tables[self._main]
        return table.size == main.size and np.array_equal(table.codes, main.codes)

    def total(self, values: Values) -> Array:
        level, coefficients, tables = self._design.unknowns(values)
        dispersion = [jnp.ravel(values[variable])[0] for variable in self._family.arguments[1:]]
        level -= sum(map(jnp.log, dispersion))  # a negative binomial is a binomial of y + r trials, with odds μ / r
        unknowns = [level, coefficients, *tables]
        linear = sum(jnp.sum(total * unknown) for total, unknown in zip(self._totals, unknowns, strict=True))
        fixed = lax.stop_gradient((unknowns, dispersion))
        value, gradients = lax.cond(self._is_safe(*fixed), self._by_products, self._plainly, *fixed)
        total = linear - with_gradients(value, gradients, unknowns + dispersion)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def _is_safe(self, unknowns: Sequence[Array], dispersion: Sequence[Array]) -> Array:
        """Whether no product of a run can overflow, and r is not so large that 1 + μ / r is mostly rounding."""
        level, coefficients, *tables = unknowns
        reach = abs(level) + jnp.sum(np.abs(self._offset).max(keepdims=True))
        reach += abs(coefficients) @ np.array([np.abs(column).max() for column in self._columns])
        for table, slope in zip(tables, self._slopes, strict=True):
            reach += jnp.max(abs(table) * (1 if slope is None else np.abs(slope).max(keepdims=True)))
        limits = jnp.finfo(level.dtype)
        return (reach < np.log(limits.max) / 9) & (sum(dispersion) < limits.eps**-0.4)

    def _looked_up(self, number: int, table: Array) -> Array:
        return taken(table, self._runs.codes if self._sums[number].places is None else self._codes[number])

    def _sloped(self, unknowns: Sequence[Array]) -> list[Array]:
        """The terms of η that have a continuous predictor."""
        terms = [column * unknowns[1][number] for number, column in enumerate(self._columns)]
        pairs = enumerate(zip(self._slopes, unknowns[2:], strict=True))
        return terms + [slope * self._looked_up(number, table) for number, (slope, table) in pairs if slope is not None]

    def _unit_tables(self, unknowns: Sequence[Array]) -> dict[int, Array]:
        return {number: table for number, table in enumerate(unknowns[2:]) if self._slopes[number] is None}

    def _by_products(self, unknowns: Sequence[Array], dispersion: Sequence[Array]) -> tuple[Array, list[Array]]:
        factors = [self._looked_up(number, jnp.exp(table)) for number, table in self._unit_tables(unknowns).items()]
        sloped = self._sloped(unknowns)
        known = np.exp(self._offset) * (self._trials if self._is_folded else 1)
        exponentials = math.prod(factors, start=jnp.exp(sum(sloped, unknowns[0]))) * known
        if not self._family.is_logistic:
            return self._with_gradients(None, exponentials, [])
        if self._is_folded:
            logs = jnp.log(math.prod(jnp.unstack(1 + exponentials)))
            return self._with_gradients(logs.sum(), exponentials / (1 + exponentials), [])
        in_equal_runs = self._equal.is_real * taken(exponentials.ravel(), self._places[self._equal.rows])
        logs = jnp.log(math.prod(jnp.unstack(1 + in_equal_runs)))
        value = logs @ (self._run_trials + sum(dispersion) * self._run_weights)
        expected = (self._trials + sum(dispersion) * self._weights) * exponentials / (1 + exponentials)
        return self._with_gradients(value, expected, [logs @ self._run_weights for _ in dispersion])

    def _plainly(self, unknowns: Sequence[Array], dispersion: Sequence[Array]) -> tuple[Array, list[Array]]:
        terms = [self._looked_up(number, table) for number, table in self._unit_tables(unknowns).items()]
        predictor = sum(terms + self._sloped(unknowns), unknowns[0] + self._offset)
        trials = self._trials + sum(dispersion) * self._weights if dispersion else self._trials
        if not self._family.is_logistic:
            return self._with_gradients(None, jnp.where(trials > 0, trials * jnp.exp(predictor), 0), [])
        logs = jax.nn.softplus(predictor)
        by_dispersion = [jnp.sum(self._weights * logs) for _ in dispersion]
        return self._with_gradients(jnp.sum(trials * logs), trials * jax.nn.sigmoid(predictor), by_dispersion)

    def _with_gradients(self, value: Any, expected: Array, by_dispersion: list[Array]) -> tuple[Array, list[Array]]:
        """Σ n A(η) and its gradients, from each row's n A′(η). Where A is exp, the value is the sum of those."""
        by_table = [sums(expected) for sums in self._sums]
        units = [each for each, slope in zip(by_table, self._slopes, strict=True) if slope is None]
        by_level = jnp.sum(units[0] if units else expected)
        by_column = jnp.array([jnp.vdot(column, expected) for column in self._columns], expected.dtype)
        return by_level if value is None else value, [by_level, by_column, *by_table, *by_dispersion]


def _cost(tables: Sequence[Table], number: int) -> tuple[int, int]:
    """The main factor is that of the most tables, and then that with the least padding."""
    return -sum(np.array_equal(table.codes, tables[number].codes) for table in tables), tables[number].size
