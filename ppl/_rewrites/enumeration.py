"""The marginalisation of discrete parameters: sum them out by an `EliminationPlan`, and draw them given the rest.

A *unit* is a set of discrete elements that some term reads together, and its joint values are its *states*. A *scope*
says, by discrete site, which unit each term reads, or −1 for none. A *group* is the sites that are summed out in one
step. A site is *copied* if each copy of a weighted row has its own value of it, so that the weight applies to the sum
over its states, and not to each state's terms.

A *site* is one statement of a model, and its *terms* are the log densities of its events. A *table* holds a site's
terms at every state. The function `given` runs the model at values of the discrete sites. It returns a result that does
not read them, and by site the terms that do.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._graph import host, numpy_rules
from ppl._graph.graph import PLAIN_CALLS, trace
from ppl._graph.vectorising import vectorised
from ppl._language.elimination import EliminationPlan, Scope, by_pattern, flat, neighbours, units_of
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._rewrites.interfaces import Given, Marginalisation
from ppl._speedups.broadcasting import unbroadcast
from ppl._utils.arrays import PyTree, compact
from ppl._utils.errors import ModelError
from ppl.special import logsumexp
from ppl.special._elementary import times

_TOLERANCE = 1e-3  # between a table and the model's own terms. A judgement: it must pass float32's rounding


class Enumeration(Marginalisation):
    """Sums over every state of each unit."""

    def __init__(self, plan: EliminationPlan, sites: Mapping[str, Site]) -> None:
        self._plan = plan
        self._sites = sites
        self.readers = plan.scopes.keys()

    @classmethod
    def find(cls, layout: Layout, given: Collection[str]) -> "Enumeration | None":
        names = [name for name in layout.summed if name not in given]
        if not names:
            return None
        return cls(layout.plan if names == layout.summed else layout.reading.plan(names), layout.sites)

    def log_marginal(self, given: Given) -> tuple[PyTree, Array]:
        computed, tables = tabulate(self._plan, self._sites, given)
        return computed, StateSum(self._plan, self._sites, tables).total()

    def draw(self, given: Given, key: Array) -> dict[str, Array]:
        _, tables = tabulate(self._plan, self._sites, given)
        return StateSum(self._plan, self._sites, tables).draw(key)

    @functools.cached_property
    def _some_states(self) -> dict[str, np.ndarray]:
        generator = np.random.default_rng(0)
        return {name: generator.integers(each.states, size=each.units) for name, each in self._plan.variables.items()}

    def some_values(self) -> dict[str, np.ndarray]:
        """Values of the discrete sites for checking the tables, with each unit in a random state.

        A table is made with all of a site's units in the same state, so a check at such values could not show that a
        term was matched to the wrong unit.
        """
        return {
            name: np.broadcast_to(variable.value(self._some_states[name][variable.unit]), self._sites[name].shape)
            for name, variable in self._plan.variables.items()
        }

    def reference(self, given: Given, terms: Mapping[str, np.ndarray], apply: host.Apply) -> np.ndarray:
        """The log marginal, computed in NumPy by `apply`.

        It also checks the tables against `terms`, the model's own at `some_values`, and raises if they differ. The
        check is skipped for any `apply` but the exact one.
        """

        def picked(name: str, table: Array) -> Array:
            """A site's terms at `some_values`, from its table."""
            shape = terms[name].shape
            scope = self._plan.scopes[name]
            states = [self._some_states[site][np.maximum(units, 0)] for site, units in scope.items()]
            return table[(*states, *(numpy_rules.positions(size, axis, len(shape)) for axis, size in enumerate(shape)))]

        def both() -> tuple[Array, dict[str, Array]]:
            _, tables = tabulate(self._plan, self._sites, given)
            total = StateSum(self._plan, self._sites, tables).total()
            return total, {name: picked(name, table) for name, table in tables.items()}

        total, found = host.evaluate(trace(both), apply=apply)
        if apply is not host.apply:  # it adds rounding errors on purpose
            return total
        for name in found:
            if not np.allclose(found[name], terms[name], _TOLERANCE, _TOLERANCE, equal_nan=True):
                raise ModelError(
                    f"{self._sites[name].where} reads its discrete parameters in a way that summing them out would "
                    "get wrong; write that sum yourself, with Mixture or ppl.factor"
                )
        return total


class LogTable(NamedTuple):
    """Some terms of the log density, at every state of the discrete sites that they read: a factor of the sum."""

    table: Array  # by the state of each site in its scope, and then by term
    scope: Scope
    site: str = ""
    weights: np.ndarray | None = None  # still to be applied


def tabulate(plan: EliminationPlan, sites: Mapping[str, Site], given: Given) -> tuple[PyTree, dict[str, Array]]:
    """The first result of `given`, and by site a table of its terms at every state of the discrete sites it reads."""
    anywhere = {name: np.broadcast_to(each.low, sites[name].shape) for name, each in plan.variables.items()}
    graph = trace(given, anywhere, inline=PLAIN_CALLS)
    rest, terms = graph.outputs
    inputs = dict(zip(sorted(anywhere), graph.inputs, strict=True))
    # What reads no discrete site is worked out once. A broadcast is left for later, where it may not be needed.
    broadcasts = {equation.outputs[0] for equation in graph.equations if equation.name == "broadcast_in_dim"}
    live = graph.depending_on(graph.inputs) | broadcasts
    steady = sorted(set(range(len(graph.types))) - live - set(graph.literals))
    by_state = replace(graph, outputs=terms).cut(steady)
    once = graph.only((rest, {variable: variable for variable in by_state.inputs}), effects=True)
    rest, values = once(anywhere)

    def tables(names: tuple[str, ...]) -> dict[str, Array]:
        """The tables of the sites that read just these discrete ones."""
        wanted = {name: variable for name, variable in terms.items() if tuple(plan.scopes[name]) == names}
        part = replace(by_state, inputs=[*values, *inputs.values()]).only(wanted)

        def one(*states: Array) -> dict[str, Array]:
            """The terms at one state of each of those sites."""
            chosen = {name: plan.variables[name].value(state) for name, state in zip(names, states, strict=True)}
            discrete = [jnp.array(chosen.get(name, anywhere[name]), ndmin=len(sites[name].shape)) for name in inputs]
            found = part.run(functools.partial(unbroadcast, graph), [*values.values(), *discrete])
            return {name: jnp.broadcast_to(each, graph.types[terms[name]].shape) for name, each in found.items()}

        def every(*chosen: Array) -> dict[str, Array]:
            """The terms at each state of the sites that have none chosen yet."""
            if len(chosen) == len(names):
                return one(*chosen)
            states = jnp.arange(plan.variables[names[len(chosen)]].states)
            return vectorised(functools.partial(every, *chosen))(states)

        return every()

    scopes = dict.fromkeys(tuple(plan.scopes[name]) for name in terms)
    return rest, {name: table for names in scopes for name, table in tables(names).items()}


class StateSum:
    """The sum over all the states, of tables from `tabulate`."""

    def __init__(self, plan: EliminationPlan, sites: Mapping[str, Site], tables: Mapping[str, Array]) -> None:
        self._plan = plan
        self._sites = sites
        self.factors = [factor for name, table in tables.items() for factor in self._factors(name, table)]
        for name, variable in plan.variables.items():
            allowed = variable.allowed()
            if allowed is not None:
                self.factors.append(LogTable(jnp.where(allowed, 0, -jnp.inf), {name: np.arange(variable.units)}))

    def _factors(self, name: str, table: Array) -> list[LogTable]:
        """A site's table as factors, with the terms that read the same units summed.

        Weights are applied now, unless the terms read a copied site. Then the factors carry them, to apply after the
        sum.
        """
        weights = self._sites[name].weights
        if weights is not None:
            table = jnp.where(weights > 0, table, 0)
            if self._plan.scopes[name].keys().isdisjoint(self._plan.copied):
                table = weights * table
                weights = None
        scope = {site: compact(units) for site, units in self._plan.scopes[name].items()}  # which spares a scatter
        shapes = [np.shape(array) for array in (weights, *scope.values()) if array is not None]
        shape = np.broadcast_shapes(*shapes)
        table = table.sum([len(scope) + axis for axis, size in enumerate(shape) if size == 1])
        scope = flat({site: np.broadcast_to(units, shape) for site, units in scope.items()})
        table = table.reshape(*table.shape[: len(scope)], -1)
        return _split(LogTable(table, scope, name, None if weights is None else weights.ravel()))

    def _joined(self, group: Sequence[str], others: Collection[str], factors: Sequence[LogTable]) -> Array:
        """The sum of the factors, by the states of the group and the others, and then by the group's unit."""
        names = [*group, *others]
        count = self._plan.variables[group[0]].units
        total = jnp.zeros([*(self._plan.variables[name].states for name in names), count])
        for table, scope, *_ in factors:
            units = units_of(group, scope)
            if count == 1:
                table = table.sum(-1, keepdims=True)
            elif not np.array_equal(units, np.arange(count)):
                table = jnp.zeros((*table.shape[:-1], count)).at[..., units].add(table)
            total += _by_states_of(names, table, scope)
        return total

    @functools.cached_property
    def _eliminated(self) -> tuple[Array, list[tuple[tuple[str, ...], Scope, Array]]]:
        """Sum the groups out in the plan's order, and return the log marginal and the steps that `draw` retraces.

        Each step joins the factors that read a group into one table, and replaces them by its sum over the group's
        states. It is recorded as the group, the scope of the other sites that those factors read, and the joined table.
        """
        factors = self.factors
        steps = []
        for group in self._plan.order:
            involved = [each for each in factors if not each.scope.keys().isdisjoint(group)]
            factors = [each for each in factors if each.scope.keys().isdisjoint(group)]
            if group != self._plan.copied:
                involved = list(map(self._with_weights, involved))
            met = neighbours(group, [each.scope for each in involved], self._plan.variables[group[0]].units) or {}
            table = self._joined(group, met, involved)
            steps.append((group, met, table))
            summed = _over_states(table, group)
            if weighted := [each for each in involved if each.weights is not None]:
                # Each copy of a row has a value of its own, so the weight comes after the sum. It multiplies only the
                # `excess`: the log marginal of the weighted terms, given the unweighted ones.
                unweighted = [each for each in involved if each.weights is None]
                without = _over_states(self._joined(group, met, unweighted), group)
                without -= sum(self._flat_prior(name) for name in group if self._is_weighted_imputation(name))
                excess = jnp.where(without == -jnp.inf, 0, summed - without)
                summed = without + times(jnp.asarray(self._unit_weights(group, weighted)), excess)
            factors += _split(LogTable(summed, met))
        return sum((self._with_weights(each).table.sum() for each in factors), jnp.zeros(())), steps

    def _is_weighted_imputation(self, name: str) -> bool:
        """Whether a discrete site fills the gaps of an outcome that has weights."""
        owner = self._sites[name].imputes
        return owner is not None and self._sites[owner].weights is not None

    def _flat_prior(self, name: str) -> np.ndarray | float:
        """By unit, the log of the number of states, which is what an imputed site's flat prior sums to.

        That prior only stands in for the outcome's density, so the number belongs under the outcome's weight.
        """
        variable = self._plan.variables[name]
        allowed = variable.allowed()
        return np.log(variable.states if allowed is None else allowed.sum(0))

    def _with_weights(self, factor: LogTable) -> LogTable:
        """The factor with its weights applied. It raises if the factor has weights and still reads a copied site."""
        if factor.weights is None:
            return factor
        if not factor.scope.keys().isdisjoint(self._plan.copied):
            raise ModelError(
                f"{self._sites[factor.site].where}: its rows' own discrete values cannot be summed out apart, as "
                "weights need"
            )
        return LogTable(factor.weights * factor.table, factor.scope)

    def _unit_weights(self, group: Sequence[str], factors: Sequence[LogTable]) -> np.ndarray:
        """The weight of each unit, from the terms that read it. It raises if two factors' nonzero weights differ."""
        weights = np.zeros(self._plan.variables[group[0]].units)
        for factor in factors:
            units = units_of(group, factor.scope)
            by_term = np.asarray(factor.weights)
            if ((weights[units] != by_term) & (weights[units] * by_term > 0)).any():
                raise ModelError(
                    f"{self._sites[factor.site].where}: a row shares a discrete value with one of another weight; "
                    "give the outcomes of one row the same weight"
                )
            np.maximum.at(weights, units, by_term)
        return weights

    def total(self) -> Array:
        """The log marginal."""
        return self._eliminated[0]

    def draw(self, key: Array) -> dict[str, Array]:
        """An exact draw of the sites, made from the last that was summed out back to the first."""
        states: dict[str, Array] = {}
        variables = self._plan.variables
        for number, (group, met, table) in enumerate(reversed(self._eliminated[1])):
            sizes = table.shape[: len(group)]
            table = table.reshape(-1, *table.shape[len(group) :])
            if met:
                drawn = [states[name][np.maximum(units, 0)] for name, units in met.items()]
                table = table[:, *drawn, np.arange(table.shape[-1])]
            joint = random.categorical(random.fold_in(key, number), table, axis=0)
            states.update(zip(group, jnp.unravel_index(joint, sizes), strict=True))
        return {name: jnp.asarray(each.value(states[name][each.unit])) for name, each in variables.items()}

    def pointwise(self, name: str, terms: Array) -> Array:
        """The log density of each term of a likelihood, with the discrete values of its row summed out.

        That is the log marginal of the row's unit with this likelihood, less that without it. The plan must have one
        group, of the sites that have a value for each row. A term that reads no unit is taken from `terms`.
        """
        (group,) = self._plan.order
        scoped = [each for each in self.factors if each.scope]
        every = _over_states(self._joined(group, (), scoped), group)
        others = _over_states(self._joined(group, (), [each for each in scoped if each.site != name]), group)
        units = _unit_of_each_term(self._plan.scopes[name])
        return jnp.where(units < 0, terms, (every - others)[np.maximum(units, 0)])


def with_and_without(
    plan: EliminationPlan, sites: Mapping[str, Site], tables: Mapping[str, Array], name: str
) -> tuple[Array, Array, np.ndarray]:
    """The log joint of each term's unit with that term and without it, and whether the term reads any unit.

    Both are by state, and by term of the named likelihood. The plan has one group of sites, and nothing copied.
    A term of −∞, which rules a state out, cannot be subtracted again, so such terms are counted apart.
    """
    (group,) = plan.order
    scope = plan.scopes[name]
    weights = sites[name].weights
    units = np.broadcast_to(_unit_of_each_term(scope), tables[name].shape[len(scope) :])

    def by_term(parts: Mapping[str, Array]) -> tuple[Array, Array]:
        """By state and term, the sum of these tables over the term's unit, with that term and without it."""
        summed = StateSum(plan, sites, parts)
        every = summed._joined(group, (), [each for each in summed.factors if each.scope])[..., np.maximum(units, 0)]
        term = _by_states_of(group, parts[name], scope)
        rest = every - (term if weights is None else weights * term)
        shape = math.prod(every.shape[: len(group)]), *units.shape
        return every.reshape(shape), rest.reshape(shape)

    finite = by_term({each: jnp.where(table == -jnp.inf, 0, table) for each, table in tables.items()})
    impossible_counts = by_term({each: (table == -jnp.inf).astype(float) for each, table in tables.items()})
    every, rest = (
        jnp.where(count > 0, -jnp.inf, total) for total, count in zip(finite, impossible_counts, strict=True)
    )
    return every, rest, units >= 0


def _unit_of_each_term(scope: Scope) -> np.ndarray:
    """The unit that each term reads, or −1 for none, where all the sites in the scope are of one group."""
    return np.max(np.broadcast_arrays(*scope.values()), 0)


def _by_states_of(names: Sequence[str], table: Array, scope: Scope) -> Array:
    """The table with a leading axis for each of these sites, in their order, in place of those of its scope."""
    order = [list(scope).index(name) for name in names if name in scope]
    table = table.transpose(*order, *range(len(scope), table.ndim))
    return jnp.expand_dims(table, [place for place, name in enumerate(names) if name not in scope])


def _over_states(table: Array, group: Sequence[str]) -> Array:
    """The log of the sum over the states of a group, whose axes come first."""
    return logsumexp(table.reshape(math.prod(table.shape[: len(group)]), *table.shape[len(group) :]), 0)


def _split(factor: LogTable) -> list[LogTable]:
    """A factor split into factors whose terms each read every site in their scope."""

    def part(terms: Any, scope: Scope) -> LogTable:
        table = factor.table[tuple(slice(None) if name in scope else 0 for name in factor.scope)][..., terms]
        return LogTable(table, scope, factor.site, None if factor.weights is None else factor.weights[terms])

    return [part(*each) for each in by_pattern(factor.scope)]
