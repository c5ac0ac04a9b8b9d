"""From a `Model` or a `LogDensity` to a compiled target that has been checked against it.

A target is the model as a log density of one flat vector. A placement is the devices and the precision of a run, and
its price is the estimated seconds of a default fit there. A `Form` says which density of a model is meant: in what
coordinates, and with which rewrites. A shortcut is any centring, hoisting, rewrite or cache; a plain target has none.
Derived variables are made after sampling, as discrete parameters are. A fit may show a formula's parameters under
other names.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import numpy as np

from ppl._api.finishing import finish
from ppl._api.warm_start import earlier_fit
from ppl._fit.fit import Fit, Groups, as_fit, is_fit, with_data
from ppl._fit.restating import reported_names, restated_start, shown_names
from ppl._graph.cache import use_disk_cache
from ppl._graph.epochs import fresh_traces, library_code
from ppl._graph.tracing import precision, trace_afresh
from ppl._language.layout import Layout
from ppl._language.notices import notify
from ppl._log_density import LogDensity
from ppl._model import Model, as_model
from ppl._rewrites.target import Form, model_target
from ppl._speedups.blocks import Hardware
from ppl._target import Point, Target
from ppl._trees import Selection, selected
from ppl._utils.arrays import PyTree, Shape
from ppl._utils.blas import one_blas_thread
from ppl._utils.errors import ModelError, brief, warn
from ppl._utils.memory import require_memory
from ppl.ad import Backend
from ppl.ad._backends import is_compiled
from ppl.ad._selection import resolve
from ppl.inference._adaptation.earlier_fit import EarlierFit
from ppl.inference._adaptation.starts import Init, find_starts
from ppl.inference._compiled import CompiledTarget
from ppl.inference._placement import Placement, explaining_lack_of_memory
from ppl.inference._prices import Work, nuts_seconds
from ppl.inference._verification import check_program

Result = TypeVar("Result")


class Source:
    """The model or `LogDensity` that a user passed to be fitted. Its other methods are for use within `opened`.

    `where` names the user's call in a refusal. A fold is a refit of some of the data: the user has had its notices
    already, and its fit is matched with no other model.
    """

    layout: Layout | None = None  # the sites of a model; a `LogDensity` has none

    def __init__(self, model: Model | LogDensity, where: str, is_fold: bool = False) -> None:
        self.model = model if isinstance(model, LogDensity) else as_model(model, where)
        self._is_fold = is_fold

    @contextmanager
    def opened(self, ad: Backend | str | None, placement: Placement) -> Iterator[None]:
        """A context in which the model is traced and run, in the precision of the placement.

        Entering it sets `dim`, `names` (the variables that a fit can store), `layout`, and `placements` (where the run
        may go). It also gives the model's notices to the user, unless this is a fold.
        """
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
                self.dim = self.layout.coordinates.dim
                self.names = list(self.layout.of_kind("param", "deterministic", "draw"))
            else:
                self.dim = self.model.dim
                self.names = list(self.model._parts)
            yield

    @cached_property
    def work(self) -> Work:
        """The work of one gradient of the model as written, by which an engine and a device are chosen.

        It is 0 for a model that runs in Python, and for a `LogDensity` that has only one placement.
        """
        if not is_compiled(self._backend):
            return Work(0)
        if self.layout is not None:
            return Work.of(self.layout.graph)
        if len(self.placements) == 1:  # with no device to choose, a `LogDensity` is not worth a trace
            return Work(0)
        assert isinstance(self.model, LogDensity)
        return Work.of(trace_afresh(self.model, np.zeros(self.dim)))

    def cheapest_placement(self, work: Work) -> Placement:
        """Where gradients that take this work are priced lowest."""
        return min(self.placements, key=lambda placement: nuts_seconds(work, self.dim, placement))

    def placed_by_size(self) -> Placement:
        """Set `placement` to the cheapest one for the model as written, and return it."""
        self.placement = self.cheapest_placement(self.work)
        return self.placement

    def compiled(self, target: Target, *, plain: bool = False) -> CompiledTarget:
        """A target, compiled for this backend and placement. It has not been checked."""
        return CompiledTarget(target, self._backend, self.placement, plain=plain)

    def target(self, form: Form, *, plain: bool = False) -> Target:
        """What a sampler sees of the model in this form. With `plain` it takes no shortcut."""
        if isinstance(self.model, LogDensity):
            return self.model._target(is_compiled(self._backend))
        assert self.layout is not None
        devices = len(self.placement.devices) if self.placement.shards_rows else 1
        form = form._replace(hardware=Hardware(self.placement.on_cpu, devices))
        if plain:
            form = form._replace(centring=None)
        return model_target(self.model._interpret, self.layout, form, plain)

    def sound(
        self,
        target: Target,
        form: Form,
        start: Callable[[CompiledTarget], tuple[np.ndarray, Result]],
        plain: bool = False,
    ) -> Result:
        """Compile a target, call `start` with it, and check the compiled program against the model as written.

        `start` returns the positions to check at, and a result, which is returned from here. If the check fails, it
        warns and does all that again with no shortcut. If that fails too, it warns again and returns that result. A
        model that gives other numbers from run to run is refused.
        """
        compiled = self.compiled(target, plain=plain)
        positions, result = start(compiled)
        fault = check_program(compiled, positions)
        # A model that changes from run to run would explain a fault. One that runs in Python (it has no `split`) is
        # always tested for that, since the check skips it.
        if fault or compiled.split is None:
            target.require_steady()
        if not fault:
            return result
        problem = f"the compiled model differs from the model as written: at a starting point {fault}"
        if plain:
            warn(
                f"{problem}. That is so with no shortcut too; check that each custom derivative rule returns its "
                "function's value"
            )
            return result
        warn(f"{problem}. It is compiled again with no centring, hoisting, rewrite or cache, which may be slower")
        target = self.target(form, plain=True).keeping(target.record_shapes.values)
        return self.sound(target, form, start, plain=True)

    def started(self, form: Form, count: int, init: Init, seed: int) -> tuple[CompiledTarget, Point]:
        """The model in this form, compiled and checked, and `count` starting points."""
        init = self.named(init)
        if init is not None and not isinstance(init, Mapping):
            raise ModelError(f"init must be a dict of values by parameter name, not {brief(init)}")
        # About a hundred vectors, for the starts and the history of L-BFGS.
        require_memory(800 * self.dim, f"working in {self.dim:,} dimensions", "check the shape of each parameter")

        def start(compiled: CompiledTarget) -> tuple[np.ndarray, tuple[CompiledTarget, Point]]:
            compiled.warm()
            starts = find_starts(compiled, count, self.restated(init), seed)
            return starts.position, (compiled, starts)

        return self.sound(self.target(form), form, start)

    def named(self, init: PyTree) -> Init:
        """`init` by the names of variables. That of a `LogDensity` may come as whole pytrees."""
        if isinstance(self.model, LogDensity) and not is_fit(init):
            return self.model._named(init)
        return init

    def restated(self, init: Init) -> Init:
        """`init` in terms of the parameters. It may come as a fit, or with the names that a fit shows."""
        if is_fit(init):
            return earlier_fit(init, self._shapes(), self.layout)
        if init is None or isinstance(init, EarlierFit) or self.layout is None:
            return init
        if isinstance(init, Sequence):
            return [restated_start(each, self.layout) for each in init]
        return restated_start(init, self.layout)

    def _shapes(self) -> dict[str, Shape]:
        """The shape of each continuous parameter's value."""
        if isinstance(self.model, LogDensity):
            return self.model._parts.shapes
        assert self.layout is not None
        return {name: self.layout.sites[name].shape for name in self.layout.coordinates}

    def wanted(self, keep: Selection) -> list[str]:
        """The sites that `keep` asks for, by their own names or by those that a fit shows."""
        reported = reported_names(self.layout) if self.layout else {}
        asked = selected(keep, dict.fromkeys([*self.names, *reported.values()]), "keep")
        return [name for name in self.names if name in asked or reported.get(name) in asked]

    def shown(self, wanted: Collection[str]) -> Collection[str]:
        """The names under which a fit shows these sites."""
        return shown_names(wanted, self.layout) if self.layout else wanted

    def check_diagnosed_are_kept(self, diagnose: Selection, wanted: Collection[str]) -> None:
        """Refuse to judge convergence by a variable that the fit will not hold."""
        selected(diagnose, self.shown(wanted), "ppl.sample: of the variables that are kept, diagnose")

    def recorded(self, wanted: Collection[str]) -> list[str]:
        """The variables that the run itself must store, so that the fit can hold the wanted ones.

        Derived ones are left out. Every continuous parameter is added if one of those is wanted, or if the model has a
        `ppl.check`.
        """
        layout = self.layout
        if layout is None:
            return list(wanted)
        needed = set(wanted)
        if layout.of_kind("check") or needed.intersection(layout.derived):
            needed.update(layout.coordinates)
        return [name for name in self.names if name in needed and name not in layout.derived]

    def derived_size(self, wanted: Collection[str]) -> int:
        """How many numbers of each draw are derived after the run."""
        layout = self.layout
        if layout is None:
            return 0
        return sum(math.prod(layout.sites[name].shape) for name in layout.derived if name in wanted)

    def fit(self, groups: Groups, wanted: Collection[str], seed: int) -> Fit:
        """The fit of a run's groups of draws, which are finished in place."""
        if isinstance(self.model, Model) and self.layout:
            finish(groups, self.model, self.layout, wanted, seed, self._is_fold)
            groups = with_data(groups, self.layout)
        return as_fit(groups)
