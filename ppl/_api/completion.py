"""See a run through to its groups of draws: stopping rules, interrupts, and what the fit says of it."""

import math
import time
from collections.abc import Callable

from ppl._api.settings import MAX_TRANSITIONS, Settings
from ppl._diagnostics.conflicts import far_from_their_priors
from ppl._fit.fit import Groups, dataset
from ppl._language.layout import Layout
from ppl._utils.errors import warn
from ppl._utils.memory import fits_in_memory
from ppl.inference._adaptation.starts import start_groups
from ppl.inference._runtime.checkpoint import Checkpoint
from ppl.inference._runtime.progress import Progress
from ppl.inference._runtime.run import Run

_MAX_EXTENSION = 50  # how many times `draws` a run may take to reach `min_ess`
StoppingRule = Callable[[Groups, float], bool]  # whether the draws so far reach a `min_ess`


def complete(
    run: Run, settings: Settings, layout: Layout | None, saved: Checkpoint | None, has_converged: StoppingRule
) -> Groups:
    started, draws, compiling = time.perf_counter(), settings.draws, run.compile_time
    progress, interrupted = Progress() if settings.progress else None, False
    if saved:
        saved.restore(run)

    def after_block() -> None:
        if progress:
            progress.update(run.status, run.warmup, draws)
        if saved:
            saved.save(run)

    try:
        run.until(draws, after_block)
        while further := _extension(run, settings, layout, draws, has_converged):
            run.until(draws := further, after_block)
    except KeyboardInterrupt:
        if not run.draws.rows(run.status.transitions):
            raise
        interrupted = True
    finally:
        if saved:
            saved.save(run, now=True)
        seconds = time.perf_counter() - started - (run.compile_time - compiling)
        if progress:
            progress.close(run.status, run.warmup, draws)
    groups, status, placement = _groups(run, settings, layout, draws), run.status, run.target.placement
    stored = int(groups["sample_stats"]["diverging"].sum())
    groups["posterior"].attrs.update(
        device=str(placement),
        dtype=placement.dtype.name,
        tuning_steps=run.warmup,
        sampling_time=run.start_time + seconds,
        compile_time=run.compile_time,
        unstored_divergences=int(status.divergences.sum()) - stored if status.transitions <= run.warmup + draws else 0,
        partial=int(interrupted),  # netCDF has no booleans
        **run.attributes(is_whole=not interrupted),
    )
    if layout and (far := far_from_their_priors(layout, run.target.target, *placement.typed(run.positions))):
        groups["posterior"].attrs["far_from_prior"] = far
    return groups


def _extension(
    run: Run, settings: Settings, layout: Layout | None, draws: int, has_converged: StoppingRule
) -> int | None:
    """How many draws to sample on to, if `min_ess` asks for that."""
    if settings.min_ess is None or has_converged(_groups(run, settings, layout, draws), settings.min_ess):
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
    rows = int(run.draws.rows(min(run.warmup + draws, run.status.transitions)))
    split = min(rows, run.draws.warmup_rows)
    parts = {"": run.draws.read(split, rows)} | ({"warmup_": run.draws.read(0, split)} if split else {})
    groups = {}
    for prefix, tables in parts.items():
        groups[f"{prefix}posterior"] = dataset(tables["values"], layout)
        groups[f"{prefix}sample_stats"] = dataset(tables["statistics"], None)
    if (together := start_groups(settings.chains, settings.init)) is not None:
        groups["posterior"].coords["superchain"] = "chain", together
    return groups
