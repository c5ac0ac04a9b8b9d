"""What can be wrong when a fit meets another model or other data, though every shape and label lines up."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._compiler import host
from ppl._compiler.tracing import trace_afresh
from ppl._errors import ModelError, some, warn
from ppl._modeling.density import Density
from ppl._modeling.times import skips_times
from ppl._results.fit import SAMPLE
from ppl._results.other_rows import OtherRows
from ppl._results.provenance import family

_COMPARED_DRAWS = 7


def _is_shuffled_factor(matrix: np.ndarray) -> bool:
    """Neither lower triangular nor symmetric."""
    is_lower = matrix.ndim < 2 or not np.triu(matrix, 1).any()
    return not (is_lower or np.allclose(matrix, matrix.swapaxes(-1, -2), equal_nan=True))


class Suitability(OtherRows):
    def check_prediction(self) -> None:
        self._check_rows()
        self._check_counted_rows(self.matched.values)
        self._check_priors()
        self._check_whole_dimensions()
        self._check_matrices()
        self._check_factors()
        self._check_processes()

    def check_score(self) -> None:
        self._check_rows()
        self._check_counted_rows(name for name in self.matched.values if name not in self.matched.own)
        self._check_whole_dimensions()
        self._check_matrices()
        self._check_factors()
        if reason := self.other_model():
            warn(
                f"{self.where}: the fit is of another model: {reason}. The draws are not this model's posterior, so "
                "LOO and model comparison would mislead; fit this model itself"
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
                uses = self._uses(start, [outcomes, derived]) - {"gather", "dot_general", "transpose"}
                uses -= {"cumsum"} if keeps_places and self._goes_on(dim, count) else set()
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

    def _goes_on(self, dim: str, count: int) -> bool:
        """Whether the labels after the fitted ones are where the user put them, with no time skipped."""
        _, labels, is_indexed = self.layout.dimensions[dim]
        return not is_indexed and labels is not None and not skips_times(labels[:count], labels)

    def _check_matrices(self) -> None:
        """The matrix of a multivariate distribution has to move with its entries, and a Cholesky factor cannot."""
        for name, site in self.layout.of_kind("observe", "param").items():
            dim, ties = (self.matched.dims.get(name) or site.dims or [None])[-1], self.slots[name].ties
            places = self.matched.sources.get(dim or "", np.arange(0))
            if not ties or np.array_equal(places, np.arange(len(places))):
                continue
            part = self.layout.graph.only(ties).cut(self._parameters)
            read = {self.slots[n].value: n for n in self.matched.values if self.slots[n].value in part.inputs}
            remedy = f'the labels of "{dim}" are not in their fitted places; list them as they were fitted'
            for other in (self.layout.sites[each] for each in read.values()):
                if other.shape[-2:] == (len(places),) * 2 and not any(self.matched.dims[other.name][-2:]):
                    self._warn(
                        f"{other.where} may be the matrix of {site.where}, but has no dims= and stays put, and {remedy}"
                    )
            if len(read) == len(part.inputs):
                draw = [self.matched.values[read[slot]][0].astype(float) for slot in part.inputs]
                if any(map(_is_shuffled_factor, host.evaluate(part, draw))):
                    raise ModelError(
                        f"{self.where}: the Cholesky factor of {site.where} cannot be reordered, and {remedy}"
                    )

    def _are_codes(self, dim: str) -> bool:
        """Whether a single place along the dimension may be the code of a single row."""
        return self.layout.dimensions[dim].is_indexed and any(
            site.shape in ((), (1,)) for site in self.layout.of_kind("observe").values()
        )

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
