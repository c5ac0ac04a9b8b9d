"""See a run through to its groups of draws: stopping rules, interrupts, and what the fit says of it."""

import json
import math
import time

import numpy as np

from ppl._api.settings import MAX_TRANSITIONS, Settings
from ppl._errors import warn
from ppl._memory import fits_in_memory
from ppl._model.layout import Layout
from ppl._results.convergence import has_converged
from ppl._results.fit import Groups, dataset
from ppl.inference._adaptation.starts import start_groups
from ppl.inference._runtime.checkpoint import Checkpoint
from ppl.inference._runtime.progress import Progress
from ppl.inference._runtime.run import Run
from ppl.inference._runtime.state import State
from ppl.inference._verification import check_rounding

_MAX_EXTENSION = 50  # how many times `draws` a run may take to reach `min_ess`


def complete(run: Run, settings: Settings, layout: Layout | None, saved: Checkpoint | None, started: float) -> Groups:
    progress, interrupted = Progress() if settings.progress else None, False
    draws, compiling = settings.draws, run.compile_time

    def after_block(state: State) -> None:
        if progress:
            progress.update(state, run.warmup, draws)
        if saved:
            saved.save(run)

    try:
        run.until(draws, after_block)
        while further := _extension(run, settings, layout, draws):
            run.until(draws := further, after_block)
    except KeyboardInterrupt:
        if not run.draws.rows(run.state.transitions):
            raise
        interrupted = True
    finally:
        if saved:
            saved.save(run, now=True)
        seconds = time.perf_counter() - started - (run.compile_time - compiling)
        if progress:
            progress.close(run.state, run.warmup, draws)
    groups, state, placement = _groups(run, settings, layout, draws), run.state, run.target.placement
    if not interrupted and placement.dtype == np.float32:
        check_rounding(run.target, state.point.position, state.adaptation.scale, state.adaptation.centring)
    if not interrupted and (lost := run.adaptor.lost_mode(state.adaptation)):
        groups["posterior"].attrs["lost_mode"] = json.dumps({"chain": lost[0], "share": lost[1]})
    stored = int(groups["sample_stats"]["diverging"].sum())
    groups["posterior"].attrs.update(
        seed=run.adaptor.seed,
        sampler=type(settings.sampler).__name__,
        device=str(placement),
        dtype=placement.dtype.name,
        tuning_steps=run.warmup,
        sampling_time=seconds,
        compile_time=run.compile_time,
        gradient_evaluations=state.gradient_evaluations,
        unstored_divergences=int(state.divergences.sum()) - stored if state.transitions <= run.warmup + draws else 0,
        partial=int(interrupted),  # netCDF has no booleans
        shortcuts=", ".join(run.target.split.optimisations if run.target.split else ()) or "none",
        rewritten_rows=json.dumps(run.target.target.rewritten.notes if run.target.target.rewritten else {}),
        **_warmup_choices(run),
    )
    return groups


def _extension(run: Run, settings: Settings, layout: Layout | None, draws: int) -> int | None:
    """How many draws to sample on to, if `min_ess` asks for that."""
    if settings.min_ess is None or has_converged(_groups(run, settings, layout, draws)["posterior"], settings.min_ess):
        return None
    further = min(MAX_TRANSITIONS - run.warmup, _MAX_EXTENSION * settings.draws, math.ceil(1.5 * draws))
    if further > draws and fits_in_memory(run.draws.size(run.warmup + further)):
        return further
    limit = f"the cap of {_MAX_EXTENSION} × draws" if further <= draws else "what memory holds"
    warn(
        f"min_ess={settings.min_ess} with R-hat ≤ 1.01 was not reached in {draws} draws a chain, which is {limit}; "
        "see ppl.diagnose(fit), or raise draws"
    )
    return None


def _groups(run: Run, settings: Settings, layout: Layout | None, draws: int) -> Groups:
    rows = int(run.draws.rows(min(run.warmup + draws, run.state.transitions)))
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
    """What warm-up chose, as attributes: text and numbers, and JSON for what is by site.

    Each is the median over the chains.
    """
    chosen, target = run.state.adaptation, run.target.target

    def by_site(arrays: dict[str, np.ndarray]) -> str:
        return json.dumps({name: array.tolist() for name, array in arrays.items()}, separators=(",", ":"))

    scale, degrees = (
        np.median(chosen.scale, 0),
        target.reparameteriser.degrees(chosen.centring) if target.reparameteriser else {},
    )
    moves = [
        dict(zip(("transition", "chain", "source", "negligible"), move, strict=True))
        for move in chosen.rescues.tolist()
    ]
    return {
        "metric": chosen.correlation.kind if run.adaptor.mass_matrix.adapts else "unit",
        "metric_scales": by_site({name: target.coordinates.take(scale, name) for name in target.coordinates}),
        "step_size": float(np.median(chosen.step.size)),
        "centring": by_site({name: degree.round(3) for name, degree in degrees.items()}),
        "trajectory_floor": float(chosen.floor.width),
        "refined": int(chosen.is_refined),
        "warmup_settled": int(chosen.has_settled),
        "rescues": json.dumps([move | {"negligible": bool(move["negligible"])} for move in moves]),
    }
