"""The log joint of each unit and its gradient, compiled for a batch of draws, with discrete values summed out.

An *entry* is one unknown number that the fit lacks, and a *term* the log density of one event. A *unit* is a set of
entries that is independent of the others, and an entry is *needed* if it is in one. A *group* is a set of a unit's
discrete entries that are summed out together, and a *state* one of their joint values. A *position* has the units'
unconstrained coordinates.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._conditional.units import Units
from ppl._conditional.unknowns import Fill, Substitute, sparse_flags
from ppl._fit.replaying import Arrays, draw_key, padded_draws, sites_of
from ppl._graph.cache import staged
from ppl._graph.epochs import library_code
from ppl._graph.vectorising import vectorised
from ppl._language.interpreter import Site
from ppl._language.replay import is_partial
from ppl._utils.arrays import PyTree
from ppl._utils.errors import ModelError
from ppl.distributions._family import constrained
from ppl.distributions._vector_supports import entry_support

_BATCH_NUMBERS = 2**18  # what the largest array of a batch may hold: 2 MB, since each core works on one many times
_MIN_BATCH = 8  # the search for modes runs its starts as one batch, and needs some
_FULL_BATCH = 32  # the most starts that the search uses; a batch may be this large even if the fit has fewer draws
_MAX_BATCH = 1000  # so that a fit of the default size still has a batch for each of four cores

FitDraw: TypeAlias = tuple[dict[str, Array], Array]  # the values of one draw of the fit, and its number


def log_sum(terms: np.ndarray) -> np.ndarray:
    """`logsumexp` along the first axis, several times as quick as SciPy's."""
    if len(terms) == 1:
        return terms[0]
    top = np.nan_to_num(terms.max(0), neginf=0)
    return np.log(np.exp(terms - top).sum(0)) + top


def _power_of_two(count: int) -> int:
    """The least power of 2 that is at least this. Padded to it, problems of about one size share their programs."""
    return 1 << max(count - 1, 0).bit_length()


def _added_by_group(totals: Array, terms: Array, groups: np.ndarray) -> Array:
    """The totals with each term added to that of its group. A term of the group −1 must be 0."""
    for axis in reversed(range(1, groups.ndim)):
        common = groups.max(axis, keepdims=True)
        if ((groups == common) | (groups < 0)).all():  # a plain sum is quicker than a scatter
            terms = terms.sum(axis, keepdims=True)
            groups = common
    return totals.at[np.maximum(groups, 0)].add(terms)


class Programs:
    """The compiled functions of some units, for a fit of `count` draws. Each takes a batch of those.

    Their arguments are the draws of the fit, the flattened position, and the values of the discrete entries.
    `scored` names a site whose terms are wanted one by one.
    """

    def __init__(self, units: Units, count: int, seed: Sequence[int], scored: str | None = None) -> None:
        if problem := units.size_problem():
            raise units.refusal(problem)
        self.units = units
        self.count = count
        self.seed = seed
        self._scored = scored
        self._unknowns = units.unknowns
        self._matched = units.unknowns.matched
        self._needed = units.unknowns.by_site(units.needed)
        self._position_size = _power_of_two(units.is_real.size)
        self._discrete_size = _power_of_two(int(units.is_discrete.sum()))
        self._group_size = _power_of_two(len(units.states))

        curvatures = units.count * units.dimension**2
        state_table = int(units.states.max()) * len(units.states)
        largest = max(self._matched.layout.graph.largest(), curvatures, state_table)
        batch = min(_BATCH_NUMBERS // largest, max(count, _FULL_BATCH))
        self.batch = int(np.clip(batch, _MIN_BATCH, _MAX_BATCH))

    def draws(self, numbers: np.ndarray) -> FitDraw:
        """These draws of the fit with their numbers, padded to a batch and put on the device."""
        return jax.device_put(padded_draws(self._matched.values, numbers, self.batch))

    @cached_property
    def evaluate(self) -> Callable[..., PyTree]:
        """`_evaluate`, compiled."""
        return self._compiled(self._evaluate, self._position_size, self._discrete_size)

    @cached_property
    def gradient(self) -> Callable[..., PyTree]:
        """`_gradient`, compiled."""
        return self._compiled(self._gradient, self._position_size, self._discrete_size, self._group_size)

    def prior_draws(self, number: int) -> np.ndarray:
        """A batch of positions drawn from the prior, given one draw of the fit."""
        values, _ = self.draws(np.array([number]))
        program = self._compiled(self._prior_draw, runs_once=True)
        flat = np.asarray(program((values, np.arange(self.batch, dtype=np.uint32))))
        return flat[:, : self.units.is_real.size].reshape(self.batch, *self.units.is_real.shape)

    def _compiled(self, method: Callable[..., PyTree], *sizes: int, runs_once: bool = False) -> Callable[..., PyTree]:
        """A method of a draw and of vectors of these sizes, compiled for a batch. Shorter arrays are padded."""
        examples = [np.zeros((self.batch, size)) for size in sizes]
        program = staged(vectorised(method), self.draws(np.arange(1)), *examples, runs_once=runs_once)

        def padded(array: np.ndarray, size: int) -> np.ndarray:
            whole = np.zeros((self.batch, size))
            whole[: len(array), : array.shape[1]] = array
            return whole

        def call(draws: FitDraw, *arrays: np.ndarray) -> PyTree:
            with library_code():
                return program(draws, *map(padded, arrays, sizes))

        return call

    def _sites(self, draw: FitDraw, fill: Fill) -> dict[str, Site]:
        """Run the body at a draw of the fit, with `fill` giving the values of the unknown sites."""
        values, number = draw
        handler = Substitute(self._matched, values, draw_key(self.seed, number), self._unknowns.flags, fill)
        return sites_of(self._matched.model, self._matched.layout, handler)

    def _evaluate(self, draw: FitDraw, position: Array, discrete: Array) -> tuple[Array, PyTree]:
        """The log joint by group; and the terms of the scored site, or if there is none the unknown sites' values."""
        units = self.units
        # By entry, its place among the discrete ones. Known entries are numbered −1, and pick the appended 0.
        discrete_so_far = np.cumsum(units.is_discrete)
        discrete_places = np.maximum(discrete_so_far - 1, 0)
        discrete_places = np.append(discrete_places, 0)
        log_jacobians = {}

        def fill(site: Site, known: Array) -> Array:
            needed = self._needed[site.name]
            is_left_out = self._unknowns.flags[site.name] & ~needed
            site.missing_mask = is_left_out if is_partial(is_left_out, site) else None
            if not needed.any():
                return known
            if site.distribution.support.is_discrete:
                value = discrete[discrete_places[self._unknowns.entries[site.name]]]
            else:
                value, log_jacobians[site.name] = self._constrained(site, position, known)
            return jnp.where(needed, value, known)

        sites = self._sites(draw, fill)
        totals = jnp.zeros(self._group_size)
        for name, numbers in self._unknowns.terms.items():
            weights = units.weights[numbers]
            if weights.any():
                terms = jnp.where(weights > 0, weights * sites[name].terms() + log_jacobians.get(name, 0), 0)
                totals = _added_by_group(totals, terms, np.asarray(units.group_of_term[numbers]))
        if self._scored is not None:
            return totals, sites[self._scored].terms()
        return totals, {name: sites[name].value for name, needed in self._needed.items() if needed.any()}

    def _constrained(self, site: Site, position: Array, known: Array) -> tuple[Array, Array]:
        """A continuous site's value at a position, and the log Jacobian of its needed entries by event."""
        support = site.distribution.support
        needed = self._needed[site.name]
        places = self.units.places[site.name]
        # Where each entry builds on the last, as in a walk of positive steps, the known ones keep their coordinates.
        builds_on_known = is_partial(needed, site) and entry_support(support) is None
        others = support.unconstrain(known) if builds_on_known else 0
        point, log_jacobian = constrained(support, jnp.where(places >= 0, position[np.maximum(places, 0)], others))
        if log_jacobian.shape == site.shape:
            log_jacobian = jnp.where(needed, log_jacobian, 0)
        return point.x, log_jacobian.sum(range(site.batch_ndim, log_jacobian.ndim))

    def _gradient(self, draw: FitDraw, position: Array, discrete: Array, shares: Array) -> Array:
        """The gradient in the position of the groups' log joints, summed with these shares."""
        _, pull_back = jax.vjp(lambda position: self._evaluate(draw, position, discrete)[0], position)
        return pull_back(shares)[0]

    def _prior_draw(self, draw: FitDraw) -> Array:
        """A flattened position that is drawn from the prior."""
        position = jnp.zeros(self._position_size + 1)  # the last takes the coordinates whose place is −1
        key = draw_key(self.seed, draw[1])

        def fill(site: Site, known: Array) -> Array:
            nonlocal position
            if not self._needed[site.name].any():
                return known
            own_key = random.fold_in(key, list(self._needed).index(site.name))
            value = _from_prior(site, known, self._unknowns.flags[site.name], own_key)
            if site.name in self.units.places:
                position = position.at[self.units.places[site.name]].set(site.distribution.support.unconstrain(value))
            return value

        self._sites(draw, fill)
        return position


def _from_prior(site: Site, known: Array, flags: np.ndarray, key: Array) -> Array:
    """A site's value with its flagged entries drawn from its prior. An improper prior is refused.

    The draws only start a search, so a distribution that has no sampler gets wide normal noise, mapped onto its
    support.
    """
    dist = site.distribution
    if not dist._is_normalised:
        raise ModelError(f"{site.where}: {dist!r} is improper, so a new entry has no distribution")
    try:
        return dist._draw_missing(key, known, flags)
    except ModelError:
        point, _ = dist.support.constrain(2 * random.normal(key, dist.support.unconstrained_shape(site.shape)))
        return jnp.where(flags, point.x, known)


class UnitDensity:
    """The joint density of the units at `size` draws of the fit, with their discrete entries summed out.

    A position is by draw, unit and coordinate. A log density is by draw and unit.
    """

    def __init__(self, programs: Programs, numbers: np.ndarray) -> None:
        self.programs = programs
        self.units = programs.units
        self.size = len(numbers)
        self._draws = programs.draws(numbers)
        states = self.units.states
        self._groups = len(states)
        self._is_allowed = np.arange(states.max())[:, None, None] < states  # by state, draw and group
        shape = self.units.count, self._groups
        self._to_units = sparse_flags(self.units.unit_of_group, np.arange(self._groups), shape)

    def __call__(self, position: np.ndarray) -> np.ndarray:
        table, _ = self.tables(position)
        return self.by_unit(log_sum(table))

    def in_states(self, states: np.ndarray) -> "UnitDensity":
        """A copy in which the groups are not summed out, but held at draw i in `states[i]`, modulo their counts."""
        held = copy.copy(self)
        held._is_allowed = np.arange(len(self._is_allowed))[:, None, None] == states[:, None] % self.units.states
        return held

    def _arguments(self, position: np.ndarray, states: np.ndarray | int) -> tuple[FitDraw, np.ndarray, np.ndarray]:
        """What the programs take, for states by draw and group."""
        discrete = self.units.discrete_values(np.broadcast_to(states, (self.size, self._groups)))
        return self._draws, position.reshape(self.size, self.units.is_real.size), discrete

    def tables(self, position: np.ndarray) -> tuple[np.ndarray, list[Array]]:
        """The log joint by state, draw and group; and by state, the terms of any site that is scored."""
        results = (self.programs.evaluate(*self._arguments(position, state)) for state in range(len(self._is_allowed)))
        totals = []
        scored = []
        for padded, terms in results:
            totals.append(np.asarray(padded)[: self.size, : self._groups])
            if isinstance(terms, Array):
                scored.append(terms)
        table = np.stack(totals)
        return np.where(self._is_allowed & (table < np.inf), table, -np.inf), scored

    def by_unit(self, by_group: np.ndarray) -> np.ndarray:
        """Log densities by draw and group, summed within each unit."""
        return by_group if self._groups == self.units.count else (self._to_units @ by_group.T).T

    def gradient(self, position: np.ndarray) -> np.ndarray:
        """The gradient. That of a sum over states is the mean of the states' gradients, under their conditional."""
        if len(self._is_allowed) == 1:
            return self._gradient_in(0, position, np.ones((self.size, self._groups)))
        table, _ = self.tables(position)
        log_shares = table - log_sum(table)
        shares = np.nan_to_num(np.exp(log_shares))
        gradient = np.zeros(position.shape)
        for state, share in enumerate(shares):
            own = self._gradient_in(state, position, share)
            gradient += np.where(np.isnan(own), 0, own)  # an impossible state has no share
        return gradient

    def _gradient_in(self, state: int, position: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The gradient with every group in this state, each weighted by its share."""
        padded = self.programs.gradient(*self._arguments(position, state), shares)
        return np.asarray(padded, float)[: self.size, : self.units.is_real.size].reshape(position.shape)

    def values(self, position: np.ndarray, generator: np.random.Generator) -> Arrays:
        """The values of the unknown sites, with the discrete entries drawn given the position."""
        states: np.ndarray | int = 0
        if len(self._is_allowed) > 1:
            table, _ = self.tables(position)
            states = (table + generator.gumbel(size=table.shape)).argmax(0)
        _, values = self.programs.evaluate(*self._arguments(position, states))
        return {name: np.asarray(padded)[: self.size] for name, padded in values.items()}
