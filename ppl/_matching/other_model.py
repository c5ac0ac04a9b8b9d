"""Refuse a fit that is of another model, or of this one before it was edited.

Each test gives its reason as text, or None. The last runs the model's function, its *body*, on the *excerpt*, a few
rows that the fit kept. Such a run at fixed parameters is a *probe*. Its results are compared with their *signatures*,
which are weighted sums that the fit kept too. `lp` is the log density that the sampler stored with each draw.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from ppl._fit.fit import SAMPLE, Groups
from ppl._fit.replaying import Arrays
from ppl._graph import host
from ppl._graph.tracing import trace_afresh
from ppl._language.density import Density
from ppl._language.interpreter import Site
from ppl._matching.draws import FittedDraws
from ppl._matching.excerpt import density_keys, on_excerpt
from ppl._matching.fitted_rows import Comparison, Purpose
from ppl._matching.probing import BodyError, Probe, site_of
from ppl._matching.trials import with_orders
from ppl._model import Model
from ppl._rewrites.joint import log_joint
from ppl._utils.errors import ModelError, some

_COMPARED_DRAWS = 7  # an odd number, for a median that one badly rounded draw does not move
_DRIFT = 1e-7  # what another processor or version of JAX may change of a signature; a judgement
_SINGLE_DRIFT = 1e-3  # and what single precision may, over a long recursion
# What single precision may leave in the differences of `lp`: too little to matter to a posterior, and a hundred
# roundings of its size. Double precision is allowed a hundredth of that.
_LP_ERROR = 0.05
_LP_RELATIVE_ERROR = 1e-5


def check_same_model(comparison: Comparison, model: Model, draws: FittedDraws) -> None:
    """Refuse a model whose parameters, families, log density or body are not the fit's."""
    reason = (
        _other_parameters(comparison)
        or _other_families(comparison)
        or _other_density(comparison, model, draws)
        or _edit(comparison)
    )
    if reason:
        raise ModelError(f"the fit is of another model: {reason}; fit this model itself")


def _other_parameters(comparison: Comparison) -> str | None:
    """A reason, if the model lacks some of the fit's parameters.

    A call that simulates may fix a parameter, or leave one out together with an outcome. Any call may lack a parameter
    that only some rows need, such as an outcome's imputed values.
    """
    layout = comparison.layout
    record = comparison.record
    simulates = comparison.purpose.simulates
    lacks_an_outcome = any(name not in record.parameters and name not in layout.sites for name in record.families)
    present = [*layout.of_kind("param"), *record.verdict.optional]
    present += [f"{name}_imputed" for name in layout.of_kind("observe")]
    if simulates:
        present += layout.of_kind("fixed")
    lacking = [name for name in record.parameters if name not in present]
    if not lacking or (simulates and lacks_an_outcome):
        return None
    remedy = " (to predict without one, fix it with Model.condition)" if simulates else ""
    return f"it has the parameter {some(map(repr, lacking))}, which this one lacks or fixes{remedy}"


def _other_families(comparison: Comparison) -> str | None:
    """A reason, if some site has another family of distribution than was fitted."""
    fitted = comparison.record.families
    sites = comparison.layout.of_kind("param", "observe")
    others = [site for name, site in sites.items() if fitted.get(name, site.family) != site.family]
    return some(f"{site.where} is {site.family} here but was {fitted[site.name]}" for site in others) or None


def _other_density(comparison: Comparison, model: Model, draws: FittedDraws) -> str | None:
    """A reason, if the fit's `lp` should be the model's log density up to a constant and is not."""
    if not _is_comparable(comparison, draws):
        return None
    layout = comparison.layout

    def log_density(values: Arrays) -> jax.Array:
        handler = Density(layout, jnp.zeros(layout.coordinates.dim), given=values)
        return log_joint(handler, model._interpret, False)

    every_lp = comparison.groups["sample_stats"]["lp"].transpose(*SAMPLE).values.ravel()
    numbers = np.linspace(0, len(every_lp) - 1, _COMPARED_DRAWS).astype(int)
    points = [{name: np.asarray(each)[number].astype(float) for name, each in draws.items()} for number in numbers]
    graph = trace_afresh(log_density, points[0])
    stored = every_lp[numbers]
    differences = stored - np.array([host.evaluate(graph, point) for point in points])
    if not np.isfinite(differences).all():  # a draw was rounded onto the edge of its support
        return None
    tolerance = _LP_ERROR + _LP_RELATIVE_ERROR * np.abs(stored).max()
    if not _is_single_precision(comparison):
        tolerance /= 100
    spread = np.median(np.abs(differences - np.median(differences)))
    return "its log density at its own draws is not this model's" if spread > tolerance else None


def _is_comparable(comparison: Comparison, draws: FittedDraws) -> bool:
    """Whether the fit's `lp` should equal this model's log density, since it has the fitted arrays and sites."""
    layout = comparison.layout
    record = comparison.record
    can_be_evaluated = layout.is_traceable and layout.coordinates.dim and not layout.angles
    if not can_be_evaluated or not _has_own_lp(comparison.groups) or comparison.moved:
        return False
    if any(each is None or each.shape[1:] != layout.sites[name].shape for name, each in draws.items()):
        return False
    outcomes = layout.of_kind("observe")
    if outcomes.keys() != comparison.observed.keys() or not draws.keys() >= set(record.parameters):
        return False
    if not all(map(comparison.has_fitted_values, outcomes.values())):
        return False
    # Another setting of the fitted body, such as a dose, is what `predict` is for.
    if comparison.purpose is Purpose.PREDICT and (comparison.is_same_code or record.excerpt):
        return False
    return comparison.has_fitted_arrays() if record.inputs else not comparison.purpose.simulates


def _has_own_lp(groups: Groups) -> bool:
    """Whether a fit has `lp` as this package stores it, for just the draws that its posterior has."""
    posterior = groups["posterior"]
    statistics = groups.get("sample_stats")
    if statistics is None or "lp" not in statistics or posterior.attrs.get("inference_library") != "ppl":
        return False
    return all(dim in statistics.dims and statistics[dim].equals(posterior[dim]) for dim in SAMPLE)


def _edit(comparison: Comparison) -> str | None:
    """A reason, if some site comes out differently on the excerpt than it did in the fit.

    If the body cannot be run on the excerpt, any change to its code is a reason. A fit that could keep no excerpt
    passes if this data starts as the fitted data did.
    """
    excerpt = comparison.record.excerpt
    if excerpt is None:  # a fit before format 4
        return None
    is_single = _is_single_precision(comparison)
    if comparison.is_same_code and (is_single or not excerpt.get("is_whole")):
        return None  # the rows could come out otherwise for other reasons than an edit
    if not excerpt and comparison.starts_as_fitted:
        return None
    probe = _on_excerpt(comparison) if excerpt else None
    if probe is None:
        if comparison.is_same_code:
            return None
        return "its code has changed, and it cannot be tried on the fitted rows, which need the arguments that they had"
    signatures = excerpt["signatures"]
    for key in density_keys(probe):
        site = probe.layout.sites[site_of(key)]
        if key in signatures:
            is_edited = not probe.begins_with(key, signatures[key], _SINGLE_DRIFT if is_single else _DRIFT)
        else:  # the site was added since
            is_edited = _moves_posterior(probe, site)
        if is_edited:
            return f"{site.where} comes out otherwise than it did for the fitted rows, so the body has been edited"
    return None


def _moves_posterior(probe: Probe, site: Site) -> bool:
    """Whether a site that was added is a factor that may read a parameter."""
    if site.kind != "factor":
        return False
    graph = probe.layout.graph
    return not probe.layout.is_traceable or graph.outputs[site.name].terms in graph.depending_on(graph.inputs)


def _is_single_precision(comparison: Comparison) -> bool:
    """Whether the fit or this call is in single precision."""
    return comparison.groups["posterior"].attrs.get("dtype") == "float32" or not jax.config.jax_enable_x64


def _on_excerpt(comparison: Comparison) -> Probe | None:
    """The probe of the body on the excerpt, or None if it fails there.

    A second try adds the model's own columns, since a site that was added may need some that the fit did not keep.
    """
    record = comparison.record
    model = with_orders(comparison.model, record.verdict.orders)._under(is_simulated=False)
    for with_own_columns in (False, True):
        with contextlib.suppress(BodyError):
            probe = comparison.probe_of(on_excerpt(model, record, record.excerpt, with_own_columns))
            probe(density_keys(probe))
            return probe
    return None
