"""Whether a model's rows are the fitted ones, and what was fitted for those alone if they are not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ppl._compiler.structure import Axis
from ppl._errors import warn
from ppl._modeling.interpreter import Site
from ppl._results.fit import Groups, dataset, fitted_data, fitted_groups
from ppl._results.matching import Matched
from ppl._results.provenance import family, fingerprint, input_shapes


@dataclass
class OtherRows:
    matched: Matched
    groups: Groups
    where: str

    def __post_init__(self) -> None:
        self.layout, self.provenance = self.matched.layout, self.matched.provenance
        self.slots = self.layout.graph.outputs
        self.observed, self.constant = fitted_data(self.groups)

    def _warn(self, message: str) -> None:
        warn(f"{self.where}: {message}")

    def _uses(self, start: Axis, within: Any) -> set[str]:
        return {step.name for _, steps in self.layout.structure.alike(start, within) for step in steps}

    def _agrees(self, site: Site) -> bool:
        """Whether a site's data is the fit's, wherever both have a value."""
        old = (self.observed if site.kind == "observe" else self.constant).get(site.name)
        if old is None or not isinstance(site.value, np.ndarray):
            return True
        return old.shape == site.shape and bool(((old == site.value) | np.isnan(old) | np.isnan(site.value)).all())

    @cached_property
    def changed(self) -> dict[str, tuple[int, ...]]:
        """By fingerprint, the shapes of the model's arrays that the fit was not made from."""
        sites = [site for site in self.layout.of_kind("observe", "data").values() if isinstance(site.value, np.ndarray)]
        found = {fingerprint(site.value): site.shape for site in sites if not self._agrees(site)}
        if self.provenance is None or self.provenance.inputs is None:
            return found
        familiar = {*self.provenance.inputs, *(fingerprint(site.value) for site in sites if self._agrees(site))}
        shapes = input_shapes(self.matched.model, self.layout)
        return found | {mark: shape for mark, shape in shapes.items() if mark not in familiar}

    @cached_property
    def redrawn(self) -> list[str]:
        """The discrete parameters with a value for each unlabelled row, unless the rows are the fitted ones."""
        is_new = self.where == "predict" and any(site.value is None for site in self.layout.of_kind("observe").values())
        own = [name for name in self.matched.own if name in self.matched.values and not self.layout.sites[name].imputes]
        sizes = {size for shape in self.changed.values() for size in shape}
        return [n for n in own if not any(self.matched.dims[n]) and (is_new or sizes & set(self.layout.sites[n].shape))]

    def _reads_changed(self, slots: Any) -> bool:
        constants = self.layout.graph.only(slots).cut(self._parameters).constants.values()
        return any(fingerprint(np.asarray(array)) in self.changed for array in constants)

    @cached_property
    def _parameters(self) -> list[int]:
        return [self.slots[name].value for name in self.layout.of_kind("param")]

    @cached_property
    def _rows(self) -> dict[Axis, str | None]:
        """Rows run along the first or the longest axis of an outcome; the columns of a vector outcome are not rows."""
        outcomes = self.layout.of_kind("observe").values()
        return {a: dim for s in outcomes for a, dim in self.layout.axes(s) if a[1] in (0, np.argmax(s.shape or 0))}

    def _is_by_row(self, site: Site, number: int) -> bool:
        is_named = site.dims is not None and site.dims[number] in self._rows.values()
        return is_named or (site.shape[number] > 1 and self._follows_rows(site, (self.slots[site.name].value, number)))

    def _check_rows(self) -> None:
        """A parameter with an entry for each unlabelled row goes by position, which suits the fitted rows alone."""
        for name in (name for name in self.matched.dims if name not in (*self.matched.own, *self.matched.extended)):
            site = self.layout.sites[name]
            for number, size in enumerate(site.shape):
                if self.matched.dims[name][number] or not any(size in shape for shape in self.changed.values()):
                    continue
                if self._is_by_row(site, number):
                    axis = f'"{site.dims[number]}"' if site.dims else "that axis"
                    self._warn(
                        f"{site.where} has an entry for each fitted row, and the data has changed, but "
                        f"{axis} has no labels, so each row "
                        "takes the value of the fitted row in its place; if the rows are new, label them with "
                        "ppl.dim and give the parameter those dims="
                    )
                    break

    def _check_counted_rows(self, names: Iterable[str]) -> None:
        """Labels that count the rows, as a table's index does unless it is set, are those of any other table too."""
        for site in (self.layout.sites[name] for name in names):
            for number, dim in enumerate(self.matched.dims[site.name]):
                if dim not in self.matched.sources or (self.matched.sources[dim] < 0).all():
                    continue
                rows = (self.layout.sites[site.imputes].dims or (dim,))[0] if site.imputes else dim
                is_suspect = self._is_counted(rows) and (site.imputes or self._is_by_row(site, number))
                if is_suspect and self._may_be_other_rows(rows, self._is_series(site, number)):
                    self._warn(
                        f'{site.where} has an entry for each fitted row, and the labels of "{rows}" only count the '
                        "rows, so each takes the value of the fitted row with its number, though its data may be "
                        "another's; if the rows are new, give them labels that the fit has not seen, and pass "
                        'new_levels="sample". If they are the fitted ones, the result stands'
                    )
                    break

    def _is_series(self, site: Site, number: int) -> bool:
        return bool(
            site.time_axis or {"cumsum", "scan"} & self._uses((self.slots[site.name].value, number), self.slots)
        )

    def _is_counted(self, dim: str) -> bool:
        """Whether the fitted labels look like row numbers, of which sorting or a filter may have left some."""
        groups = self.groups["posterior"], *fitted_groups(self.groups).values()
        labels = next((group[dim].values for group in groups if dim in group.indexes), np.zeros(0))
        is_whole = labels.dtype.kind in "iu" and not self.layout.dimensions[dim].is_indexed
        return is_whole and bool(((labels >= 0) & (labels <= 4 * len(labels))).all())

    def _may_be_other_rows(self, dim: str, is_series: bool) -> bool:
        """By the data of the rows that have a fitted one's number. A series that is longer or shorter is the same."""
        stored = {name: array for group in fitted_groups(self.groups).values() for name, array in group.items()}
        size, is_compared = self.layout.dimensions[dim].size, False
        for name, site in self.layout.of_kind("observe", "data").items():
            if name in stored and isinstance(site.value, np.ndarray) and dim in (site.dims or ()):
                new = dataset({name: site.value}, self.layout, ())[name]
                gaps = abs(new.astype(float) - stored[name].astype(float)).values  # xarray takes the shared labels
                if (gaps > 0).any():
                    return True
                is_compared |= (gaps == 0).any()
        fitted = [self.groups["posterior"], *fitted_groups(self.groups).values()]
        if any(group.sizes.get(dim) == size for group in fitted):
            return any(size in shape for shape in self.changed.values())
        return not (is_compared or is_series)

    def _follows_rows(self, site: Site, start: Axis) -> bool:
        structure, types = self.layout.structure, self.layout.graph.types
        batch_ndim = types[self.slots[site.name].terms].ndim if self.slots[site.name].terms is not None else 0
        alike = [axis for axis, _ in structure.alike(start, self.slots)]
        # A square matrix, as in cholesky(k(x)) @ z, carries its columns over to its rows.
        squares = [slot for slot, axis in alike if axis == 1 and types[slot].shape == (site.shape[start[1]],) * 2]
        if not any((slot, 0) in self._rows for slot in squares):  # which would be an outcome, and these its columns
            alike += [axis for slot in squares for axis, _ in structure.alike((slot, 0), self.slots)]
        if not self._rows.keys().isdisjoint(alike) and any(
            shape[0] == site.shape[start[1]] for shape in self.changed.values()
        ):
            return True
        return start[1] >= batch_ndim and self._reads_changed(self.slots[site.name].ties)

    def _check_processes(self) -> None:
        """A series or a process is drawn afresh, which for new inputs is its prior and not a forecast."""
        for name, site in self.layout.of_kind("observe").items():
            slots, old = self.slots[name], self.observed.get(name)
            if slots.ties is None or slots.terms is None or old is None or site.gaps is not None:
                continue
            batch_ndim = self.layout.graph.types[slots.terms].ndim
            event = site.shape[batch_ndim:]
            is_alone = math.prod(site.shape[:batch_ndim]) == 1 and not slots.ties
            has_new_times = (
                old.shape[-len(event) :] != event
                or self._reads_changed(slots.ties)
                or (is_alone and site.value is None and any(event[0] in shape for shape in self.changed.values()))
            )
            if has_new_times:
                self._warn(
                    f"{site.where} is drawn afresh from {family(site.distribution)}, not given the fitted outcomes, "
                    "so it is a new replicate and not a forecast. For one, pass the old and the new rows together, "
                    "with NaN for the new outcomes"
                )
