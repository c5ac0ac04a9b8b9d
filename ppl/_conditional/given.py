"""Which outcomes a prediction holds, and the draws of the unknowns given those.

To *hold* an outcome is to keep its observed value and condition on it, in place of drawing it afresh. An *event* is one
draw of an outcome's distribution, usually a row, and a *term* is its log density. An *entry* is one number of a site.
The *unknowns* are the entries that the fit has no draws of, such as a new group's effect.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from ppl._conditional.drawing import conditional_draws
from ppl._conditional.evidence import evidence_weights, present_events
from ppl._conditional.units import Components, Units, linked
from ppl._conditional.unknowns import Unknowns
from ppl._fit.replaying import Arrays
from ppl._language.interpreter import Site, along_first
from ppl._language.replay import Flags
from ppl._matching.matching import Matched
from ppl._utils.errors import ModelError, some

Given: TypeAlias = str | Sequence[str] | None  # the outcomes that a user holds; None leaves it to the missing values
Events: TypeAlias = dict[str, np.ndarray]  # by likelihood, flags for the terms that are held


class Conditioned(NamedTuple):
    """What a simulation starts from."""

    values: Arrays  # by draw: the fit's, and those that were inferred
    unseen: Flags  # the entries of parameters that are still to be drawn
    held: Flags  # the entries of outcomes and of `draw` sites that are not to be drawn
    error: float = 0  # of the inferred values, in total variation


class Conditioning:
    """Chooses the evidence for one prediction, at a fit of `count` draws, and infers the unknowns from it.

    A *unit* is a set of outcomes that tell of each other, such as a new person's answers. A predictor with
    `impute=True` is always held.
    """

    def __init__(self, matched: Matched, count: int) -> None:
        layout = matched.layout
        self._matched = matched
        self._count = count
        self._outcomes = {name: site for name, site in layout.likelihoods.items() if site.completed is None}
        self._predictors = [name for name in layout.likelihoods if name not in self._outcomes]
        self._present = {name: _present(site) for name, site in layout.likelihoods.items()}
        self._missing = {name: site.absent | (site.value is None) for name, site in self._outcomes.items()}
        self._drawn = {name: np.ones(site.shape, bool) for name, site in layout.of_kind("draw").items()}
        # Whether one outcome could tell of another, through an unknown or by reading its value.
        self._may_be_linked = bool(matched.unseen)
        if layout.is_traceable and (self._drawn or len(self._outcomes) > 1):
            self._may_be_linked = True

    @cached_property
    def _unknowns(self) -> Unknowns:
        """The unknowns, with every entry of the outcomes counted too, to show where one outcome reads another."""
        observed = (site for site in self._outcomes.values() if site.kind == "observe" and site.value is not ...)
        entries = {site.name: np.ones(site.shape, bool) for site in observed}
        return Unknowns(self._matched, {**self._matched.unseen, **self._drawn, **entries})

    @cached_property
    def _units(self) -> Components:
        """The units that there would be if every outcome were held."""
        unknowns = self._unknowns
        likelihood = unknowns.by_term(dict.fromkeys(self._present, 1)) > 0
        return linked(unknowns, likelihood, unknowns.ancestors(likelihood) | unknowns.entries_of(self._outcomes))

    def named(self, given: Given) -> Events:
        """The present events of the outcomes that `given` names, and of the imputed predictors.

        A name that is not an outcome with values is refused.
        """
        if given is None:
            given = []
        names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        with_values = [name for name, flags in self._present.items() if flags.any()]
        if wrong := [name for name in names if name not in with_values]:
            raise ModelError(
                f"given names {some(map(repr, wrong))}, but the outcomes that have values are "
                f"{some(map(repr, with_values)) or 'none'}"
            )
        return {name: self._present[name] for name in [*names, *self._predictors]}

    def events(self, given: Given, may_ask: bool) -> Events:
        """The events to hold: the `named` ones, and those that are evidence about what is missing.

        With `given`, that evidence is only the events that are seen in part, and an empty `given` adds none. Without
        `given`, it is all that is present in each unit that has a missing value. With `may_ask`, a call in which the
        choice is ambiguous is refused, and the user is asked to pass `given=`.
        """
        named = self.named(given)
        holds_nothing = given is not None and not len(given)
        if holds_nothing or not any(self._present[name].any() for name in self._outcomes):
            return named
        if given is not None or (len(self._outcomes) == 1 and not self._may_be_linked):
            return self._partly_seen_events() | named
        if not any(flags.any() for flags in self._missing.values()):
            if may_ask and len(self._outcomes) > 1 and self._may_be_linked:
                self._refuse_if_linked()
            return named
        if not self._may_be_linked:  # the body cannot be traced, so all of it is taken for one unit
            return self._present
        return self._events_of_incomplete_units(may_ask) | named

    def _partly_seen_events(self) -> Events:
        """The events that have both gaps and values, as has a series that goes on from its own past."""
        return {name: self._present[name] & site.absent.any(site.event_axes) for name, site in self._outcomes.items()}

    def _events_of_incomplete_units(self, may_ask: bool) -> Events:
        """The present events of each unit that has a missing value."""
        unknowns = self._unknowns
        missing = unknowns.by_entry({name: flags for name, flags in self._missing.items() if name in unknowns.flags})
        is_incomplete = np.isin(self._units.of_term, self._units.of_entry[missing])
        if may_ask and not self._matched.is_fitted:
            self._refuse_if_mixed(is_incomplete)
        return {name: self._present[name] & is_incomplete[unknowns.terms[name]] for name in self._outcomes}

    def _refuse_if_mixed(self, is_incomplete: np.ndarray) -> None:
        """Refuse units that are seen in part beside complete ones, since only the first would learn from outcomes."""
        unit_of_term = self._units.of_term
        is_present = self._unknowns.by_term({name: self._present[name] for name in self._outcomes}) > 0
        unit_size = np.bincount(unit_of_term + 1)[unit_of_term + 1]
        # A term that is a unit by itself has nothing to learn.
        could_teach = is_present & (unit_of_term >= 0) & (unit_size > 1)
        if (could_teach & is_incomplete).any() and (could_teach & ~is_incomplete).any():
            names = [name for name in self._outcomes if could_teach[self._unknowns.terms[name]].any()]
            raise ModelError(
                f"some new units have every value of {some(self._outcomes[name].where for name in names)} and others "
                f"only some, so only those would learn from their outcomes; pass given={names!r} for every unit to "
                "learn from its own, or given=() to draw them all afresh, as for an effect in the population"
            )

    def _refuse_if_linked(self) -> None:
        """Refuse complete outcomes that share a unit, since either could be meant to tell of the other."""
        units = {name: np.unique(self._units.of_term[self._unknowns.terms[name]]) for name in self._outcomes}
        labels, counts = np.unique(np.concatenate(list(units.values())), return_counts=True)
        shared = labels[(counts > 1) & (labels >= 0)]
        if names := [name for name, own in units.items() if np.isin(own, shared).any()]:
            raise ModelError(
                f"{some(self._outcomes[name].where for name in names)} tell of each other, and no value is missing; "
                f'name those to hold, as in given="{names[0]}", or pass given=() to draw them all afresh'
            )

    def known(self, events: Flags, seed: Sequence[int]) -> Conditioned:
        """The fit's draws, together with the unknowns that these events depend on, drawn given the events."""
        matched = self._matched
        events = {name: flags for name, flags in events.items() if flags.any()}
        held = {}
        for name, site in self._outcomes.items():
            if name in events and site.kind == "observe":
                held[name] = along_first(events[name], len(site.shape)) & ~site.absent
        nothing_inferred = Conditioned(matched.values, matched.unseen, held)
        if not events or not self._may_be_linked:
            return nothing_inferred
        unknowns = self._unknowns.only(~self._unknowns.by_entry(held))
        weights = evidence_weights(unknowns, events)
        units = Units(unknowns, weights, weights > 0)
        if not units.count:
            return nothing_inferred

        values, error = conditional_draws(units, self._count, seed)
        unseen = dict(matched.unseen)
        for name, is_inferred in unknowns.by_site(units.needed).items():
            if name in unseen:
                unseen[name] = unseen[name] & ~is_inferred
            elif is_inferred.any():
                held[name] = is_inferred | held.get(name, False)
        return Conditioned(matched.values | values, unseen, held, error)


def _present(site: Site) -> np.ndarray:
    """Flags for the terms of a likelihood that could be held."""
    if site.kind == "factor":
        return np.ones(site.shape, bool)
    return present_events(site) & site.has_data
