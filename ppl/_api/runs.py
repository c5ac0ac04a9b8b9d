"""Choose the sampler for a fit, and start its run."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from ppl._api.settings import Settings
from ppl._api.source import Source
from ppl._decorator import Model
from ppl._errors import ModelError
from ppl._memory import require_memory
from ppl._mixed_model import NotMixed
from ppl._model.layout import Layout
from ppl._rewrites.mixed import mixed_model
from ppl._rewrites.target import Form
from ppl._target import Target
from ppl.ad import Reverse
from ppl.inference import NUTS, Gibbs
from ppl.inference._compiled import CompiledTarget
from ppl.inference._gibbs.design import design_of
from ppl.inference._gibbs.sweep import Plan
from ppl.inference._placement import Placement
from ppl.inference._runtime import draws, gibbs_run
from ppl.inference._runtime.checkpoint import Checkpoint
from ppl.inference._runtime.draws import FEWER_DRAWS, Draws
from ppl.inference._runtime.gibbs_run import GibbsRun, Sweeps
from ppl.inference._runtime.hamiltonian_run import HamiltonianRun
from ppl.inference._runtime.run import Run

# Gibbs repays its longer compiling from so many coordinates and rows: many of either, and some of the other.
_WORTH_GIBBS = (500, 1000), (100, 20_000)
_MAX_HYPER_COST = 100_000  # in operations; each sweep evaluates the hyperparameters' terms many times


@dataclass
class Launcher:
    """Its runs are closed with `stack`."""

    source: Source
    settings: Settings
    seed: int
    wanted: list[str]
    saved: Checkpoint | None
    stack: ExitStack

    def gibbs(self) -> Run | None:
        """A run of the Gibbs sampler if that was asked for, or if no sampler was and it pays."""
        settings, began = self.settings, self.saved and self.saved.setting("sampler")
        is_asked = isinstance(settings.sampler, Gibbs)
        if not (is_asked or settings.is_automatic) or (began and began[0] != "Gibbs"):
            return None
        if not (is_asked or began or (self.source.layout and settings.rewrite and _is_large(self.source.layout))):
            return None
        try:
            plan, placement = self._gibbs_plan()
        except NotMixed as error:
            if is_asked:
                raise ModelError(f"Gibbs takes a linear mixed model, but {error}; use ppl.NUTS()") from None
            return None
        if not (is_asked or began or (plan.design.trees and plan.design.model.hyper_cost <= _MAX_HYPER_COST)):
            return None
        settings = replace(settings, sampler=Gibbs())
        warmup = gibbs_run.WARMUP if settings.warmup is None else settings.warmup
        sweeps = self.stack.enter_context(closing(Sweeps(plan, placement, self.seed, settings.executor)))
        target = self.source.target(Form(centring=None, rewrite=False)).keeping(self.source.recorded(self.wanted))
        store = self._claimed(settings, target, placement, warmup, gibbs_run.STATISTICS)
        run = GibbsRun(
            sweeps, CompiledTarget(target.records_only(), Reverse(), placement), store, warmup, settings.init
        )
        self.source.examine(run.start_values)  # while the sweep compiles
        return run

    def _gibbs_plan(self) -> tuple[Plan, Placement]:
        """Its chains are threads, so they run on the CPU unless the user chose a device."""
        model, layout, placement = self.source.model, self.source.layout, self.source.placement
        if not isinstance(model, Model) or layout is None:
            raise NotMixed("this is a LogDensity")
        if placement.dtype != np.float64 or len(placement.devices) > 1:
            raise NotMixed("also float64 and one device")
        with np.errstate(all="ignore"):
            plan = Plan(design_of(mixed_model(model._interpret, layout)))
        return plan, placement.fallback or replace(placement, vectorised=False)

    def hamiltonian(self) -> Run:
        """A run of NUTS, unless another sampler that follows gradients was asked for."""
        source, saved, settings = self.source, self.saved, self.settings
        if isinstance(settings.sampler, Gibbs):
            settings = replace(settings, sampler=NUTS())
        if not (saved and saved.setting("device layout") == "vectorised"):
            source.placed_by_size()
        form = Form(sites=saved.centred_sites if saved else None, rewrite=settings.rewrite)
        target = source.target(form).keeping(source.recorded(self.wanted))
        store = self._claimed(settings, target, source.placement, settings.planned_warmup, draws.STATISTICS)

        def start(compiled: CompiledTarget) -> tuple[np.ndarray, Run]:
            run = HamiltonianRun(settings.adaptor(compiled, self.seed), store, settings.executor)
            self.stack.enter_context(closing(run)).start()
            return run.state.point.position, run

        return source.sound(target, form, start)

    def _claimed(
        self, settings: Settings, target: Target, placement: Placement, warmup: int, statistics: dict
    ) -> Draws:
        """The store for a run's draws, once it is known that they fit and that the checkpoint is this run's."""
        shapes = target.record_shapes.values
        store = Draws(shapes, statistics, settings.chains, warmup, settings.thin, settings.save_warmup)
        later = 8 * settings.chains * (settings.draws // settings.thin) * self.source.derived_size(self.wanted)
        require_memory(store.size(warmup + settings.draws) + later, "the draws", FEWER_DRAWS)
        settings.check_length()
        if self.saved:
            identity = settings.identity(target, placement, self.seed, self.source.layout)
            self.saved.claim(identity, target, placement.dtype)
        return store


def _is_large(layout: Layout) -> bool:
    outcome = max(layout.of_kind("observe").values(), key=lambda site: math.prod(site.shape), default=None)
    if outcome is None or not outcome.distribution.startswith(("Normal(", "LogNormal(")):
        return False
    return any(layout.coordinates.dim >= dim and math.prod(outcome.shape) >= rows for dim, rows in _WORTH_GIBBS)
