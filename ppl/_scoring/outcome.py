"""The outcome that is left out and scored: which of its terms count, and how many copies each stands for.

An *entry* is one number of the outcome. An *event* is a set of entries with one joint density, such as a whole series.
A *term* is what gets one score: an event, or a part of one. A term with a whole weight of n stands for n identical
*copies*.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import dataset
from ppl._fit.pairing import left_out, without_missing
from ppl._language.interpreter import Site, along_first
from ppl._language.layout import Layout
from ppl._utils.errors import ModelError, label_text, some
from ppl._utils.memory import require_memory

if TYPE_CHECKING:
    from xarray import DataArray

_BYTES_FOR_A_COPY = 100  # a dozen arrays of results and of work
_MAX_NAMED = 20  # rows in a warning, which then still fits on a screen


def scored_site(layout: Layout, name: str | None, where: str) -> Site:
    """The outcome of this name, or the only one if `name` is None. An imputed predictor counts only if it is named."""
    names = [key for key, site in layout.likelihoods.items() if site.completed is None or key == name]
    if name is None and len(names) == 1:
        name = names[0]
    if name is None or name not in names:
        remedy = f"pass var_name= for one of {some(map(repr, names))}" if names else "it has no outcome"
        raise ModelError(f"{where} leaves out the rows of one outcome of the model; {remedy}")
    return layout.sites[name]


def copies_of(site: Site, ndim: int) -> np.ndarray:
    """How many copies each term along the first `ndim` axes stands for: its weight if that is whole, and else 1."""
    weights = np.ones(()) if site.weights is None else site.weights
    copies = np.where((weights >= 1) & (weights % 1 == 0), weights, 1)
    return np.broadcast_to(along_first(copies, ndim), site.shape[:ndim])


def weights_by_entry(site: Site) -> np.ndarray:
    """The weight of each entry in a fit that holds nothing out."""
    return site.weighted(np.ones(site.shape))


class ScoredOutcome:
    """The terms of a site along its first `ndim` axes, which are its events or else parts of those.

    A *place* is a position among all the terms, flattened. `places` lists those that are scored: all but those that are
    missing, have no weight or are flagged in `skipped`. `where` names the caller, for messages.
    """

    def __init__(self, site: Site, layout: Layout, ndim: int, where: str, skipped: np.ndarray | bool = False) -> None:
        self.site = site
        self.layout = layout
        self.shape = site.shape[:ndim]
        self.splits_events = ndim > site.batch_ndim
        self._is_dropped = left_out(site, ndim) | skipped
        self.places = np.flatnonzero(~self._is_dropped)
        self.copies = copies_of(site, ndim).ravel()  # by place
        total = int(self.copies[self.places].sum())
        require_memory(
            _BYTES_FOR_A_COPY * total,
            f"{where}: a score for each of the {total:,} rows that {site.where} stands for",
            "write large counts as a Binomial or Multinomial outcome, in place of weights",
        )

    def by_copy(self, values: np.ndarray) -> np.ndarray:
        """Given a value for each scored place, one for each copy."""
        return np.repeat(values, self.copies[self.places].astype(int))

    def by_entry(self, values: np.ndarray) -> np.ndarray:
        """Given a value for every place, scored or not, one for each entry of the site."""
        by_term = along_first(values.reshape(self.shape), len(self.site.shape))
        return np.broadcast_to(by_term, self.site.shape)

    def entries_of(self, places: np.ndarray | int) -> np.ndarray:
        """Flags for the entries of the site that make up these terms."""
        flags = np.zeros(self.copies.size, bool)
        flags[places] = True
        return self.by_entry(flags)

    def events_of(self, places: np.ndarray) -> np.ndarray:
        """The flattened position of the event that each of these terms is a part of."""
        terms_in_an_event = math.prod(self.shape[self.site.batch_ndim :])
        return places // terms_in_an_event

    def weights_without(self, held: np.ndarray) -> np.ndarray:
        """The weight of each entry in a fit that holds some copies out. `held` counts those, for every place."""
        remaining = self.by_entry(self.copies - held)
        return np.where(self.by_entry(held > 0), remaining, weights_by_entry(self.site))

    def labelled(self, values: np.ndarray) -> "DataArray":
        """A value for each copy, with the dimensions and labels that `log_likelihood` gives."""
        return self._template.copy(data=values.reshape(self._template.shape))

    @cached_property
    def _template(self) -> "DataArray":
        """Zeros with the labels that `labelled` gives. If any term is dropped or repeated, they have one dimension."""
        name = self.site.name
        term_of_copy = self.by_copy(np.arange(len(self.places)))
        has_copies = len(term_of_copy) > len(self.places)
        group = dataset({name: np.zeros(self.shape)}, self.layout, ())
        if has_copies or self._is_dropped.any():
            group = without_missing(group, name, self._is_dropped, self.layout)
        return group[name][term_of_copy] if has_copies else group[name]

    def named(self, places: np.ndarray) -> str:
        """A list of these terms for a message, each by its labels or else by its position."""
        dims = self.site.dims or [""] * len(self.shape)
        declared = self.layout.dimensions.labels
        labels_by_axis = [declared.get(dim, range(size)) for dim, size in zip(dims, self.shape, strict=False)]

        def name_of(place: int) -> str:
            index = np.unravel_index(place, self.shape)
            text = ", ".join(label_text(labels[at]) for labels, at in zip(labels_by_axis, index, strict=True))
            return text if len(index) == 1 else f"({text})"

        return some(map(name_of, np.unique(places)), _MAX_NAMED)
