"""From a `Model` or a `LogDensity` to a compiled target that has been checked, and from draws back to a fit."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import numpy as np

from ppl._api.warm_start import earlier_fit, is_fit
from ppl._fit.fit import Fit, Groups, as_fit, dataset, with_data
from ppl._fit.restating import as_reported, reported_names, restated_start, shown_names, with_checksum, with_parameters
from ppl._graph.cache import use_disk_cache
from ppl._graph.epochs import fresh_traces, library_code
from ppl._graph.tracing import precision, trace_afresh
from ppl._language.layout import Layout
from ppl._language.notices import notify
from ppl._log_density import LogDensity
from ppl._matching.recording import record_of
from ppl._model import Model, as_model
from ppl._prediction.derived import derived
from ppl._prediction.model_checks import failed_checks
from ppl._rewrites.target import Form, model_target
from ppl._speedups.blocks import Hardware
from ppl._target import Point, Target
from ppl._trees import Selection, selected
from ppl._utils.arrays import Shape
from ppl._utils.blas import one_blas_thread
from ppl._utils.errors import ModelError, brief, warn
from ppl._utils.memory import require_memory
from ppl.ad import Backend
from ppl.ad._backends import is_compiled
from ppl.ad._selection import resolve
from ppl.inference._adaptation.starts import Init, find_starts
from ppl.inference._compiled import CompiledTarget
from ppl.inference._placement import Placement, explaining_lack_of_memory
from ppl.inference._prices import Work, nuts_seconds
from ppl.inference._verification import check_program

Result = TypeVar("Result")


class Source:
    """What a user passed to be fitted. Its other methods are for use within `opened`."""

    layout: Layout | None = None

    def __init__(self, model: Model | LogDensity, where: str, is_fold: bool = False) -> None:
        self._is_fold = is_fold  # of data that the user has been told of, and whose fit meets no other
        self.model = model if isinstance(model, LogDensity) else as_model(model, where)

    @contextmanager
    def opened(self, ad: Backend | str | None, placement: Placement) -> Iterator[None]:
        """Find the model's sites, and trace in the precision of the run."""
        self._backend = resolve(ad)
        is_traced = is_compiled(self._backend)
        self.placement = placement
        self.placements = placement.choices if is_traced else placement.choices[:1]  # Python runs on the CPU
        use_disk_cache()
        traces = library_code() if is_traced else fresh_traces()
        with precision(double=placement.dtype == np.float64), traces, one_blas_thread(), explaining_lack_of_memory():
            if isinstance(self.model, Model):
                self.layout = self.model._fitted_layout(traceable=is_traced)
                if not self._is_fold:
                    notify(self.layout)
                self.dim, self.names = (
                    self.layout.coordinates.dim,
                    list(self.layout.of_kind("param", "deterministic", "draw")),
                )
            else:
                self.dim, self.names = self.model.dim, list(self.model._parts)
            yield

    @cached_property
    def work(self) -> Work:
        """What a gradient of the model as written takes, as far as that matters to a choice."""
        if not is_compiled(self._backend):
            return Work(0)
        if self.layout is not None:
            return Work.of(self.layout.graph)
        return Work.of(trace_afresh(self.model, np.zeros(self.dim))) if len(self.placements) > 1 else Work(0)

    def cheapest_placement(self, work: Work) -> Placement:
        """Where gradients that take this work are priced lowest."""
        return min(self.placements, key=lambda placement: nuts_seconds(work, self.dim, placement))

    def placed_by_size(self) -> Placement:
        """Take the placement that is cheapest for the model as written."""
        self.placement = self.cheapest_placement(self.work)
        return self.placement

    def compiled(self, target: Target, *, plain: bool = False) -> CompiledTarget:
        return CompiledTarget(target, self._backend, self.placement, plain=plain)

    def target(self, form: Form, *, plain: bool = False) -> Target:
        if isinstance(self.model, LogDensity):
            return self.model._target(is_compiled(self._backend))
        assert self.layout is not None
        devices = len(self.placement.devices) if self.placement.shards_rows else 1
        form = form._replace(hardware=Hardware(self.placement.on_cpu, devices))
        return model_target(self.model._interpret, self.layout, form._replace(centring=None) if plain else form, plain)

    def sound(self, target: Target, form: Form, start: Callable[[CompiledTarget], tuple[np.ndarray, Result]]) -> Result:
        """Compile a target and `start` it, which gives positions to check it at and a result.

        If the program is not the model as written there, that is said, and all is done again with no optimisation.
        """
        for plain in (False, True):
            if plain:
                target = self.target(form, plain=True).keeping(target.record_shapes.values)
            compiled = self.compiled(target, plain=plain)
            positions, result = start(compiled)
            wrong = check_program(compiled, positions)
            if wrong or compiled.split is None:
                target.require_steady()
            if not wrong:
                break
            remedy = (
                "That is so with no shortcut too; check that each custom derivative rule returns its function's value"
                if plain
                else "It is compiled again with no centring, hoisting, rewrite or cache, which may be slower"
            )
            warn(f"the compiled model differs from the model as written: at a starting point {wrong}. {remedy}")
        return result

    def started(self, form: Form, count: int, init: Init, seed: int) -> tuple[CompiledTarget, Point]:
        """A sound program, and so many starting points."""
        init = self.named(init)
        if init is not None and not isinstance(init, Mapping):
            raise ModelError(f"init must be a dict of values by parameter name, not {brief(init)}")
        require_memory(800 * self.dim, f"working in {self.dim:,} dimensions", "check the shape of each parameter")

        def start(compiled: CompiledTarget) -> tuple[np.ndarray, tuple[CompiledTarget, Point]]:
            compiled.warm()
            starts = find_starts(compiled, count, self.restated(init), seed)
            return starts.position, (compiled, starts)

        return self.sound(self.target(form), form, start)

    def named(self, init: Init) -> Init:
        """`init` by the names of variables. That of a `LogDensity` may come as whole pytrees."""
        return self.model._named(init) if isinstance(self.model, LogDensity) and not is_fit(init) else init

    def restated(self, init: Init) -> Init:
        """`init`, which may have the names that a fit shows, by those of the parameters."""
        if is_fit(init):
            return earlier_fit(init, self._shapes(), self.layout)
        if init is None or self.layout is None:
            return init
        if isinstance(init, Sequence):
            return [restated_start(each, self.layout) for each in init]
        return restated_start(init, self.layout)

    def _shapes(self) -> dict[str, Shape]:
        """The shape of each continuous parameter's value."""
        if self.layout is None:
            return self.model._parts.shapes
        return {name: self.layout.sites[name].shape for name in self.layout.coordinates}

    def wanted(self, keep: Selection) -> list[str]:
        """The sites that `keep` asks for, by their own names or by those that a fit shows."""
        reported = reported_names(self.layout) if self.layout else {}
        asked = selected(keep, dict.fromkeys([*self.names, *reported.values()]), "keep")
        return [name for name in self.names if name in asked or reported.get(name) in asked]

    def check_judged(self, diagnose: Selection, wanted: Collection[str]) -> None:
        """Refuse to judge convergence by a variable that the fit will not hold."""
        shown = shown_names(wanted, self.layout) if self.layout else wanted
        selected(diagnose, shown, "ppl.sample: of the variables that are kept, diagnose")

    def recorded(self, wanted: Collection[str]) -> list[str]:
        """What the run must store for these variables. Checks, and those made after it, need every parameter."""
        if self.layout is None:
            return list(wanted)
        needs_all = self.layout.of_kind("check") or not set(wanted).isdisjoint(self.layout.derived)
        needed = {*wanted, *(self.layout.coordinates if needs_all else ())}
        return [name for name in self.names if name in needed and name not in self.layout.derived]

    def derived_size(self, wanted: Collection[str]) -> int:
        """The numbers in a draw that are made after the run."""
        layout = self.layout
        return sum(math.prod(layout.sites[name].shape) for name in layout.derived if name in wanted) if layout else 0

    def fit(self, groups: Groups, wanted: Collection[str], seed: int) -> Fit:
        """The groups are finished in place."""
        if not isinstance(self.model, Model) or self.layout is None:
            return as_fit(groups)
        model, layout = self.model, self.layout
        for key in (key for key in ("warmup_posterior", "posterior") if key in groups):
            group, shape = groups[key], (groups[key].sizes["chain"], groups[key].sizes["draw"])
            stored = {str(name): variable.values for name, variable in group.items()}
            if later := [
                name for name in layout.derived if name in wanted or (name in layout.summed and layout.of_kind("check"))
            ]:
                stored |= derived(model, layout, stored, shape, later, seed)
            if later or len(stored) > len(wanted):
                made = dataset({name: stored[name] for name in wanted}, layout)
                groups[key] = made.assign_coords(group["chain"].coords).assign_attrs(group.attrs)
        values = {
            n: a.reshape(-1, *a.shape[2:]) for n, a in stored.items() if layout.sites[n].kind == "param" and a.size
        }
        if failed := [site.message for site in failed_checks(model, layout, values, shape[0] * shape[1])]:
            groups["posterior"].attrs["failed_checks"] = json.dumps(failed)
        if not self._is_fold:
            record_of(model, layout, with_parameters(groups["posterior"], layout)).write(groups["posterior"])
        for key in (key for key in ("warmup_posterior", "posterior") if key in groups):
            groups[key] = with_checksum(as_reported(groups[key], layout), layout)
        return as_fit(with_data(groups, layout))
