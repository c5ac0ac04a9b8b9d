"""The log joint of each unit and its gradient, compiled for a batch of draws, with discrete values summed out."""

from __future__ import annotations  # SciPy loads its parts on first use

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, random

from ppl._conditional.units import Units
from ppl._conditional.unknowns import Substitute
from ppl._fit.replaying import Arrays, draw_key, sites_of
from ppl._graph.cache import staged
from ppl._graph.epochs import library_code
from ppl._graph.vectorising import vectorised
from ppl._language.interpreter import Site
from ppl._language.replay import is_partial
from ppl._utils.errors import ModelError
from ppl.distributions._family import constrained
from ppl.distributions._vector_supports import entry_support

_BATCH_NUMBERS = 2**18  # what the largest array of a batch may hold
_MIN_BATCH, _MAX_BATCH = 8, 1000


def log_sum(terms: np.ndarray, axis: int = 0) -> np.ndarray:
    """`logsumexp`, several times as quick as SciPy's."""
    if terms.shape[axis] == 1:
        return terms.squeeze(axis)
    top = np.nan_to_num(terms.max(axis, keepdims=True), neginf=0)
    return np.log(np.exp(terms - top).sum(axis)) + top.squeeze(axis)


def _padded(count: int) -> int:
    """Problems of about one size share their programs."""
    return 1 << max(count - 1, 0).bit_length()


def _added_by_group(totals: Array, terms: Array, groups: np.ndarray) -> Array:
    """An axis along which the group never changes is summed first, which is quicker than a scatter."""
    for axis in reversed(range(1, groups.ndim)):
        if ((groups == (common := groups.max(axis, keepdims=True))) | (groups < 0)).all():
            terms, groups = terms.sum(axis, keepdims=True), common
    return totals.at[np.maximum(groups, 0)].add(terms)


class Programs:
    """The compiled functions for the units of some evidence.

    `scored` names a site whose terms are wanted one by one.
    """

    def __init__(self, units: Units, count: int, seed: Any, scored: str | None = None) -> None:
        units.require_small()
        self.units, self.count, self._seed, self._scored = units, count, seed, scored
        self.values = units.unknowns.matched.values  # other draws may take their place
        self.matched, self._needed = units.unknowns.matched, units.unknowns.by_site(units.needed)
        self._sizes = [_padded(size) for size in (units.is_real.size, len(units.low), len(units.states))]
        tables = units.count * units.dimension**2, int(units.states.max()) * len(units.states)
        largest = max(self.matched.layout.graph.largest(), *tables)
        self.batch = int(np.clip(min(_BATCH_NUMBERS // largest, max(count, 32)), _MIN_BATCH, _MAX_BATCH))

    def _run(self, draw: Any, fill: Callable[[Site, Array], Array]) -> dict[str, Site]:
        values, number = draw
        handler = Substitute(self.matched, values, draw_key(self._seed, number), self.units.unknowns.flags, fill)
        return sites_of(self.matched.model, self.matched.layout, handler)

    def _evaluate(self, unconstrained: Array, discrete: Array, draw: Any) -> tuple[Array, Any]:
        """The log joint by group; and the wanted rows' terms, or else the unknown sites' values."""
        units, unknowns = self.units, self.units.unknowns
        log_jacobians, ranks = {}, np.append(np.maximum(np.cumsum(units.is_discrete) - 1, 0), 0)

        def fill(site: Site, known: Array) -> Array:
            needed, support = self._needed[site.name], site.distribution.support
            missing_mask = unknowns.flags[site.name] & ~needed
            site.missing_mask = missing_mask if is_partial(missing_mask, site) else None
            if not needed.any():
                return known
            if support.is_discrete:
                return jnp.where(needed, discrete[ranks[unknowns.entries[site.name]]], known)
            u = unconstrained[np.maximum(units.places[site.name], 0)]
            is_continued = is_partial(needed, site) and entry_support(support) is None
            u = jnp.where(units.places[site.name] >= 0, u, support.unconstrain(known) if is_continued else 0)
            point, terms = constrained(support, u)
            terms = jnp.where(needed, terms, 0) if terms.shape == site.shape else terms
            log_jacobians[site.name] = terms.sum(range(site.batch_ndim, terms.ndim))
            return jnp.where(needed, point.x, known)

        sites, totals = self._run(draw, fill), jnp.zeros(self._sizes[2])
        for name, numbers in unknowns.terms.items():
            if (weights := units.weights[numbers]).any():
                terms = jnp.where(weights > 0, weights * sites[name].terms() + log_jacobians.get(name, 0), 0)
                totals = _added_by_group(totals, terms, np.asarray(units.group_of_term[numbers]))
        if self._scored is not None:
            return totals, sites[self._scored].terms()
        return totals, {name: sites[name].value for name, needed in self._needed.items() if needed.any()}

    def _gradient(self, unconstrained: Array, discrete: Array, draw: Any, shares: Array) -> Array:
        return jax.vjp(lambda unconstrained: self._evaluate(unconstrained, discrete, draw)[0], unconstrained)[1](
            shares
        )[0]

    def _prior_draw(self, draw: Any) -> Array:
        """A draw of the prior, in unconstrained coordinates. Where a prior has no sampler, any spread will do."""
        flat = jnp.zeros(self._sizes[0] + 1)  # the last takes the entries that have no place

        def fill(site: Site, known: Array) -> Array:
            nonlocal flat
            dist, flags = site.distribution, self.units.unknowns.flags[site.name]
            if not self._needed[site.name].any():
                return known
            if not dist._is_normalised:
                raise ModelError(f"{site.where}: {dist!r} is improper, so a new entry has no distribution")
            key = random.fold_in(draw_key(self._seed, draw[1]), list(self._needed).index(site.name))
            try:
                value = dist._draw_missing(key, known, flags)
            except ModelError:
                u = random.normal(key, dist.support.unconstrained_shape(site.shape))
                value = jnp.where(flags, dist.support.constrain(2 * u)[0].x, known)
            if site.name in self.units.places:
                flat = flat.at[self.units.places[site.name]].set(dist.support.unconstrain(value))
            return value

        self._run(draw, fill)
        return flat

    def draws(self, rows: np.ndarray) -> Any:
        """The draws of the fit, padded to a batch, with their numbers."""
        rows = np.resize(rows, self.batch).astype(np.uint32)
        return jax.device_put(({name: each[rows] for name, each in self.values.items()}, rows))

    def _compiled(self, function: Callable[..., Any], *sizes: int | None) -> Callable[..., Any]:
        """A compiled method, whose array arguments are padded as they are passed. None stands for the draws."""
        examples = [self.draws(np.arange(1)) if size is None else np.zeros((self.batch, size)) for size in sizes]
        program = staged(vectorised(function), *examples, runs_once=function == self._prior_draw)

        def padded(array: np.ndarray, size: int) -> np.ndarray:
            whole = np.zeros((self.batch, size))
            whole[: len(array), : array.shape[1]] = array
            return whole

        def call(*arguments: Any) -> Any:
            pairs = zip(arguments, sizes, strict=True)
            with library_code():
                return program(*(each if size is None else padded(each, size) for each, size in pairs))

        return call

    @cached_property
    def evaluate(self) -> Callable[..., Any]:
        return self._compiled(self._evaluate, *self._sizes[:2], None)

    @cached_property
    def gradient(self) -> Callable[..., Any]:
        return self._compiled(self._gradient, *self._sizes[:2], None, self._sizes[2])

    def prior_draws(self, row: int) -> np.ndarray:
        """A batch of them, given one draw of the fit."""
        values = self.draws(np.array([row]))[0]
        flat = self._compiled(self._prior_draw, None)((values, np.arange(self.batch, dtype=np.uint32)))
        return np.asarray(flat)[:, : self.units.is_real.size].reshape(self.batch, *self.units.is_real.shape)


class UnitDensity:
    """The joint density at some draws of the fit.

    A position is by draw, unit and coordinate, and a log density by draw and unit.
    """

    def __init__(self, programs: Programs, rows: np.ndarray) -> None:
        self.programs, self.units, self.size = programs, programs.units, len(rows)
        self._draws, states = programs.draws(rows), self.units.states
        self._is_allowed = np.arange(states.max())[:, None, None] < states
        self._to_units = scipy.sparse.csr_array(
            (np.ones(len(states)), (self.units.unit_of_group, np.arange(len(states))))
        )

    def in_states(self, states: np.ndarray) -> UnitDensity:
        """With every group held in one state for each draw."""
        held = copy.copy(self)
        held._is_allowed = np.arange(len(self._is_allowed))[:, None, None] == states[:, None] % self.units.states
        return held

    def _arguments(self, position: np.ndarray, states: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        discrete = self.units.discrete_values(np.broadcast_to(states, (self.size, len(self.units.states))))
        return position.reshape(self.size, self.units.is_real.size), discrete, self._draws

    def _totals(self, padded: Array, state: int) -> np.ndarray:
        totals = np.asarray(padded)[: self.size, : len(self.units.states)]
        return np.where(self._is_allowed[state] & (totals < np.inf), totals, -np.inf)

    def tables(self, position: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        """The log joint by state, draw and group; and by state, the second result of the program."""
        found = [self.programs.evaluate(*self._arguments(position, state)) for state in range(len(self._is_allowed))]
        return np.stack([self._totals(each[0], state) for state, each in enumerate(found)]), [each[1] for each in found]

    def by_unit(self, by_group: np.ndarray) -> np.ndarray:
        return (self._to_units @ by_group.T).T if len(self.units.low) else by_group

    def __call__(self, position: np.ndarray) -> np.ndarray:
        states = range(len(self._is_allowed))
        tables = [self._totals(self.programs.evaluate(*self._arguments(position, s))[0], s) for s in states]
        return self.by_unit(log_sum(np.stack(tables)))

    def gradient(self, position: np.ndarray) -> np.ndarray:
        """The gradient of a sum over states is the mean of the states' gradients, under their conditional."""
        shares = np.ones((1, self.size, len(self.units.states)))
        if len(self._is_allowed) > 1:
            table = self.tables(position)[0]
            shares = np.nan_to_num(np.exp(table - log_sum(table)))
        gradient = np.zeros(position.shape)
        for state, share in enumerate(shares):
            gradients = self.programs.gradient(*self._arguments(position, state), share)
            gradients = np.asarray(gradients)[: self.size, : self.units.is_real.size].reshape(position.shape)
            gradient += gradients if len(shares) == 1 else np.where(np.isnan(gradients), 0, gradients)
        return gradient

    def values(self, position: np.ndarray, generator: np.random.Generator) -> Arrays:
        """The values of the unknown sites, with the discrete entries drawn given the position."""
        states: Any = 0
        if len(self._is_allowed) > 1:
            table = self.tables(position)[0]
            states = (table + generator.gumbel(size=table.shape)).argmax(0)
        found: Mapping[str, Array] = self.programs.evaluate(*self._arguments(position, states))[1]
        return {name: np.asarray(each)[: self.size] for name, each in found.items()}
