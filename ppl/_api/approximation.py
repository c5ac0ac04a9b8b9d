"""Answers without a Markov chain: the mode by `optimize`, and draws from a fitted normal by `approximate`.

A coordinate is loose if the search found no peak along it. The ELBO is the evidence lower bound of a fitted normal.
A centring says how far each hierarchical parameter is centred or non-centred, and () means that none is tuned. An angle
is a parameter on a circle, which must be unrolled onto a line about some centre before a normal can fit it.
"""

import json
import time
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ppl._api.source import Source
from ppl._diagnostics.diagnostics import approximation_problem
from ppl._fit.fit import Fit, Groups, dataset
from ppl._log_density import LogDensity
from ppl._model import Model
from ppl._rewrites.target import Form
from ppl._target import Centring, Point
from ppl._utils.errors import ModelError, SamplingError, resolve_seed, some, warn, whole_number
from ppl._utils.memory import require_memory
from ppl._utils.warnings import leaving_filters_as_found
from ppl.ad import Backend
from ppl.inference._adaptation.starts import Init
from ppl.inference._approximate.importance import MAX_PARETO_K, Weighted, weighted
from ppl.inference._approximate.mode import Mode, find_mode
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._approximate.pathfinder import one_path
from ppl.inference._compiled import CompiledTarget
from ppl.inference._curvature import quadratic, spacing_of
from ppl.inference._placement import Device, place

_PATHS = 4  # random starts, as in Stan's Pathfinder
_PROPOSALS = 4000  # the least number of draws to weigh: Stan's 1,000 for each path
_MIN_ESS = 200  # of the weights; with fewer, a mean is off by over 7% of a standard deviation
# A path is dropped if its ELBO lies so far below the best, besides half the dimension. No draw of it would get any
# weight, even allowing for a bound that is looser in more dimensions.
_HOPELESS = 30


@leaving_filters_as_found()
def optimize(
    model: Model | LogDensity,
    *,
    jacobian: bool = False,
    init: Mapping[str, ArrayLike] | None = None,
    seed: int | None = None,
    ad: Backend | str | None = None,
    device: Device = None,
    dtype: DTypeLike | None = None,
) -> dict[str, np.ndarray]:
    """The posterior mode, by L-BFGS. It warns, and names the parameters, if there is none or it is not unique.

    Args:
        model: a model called with its data, or a `LogDensity`.
        jacobian: whether to find the mode in unconstrained coordinates, and not that of `Model.logp`.
        init: values of some or all parameters to start from. Without it, the best of four random starts is taken.
        seed: fixes those starts.
        ad, device, dtype: the gradient backend, and where and in what precision it runs, as for `sample`.

    Returns:
        The value of each parameter, as `init=`, `Model.logp` and `Model.condition` take them.

    Example:
        >>> mode = ppl.optimize(ppl.model(lambda: ppl.param("rate", dist.Gamma(3, 1)))(), seed=1)
        >>> print(mode["rate"].round(4))
        2.0
    """
    if jacobian not in (True, False):
        raise ModelError(f"jacobian must be True or False, not {jacobian!r}")
    source = Source(model, "ppl.optimize")
    seed = resolve_seed(seed)
    with source.opened(ad, place(device, dtype, chains=1, in_lockstep=False)), np.errstate(all="ignore"):
        source.placed_by_size()
        form = Form(centring=None, jacobian=jacobian)
        compiled, starts = source.started(form, _count_of_starts(init), init, seed)
        mode = _mode(compiled, starts, seed)
        if mode.loose.any():
            warn(f"optimize: {_no_mode(mode, compiled)}")
        values = compiled.record(mode.point.position, ()).values
    return {name: values[name] for name in compiled.target.coordinates}


@leaving_filters_as_found()
def approximate(
    model: Model | LogDensity,
    method: str = "pathfinder",
    *,
    draws: int = 1000,
    init: Mapping[str, ArrayLike] | None = None,
    seed: int | None = None,
    ad: Backend | str | None = None,
    device: Device = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Draws from a normal approximation in unconstrained coordinates, corrected by importance resampling.

    `posterior.attrs["pareto_k"]` says how far to trust them. Above 0.7 they are left uncorrected, with a warning.

    Args:
        model: a model called with its data, or a `LogDensity`.
        method: "pathfinder", along four paths; or "laplace", at the mode, in memory that is quadratic in the dimension.
        draws: how many to return.
        init: values of some or all parameters to start from.
        seed: fixes the draws.
        ad, device, dtype: the gradient backend, and where and in what precision it runs, as for `sample`.

    Returns:
        A fit of one chain.

    Example:
        >>> fit = ppl.approximate(ppl.LogDensity(lambda x: -0.5 * x @ x, 2), seed=1)
        >>> fit.posterior["x"].shape, fit.posterior.attrs["pareto_k"]
        ((1, 1000, 2), 0.0)
    """
    if method not in ("pathfinder", "laplace"):
        raise ModelError(f'method must be "pathfinder" or "laplace", not {method!r}')
    source = Source(model, "ppl.approximate")
    seed = resolve_seed(seed)
    draws = whole_number("draws", draws, 1)
    draw = partial(_approximate_draws, source, method, draws, init, seed, np.random.default_rng(seed))
    with source.opened(ad, place(device, dtype, chains=1, in_lockstep=False)), np.errstate(all="ignore"):
        source.placed_by_size()
        started = time.perf_counter()
        groups = draw(angles=None)
        if source.layout and source.layout.angles:
            # Those draws tell only where each angle lies. Its circle is now unrolled about their circular mean.
            on_circle = {name: np.exp(1j * groups["posterior"][name].values) for name in source.layout.angles}
            groups = draw(angles={name: np.angle(points.sum((0, 1))) for name, points in on_circle.items()})
        groups["posterior"].attrs["sampling_time"] = time.perf_counter() - started
        if problem := approximation_problem(groups["posterior"]):
            warn(str(problem))
        fit = source.fit(groups, source.names, seed)
    for message in json.loads(fit["posterior"].attrs.get("failed_checks", "[]")):
        warn(message)
    return fit


def _approximate_draws(
    source: Source,
    method: str,
    draws: int,
    init: Init,
    seed: int,
    generator: np.random.Generator,
    angles: Mapping[str, np.ndarray] | None,
) -> Groups:
    """Fit normals by a method, weigh draws from them, and resample those. `angles` has the centre of each angle."""
    proposals = max(_PROPOSALS, 2 * draws)
    # The bytes are rough: twelve copies of the proposals, eight of a covariance, and two of the draws.
    require_memory(96 * proposals * source.dim, f"{proposals:,} draws and their gradients", "use ppl.sample")
    if method == "laplace":
        require_memory(64 * source.dim**2, f"a covariance in {source.dim:,} dimensions", 'use "pathfinder"')
        form = Form(centring="declared", angles=angles)
        compiled, starts = source.started(form, _count_of_starts(init), init, seed)
    else:
        compiled, starts = source.started(Form(angles=angles), _PATHS, init, seed)
    require_memory(16 * draws * compiled.record_size, "the draws", "use fewer, or drop large deterministic sites")
    if method == "laplace":
        normals = [_laplace(compiled, starts, seed)]
        centring: Centring = ()
    else:
        normals, centring = _pathfinder(compiled, starts, generator)
    proposed = weighted(partial(compiled.evaluate, centring=centring), normals, proposals, generator)
    points = proposed.resampled(draws, generator)
    record = compiled.record(points.position[None], centring)
    values = {name: record.values[name] for name in source.recorded(source.names)}
    posterior = dataset(values, source.layout).assign_attrs(
        seed=seed,
        sampler=method,
        device=str(source.placement),
        dtype=source.placement.dtype.name,
        pareto_k=proposed.pareto_k,
        importance_ess=proposed.ess,
        doubt=json.dumps(_doubt(proposed, compiled)),
        gradient_evaluations=compiled.evaluations,
    )
    return {"posterior": posterior, "sample_stats": dataset({"lp": points.log_density - record.log_jacobian}, None)}


def _count_of_starts(init: object) -> int:
    """How many starts a mode is sought from: the user's own, or else some random ones."""
    is_random = init is None or (isinstance(init, Mapping) and not init)
    return _PATHS if is_random else 1


def _mode(compiled: CompiledTarget, starts: Point, seed: int) -> Mode:
    """The highest mode that the starts lead to, for a target with no centring to tune."""
    evaluate = partial(compiled.evaluate, centring=())
    return find_mode(evaluate, starts, compiled.placement.dtype, np.random.default_rng(seed))


def _laplace(compiled: CompiledTarget, starts: Point, seed: int) -> NormalApproximation:
    """The normal that has the log density's curvature at its mode. Raises `SamplingError` if there is no such peak."""
    mode = _mode(compiled, starts, seed)
    if mode.loose.any():
        raise SamplingError(f"approximate: {_no_mode(mode, compiled)}")
    evaluate = partial(compiled.evaluate, centring=())
    root = np.diag(mode.scale)  # a square root of the covariance
    for _ in range(2):  # the second time along the axes that the first found
        local = quadratic(evaluate, mode.point.position, root, spacing_of(compiled.placement.dtype))
        if local:
            root = local.root
    if local is None or not local.is_concave:
        widths = np.linalg.norm(root, axis=1) / mode.scale  # vast in the coordinates of a flat direction
        raise SamplingError(
            f"approximate: the density does not curve down along {_named(widths > widths.max() / 2, compiled)} at its "
            'mode, so there is no Laplace approximation; use "pathfinder" or ppl.sample'
        )
    return NormalApproximation.of_root(mode.point.position, root)


def _pathfinder(
    compiled: CompiledTarget, starts: Point, generator: np.random.Generator
) -> tuple[list[NormalApproximation], Centring]:
    """The normals that Pathfinder fits along a path from each start, and the centring that they are in.

    A normal whose ELBO is far below the best is dropped. If the centring can be tuned, it is fitted to draws from the
    first normals, and the paths are run again under it.
    """

    def normals_from(starts: Point, centring: Centring) -> list[NormalApproximation]:
        evaluate = partial(compiled.evaluate, centring=centring)
        paths = [one_path(evaluate, start, compiled.placement.dtype, generator) for start in starts.each()]
        least_elbo = max(elbo for elbo, _ in paths) - _HOPELESS - compiled.dim / 2
        return [normal for elbo, normal in paths if elbo >= least_elbo]

    centring = compiled.target.centring
    normals = normals_from(starts, centring)
    if compiled.target.reparameteriser is not None:
        # As in warm-up, about 200 draws say how far to centre a hierarchy. The paths then start again from those.
        positions = np.stack([normal.draw(generator, 50) for normal in normals])
        points = compiled.evaluate(positions, centring)
        if recentred := compiled.recentred(points.position, points.gradient, centring):
            points, centring = recentred
            first_draw_of_each = points.rows(np.s_[:, 0])
            normals = normals_from(first_draw_of_each, centring)
    return normals, centring


def _named(flags: np.ndarray, compiled: CompiledTarget) -> str:
    """The flagged elements for a message, or only their sites if the elements would not fit in a line."""
    coordinates = compiled.target.coordinates
    if flags.sum() <= 6:
        return coordinates.name(flags)
    return some(name for name, part in coordinates.items() if flags[part].any())


def _no_mode(mode: Mode, compiled: CompiledTarget) -> str:
    """Why the highest point found is no mode, and what to do."""
    loose = _named(mode.loose, compiled)
    if mode.is_rising:
        return (
            f"there is no mode, or it is at an edge: the density was still rising along {loose}. That is so in a "
            "hierarchy whose scale can shrink to 0; use ppl.sample, or a prior that keeps it from there"
        )
    return (
        f"there is no single mode: the density is flat along {loose}, or levels off towards "
        "infinity or the edge of a support; give them proper priors, or fix one with Model.condition"
    )


def _doubt(proposed: Weighted, compiled: CompiledTarget) -> str | None:
    """The first reason to distrust an approximation, or None."""
    if proposed.pareto_k > MAX_PARETO_K:
        return f"pareto_k is {proposed.pareto_k:.2f}, above {MAX_PARETO_K}, so its draws are left unweighted"
    if proposed.ess < _MIN_ESS:
        return f"its weights are worth only {proposed.ess:.0f} draws"
    misfits = proposed.misfits()
    if misfits.any():
        return f"the gradients at its draws show that it misses some of the posterior of {_named(misfits, compiled)}"
    return None
