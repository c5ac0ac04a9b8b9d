"""Whether a model's rows are the fitted ones, or start with those."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from ppl._fit.fit import CONSTANT, OBSERVED, Groups, fitted_arrays
from ppl._fit.record import FitRecord, Signature, Verdict
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._matching import arguments
from ppl._matching.probing import Probe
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

    probe: Probe
    layout: Layout
    record: FitRecord
    groups: Groups
    verdict: Verdict  # the fit's, with what this data adds
    probe_of: Callable[[Model], Probe]  # another model, at the same point
    purpose: Purpose
    alone: bool

    def __post_init__(self) -> None:
        self.model = self.probe.model
        self.labels = self.model._frozen.labels
        self.observed = fitted_arrays(self.groups, OBSERVED)
        self._constant = fitted_arrays(self.groups, CONSTANT)
        self.outcomes = [site for name, site in self.layout.of_kind("observe").items() if name in self.observed]

    @cached_property
    def moved(self) -> dict[str, Labels]:
        """The labels of the dimensions for which the data gives others than were fitted."""
        dimensions = self.layout.dimensions
        shared = {
            dim: own
            for dim, own in dimensions.labels.items()
            if dim in self.labels and dim not in self.verdict.numbered
        }
        return {
            dim: own
            for dim, own in shared.items()
            if dimensions[dim].given is not None or not are_same(own, self.labels[dim])
        }

    @cached_property
    def is_same_code(self) -> bool:
        return self.record.body == body_digest(self.model)

    @cached_property
    def is_fitted(self) -> bool:
        """An outcome that is None stands for the fitted one only where the fitted rows are what is asked for."""
        is_given = self.purpose is not Purpose.PREDICT or all(site.value is not None for site in self.outcomes)
        return is_given and not self.alone and self.may_be_fitted

    @cached_property
    def may_be_fitted(self) -> bool:
        """Whether all that is there of the rows is as it was fitted."""
        for site in self.outcomes:
            if isinstance(site.value, np.ndarray) and not self.has_fitted_values(site):
                return False
            if site.shape != self.observed[site.name].shape or not self.has_fitted_labels(site):
                return False
        return self.is_same_call or self.starts_as_fitted

    @cached_property
    def is_same_call(self) -> bool:
        """Whether it is the fitted body on the fitted arrays, whatever its settings."""
        is_same_body = self.is_same_code or bool(self.record.excerpt)
        has_same_labels = not self.moved and all(self.first_rows().values())
        return is_same_body and has_same_labels and arguments.is_fingerprinted(self.model) and self.has_fitted_arrays()

    @cached_property
    def starts_as_fitted(self) -> bool:
        """Whether every outcome and prior starts as it did in the fit."""
        keys = [key for key in [*self.layout.likelihoods, *self.probe.values] if key in self._signatures]
        return bool(self._signatures) and all(map(self.begins_as_fitted, keys))

    def begins_as_fitted(self, key: str) -> bool:
        return key in self._signatures and self.probe.begins_with(key, self._signatures[key], self.probe.slack)

    @cached_property
    def _signatures(self) -> dict[str, Signature]:
        """The fit's signatures. For format 1 or 2, those of the first rows, if these can be seen to be its own."""
        if self.record.signatures:
            return self.record.signatures
        sizes = {site.shape[0]: len(self.observed[site.name]) for site in self.outcomes if site.shape}
        cuts = [
            Cut(each, np.arange(sizes[each.size]))
            for each in self.verdict.extents
            if sizes.get(each.size, np.inf) < each.size
        ]
        start = self.probe_of(with_cuts(self.model, cuts)) if cuts else self.probe
        stored = self.observed | self._constant
        data = [s for s in start.layout.of_kind("observe", "data").values() if s.name in stored and s.value is not None]
        is_seen = bool(data) and all(np.array_equal(stored[s.name], s.value, equal_nan=True) for s in data)
        is_known = self.has_fitted_arrays(model=start.model) if self.record.inputs is not None else is_seen
        return signatures(start) if is_known else {}

    def has_fitted_arrays(self, names: Collection[str] | None = None, model: Model | None = None) -> bool:
        """Whether each array that is passed, or each of these arguments, is one that was fitted."""
        columns = arguments.columns_of(model or self.model).items()
        chosen = [each for name, each in columns if names is None or arguments.belongs_to(name, names)]
        return self.record.inputs is not None and set(map(arguments.fingerprint, chosen)) <= set(self.record.inputs)

    def first_rows(self) -> dict[str, bool]:
        """Whether each column starts as it did. The body need not read it, as a trend reads no date."""
        columns = arguments.columns_of(self.model) | arguments.indexes_of(self.model)
        are_fitted = {}
        for name in columns.keys() & self.record.rows.keys():
            size, fitted = self.record.rows[name]
            form, found = arguments.leading_fingerprint(columns[name], size)
            if form == fitted.rpartition("/")[0]:
                are_fitted[name] = found == fitted.rpartition("/")[2]
        return are_fitted

    def has_fitted_labels(self, site: Site) -> bool:
        """Whether each of a site's dimensions starts with the labels that were fitted."""
        labels = self.layout.dimensions.labels
        dims = [dim for dim in site.dims or () if dim in labels and dim in self.labels]
        return all(are_same(labels[dim][: len(self.labels[dim])], self.labels[dim]) for dim in dims)

    def has_fitted_values(self, site: Site) -> bool:
        return isinstance(site.value, np.ndarray) and np.array_equal(
            self.observed[site.name], site.value, equal_nan=True
        )

    def starts_with_fitted_values(self, site: Site) -> bool:
        """Whether an outcome's first values are the fitted ones. A series that goes on needs all of those."""
        fitted = self.observed.get(site.name)
        if fitted is None or fitted.ndim != len(site.shape) or (np.array(site.shape) < fitted.shape).any():
            return False
        start = site.value[tuple(map(slice, fitted.shape))] if isinstance(site.value, np.ndarray) else np.nan
        may_lack = not site.is_tied or site.shape == fitted.shape
        return bool(((start == fitted) | np.isnan(fitted) | (np.isnan(start) & may_lack)).all())
