"""From a model to a fit: model → target → compiled target → blocks of draws → ArviZ.

A target is the model as a log density of one flat vector. A source wraps the user's model and makes its targets. A
placement is the devices and the precision of a run. Groups are a fit's datasets by name, such as `posterior`.
"""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ppl._api.engines.choice import sampled
from ppl._api.engines.request import Request
from ppl._api.settings import Settings
from ppl._api.source import Source
from ppl._diagnostics.diagnostics import suspected_problems
from ppl._fit.fit import Fit, Groups, dataset
from ppl._log_density import LogDensity
from ppl._model import Model
from ppl._utils.errors import ModelError, resolve_seed, warn
from ppl._utils.memory import release_copies, require_memory
from ppl._utils.warnings import leaving_filters_as_found
from ppl.inference import HMC, NUTS, ChEES, Gibbs
from ppl.inference._placement import Device, Placement, place
from ppl.inference._runtime.checkpoint import Checkpoint
from ppl.inference._runtime.checkpoint_file import locked


@leaving_filters_as_found()
def sample(
    model: Model | LogDensity,
    sampler: NUTS | HMC | ChEES | Gibbs | None = None,
    *,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    seed: int | None = None,
    init: Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]] | Fit | None = None,
    progress: bool | str = "auto",
    thin: int = 1,
    keep: str | Sequence[str] | None = None,
    save_warmup: bool = False,
    min_ess: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: Device = None,
    dtype: DTypeLike | None = None,
    executor: Executor | None = None,
    rescue: bool = True,
    rewrite: bool = True,
    shard: str = "chains",
    diagnose: str | Sequence[str] | None = None,
) -> Fit:
    """Draw from a model's posterior.

    Ctrl-C returns the draws finished so far. Doubts about the result are issued as `SamplingWarning`.

    Args:
        model: a model called with its data, or a `LogDensity`.
        sampler: without one, `Gibbs()` for a large linear mixed model and `NUTS()` for any other, which may give way
            to trajectories of a fixed length if the posterior is large and nearly normal.
        draws, thin: each chain's transitions after warm-up, of which one in `thin` is stored. `min_ess` may add more.
        warmup: each chain's transitions of tuning; None takes 215 to 1,000, until the chains have settled.
        chains: how many, in parallel.
        seed: fixes the draws. Without one, the seed that was used is in `fit.posterior.attrs`.
        init: constrained values of some or all parameters, or a list of such dicts, one for each chain. Or an
            earlier fit, whose draws and tuning the chains then start from, so that warm-up is short.
        progress: False to show none. Otherwise it is live in a terminal or a notebook, and a few lines elsewhere.
        keep: the names of the variables to store.
        save_warmup: whether to store the draws of warm-up too.
        min_ess: sample on until every bulk and tail ESS reaches this and R-hat is at most 1.01.
        checkpoint: a file to save the run in as it goes; the same call goes on from there.
        device, dtype: "cpu", "gpu", "tpu", or JAX devices; "float32" or "float64". None follows JAX,
            except that a model stays on the CPU if that is estimated to be quicker.
        executor: a `concurrent.futures.Executor` to run the chains on.
        rescue: whether warm-up may restart a chain that is caught in a mode of negligible mass.
        rewrite: whether a likelihood of many rows may take a quicker way to the same posterior.
        shard: what a list of devices splits among them, "chains" or "rows".
        diagnose: the only variables whose R-hat and ESS count, for warnings and for `min_ess`. It is for a model with
            symmetries, such as a network. Divergences always count.

    Returns:
        A fit that ArviZ reads, with the groups `posterior` and `sample_stats`, and the data.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> print(fit.posterior["p"].values.mean().round(1))
        0.6
    """
    source = Source(model, "ppl.sample")
    settings = Settings(
        NUTS() if sampler is None else sampler,
        draws,
        warmup,
        chains,
        source.named(init),
        progress,
        thin,
        keep,
        save_warmup,
        min_ess,
        executor,
        rescue,
        rewrite,
        diagnose,
        is_automatic=sampler is None,  # which lets an engine take Gibbs in the place of NUTS
    )
    placement = place(device, dtype, settings.chains, settings.sampler._in_lockstep, shard)
    fit = fitted(source, settings, placement, seed, checkpoint)
    data_bytes = sum(array.nbytes for array in source.layout.graph.constants.values()) if source.layout else 0
    del source  # which holds copies of the data
    release_copies(data_bytes)
    for problem in suspected_problems(fit, diagnose):
        warn(problem)
    return fit


def fitted(
    source: Source,
    settings: Settings,
    placement: Placement,
    seed: int | None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Fit:
    """Run the chains, and return the fit that `sample` then diagnoses. With no seed, a checkpoint's own is used."""
    if placement.shards_rows and settings.executor is not None:
        raise ModelError('shard="rows" keeps the data on the devices of this process; leave out executor=')
    with ExitStack() as stack:
        saved = None
        if checkpoint is not None:
            saved = Checkpoint(stack.enter_context(locked(checkpoint)))
            if seed is None:
                seed = saved.setting("seed")
        seed = resolve_seed(seed)
        stack.enter_context(source.opened(settings.sampler.ad, placement))
        settings.check_size(source.dim)
        settings = replace(settings, init=source.restated(settings.init))
        wanted = source.wanted(settings.keep)
        source.check_diagnosed_are_kept(settings.diagnose, wanted)
        if source.layout and source.layout.summed and not source.dim:  # every parameter is discrete
            groups = _without_chains(settings, seed)
        else:
            groups = sampled(Request(source, settings, seed, wanted, saved))
        return source.fit(groups, wanted, seed)


def _without_chains(settings: Settings, seed: int) -> Groups:
    """A fit's groups with an empty posterior, for a model of discrete parameters alone. `Source.fit` draws those."""
    for_min_ess = math.ceil((settings.min_ess or 0) / settings.chains)  # each exact draw is an effective one
    shape = settings.chains, max(settings.draws // settings.thin, for_min_ess)
    require_memory(8 * math.prod(shape), "the draws", "lower draws or min_ess")
    statistics = dataset({"diverging": np.zeros(shape, bool)}, None)
    posterior = statistics.drop_vars("diverging").assign_attrs(seed=seed, sampler="exact")
    return {"posterior": posterior, "sample_stats": statistics}
