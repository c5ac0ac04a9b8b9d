"""From a model to a fit: model → target → compiled engine → blocks of draws → ArviZ."""

import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from ppl._compiler.cache import use_disk_cache
from ppl._compiler.tracing import fresh_traces, library_code, precision
from ppl._errors import resolve_seed, warn
from ppl._memory import require_memory
from ppl._modeling.density import model_target
from ppl._modeling.model import Model, as_model
from ppl._results.diagnostics import warn_of_problems
from ppl._results.fit import Fit, as_fit, with_data
from ppl._results.provenance import Provenance
from ppl._sampling.run import Run
from ppl._sampling.settings import Settings
from ppl._target import LogDensity
from ppl.ad._backends import is_compiled
from ppl.ad._selection import resolve
from ppl.inference import HMC, NUTS, ChEES
from ppl.inference._checkpoint import Checkpoint
from ppl.inference._draws import FEWER_DRAWS, Draws
from ppl.inference._engine import Engine
from ppl.inference._placement import place
from ppl.inference._start import first_state
from ppl.inference._verification import check_program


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
    source: Any = model if isinstance(model, LogDensity) else as_model(model, "ppl.sample")
    settings = Settings(sampler, draws, warmup, chains, init, progress, thin, keep, save_warmup, min_ess, executor)
    placement = place(device, dtype, settings.chains, settings.sampler._kernel.in_lockstep)
    use_disk_cache()
    is_traced = is_compiled(resolve(settings.sampler.ad))
    with ExitStack() as stack:
        saved = None if checkpoint is None else stack.enter_context(Checkpoint(checkpoint))
        seed = resolve_seed(saved.stored["seed"] if seed is None and saved and saved.stored else seed)
        stack.enter_context(precision(double=placement.dtype == np.float64))
        stack.enter_context(library_code() if is_traced else fresh_traces())
        layout = None if isinstance(model, LogDensity) else model._scored_layout(traceable=is_traced)
        settings.check_size(layout.coordinates.dim if layout else source.dim)
        if layout:
            layout.notify()
        for plain in (False, True):
            target = model_target(source._interpret, layout, plain=plain) if layout else source._target(is_traced)
            target = target.keeping(settings.kept(layout.of_kind("param", "deterministic") if layout else ["x"]))
            shapes = target.record_shapes.values
            store = Draws(shapes, settings.chains, settings.warmup, settings.thin, settings.save_warmup)
            require_memory(store.size(settings.warmup + settings.draws), "the draws", FEWER_DRAWS)
            settings.check_length()
            if saved and not plain:
                saved.claim(settings.identity(target, placement, seed, layout), target, placement.dtype)
            engine = stack.enter_context(closing(Engine(target, settings.sampler, placement, seed, executor, plain)))
            started = time.perf_counter()
            state = first_state(engine, settings.sampler, settings.init, adapts=settings.warmup > 0)
            wrong = check_program(engine, state.chains.point.position)
            if ((wrong or not is_traced) and target.warn_if_unsteady()) or not wrong:
                break
            warn(
                f"the compiled model differs from the model as written: at a starting point {wrong}. "
                + (
                    "That is so with no shortcut too; check that each jax.custom_jvp or custom_vjp rule returns its "
                    "function's own value"
                    if plain
                    else "It is compiled again with no centring, hoisting, rewrite or cache, which may be slower"
                )
            )
        groups = Run(settings, engine, layout, store, saved, state, started).complete()
        if layout:
            Provenance.of(source, layout).write(groups["posterior"])
    warn_of_problems(groups["posterior"], groups["sample_stats"])
    return as_fit(with_data(groups, layout))
