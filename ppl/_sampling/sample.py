"""From a model to a fit: model → target → compiled engine → blocks of draws → ArviZ."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import numpy as np

from ppl._compiler.cache import precision, use_disk_cache
from ppl._errors import resolve_seed
from ppl._modeling.density import model_target
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model, as_model
from ppl._results.diagnostics import warn_of_problems
from ppl._results.fit import Fit, as_fit, with_data
from ppl._sampling.run import Run
from ppl._sampling.settings import Settings
from ppl._target import LogDensity, Target
from ppl.ad._backends import is_compiled
from ppl.ad._selection import resolve
from ppl.inference import HMC, NUTS, ChEES
from ppl.inference._checkpoint import Checkpoint
from ppl.inference._draws import Draws
from ppl.inference._engine import Engine
from ppl.inference._placement import place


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
    settings = Settings(sampler, draws, warmup, chains, init, progress, thin, keep, save_warmup, min_ess, executor)
    placement = place(device, dtype, settings.chains, settings.sampler._kernel.in_lockstep)
    saved = None if checkpoint is None else Checkpoint(checkpoint)
    seed = resolve_seed(saved.stored["seed"] if seed is None and saved and saved.stored else seed)
    use_disk_cache()

    with precision(double=placement.dtype == np.float64):
        layout, target = _target(model, is_compiled(resolve(settings.sampler.ad)))
        names = settings.kept(layout.of_kind("param", "deterministic") if layout else ["x"])
        stored = {name: target.record_shapes.values[name] for name in names}
        store = Draws(stored, settings.chains, settings.warmup, settings.thin, settings.save_warmup)
        store.reserve(settings.warmup + settings.draws)
        with closing(Engine(target.keeping(stored), settings.sampler, placement, seed, executor)) as engine:
            groups = Run(settings, engine, layout, store, saved).complete()
    warn_of_problems(groups["posterior"], groups["sample_stats"])
    return as_fit(with_data(groups, layout))


def _target(model: Model | LogDensity, compiled: bool) -> tuple[Layout | None, Target]:
    if isinstance(model, LogDensity):
        return None, model._target(compiled)
    layout = model._layout(traceable=compiled)
    layout.notify()
    return layout, model_target(model._interpret, layout)
