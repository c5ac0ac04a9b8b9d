"""One call of `sample`, from its first state to its groups of draws: stopping rules, interrupts and all."""

import json
import math
import time

import numpy as np

from ppl._errors import warn
from ppl._memory import fits_in_memory
from ppl._modeling.layout import Layout
from ppl._results.convergence import has_converged
from ppl._results.fit import Groups, dataset
from ppl._sampling.settings import MAX_TRANSITIONS, Settings
from ppl.inference._checkpoint import Checkpoint
from ppl.inference._draws import Draws
from ppl.inference._engine import Engine
from ppl.inference._progress import Progress
from ppl.inference._runner import Runner
from ppl.inference._start import start_groups
from ppl.inference._state import State
from ppl.inference._trail import lost_mode

_MAX_EXTENSION = 50  # how many times `draws` a run may take to reach `min_ess`
_MAX_ROUNDING = 0.05  # of the log density; the accept step compares energies that differ by about 1


class Run:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        layout: Layout | None,
        store: Draws,
        saved: Checkpoint | None,
        state: State,
        started: float,
    ) -> None:
        self.settings, self.engine, self.layout, self.store, self.saved = (settings, engine, layout, store, saved)
        self.started = started
        if saved and saved.stored:
            state = saved.restore(state, engine, store)
        self.runner = Runner(engine, settings.sampler, settings.warmup, store, state, settings.movable)
        self.progress = Progress(settings.warmup) if settings.progress else None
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
            if self.progress:
                self.progress.close(self.runner.state, self.stop)
        if not interrupted and self.engine.placement.dtype == np.float32:
            self._check_rounding()
        groups = self._groups()
        with np.errstate(all="ignore"):
            lost = None if interrupted else lost_mode(self.runner.state, self.engine, ~self.settings.movable)
        if lost:
            groups["posterior"].attrs["lost_mode"] = json.dumps({"chain": lost[0], "share": lost[1]})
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
            unstored_divergences=int(state.divergences.sum()) - stored if state.transitions <= self.stop else 0,
            shortcuts=", ".join(self.engine.shortcuts) or "none",
            rescues=json.dumps(
                [
                    {"transition": transition, "chain": chain, "source": source, "negligible": bool(negligible)}
                    for transition, chain, source, negligible in state.rescues.tolist()
                ]
            ),
            partial=int(interrupted),  # netCDF has no booleans
        )
        return groups

    def _sample(self) -> None:
        settings = self.settings
        cap = min(MAX_TRANSITIONS, settings.warmup + _MAX_EXTENSION * settings.draws)
        while True:
            self.runner.run_until(self.stop, self._after_block)
            if settings.min_ess is None or has_converged(self._groups()["posterior"], settings.min_ess):
                return
            further = min(cap, self.stop + math.ceil((self.stop - settings.warmup) / 2))
            if further == self.stop or not fits_in_memory(self.store.size(further)):
                limit = f"the cap of {_MAX_EXTENSION} × draws" if further == self.stop else "what memory holds"
                warn(
                    f"min_ess={settings.min_ess} with R-hat ≤ 1.01 was not reached in {self.stop - settings.warmup} "
                    f"draws a chain, which is {limit}; see ppl.diagnose(fit), or raise draws"
                )
                return
            self.stop = further

    def _after_block(self, state: State) -> None:
        if self.progress:
            self.progress.update(state, self.stop)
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
