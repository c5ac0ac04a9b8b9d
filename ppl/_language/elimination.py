"""The plan of a sum over discrete parameters, and the order of its steps. `planning.py` makes one for a model.

A *site* is what one statement of a model makes, and a *term* is one entry of a site's log density.
The elements of a site that some term reads together form a *unit*, whose joint values are its *states*. All the units
of a site step through their states at once, so the cost is the states times the terms that read them. Sites are then
summed out one after another, each when none of its units meets more than one unit of any other (variable elimination).

A *scope* says, for some terms and by site, which unit each term reads, or −1 if it reads none.
A site is *row-level* if each row of the likelihood has a unit of its own. A row of weight w stands for w *copies*, and
a site is *copied* if each copy has a value of its own, so that the weight multiplies the log of the sum over states.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ppl._utils.arrays import Numeric

Scope: TypeAlias = dict[str, np.ndarray]
Group: TypeAlias = tuple[str, ...]  # sites that number their units alike, and are summed out together


class DiscreteVariable(NamedTuple):
    """A discrete site, split into units. A state is a number with one digit for each element of a unit.

    The four arrays broadcast to the site's shape.
    """

    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray
    rank: np.ndarray  # of an element within its unit, which is the place of its digit
    units: int

    @property
    def base(self) -> int:
        """The most values that any element has."""
        return int(np.max(self.high - self.low, initial=0)) + 1

    @property
    def states(self) -> int:
        """How many states the largest unit has. Beyond 64 digits it only matters that they are too many."""
        digits = int(self.rank.max(initial=0)) + 1
        return self.base ** min(digits, 64)

    def value(self, state: Numeric) -> Any:
        """The value of each element in a state, in an array that broadcasts to the site's shape."""
        digit = state // self.base**self.rank % self.base if self.rank.any() else state
        value = self.low + digit
        has_short_ranges = np.ptp(self.high - self.low) > 0
        return value.clip(max=self.high) if has_short_ranges else value

    def allowed(self) -> np.ndarray | None:
        """Flags by state and unit, for whether the unit has such a state; or None if every unit has every state."""
        places = np.arange(int(self.rank.max()) + 1)
        counts = np.ones((self.units, len(places)), int)  # of the values of each digit, by unit
        counts[self.unit, self.rank] = self.high - self.low + 1
        if (counts == self.base).all():
            return None
        digits = np.arange(self.states)[:, None, None] // self.base**places % self.base
        return (digits < counts).all(-1)


class EliminationPlan(NamedTuple):
    """How some discrete sites are summed out."""

    variables: dict[str, DiscreteVariable]
    scopes: dict[str, Scope]  # of the sites that read any, in arrays that broadcast to their terms
    order: list[Group]
    row_level: Group  # the sites that have a value for each row of the likelihood
    copied: Group  # those of which each copy of a weighted row has a value of its own
    largest: int  # the cells of the largest table


def joint_states(variables: Mapping[str, DiscreteVariable], names: Iterable[str]) -> int:
    """How many joint states one unit of each of these sites has."""
    return math.prod(variables[name].states for name in names)


def elimination_steps(
    groups: list[Group], variables: Mapping[str, DiscreteVariable], by_reader: Mapping[str, Scope], first: Group
) -> dict[Group, Scope] | None:
    """The groups in the order in which to sum them out, each with its `neighbours` then; or None if there is none.

    After any group that must be `first`, each step takes the one whose table is the smallest.
    """
    scopes = [part for scope in by_reader.values() for _, part in by_pattern(flat(scope))]
    steps: dict[Group, Scope] = {}
    while len(steps) < len(groups):
        candidates = [first] if first and not steps else [group for group in groups if group not in steps]
        options = []
        for group in candidates:
            units = variables[group[0]].units
            met = neighbours(group, scopes, units)
            if met is not None:
                options.append((units * joint_states(variables, [*group, *met]), group, met))
        if not options:
            return None
        _, group, met = min(options, key=lambda option: option[0])
        steps[group] = met
        # The terms that read the group give way to one for each of its units, which reads the neighbours.
        scopes = [scope for scope in scopes if scope.keys().isdisjoint(group)]
        scopes += [part for _, part in by_pattern(met)]
    return steps


def flat(scope: Scope) -> Scope:
    """A scope with its terms in one vector."""
    return {name: units.ravel() for name, units in zip(scope, np.broadcast_arrays(*scope.values()), strict=True)}


def by_pattern(scope: Scope) -> list[tuple[slice | np.ndarray, Scope]]:
    """The terms of a flat scope, grouped by which sites they read at all: their places, and their scope."""
    if all((units >= 0).all() for units in scope.values()):
        return [(slice(None), scope)]
    patterns = sum((units >= 0).astype(int) << bit for bit, units in enumerate(scope.values()))
    parts: list[tuple[slice | np.ndarray, Scope]] = []
    for pattern in np.unique(patterns):
        terms = np.flatnonzero(patterns == pattern)
        parts.append((terms, {name: units[terms] for name, units in scope.items() if units[terms[0]] >= 0}))
    return parts


def units_of(group: Collection[str], scope: Scope) -> Any:
    """The unit of a group that each term reads, or None if the scope has none of the group's sites."""
    return next((scope[name] for name in group if name in scope), None)


def neighbours(group: Collection[str], scopes: Sequence[Scope], count: int) -> Scope | None:
    """For each site outside a group, which of its units each of the group's `count` units meets, or −1 for none.

    Two units meet if some term reads both. The result is None if a unit of the group meets several of one site.
    """
    meetings = []
    for scope in scopes:
        own = units_of(group, scope)
        if own is not None:
            meetings += [(name, own, theirs) for name, theirs in scope.items() if name not in group]
    met: Scope = {}
    for name, own, theirs in meetings:
        met.setdefault(name, np.full(count, -1))[own] = theirs
    return met if all((met[name][own] == theirs).all() for name, own, theirs in meetings) else None
