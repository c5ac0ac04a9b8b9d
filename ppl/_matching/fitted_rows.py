"""Whether a model's rows are the fitted ones, or start with those.

The tests go by *fingerprints*, which are digests of the arguments, and by *signatures*: weighted sums of the results of
a *probe*, which is the model's function, or *body*, run at one value of the parameters. A *key* names one result: the
arguments of a site's distribution, or a derived value. The *excerpt* is a few rows that the fit kept, and the *verdict*
says how rows depend on each other.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from ppl._fit.fit import CONSTANT, OBSERVED, Groups, fitted_arrays
from ppl._fit.record import FitRecord, Signature, Verdict
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._matching import arguments
from ppl._matching.excerpt import ProbeOf
from ppl._matching.probing import Probe, covers
from ppl._matching.recording import body_digest, signatures
from ppl._matching.trials import Cut, with_cuts
from ppl._model import Model
from ppl._utils.labels import Labels, are_same


class Purpose(Enum):
    """What a call wants a fit's draws for, which decides how far the model may differ from the fitted one."""

    PREDICT = auto()  # outcomes at any inputs and settings; an outcome that is None belongs to a new row
    REPLICATE = auto()  # the outcomes again; one that is None stands for the fitted one
    SCORE = auto()  # the likelihood of any rows, with their weights
    EVALUATE = auto()  # the density that was fitted, or a part of it

    @property
    def simulates(self) -> bool:
        """Whether outcomes are drawn, so that the model may fix a parameter or leave an outcome out."""
        return self in (Purpose.PREDICT, Purpose.REPLICATE)


@dataclass
class Comparison:
    """A model's data beside a fit's."""

    probe: Probe  # of the model, at the point at which the fit was tested
    layout: Layout
    record: FitRecord
    groups: Groups
    verdict: Verdict  # the fit's, with what this data adds
    probe_of: ProbeOf  # gives the probe of another model, at the same point
    purpose: Purpose
    alone: bool  # whether the user says that the rows are a series of their own

    def __post_init__(self) -> None:
        self.model = self.probe.model
        self.labels = self.model._frozen.labels  # the fitted ones, by dimension
        self.observed = fitted_arrays(self.groups, OBSERVED)
        self.outcomes = [site for name, site in self.layout.of_kind("observe").items() if name in self.observed]

    @cached_property
    def moved(self) -> dict[str, Labels]:
        """By dimension whose labels in this data are not the fitted ones, the labels that the model now has."""
        found = {}
        for dim, own in self.layout.dimensions.labels.items():
            if dim not in self.labels or dim in self.verdict.numbered:
                continue
            if self.layout.dimensions[dim].given is not None or not are_same(own, self.labels[dim]):
                found[dim] = own
        return found

    @cached_property
    def is_same_code(self) -> bool:
        """Whether the body's code, with what it captures, is the fitted one's."""
        return self.record.body == body_digest(self.model)

    @cached_property
    def is_fitted(self) -> bool:
        """Whether the rows are taken for the fitted ones. In a prediction, an outcome that is None makes them new."""
        lacks_outcomes = any(site.value is None for site in self.outcomes)
        are_new = self.alone or (lacks_outcomes and self.purpose is Purpose.PREDICT)
        return not are_new and self.may_be_fitted

    @cached_property
    def may_be_fitted(self) -> bool:
        """Whether the rows are as they were fitted, leaving aside any outcome that is None."""
        for site in self.outcomes:
            if site.has_data and not self.has_fitted_values(site):
                return False
            if site.shape != self.observed[site.name].shape or not self.has_fitted_labels(site):
                return False
        return self.is_same_call or self.starts_as_fitted

    @cached_property
    def is_same_call(self) -> bool:
        """Whether it is the fitted body on the fitted arrays, whatever its settings."""
        is_same_body = self.is_same_code or bool(self.record.excerpt)  # an edit is refused on the excerpt
        has_same_labels = not self.moved and all(self.first_rows.values())
        return is_same_body and has_same_labels and arguments.is_fingerprinted(self.model) and self.has_fitted_arrays()

    @property
    def is_fitted_call(self) -> bool:
        """`is_same_call`, with outcomes that are the fitted ones or None. No row then needs a test."""
        return self.is_same_call and self.may_be_fitted

    @cached_property
    def starts_as_fitted(self) -> bool:
        """Whether every outcome's distribution and every prior starts as it did in the fit."""
        keys = [key for key in [*self.layout.likelihoods, *self.probe.values] if key in self._signatures]
        return bool(self._signatures) and all(map(self.begins_as_fitted, keys))

    def begins_as_fitted(self, key: str) -> bool:
        """Whether the arrays of one key start as they did in the fit."""
        return key in self._signatures and self.probe.begins_with(key, self._signatures[key], self.probe.slack)

    @cached_property
    def _signatures(self) -> dict[str, Signature]:
        """The fit's signatures.

        A fit of format 1 or 2 stored none. They are then made from this data's first rows if those match the fit's
        fingerprints or its stored data, and are empty otherwise.
        """
        if self.record.signatures:
            return self.record.signatures
        fitted_sizes = {site.shape[0]: len(self.observed[site.name]) for site in self.outcomes if site.shape}
        grown = [extent for extent in self.verdict.extents if fitted_sizes.get(extent.size, np.inf) < extent.size]
        cuts = [Cut(extent, np.arange(fitted_sizes[extent.size])) for extent in grown]
        start = self.probe_of(with_cuts(self.model, cuts)) if cuts else self.probe
        if self.record.inputs is not None:
            return signatures(start) if self.has_fitted_arrays(model=start.model) else {}
        stored = self.observed | fitted_arrays(self.groups, CONSTANT)
        sites = start.layout.of_kind("observe", "data")
        data = {name: site.value for name, site in sites.items() if name in stored and site.value is not None}
        is_stored = bool(data) and all(np.array_equal(stored[name], data[name], equal_nan=True) for name in data)
        return signatures(start) if is_stored else {}

    def has_fitted_arrays(self, names: Collection[str] | None = None, model: Model | None = None) -> bool:
        """Whether each array that is passed, or each of these arguments, is one that was fitted."""
        if self.record.inputs is None:
            return False
        columns = arguments.columns_of(model or self.model)
        chosen = [column for name, column in columns.items() if names is None or arguments.belongs_to(name, names)]
        return set(map(arguments.fingerprint, chosen)) <= set(self.record.inputs)

    @cached_property
    def first_rows(self) -> dict[str, bool]:
        """By column or index, whether it starts with the fitted rows, even if the body does not read it.

        Only columns of rows that depend on each other were recorded. One whose gaps or row shape have changed is left
        out.
        """
        columns = arguments.columns_and_indexes_of(self.model)
        are_fitted = {}
        for name in columns.keys() & self.record.rows.keys():
            size, stored = self.record.rows[name]
            fitted_form, _, fitted_fingerprint = stored.rpartition("/")
            form, fingerprint = arguments.leading_fingerprint(columns[name], size)
            if form == fitted_form:
                are_fitted[name] = fingerprint == fitted_fingerprint
        return are_fitted

    def starts_with_fitted_labels(self, dim: str) -> bool:
        """Whether a dimension has the fitted labels first, in their order."""
        fitted = self.labels[dim]
        return are_same(self.layout.dimensions.labels[dim][: len(fitted)], fitted)

    def has_fitted_labels(self, site: Site) -> bool:
        """Whether each of a site's labelled dimensions starts with the labels that were fitted."""
        labelled = self.layout.dimensions.labels.keys() & self.labels.keys()
        return all(map(self.starts_with_fitted_labels, labelled.intersection(site.dims or ())))

    def has_fitted_values(self, site: Site) -> bool:
        """Whether an outcome has just the fitted values, and the same gaps."""
        return site.has_data and np.array_equal(self.observed[site.name], site.value, equal_nan=True)

    def starts_with_fitted_values(self, site: Site) -> bool:
        """Whether an outcome starts with the fitted values, wherever the fit had one.

        It may have gaps in their place, unless it is a series that has grown, whose new steps need all of its past.
        """
        fitted = self.observed.get(site.name)
        if fitted is None or not covers(site.shape, fitted.shape):
            return False
        start = site.value[tuple(map(slice, fitted.shape))] if site.has_data else np.nan
        may_lack = not site.is_tied or site.shape == fitted.shape
        return bool(((start == fitted) | np.isnan(fitted) | (np.isnan(start) & may_lack)).all())
