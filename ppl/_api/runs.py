"""Choose the sampler for a fit, and see its run through. A run that does not suit hands over to the next kind."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np

from ppl._api.completion import complete
from ppl._api.settings import Settings
from ppl._api.source import Source
from ppl._diagnostics.conflicts import far_from_their_priors
from ppl._diagnostics.convergence import has_converged
from ppl._diagnostics.diagnostics import judged_part
from ppl._fit.fit import Groups, groups_of
from ppl._language.layout import Layout
from ppl._model import Model
from ppl._regression.normal_prior import NotMixed
from ppl._rewrites.mixed import mixed_model
from ppl._rewrites.target import Form
from ppl._target import Target
from ppl._utils.errors import ModelError
from ppl._utils.memory import require_memory
from ppl.ad import Reverse
from ppl.inference import NUTS, Gibbs
from ppl.inference._adaptation.optimised_starts import where_starts_lead
from ppl.inference._adaptation.starts import Init
from ppl.inference._compiled import CompiledTarget
from ppl.inference._gibbs import costs
from ppl.inference._gibbs.design import design_of
from ppl.inference._gibbs.sweep import Plan
from ppl.inference._placement import Placement
from ppl.inference._runtime import gibbs_run
from ppl.inference._runtime.checkpoint import Checkpoint
from ppl.inference._runtime.draws import FEWER_DRAWS, Draws
from ppl.inference._runtime.gibbs_run import GibbsRun, Sweeps
from ppl.inference._runtime.hamiltonian_run import HamiltonianRun
from ppl.inference._runtime.run import HandOver, Run
from ppl.inference._runtime.surrogate_run import PoorSurrogate, SurrogateRun
from ppl.inference._surrogate.request import Wanted

# Gibbs repays its longer compiling from so many coordinates and rows: many of either, and some of the other.
_WORTH_GIBBS = (500, 1000), (100, 20_000)
_WARMUP_FOR_SURROGATE = 50  # with less, its last draws cannot tell whether a surrogate suits


@dataclass
class Launcher:
    """Its runs are closed with `stack`."""

    source: Source
    settings: Settings
    seed: int
    wanted: list[str]
    saved: Checkpoint | None
    stack: ExitStack

    def completed(self) -> Groups:
        settings = self.settings
        notes = self.saved.hand_overs if self.saved else {}

        def completed_by(run: Run, sampler: str) -> Groups:
            groups = complete(run, settings, self.source.layout, self.saved, self._has_converged)
            groups["posterior"].attrs.update(notes, seed=self.seed, sampler=sampler)
            return groups

        def hand_over(kind: str, reason: HandOver) -> None:
            notes[f"{kind}_handed_over"] = str(reason)
            if self.saved:
                self.saved.abandon()

        try:
            if run := self._gibbs():
                return completed_by(run, "Gibbs")
        except HandOver as reason:
            hand_over("gibbs", reason)
        if isinstance(settings.sampler, Gibbs):
            settings = replace(settings, sampler=NUTS())
        if not (self.saved and self.saved.setting("device layout") == "vectorised"):
            self.source.placed_by_size()
        surrogate = self._wanted_surrogate()
        while True:
            try:
                return completed_by(self._hamiltonian(settings, surrogate), type(settings.sampler).__name__)
            except PoorSurrogate as reason:
                hand_over("surrogate", reason)
                surrogate = None if reason.centre is None else Wanted(self._bulk, reason.centre)

    def _has_converged(self, groups: Groups, min_ess: float) -> bool:
        """Whether the draws so far are enough. A variable that `diagnose` names may be made only with the fit."""
        posterior = groups["posterior"]
        if self.settings.diagnose is not None:
            fit = self.source.fit({"posterior": posterior}, self.wanted, self.seed)
            posterior = judged_part(groups_of(fit, "sample")["posterior"], self.settings.diagnose)
        return has_converged(posterior, min_ess)

    def _wanted_surrogate(self) -> Wanted | None:
        """A checkpoint goes on as it began. An accelerator takes a gradient as quickly as the host scores a draw."""
        if self.saved and self.saved.stored:
            stored = self.saved.arrays("surrogate/")
            return Wanted(self._bulk, stored=stored) if stored.pop("log_density", None) is not None else None
        settings, placement = self.settings, self.source.placement
        is_judged = settings.planned_warmup >= _WARMUP_FOR_SURROGATE
        is_possible = settings.rewrite and is_judged and placement.on_cpu and placement.dtype == np.float64
        return Wanted(self._bulk) if is_possible else None

    def _bulk(self) -> np.ndarray:
        """Where the starts of plain NUTS lead."""
        exact = self.source.compiled(self.source.target(Form()).keeping([]))
        return where_starts_lead(exact, self.settings.chains, self.settings.init, self.seed)

    def _gibbs(self) -> Run | None:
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
        layout = self.source.layout
        assert layout is not None
        affordable = math.inf if is_asked else costs.sweeps_for_a_draw_of_nuts(plan, layout.graph.operations())
        can_start = plan.design.prior.can_start_from(_given_names(settings.init))
        if not (is_asked or began or (plan.design.trees and can_start and affordable >= 1)):
            return None
        settings = replace(settings, sampler=Gibbs())
        warmup = gibbs_run.WARMUP if settings.warmup is None else settings.warmup
        sweeps = self.stack.enter_context(closing(Sweeps(plan, placement, self.seed, settings.executor)))
        target = self.source.target(Form(centring=None, rewrite=False)).keeping(self.source.recorded(self.wanted))
        self._claim(settings, target, placement, warmup, GibbsRun.statistics)
        store = self._store(settings, target, warmup, GibbsRun.statistics)
        recorder = CompiledTarget(target.records_only(), Reverse(), placement)

        def judge(positions: np.ndarray) -> None:
            """Gibbs and NUTS take other ways from the same starts, so where there may be two modes NUTS decides."""
            if not is_asked and (far := far_from_their_priors(layout, target, positions, ())):
                raise HandOver(f"it took {far} far outside its prior, where NUTS may find another mode")

        return GibbsRun(sweeps, recorder, store, warmup, settings.init, affordable, judge)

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

    def _hamiltonian(self, settings: Settings, surrogate: Wanted | None) -> Run:
        source, saved = self.source, self.saved
        rewrite = settings.rewrite or surrogate is not None
        form = Form(sites=saved.centred_sites if saved else None, rewrite=rewrite, surrogate=surrogate)
        target = source.target(form).keeping(source.recorded(self.wanted))
        self._claim(settings, target, source.placement, settings.planned_warmup, HamiltonianRun.statistics)

        def start(compiled: CompiledTarget) -> tuple[np.ndarray, Run]:
            kind = SurrogateRun if compiled.target.correction else HamiltonianRun
            store = self._store(settings, target, settings.planned_warmup, kind.statistics)
            run = kind(settings.adaptor(compiled, self.seed), store, settings.executor)
            self.stack.enter_context(closing(run)).start()
            return run.state.point.position, run

        return source.sound(target, form, start)

    def _store(self, settings: Settings, target: Target, warmup: int, statistics: Mapping[str, type]) -> Draws:
        shapes = target.record_shapes.values
        return Draws(shapes, statistics, settings.chains, warmup, settings.thin, settings.save_warmup)

    def _claim(
        self, settings: Settings, target: Target, placement: Placement, warmup: int, statistics: Mapping[str, type]
    ) -> None:
        """Refuse, before anything is compiled, draws that would not fit and a checkpoint of another run."""
        store = self._store(settings, target, warmup, statistics)
        later = 8 * settings.chains * (settings.draws // settings.thin) * self.source.derived_size(self.wanted)
        require_memory(store.size(warmup + settings.draws) + later, "the draws", FEWER_DRAWS)
        settings.check_length()
        if self.saved:
            identity = settings.identity(target, placement, self.seed, self.source.layout)
            self.saved.claim(identity, target, placement.dtype)


def _given_names(init: Init) -> list[set[str]]:
    """The parameters that each chain's start names."""
    return [set(each) for each in (init if isinstance(init, Sequence) else [init or {}])]


def _is_large(layout: Layout) -> bool:
    outcome = max(layout.of_kind("observe").values(), key=lambda site: math.prod(site.shape), default=None)
    if outcome is None or outcome.family not in ("Normal", "LogNormal"):
        return False
    return any(layout.coordinates.dim >= dim and math.prod(outcome.shape) >= rows for dim, rows in _WORTH_GIBBS)
