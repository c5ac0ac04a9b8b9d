"""See a run through to its groups of draws: stopping rules, interrupts, and what the fit says of it.

Groups are a fit's datasets by name, such as `posterior`. A block is the transitions between two chances to show
progress and to save a checkpoint. A run is whole unless Ctrl-C cut it short. `run.draws` is the store of its draws,
and `run.draws.rows(n)` counts those that the first n transitions leave there after thinning.
"""

import math
import time

from ppl._api.engines.request import Request
from ppl._api.settings import MAX_TRANSITIONS
from ppl._diagnostics.conflicts import far_from_their_priors
from ppl._diagnostics.convergence import has_converged
from ppl._diagnostics.diagnostics import judged_part
from ppl._fit.fit import Groups, dataset, groups_of
from ppl._utils.errors import warn
from ppl._utils.memory import fits_in_memory
from ppl.inference._adaptation.starts import start_groups
from ppl.inference._runtime.engine import Attributes
from ppl.inference._runtime.progress import Progress, Status
from ppl.inference._runtime.runner import Runner

_MAX_EXTENSION = 50  # how many times `draws` a run may take to reach `min_ess`
_GROWTH = 1.5  # of the draws between two looks at the ESS, so that a third at most are needless


def complete(run: Runner, request: Request) -> Groups:
    """Run the chains, from any checkpoint, and return the groups of draws with their attributes.

    The run makes the draws that were asked for, and more if `min_ess` needs them. Ctrl-C ends it with the draws so far,
    unless none is stored yet. However it ends, the checkpoint is saved.
    """
    checkpoint = request.saved
    draws = request.settings.draws
    progress = Progress() if request.settings.progress else None
    is_whole = True
    if checkpoint:
        checkpoint.restore(run)

    def status() -> Status:
        transitions, divergences, state = run.now
        return Status(transitions, divergences, run.engine.step_sizes(state))

    def after_block() -> None:
        if progress:
            progress.update(status(), run.warmup, draws)
        if checkpoint:
            checkpoint.save(run)

    try:
        run.until(draws, after_block)
        while further := _extension(run, request, draws):
            draws = further
            run.until(draws, after_block)
    except KeyboardInterrupt:
        if not run.draws.rows(run.now.transitions):
            raise
        is_whole = False
    finally:
        if checkpoint:
            checkpoint.save(run, now=True)
        if progress:
            progress.close(status(), run.warmup, draws)
    groups = _groups(run, request, draws)
    # Count the divergences that thinning dropped. If the checkpoint ran past these draws, that is unknown, and 0 is
    # recorded.
    has_gone_further = run.now.transitions > run.warmup + draws
    unstored = int(run.now.divergences.sum() - groups["sample_stats"]["diverging"].sum())
    groups["posterior"].attrs.update(_attributes(run, request, is_whole))
    groups["posterior"].attrs["unstored_divergences"] = 0 if has_gone_further else unstored
    return groups


def _attributes(run: Runner, request: Request, is_whole: bool) -> Attributes:
    """What the fit records of the run."""
    engine = run.engine
    placement = engine.compiled.placement
    found: Attributes = {
        "sampler": type(engine.sampler).__name__,
        "device": str(placement),
        "dtype": placement.dtype.name,
        "tuning_steps": run.warmup,
        "sampling_time": time.perf_counter() - run.started - engine.compile_time,
        "compile_time": engine.compile_time,
        "partial": int(not is_whole),  # netCDF has no booleans
    }
    found |= run.attributes(is_whole)
    if layout := request.source.layout:
        positions, centring = placement.typed((engine.positions(run.now.state), engine.centring(run.now.state)))
        if far := far_from_their_priors(layout, engine.target, positions, centring):
            found["far_from_prior"] = far
    return found


def _extension(run: Runner, request: Request, draws: int) -> int | None:
    """The larger total of draws to go on to for `min_ess`, or None to stop.

    It warns if it stops short of `min_ess`, because of the cap on draws or for lack of memory.
    """
    settings = request.settings
    if settings.min_ess is None or _is_enough(_groups(run, request, draws), request, settings.min_ess):
        return None
    further = min(MAX_TRANSITIONS - run.warmup, _MAX_EXTENSION * settings.draws, math.ceil(_GROWTH * draws))
    if further > draws and fits_in_memory(run.draws.size(run.warmup + further)):
        return further
    limit = f"the cap of {_MAX_EXTENSION} × draws" if further <= draws else "what memory holds"
    warn(
        f"min_ess={settings.min_ess} with R-hat ≤ 1.01 was not reached in {draws} draws a chain, which is {limit}; "
        "see ppl.diagnose(fit), or raise draws"
    )
    return None


def _is_enough(groups: Groups, request: Request, min_ess: float) -> bool:
    """Whether the draws so far reach `min_ess`, with R-hat low enough, in every variable that is judged.

    Those are the variables that `diagnose=` names, or by default all that the user will get. Some, such as discrete
    parameters, are made only after the run, by `source.fit`. So that is called here, unless the stored draws already
    settle the answer.
    """
    source = request.source
    names = request.settings.diagnose
    stored = groups["posterior"]
    if names is None:  # then every variable is judged
        if not has_converged(stored, min_ess):
            return False
        if all(name in stored for name in source.shown(request.wanted)):
            return True
    fit = source.fit({"posterior": stored}, request.wanted, request.seed)
    return has_converged(judged_part(groups_of(fit, "sample")["posterior"], names), min_ess)


def _groups(run: Runner, request: Request, draws: int) -> Groups:
    """The stored draws and statistics of warm-up, if any, and of at most `draws` transitions after it."""
    rows = run.draws.rows(min(run.warmup + draws, run.now.transitions))
    warmup_rows = min(rows, run.draws.warmup_rows)
    by_prefix = {"": run.draws.read(warmup_rows, rows)}
    if warmup_rows:
        by_prefix["warmup_"] = run.draws.read(0, warmup_rows)
    groups = {}
    for prefix, tables in by_prefix.items():
        groups[f"{prefix}posterior"] = dataset(tables["values"], request.source.layout)
        groups[f"{prefix}sample_stats"] = dataset(tables["statistics"], None)
    # Very many chains share their starts in groups, and a superchain is one such group.
    superchains = start_groups(request.settings.chains, request.settings.init)
    if superchains is not None:
        groups["posterior"].coords["superchain"] = "chain", superchains
    return groups
