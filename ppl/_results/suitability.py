"""What can be wrong when a fit meets another model or other data, though every shape and label lines up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._compiler import host
from ppl._compiler.structure import Axis
from ppl._compiler.tracing import trace_afresh
from ppl._errors import ModelError, some, warn
from ppl._modeling.density import Density
from ppl._modeling.interpreter import Site
from ppl._results.fit import SAMPLE, Groups, dataset, fitted_data, fitted_groups
from ppl._results.matching import Matched
from ppl._results.provenance import family, fingerprint, input_shapes

_COMPARED_DRAWS = 7


@dataclass
class Suitability:
    matched: Matched
    groups: Groups
    where: str

    def __post_init__(self) -> None:
        self.layout, self.provenance = self.matched.layout, self.matched.provenance
        self.slots = self.layout.graph.outputs
        self.observed, self.constant = fitted_data(self.groups)

    def check_prediction(self) -> None:
        self._check_rows()
        self._check_counted_rows(self.matched.values)
        self._check_priors()
        self._check_whole_dimensions()
        self._check_factors()
        self._check_processes()

    def check_score(self) -> None:
        self._check_rows()
        self._check_counted_rows(name for name in self.matched.values if name not in self.matched.own)
        self._check_whole_dimensions()
        self._check_factors()
        if reason := self.other_model():
            warn(
                f"{self.where}: the fit is of another model: {reason}. The draws are not this model's posterior, so "
                "LOO and model comparison would mislead; fit this model itself"
            )

    def _warn(self, message: str) -> None:
        warn(f"{self.where}: {message}")

    # Other data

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
                if is_suspect and self._may_be_other_rows(rows, is_series=bool(site.time_axis)):
                    self._warn(
                        f'{site.where} has an entry for each fitted row, and the labels of "{rows}" only count the '
                        "rows, so each takes the value of the fitted row with its number, though its data may be "
                        "another's; if the rows are new, give them labels that the fit has not seen, and pass "
                        'new_levels="sample"'
                    )
                    break

    def _is_counted(self, dim: str) -> bool:
        size, labels, is_indexed = self.layout.dimensions[dim]
        return not is_indexed and any(np.array_equal(labels, np.arange(size) + start) for start in (0, 1))  # type: ignore[arg-type]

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

    # Other levels

    def _check_whole_dimensions(self) -> None:
        """A sum over a dimension changes with its levels, and a running sum with their order too."""
        outcomes = [self.slots[name].arguments for name in self.layout.of_kind("observe")]
        derived = [self.slots[name].value for name in self.layout.of_kind("deterministic")]
        for name, dims in self.matched.dims.items():
            for number, dim in enumerate(dims):
                if dim is None or dim not in self.matched.sources:
                    continue
                sources, count = self.matched.sources[dim], self.matched.counts[dim]
                keeps_places = np.array_equal(sources[:count], np.arange(count))
                if keeps_places and len(sources) == count:
                    continue
                start = self.slots[name].value, number
                uses = self._uses(start, [outcomes, derived]) - {"gather", "dot_general"}
                uses = {use for use in uses if not use.startswith("reduce_")}
                uses -= {"slice", "dynamic_slice", "unstack"} if keeps_places or self._are_codes(dim) else set()
                if not np.array_equal(np.sort(sources), np.arange(count)):
                    uses |= {use for use in self._uses(start, outcomes) if use.startswith("reduce_")}
                if uses:
                    self._warn(
                        f'the body takes param("{name}") along "{dim}" as a whole ({some(sorted(uses))}), so the '
                        "result depends on which levels there are, or their order, and those differ from the fit's; "
                        "declare every level with ppl.dim, in one order, both to fit and to predict"
                    )

    def _are_codes(self, dim: str) -> bool:
        """Whether a single place along the dimension may be the code of a single row."""
        return self.layout.dimensions[dim].is_indexed and any(
            site.shape in ((), (1,)) for site in self.layout.of_kind("observe").values()
        )

    def _uses(self, start: Axis, within: Any) -> set[str]:
        return {step.name for _, steps in self.layout.structure.alike(start, within) for step in steps}

    def _check_factors(self) -> None:
        """A new level is drawn from its `param` alone."""
        structure = self.layout.structure
        for name, unseen in self.matched.unseen.items():
            source, shape = self.slots[name].value, self.layout.sites[name].shape
            flags = np.any(
                [np.broadcast_to(f[host.positions(len(f), a, len(shape))], shape) for a, f in unseen.items()], 0
            )
            for factor in self.layout.of_kind("factor").values():
                slot = self.slots[factor.name].value
                if factor.is_likelihood or (
                    self.layout.is_traceable and not structure.reading(slot, source, flags).any()
                ):
                    continue
                problem = f'{factor.where} may be part of the prior of param("{name}"), and cannot be simulated'
                remedy = (
                    "write the whole prior as a distribution, or declare the new levels with ppl.dim before fitting"
                )
                reads = structure.reads(slot).get(source, ())
                if any(isinstance(read.axes[axis], int) for read in reads for axis in unseen):
                    raise ModelError(f"{self.where}: {problem}, so a new level cannot be drawn; {remedy}")
                self._warn(f"{problem}, so new levels are drawn as if it were not there; if it is, {remedy}")

    # Other models

    def _other_families(self, *kinds: str) -> list[str]:
        fitted = self.provenance.families if self.provenance else {}
        return [
            f"{site.where} is {family(site.distribution)} here but was {fitted[name]}"
            for name, site in self.layout.of_kind(*kinds).items()
            if name in fitted and fitted[name] != family(site.distribution)
        ]

    def _check_priors(self) -> None:
        if others := self._other_families("param"):
            self._warn(f"the fit is of another model: {some(others)}. Its draws are used as they are")

    def _is_imputed(self, name: str) -> bool:
        return name.endswith("_imputed") and name.removesuffix("_imputed") in self.layout.of_kind("observe")

    def other_model(self) -> str | None:
        """What shows that the fit is not this model's, if anything does."""
        fitted = self.provenance.carried if self.provenance else {}
        if unused := [
            name for name in fitted if name not in self.layout.of_kind("param") and not self._is_imputed(name)
        ]:
            return f"it has the parameter {some(map(repr, unused))}, which this one lacks or fixes"
        if others := self._other_families("param", "observe"):
            return some(others)
        return "its log density at its own draws is not this model's" if self._has_other_density() else None

    def _has_other_density(self) -> bool:
        """By `lp`, up to a constant. That can tell only on the fitted outcomes, and where the draws decide it."""
        layout, posterior, statistics = self.layout, self.groups["posterior"], self.groups.get("sample_stats")
        outcomes = layout.of_kind("observe").values()
        is_fitted_data = all(isinstance(s.value, np.ndarray) and s.name in self.observed for s in outcomes) and all(
            np.array_equal(self.observed[s.name], s.value, equal_nan=True) for s in outcomes
        )
        if (
            statistics is None
            or "lp" not in statistics
            or posterior.attrs.get("inference_library") != "ppl"
            or not all(dim in statistics.dims and statistics[dim].equals(posterior[dim]) for dim in SAMPLE)
            or not (is_fitted_data and layout.is_traceable and layout.coordinates.dim)
            or layout.angles
            or self.matched.unseen
            or any(name not in self.matched.values for name in layout.coordinates)
            or any(len(self.matched.sources[dim]) != count for dim, count in self.matched.counts.items())
        ):
            return False

        def log_density(values: dict[str, Any]) -> Any:
            return Density(layout, jnp.zeros(layout.coordinates.dim), given=values).log_joint(
                self.matched.model._interpret, False
            )

        stored = statistics["lp"].transpose(*SAMPLE).values.ravel()
        rows = np.linspace(0, len(stored) - 1, _COMPARED_DRAWS).astype(int)
        points = [{name: values[row].astype(float) for name, values in self.matched.values.items()} for row in rows]
        graph = trace_afresh(log_density, points[0])
        gaps = stored[rows] - np.array([host.evaluate(graph, point) for point in points])
        if not np.isfinite(gaps).all():
            return False
        is_single = posterior.attrs.get("dtype") == "float32" or not jax.config.jax_enable_x64
        tolerance = (0.05 + 1e-5 * np.abs(stored[rows]).max()) * (1 if is_single else 0.01)
        return bool(np.median(np.abs(gaps - np.median(gaps))) > tolerance)
