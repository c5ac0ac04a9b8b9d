"""`log_evidence`: the marginal likelihood of a model, from its fit."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ppl._api.sample import sample
from ppl._api.source import Source
from ppl._diagnostics.convergence import Elements
from ppl._fit.fit import SAMPLE, Fit, Groups, groups_of
from ppl._language.layout import Layout
from ppl._log_density import LogDensity
from ppl._matching.fitted_rows import Purpose
from ppl._matching.matching import match
from ppl._model import Model
from ppl._rewrites.target import Form
from ppl._scoring.terms import unconstrained
from ppl._utils.errors import ModelError, resolve_seed, some, warn
from ppl._utils.warnings import leaving_filters_as_found
from ppl.ad import Backend
from ppl.inference._approximate.bridge import bridge
from ppl.inference._compiled import CompiledTarget
from ppl.inference._placement import Device, place

if TYPE_CHECKING:
    from xarray import Dataset

_MIN_DRAWS = 40  # with fewer, half of them cannot place the normal distribution that the others are bridged to
_MIN_CHAIN = 8  # draws; each half of a chain needs 4 for its effective size
_MAX_ERROR = 0.3  # the formula of the error is first-order, and understates a larger one
_MAX_RHAT = 1.05  # beyond which chains differ by more than noise


class UnusableDrawsError(ModelError):
    """The density is not finite at some draws, so they cannot give its integral."""


class Evidence(NamedTuple):
    """A log marginal likelihood, and its standard error."""

    estimate: float
    error: float


@leaving_filters_as_found()
def log_evidence(
    model: Model | LogDensity,
    fit: Fit,
    *,
    seed: int | None = None,
    ad: Backend | str | None = None,
    device: Device = None,
    dtype: DTypeLike | None = None,
) -> Evidence:
    """The log marginal likelihood, by bridge sampling. The difference for two models is their log Bayes factor.

    Every prior must be normalised. A parameter fixed by `Model.condition` adds no prior term.

    Args:
        model: the model that was fitted; or a `LogDensity`, for the log of its integral.
        fit: from `sample`, with every parameter kept.
        seed: fixes the draws that the fit's are compared with.
        ad, device, dtype: the gradient backend, and where and in what precision it runs, as for `sample`.

    Returns:
        `(estimate, error)`, the latter a standard error.

    Example:
        >>> target = ppl.LogDensity(lambda x: -0.5 * x @ x, 2)
        >>> estimate, error = ppl.log_evidence(target, ppl.sample(target, seed=1, progress=False), seed=1)
        >>> print(f"{np.exp(estimate) / np.pi:.3f}")
        2.000
    """
    source = Source(model, "ppl.log_evidence")
    groups = groups_of(fit, "log_evidence", needs="posterior")
    posterior = groups["posterior"]
    generator = np.random.default_rng(resolve_seed(seed))
    if "pareto_k" in posterior.attrs:
        raise ModelError("log_evidence needs draws of the posterior itself, not an approximate fit; use ppl.sample")
    chains, draws = (posterior.sizes.get(dim, 0) for dim in SAMPLE)
    if draws < _MIN_CHAIN or chains * draws < _MIN_DRAWS:
        raise ModelError(f"log_evidence: {chains} chains of {draws} draws are too few; it needs thousands in all")
    with source.opened(ad, place(device, dtype, chains=1, in_lockstep=False)), np.errstate(all="ignore"):
        positions = _positions(source, groups, generator)
        if isinstance(source.model, Model) and not positions.size:  # the density sums the discrete parameters out
            return Evidence(float(source.model.logp({})), 0.0)
        evidence = log_normaliser(source, positions.reshape(chains, draws, -1), generator)
    if _chains_disagree(posterior):
        warn("log_evidence: the chains disagree, so the estimate may be off by more than its error; see ppl.diagnose")
    if evidence.error > _MAX_ERROR:
        warn(
            f"log_evidence: the error of {evidence.error:.2g} is too large to be relied on itself; fit with more draws"
        )
    return evidence


def _chains_disagree(posterior: "Dataset") -> bool:
    """Whether any element's R-hat is higher than noise explains."""
    elements = Elements(posterior)
    suspects, _ = elements.screened(min_ess=0)  # only R-hat matters here
    measures = map(elements.measure, suspects)
    return any(each and each.rhat > max(_MAX_RHAT, each.rhat_limit) for each in measures)


def log_normaliser(source: Source, positions: np.ndarray, generator: np.random.Generator) -> Evidence:
    """The log of the integral of a source's density, by bridge sampling.

    `source` is the model or `LogDensity`, inside its `opened` block. `positions` has its unconstrained draws by chain.
    A model is sampled again if some are not finite. Raises `UnusableDrawsError` if the density or its gradient is not
    finite at a draw.
    """
    source.placed_by_size()
    if isinstance(source.model, Model) and not np.isfinite(positions).all():
        positions = _sampled_again(source.model, positions, generator)

    def start(compiled: CompiledTarget) -> tuple[np.ndarray, tuple[CompiledTarget, np.ndarray]]:
        """The first draw of each chain, at which `sound` checks the compiled program, and what it hands back."""
        moved = compiled.target.from_unconstrained(positions, compiled.target.centring)  # to the sampler's coordinates
        return moved[:, 0], (compiled, moved)

    form = Form(fixed_priors=False)  # a parameter that `condition` fixed adds no prior term
    compiled, moved = source.sound(source.target(form), form, start)
    centring = compiled.target.centring  # the settings of the model's reparameterisations, which warm-up tunes
    points = compiled.evaluate(moved, centring)
    is_finite = np.isfinite(points.log_density) & np.isfinite(points.gradient).all(-1)
    if not is_finite.all():
        raise UnusableDrawsError(
            f"log_evidence: at a draw of the fit {compiled.fault(moved[~is_finite][0], centring)}; the fit is of "
            "another model, or a draw was rounded onto the boundary of its support"
        )
    half = positions.shape[1] // 2
    # The posterior is nearer to normal, and so bridges better, in the coordinates that warm-up would have chosen.
    recentred = compiled.recentred(moved[:, :half], points.gradient[:, :half], centring)
    if recentred:
        centring = recentred[1]
        points = compiled.evaluate(compiled.target.from_unconstrained(positions, centring), centring)
    return Evidence(*bridge(partial(compiled.evaluate, centring=centring), points, generator))


def _positions(source: Source, groups: Groups, generator: np.random.Generator) -> np.ndarray:
    """The fit's draws in the model's own unconstrained coordinates.

    It refuses a fit of another model, and a model that is not normalised. It also gives `source` the model as it was
    matched to the fit, with the fit's constants.
    """
    if isinstance(source.model, LogDensity):
        leaves = []
        for name, shape in source.model._parts.shapes.items():
            draws = groups["posterior"].get(name)
            if draws is None or draws.shape[2:] != shape:
                raise ModelError(f'log_evidence: the fit has no draws "{name}" of shape {shape}; fit this LogDensity')
            values = draws.transpose(*SAMPLE, ...).values
            leaves.append(values.reshape(*values.shape[:2], -1))
        return np.concatenate(leaves, -1, dtype=float)
    matched = match(source.model, groups, "log_evidence", Purpose.EVALUATE, scored=True)
    source.model = matched.model
    source.layout = matched.layout
    _check_normalised(matched.layout)
    if not matched.is_fitted or matched.unseen:
        raise ModelError("log_evidence: the fit is of another model, or of other data; fit this model itself")
    return unconstrained(matched, generator) if matched.layout.coordinates.dim else np.zeros(0)


def _sampled_again(model: Model, positions: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Sample the model again, for unconstrained draws of the same shape as `positions`.

    A draw that was rounded onto the boundary of a support has lost its unconstrained value. Each new chain starts from
    the last finite draw of an old one.
    """
    usable = [chain[np.isfinite(chain).all(-1)] for chain in positions]
    if not all(map(len, usable)):
        raise UnusableDrawsError("log_evidence: every draw of a chain is on the boundary of a support, or outside it")
    density = model.log_density()
    init = [{"x": chain[-1]} for chain in usable]
    seed = int(generator.integers(2**31))
    plain = LogDensity(density, density.dim)  # whose fit holds the coordinates themselves
    fit = sample(plain, chains=len(init), draws=positions.shape[1], init=init, seed=seed, progress=False)
    return fit["posterior"]["x"].values


def _check_normalised(layout: Layout) -> None:
    """Refuse a model whose density does not integrate to 1 over its parameters and outcomes."""
    improper = [site.where for site in layout.of_kind("param", "observe").values() if not site.is_normalised]
    if improper:
        raise ModelError(
            f"log_evidence: the distribution of {some(improper)} is improper or not normalised, so the evidence is "
            "not defined; use a proper prior"
        )
    for site in layout.prior_factors():
        raise ModelError(
            f"log_evidence: {site.where} may be part of a prior, which is then not normalised; write that prior as a "
            "distribution, or mark a term of the likelihood with likelihood=True"
        )
