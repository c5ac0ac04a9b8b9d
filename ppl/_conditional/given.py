"""Which outcomes a prediction holds, and the draws of the unknowns given those."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ppl._conditional.drawing import conditional_draws
from ppl._conditional.evidence import evidence_weights, present_events
from ppl._conditional.units import Units, components
from ppl._conditional.unknowns import Unknowns
from ppl._fit.replaying import Arrays
from ppl._language.interpreter import Site, along_first
from ppl._language.replay import Flags
from ppl._matching.matching import Matched
from ppl._utils.errors import ModelError, some

Given = str | Sequence[str] | None


class Conditioned(NamedTuple):
    """What a simulation starts from."""

    values: Arrays  # by draw: the fit's, and those that were inferred
    unseen: Flags  # the entries of parameters that are still to be drawn
    held: Flags  # the entries of outcomes and of draws that are not
    error: float = 0


class Conditioning:
    """`events` flags the terms of each likelihood that are held. A predictor with `impute=True` always is."""

    def __init__(self, matched: Matched, count: int) -> None:
        self._matched, self._count, layout = matched, count, matched.layout
        self._outcomes = {name: site for name, site in layout.likelihoods.items() if site.completed is None}
        self._predictors = [name for name in layout.likelihoods if name not in self._outcomes]
        self._present = {name: _present(site) for name, site in layout.likelihoods.items()}
        self._missing = {
            name: np.broadcast_to(site.value is None, site.shape) | site.absent for name, site in self._outcomes.items()
        }
        self._drawn = {name: np.ones(site.shape, bool) for name, site in layout.of_kind("draw").items()}
        self._has_unknowns = bool(matched.unseen or self._drawn)

    @cached_property
    def _unknowns(self) -> Unknowns:
        """With every entry of an outcome among them, so that links by value show."""
        observed = (site for site in self._outcomes.values() if site.kind == "observe" and site.value is not ...)
        entries = {site.name: np.ones(site.shape, bool) for site in observed}
        return Unknowns(self._matched, {**self._matched.unseen, **self._drawn, **entries})

    @property
    def _may_be_linked(self) -> bool:
        if not self._matched.layout.is_traceable:
            return bool(self._matched.unseen)
        return self._has_unknowns or len(self._outcomes) > 1

    def named(self, given: Given) -> dict[str, np.ndarray]:
        """The events that `given` holds."""
        names = [given] if isinstance(given, str) or not isinstance(given, Iterable | None) else list(given or ())
        if wrong := [name for name in names if name not in list(self._present) or not self._present[name].any()]:
            there = [name for name, flags in self._present.items() if flags.any()]
            raise ModelError(
                f"given names {some(map(repr, wrong))}, but the outcomes that have values are "
                f"{some(map(repr, there)) or 'none'}"
            )
        return {name: self._present[name] for name in [*names, *self._predictors]}

    def events(self, given: Given, may_ask: bool) -> dict[str, np.ndarray]:
        """The events that `given` holds, and the ones that are evidence about what is missing."""
        named = self.named(given)
        if (given is not None and not len(given)) or not any(self._present[name].any() for name in self._outcomes):
            return named
        if given is not None or (len(self._outcomes) == 1 and not self._may_be_linked):
            sites = self._outcomes.items()  # a series that has gaps goes on from its own past
            return {name: self._present[name] & _any_by_event(site.absent, site) for name, site in sites} | named
        if not any(map(np.any, self._missing.values())):
            if may_ask and len(self._outcomes) > 1 and self._may_be_linked:
                self._refuse_if_linked()
            return named
        if not self._may_be_linked:  # the body cannot be traced, so it is taken for one unit
            return self._present
        unit_of_term, unit_of_entry = self._units
        missing = self._unknowns.by_entry({n: f for n, f in self._missing.items() if n in self._unknowns.flags})
        is_incomplete = np.isin(unit_of_term, unit_of_entry[missing])
        if may_ask and not self._matched.is_fitted:
            self._refuse_if_mixed(is_incomplete)
        return {
            name: self._present[name] & is_incomplete[self._unknowns.terms[name]] for name in self._outcomes
        } | named

    @cached_property
    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        unknowns = self._unknowns
        terms = unknowns.by_term(dict.fromkeys(self._present, 1)) > 0
        own = unknowns.by_entry({name: flags for name, flags in unknowns.flags.items() if name in self._outcomes})
        needed = unknowns.ancestors(terms) | own
        return components(unknowns.priors + unknowns.parents, terms | (unknowns.priors @ needed), needed)[:2]

    def _refuse_if_mixed(self, is_incomplete: np.ndarray) -> None:
        """Units that are seen in part would learn from their outcomes, and complete ones would not."""
        unit_of_term = self._units[0]
        is_present = self._unknowns.by_term({name: self._present[name] for name in self._outcomes}) > 0
        # A term that is a unit by itself has nothing to learn.
        is_linked = (unit_of_term >= 0) & (np.bincount(unit_of_term + 1)[unit_of_term + 1] > 1)
        is_seen = is_present & is_linked
        if (is_seen & is_incomplete).any() and (is_seen & ~is_incomplete).any():
            names = [name for name in self._outcomes if is_seen[self._unknowns.terms[name]].any()]
            raise ModelError(
                f"some new units have every value of {some(self._outcomes[name].where for name in names)} and others "
                f"only some, so only those would learn from their outcomes; pass given={names!r} for every unit to "
                "learn from its own, or given=() to draw them all afresh, as for an effect in the population"
            )

    def _refuse_if_linked(self) -> None:
        units = {name: np.unique(self._units[0][self._unknowns.terms[name]]) for name in self._outcomes}
        labels, counts = np.unique(np.concatenate(list(units.values())), return_counts=True)
        shared = labels[(counts > 1) & (labels >= 0)]
        if names := [name for name, own in units.items() if np.isin(own, shared).any()]:
            raise ModelError(
                f"{some(self._outcomes[name].where for name in names)} tell of each other, and no value is missing; "
                f'name those to hold, as in given="{names[0]}", or pass given=() to draw them all afresh'
            )

    def known(self, events: Flags, seed: Any) -> Conditioned:
        """With the unknowns that these events depend on drawn given them."""
        matched, sites = self._matched, self._matched.layout.sites
        events = {name: flags for name, flags in events.items() if flags.any()}
        held = {
            name: along_first(flags, len(sites[name].shape)) & ~sites[name].absent
            for name, flags in events.items()
            if name in self._outcomes and sites[name].kind == "observe"
        }
        if not events or not self._may_be_linked:
            return Conditioned(matched.values, matched.unseen, held)
        unknowns = self._unknowns.only(~self._unknowns.by_entry(held))
        weights = evidence_weights(unknowns, events)
        units = Units(unknowns, weights, weights > 0)
        if not units.count:
            return Conditioned(matched.values, matched.unseen, held)
        values, error = conditional_draws(units, self._count, seed)
        inferred = {name: flags for name, flags in unknowns.by_site(units.needed).items() if flags.any()}
        unseen = {name: flags & ~inferred.get(name, np.False_) for name, flags in matched.unseen.items()}
        held |= {name: flags | held.get(name, False) for name, flags in inferred.items() if name not in unseen}
        return Conditioned(matched.values | values, unseen, held, error)


def _present(site: Site) -> np.ndarray:
    if site.kind == "factor":
        return np.ones(site.shape, bool)
    return present_events(site) & isinstance(site.value, np.ndarray)


def _any_by_event(flags: np.ndarray, site: Site) -> np.ndarray:
    return flags.any(tuple(range(site.batch_ndim, len(site.shape))))
