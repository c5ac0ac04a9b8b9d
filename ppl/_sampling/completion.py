"""See a run through to its groups of draws: stopping rules, interrupts, and what the fit says of it."""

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
from ppl.inference._adaptation.starts import start_groups
from ppl.inference._runtime.checkpoint import Checkpoint
from ppl.inference._runtime.progress import Progress
from ppl.inference._runtime.run import Run
from ppl.inference._runtime.state import State
from ppl.inference._verification import check_rounding

_MAX_EXTENSION = 50  # how many times `draws` a run may take to reach `min_ess`


def complete(run: Run, settings: Settings, layout: Layout | None, saved: Checkpoint | None, started: float) -> Groups:
    progress, interrupted = Progress(settings.warmup) if settings.progress else None, False
    stop: int = settings.warmup + settings.draws

    def after_block(state: State) -> None:
        if progress:
            progress.update(state, stop)
        if saved:
            saved.save(run)

    try:
        run.until(stop, after_block)
        while further := _extension(run, settings, layout, stop):
            run.until(stop := further, after_block)
    except KeyboardInterrupt:
        if not run.draws.rows(run.state.transitions):
            raise
        interrupted = True
    finally:
        if saved:
            saved.save(run, now=True)
        seconds = time.perf_counter() - started
        if progress:
            progress.close(run.state, stop)
    groups, state, placement = _groups(run, settings, layout, stop), run.state, run.target.placement
    if not interrupted and placement.dtype == np.float32:
        check_rounding(run.target, state.point.position, state.adaptation.scale, state.adaptation.tuning)
    if not interrupted and (lost := run.adaptor.lost_mode(state.adaptation)):
        groups["posterior"].attrs["lost_mode"] = json.dumps({"chain": lost[0], "share": lost[1]})
    stored = int(groups["sample_stats"]["diverging"].sum())
    groups["posterior"].attrs.update(
        seed=run.adaptor.seed,
        sampler=type(settings.sampler).__name__,
        device=str(placement),
        dtype=placement.dtype.name,
        tuning_steps=settings.warmup,
        sampling_time=seconds,
        compile_time=run.compile_time,
        gradient_evaluations=state.gradient_evaluations,
        unstored_divergences=int(state.divergences.sum()) - stored if state.transitions <= stop else 0,
        partial=int(interrupted),  # netCDF has no booleans
        shortcuts=", ".join(run.target.split.shortcuts if run.target.split else ()) or "none",
        **_warmup_choices(run),
    )
    return groups


def _extension(run: Run, settings: Settings, layout: Layout | None, stop: int) -> int | None:
    """How far to sample on, if `min_ess` asks for that."""
    if settings.min_ess is None or has_converged(_groups(run, settings, layout, stop)["posterior"], settings.min_ess):
        return None
    cap = min(MAX_TRANSITIONS, settings.warmup + _MAX_EXTENSION * settings.draws)
    further = min(cap, stop + math.ceil((stop - settings.warmup) / 2))
    if further > stop and fits_in_memory(run.draws.size(further)):
        return further
    limit = f"the cap of {_MAX_EXTENSION} × draws" if further == stop else "what memory holds"
    warn(
        f"min_ess={settings.min_ess} with R-hat ≤ 1.01 was not reached in {stop - settings.warmup} draws a chain, "
        f"which is {limit}; see ppl.diagnose(fit), or raise draws"
    )
    return None


def _groups(run: Run, settings: Settings, layout: Layout | None, stop: int) -> Groups:
    rows = int(run.draws.rows(min(stop, run.state.transitions)))
    split = min(rows, run.draws.warmup_rows)
    parts = {"": run.draws.read(split, rows)} | ({"warmup_": run.draws.read(0, split)} if split else {})
    groups = {}
    for prefix, tables in parts.items():
        groups[f"{prefix}posterior"] = dataset(tables["values"], layout)
        groups[f"{prefix}sample_stats"] = dataset(tables["statistics"], None)
    if (together := start_groups(settings.chains, settings.init)) is not None:
        groups["posterior"].coords["superchain"] = "chain", together
    return groups


def _warmup_choices(run: Run) -> dict[str, str | float]:
    """As attributes: text and numbers, and JSON for what is by site. Each is the median over the chains."""
    chosen, target = run.state.adaptation, run.target.target

    def by_site(arrays: dict[str, np.ndarray]) -> str:
        return json.dumps({name: array.tolist() for name, array in arrays.items()}, separators=(",", ":"))

    scale, degrees = np.median(chosen.scale, 0), target.tuner.degrees(chosen.tuning) if target.tuner else {}
    moves = [
        dict(zip(("transition", "chain", "source", "negligible"), move, strict=True))
        for move in chosen.rescues.tolist()
    ]
    return {
        "metric": chosen.correlation.kind if run.adaptor.mass_matrix.adapts else "unit",
        "metric_scales": by_site({name: target.coordinates.take(scale, name) for name in target.coordinates}),
        "step_size": float(np.median(chosen.step.size)),
        "centring": by_site({name: degree.round(3) for name, degree in degrees.items()}),
        "trajectory_floor": float(chosen.floor_width),
        "rescues": json.dumps([move | {"negligible": bool(move["negligible"])} for move in moves]),
    }
