"""Quick answers: `optimize` and `approximate`."""

import json
import time
from collections.abc import Mapping
from functools import partial

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ppl._api.source import Source
from ppl._diagnostics.diagnostics import approximation_problem
from ppl._fit.fit import Fit, dataset
from ppl._log_density import LogDensity
from ppl._model import Model
from ppl._rewrites.target import Form
from ppl._target import Centring, Point, Record
from ppl._utils.errors import ModelError, SamplingError, resolve_seed, some, warn, whole_number
from ppl._utils.memory import require_memory
from ppl._utils.warnings import leaving_filters_as_found
from ppl.ad import Backend
from ppl.inference._approximate.importance import MAX_PARETO_K, Weighted, weighted
from ppl.inference._approximate.mode import Mode, find_mode
from ppl.inference._approximate.normal import NormalApproximation
from ppl.inference._approximate.pathfinder import one_path
from ppl.inference._compiled import CompiledTarget
from ppl.inference._curvature import quadratic, spacing_of
from ppl.inference._placement import Device, place

_PATHS = 4
_PROPOSALS = 4000  # or twice the draws, if that is more
_MIN_ESS = 200
_HOPELESS = 30  # how far a path's ELBO may lie below the best, besides half the dimension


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
    source, seed = Source(model, "ppl.optimize"), resolve_seed(seed)
    with source.opened(ad, place(device, dtype, 1, False)), np.errstate(all="ignore"):
        source.placed_by_size()
        compiled, starts = source.started(Form(centring=None, jacobian=jacobian), 1 if init else _PATHS, init, seed)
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
    source, seed, count = Source(model, "ppl.approximate"), resolve_seed(seed), whole_number("draws", draws, 1)
    placement, generator = place(device, dtype, 1, False), np.random.default_rng(seed)
    with source.opened(ad, placement), np.errstate(all="ignore"):
        placement = source.placed_by_size()
        proposals, is_laplace = max(_PROPOSALS, 2 * count), method == "laplace"
        require_memory(96 * proposals * source.dim, f"{proposals:,} draws and their gradients", "use ppl.sample")
        if is_laplace:
            require_memory(64 * source.dim**2, f"a covariance in {source.dim:,} dimensions", 'use "pathfinder"')
        form, paths = Form(centring="declared" if is_laplace else "auto"), 1 if init and is_laplace else _PATHS
        started = time.perf_counter()

        def attempt(form: Form) -> tuple[CompiledTarget, Weighted, Point, Record]:
            compiled, starts = source.started(form, paths, init, seed)
            require_memory(
                16 * count * compiled.record_size, "the draws", "use fewer, or drop large deterministic sites"
            )
            found, centring = (_laplace if is_laplace else _pathfinder)(compiled, starts, proposals, seed, generator)
            points = found.resampled(count, generator)
            return compiled, found, points, compiled.record(points.position[None], centring)

        compiled, found, points, record = attempt(form)
        if source.layout and source.layout.angles:  # those draws tell only where each angle lies
            centres = {name: np.angle(np.exp(1j * record.values[name]).sum((0, 1))) for name in source.layout.angles}
            compiled, found, points, record = attempt(form._replace(angles=centres))
        posterior = dataset(
            {name: record.values[name] for name in source.recorded(source.names)}, source.layout
        ).assign_attrs(
            seed=seed,
            sampler=method,
            device=str(placement),
            dtype=placement.dtype.name,
            pareto_k=found.pareto_k,
            importance_ess=found.ess,
            doubt=json.dumps(_doubt(found, compiled)),
            sampling_time=time.perf_counter() - started,
            gradient_evaluations=compiled.evaluations,
        )
        statistics = dataset({"lp": points.log_density - record.log_jacobian}, None)
        if problem := approximation_problem(posterior):
            warn(str(problem))
        fit = source.fit({"posterior": posterior, "sample_stats": statistics}, source.names, seed)
    for message in json.loads(fit["posterior"].attrs.get("failed_checks", "[]")):
        warn(message)
    return fit


def _mode(compiled: CompiledTarget, starts: Point, seed: int) -> Mode:
    return find_mode(
        partial(compiled.evaluate, centring=()), starts, compiled.placement.dtype, np.random.default_rng(seed)
    )


def _named(flags: np.ndarray, compiled: CompiledTarget) -> str:
    coordinates = compiled.target.coordinates
    return (
        coordinates.name(flags) if flags.sum() <= 6 else some(n for n, part in coordinates.items() if flags[part].any())
    )


def _no_mode(mode: Mode, compiled: CompiledTarget) -> str:
    if mode.is_rising:
        return (
            f"there is no mode, or it is at an edge: the density was still rising along "
            f"{_named(mode.loose, compiled)}. That is so in a hierarchy whose scale can shrink to 0; use ppl.sample, "
            "or a prior that keeps it from there"
        )
    return (
        f"there is no single mode: the density is flat along {_named(mode.loose, compiled)}, or levels off towards "
        "infinity or the edge of a support; give them proper priors, or fix one with Model.condition"
    )


def _laplace(
    compiled: CompiledTarget, starts: Point, proposals: int, seed: int, generator: np.random.Generator
) -> tuple[Weighted, Centring]:
    mode, evaluate = _mode(compiled, starts, seed), partial(compiled.evaluate, centring=())
    if mode.loose.any():
        raise SamplingError(f"approximate: {_no_mode(mode, compiled)}")
    root = np.diag(mode.scale)
    for _ in range(2):  # the second time along the axes that the first found
        local = quadratic(evaluate, mode.point.position, root, spacing_of(compiled.placement.dtype))
        root = root if local is None else local.root
    if local is None or not local.is_concave:
        widths = np.linalg.norm(root, axis=1) / mode.scale
        raise SamplingError(
            f"approximate: the density does not curve down along {_named(widths > widths.max() / 2, compiled)} at its "
            'mode, so there is no Laplace approximation; use "pathfinder" or ppl.sample'
        )
    return weighted(evaluate, [NormalApproximation.of_root(mode.point.position, root)], proposals, generator), ()


def _pathfinder(
    compiled: CompiledTarget, starts: Point, proposals: int, seed: int, generator: np.random.Generator
) -> tuple[Weighted, Centring]:
    def paths(starts: Point, centring: Centring) -> list[NormalApproximation]:
        evaluate, dtype = partial(compiled.evaluate, centring=centring), compiled.placement.dtype
        found = [one_path(evaluate, Point(*row), dtype, generator) for row in zip(*starts, strict=True)]
        least = max(elbo for elbo, _ in found) - _HOPELESS - compiled.dim / 2
        return [normal for elbo, normal in found if elbo >= least]

    centring = compiled.target.centring
    normals = paths(starts, centring)
    if compiled.target.reparameteriser is not None:  # as in warm-up, draws say how far to centre a hierarchy
        points = compiled.evaluate(np.stack([normal.draw(generator, 50) for normal in normals]), centring)
        if recentred := compiled.recentred(points.position, points.gradient, centring):
            normals = paths(jax.tree.map(lambda part: part[:, 0], recentred[0]), centring := recentred[1])
    return weighted(partial(compiled.evaluate, centring=centring), normals, proposals, generator), centring


def _doubt(found: Weighted, compiled: CompiledTarget) -> str | None:
    if found.pareto_k > MAX_PARETO_K:
        return f"pareto_k is {found.pareto_k:.2f}, above {MAX_PARETO_K}, so its draws are left unweighted"
    if found.ess < _MIN_ESS:
        return f"its weights are worth only {found.ess:.0f} draws"
    if (flags := found.misfits()).any():
        return f"the gradients at its draws show that it misses some of the posterior of {_named(flags, compiled)}"
    return None
