"""From a model to a fit: model → target → compiled engine → blocks of draws → ArviZ."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import jax
import numpy as np

from ppl._compiler.cache import use_disk_cache
from ppl._errors import resolve_seed, warn
from ppl._memory import fits_in_memory
from ppl._modeling.density import model_target
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model, as_model
from ppl._results.convergence import has_converged
from ppl._results.diagnostics import warn_of_problems
from ppl._results.fit import Fit, Groups, as_fit, data_groups, dataset
from ppl._sampling.settings import Settings
from ppl._target import LogDensity, Target
from ppl.ad._backends import is_compiled
from ppl.ad._selection import resolve
from ppl.inference import HMC, NUTS, ChEES
from ppl.inference._checkpoint import Checkpoint
from ppl.inference._draws import Draws
from ppl.inference._engine import Engine
from ppl.inference._placement import place
from ppl.inference._progress import Progress
from ppl.inference._runner import Runner
from ppl.inference._start import first_state, start_groups
from ppl.inference._state import State

_MAX_EXTENSION = 50  # how many times `draws` a run may take to reach `min_ess`
_MAX_ROUNDING = 0.05  # of the log density; the accept step compares energies that differ by about 1


def sample(
    model: Model | LogDensity,
    sampler: NUTS | HMC | ChEES | None = None,
    *,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    seed: int | None = None,
    init: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    progress: bool | str = "auto",
    thin: int = 1,
    keep: str | Sequence[str] | None = None,
    save_warmup: bool = False,
    min_ess: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    executor: Executor | None = None,
) -> Fit:
    """Draw from a model's posterior, with `NUTS()` unless told otherwise, and return what ArviZ reads.

    draws, thin: each chain's transitions after warm-up, of which `draws // thin` are stored.
    warmup: each chain's transitions of tuning; None takes the library's default.
    seed: fixes the draws. Without one, the seed that was used is in `fit.posterior.attrs`.
    init: constrained values of some or all parameters, or a list of such dicts, one for each chain.
    keep: the names of the variables to store.
    min_ess: sample on until every bulk and tail ESS reaches this and R-hat is at most 1.01.
    checkpoint: a file to save the run in as it goes; the same call goes on from there.
    device, dtype: "cpu", "gpu", "tpu", or JAX devices; "float32" or "float64". None follows JAX.
    executor: a `concurrent.futures.Executor` to run the chains on.

    Ctrl-C returns the draws finished so far. Doubts about the result are issued as `SamplingWarning`.
    """
    model = model if isinstance(model, LogDensity) else as_model(model, "ppl.sample")
    settings = Settings(
        sampler, draws, warmup, chains, init, progress, thin, keep, save_warmup, min_ess, executor
    )
    backend, kernel = resolve(settings.sampler.ad), settings.sampler._kernel
    placement = place(device, dtype, settings.chains, kernel.in_lockstep)
    saved = None if checkpoint is None else Checkpoint(checkpoint)
    seed = resolve_seed(saved.stored["seed"] if seed is None and saved and saved.stored else seed)
    use_disk_cache()

    with jax.enable_x64(placement.dtype == np.float64):
        layout, target = _target(model, is_compiled(backend))
        names = settings.kept(layout.of_kind("param", "deterministic") if layout else ["x"])
        stored = {name: target.record_shapes.values[name] for name in names}
        store = Draws(stored, settings.chains, settings.warmup, settings.thin, settings.save_warmup)
        store.reserve(settings.warmup + settings.draws)
        with closing(
            Engine(target.keeping(stored), kernel, settings.sampler.metric, placement, seed)
        ) as engine:
            if saved:
                saved.claim(settings.identity(engine, layout, stored))
            engine.prepare(backend, executor)
            groups = _Run(settings, engine, layout, store, saved).complete()
    warn_of_problems(groups["posterior"], groups["sample_stats"])
    return as_fit(groups | data_groups(layout))


def _target(model: Model | LogDensity, compiled: bool) -> tuple[Layout | None, Target]:
    if isinstance(model, LogDensity):
        return None, model._target(compiled)
    layout = model._layout(traceable=compiled)
    layout.notify()
    return layout, model_target(model._interpret, layout)


class _Run:
    """One call's way from its first state to its groups of draws."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        layout: Layout | None,
        store: Draws,
        saved: Checkpoint | None,
    ) -> None:
        self.settings, self.engine, self.layout, self.store, self.saved = (
            settings,
            engine,
            layout,
            store,
            saved,
        )
        self.started = time.perf_counter()
        state = first_state(engine, settings.sampler, settings.init, adapts=settings.warmup > 0)
        if saved and saved.stored:
            state = saved.restore(state, engine, store)
        self.runner = Runner(engine, settings.sampler, settings.warmup, store, state)
        self.progress = Progress(bool(settings.progress), settings.warmup)
        self.stop = settings.warmup + settings.draws

    def complete(self) -> Groups:
        interrupted = False
        try:
            self._sample()
        except KeyboardInterrupt:
            if not self.store.rows(self.runner.state.transitions):
                raise
            interrupted = True
        finally:
            if self.saved:
                self.saved.save(self.runner.state, self.engine, self.store, now=True)
            seconds = time.perf_counter() - self.started
            self.progress.close(self.runner.state)
        if not interrupted and self.engine.placement.dtype == np.float32:
            self._check_rounding()
        groups = self._groups()
        state, stored = self.runner.state, int(groups["sample_stats"]["diverging"].sum())
        groups["posterior"].attrs.update(
            seed=self.engine.seed,
            sampler=type(self.settings.sampler).__name__,
            device=str(self.engine.placement),
            dtype=self.engine.placement.dtype.name,
            tuning_steps=self.settings.warmup,
            sampling_time=seconds,
            compile_time=self.engine.compile_time,
            gradient_evaluations=int(state.gradient_evaluations),
            unstored_divergences=int(state.divergences.sum()) - stored
            if state.transitions <= self.stop
            else 0,
            partial=int(interrupted),  # netCDF has no booleans
        )
        return groups

    def _sample(self) -> None:
        settings = self.settings
        cap = settings.warmup + _MAX_EXTENSION * settings.draws
        while True:
            self.progress.aim(self.stop)
            self.runner.run_until(self.stop, self._after_block)
            if settings.min_ess is None or has_converged(self._groups()["posterior"], settings.min_ess):
                return
            further = min(cap, self.stop + math.ceil((self.stop - settings.warmup) / 2))
            if further == self.stop or not fits_in_memory(self.store.size(further)):
                limit = (
                    f"the cap of {_MAX_EXTENSION} × draws" if further == self.stop else "what memory holds"
                )
                warn(
                    f"min_ess={settings.min_ess} with R-hat ≤ 1.01 was not reached in {self.stop - settings.warmup} "
                    f"draws a chain, which is {limit}; see ppl.diagnose(fit), or raise draws"
                )
                return
            self.stop = further

    def _after_block(self, state: State) -> None:
        self.progress.update(state)
        if self.saved:
            self.saved.save(state, self.engine, self.store)

    def _check_rounding(self) -> None:
        if (noise := self.runner.rounding_noise()) > _MAX_ROUNDING:
            warn(
                f"float32 rounding moves the log density by about {noise:.2g}, enough to spoil the accept step "
                'and bias the draws; use dtype="float64"'
            )

    def _groups(self) -> Groups:
        rows = int(self.store.rows(min(self.stop, self.runner.state.transitions)))
        split = min(rows, self.store.warmup_rows)
        parts = {"": self.store.read(split, rows)} | ({"warmup_": self.store.read(0, split)} if split else {})
        groups = {}
        for prefix, tables in parts.items():
            groups[f"{prefix}posterior"] = dataset(tables["values"], self.layout)
            groups[f"{prefix}sample_stats"] = dataset(tables["statistics"], None)
        if (together := start_groups(self.settings.chains, self.settings.init)) is not None:
            groups["posterior"].coords["superchain"] = "chain", together
        return groups
