"""Refuse a fit that is of another model, or of this one before it was edited."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ppl._fit.fit import SAMPLE
from ppl._fit.replaying import Arrays
from ppl._graph import host
from ppl._graph.tracing import trace_afresh
from ppl._language.density import Density
from ppl._language.interpreter import Site
from ppl._matching.excerpt import density_keys, on_excerpt
from ppl._matching.fitted_rows import Comparison, Purpose
from ppl._matching.probing import BodyError, Probe, site_of
from ppl._matching.trials import with_orders
from ppl._model import Model
from ppl._rewrites.joint import log_joint
from ppl._utils.errors import ModelError, some

_COMPARED_DRAWS = 7  # an odd number, for a median that one overflow does not move
_DRIFT = 1e-7  # what another processor or version of JAX may change of a signature
_SINGLE_DRIFT = 1e-3  # and what single precision may, over a long recursion


def check_same_model(comparison: Comparison, model: Model, draws: Mapping[str, np.ndarray | None]) -> None:
    reason = _other_parameters(comparison) or _other_families(comparison)
    if reason is None and _is_comparable(comparison, draws) and _has_other_density(comparison, model, draws):
        reason = "its log density at its own draws is not this model's"
    if reason := reason or _edit(comparison):
        raise ModelError(f"the fit is of another model: {reason}; fit this model itself")


def _other_parameters(comparison: Comparison) -> str | None:
    """A model that predicts may fix a parameter, or leave one out with its outcome or with its group's rows."""
    layout = comparison.layout
    record = comparison.record
    is_simulating = comparison.purpose.simulates
    present = [*layout.of_kind("param", *["fixed"] * is_simulating), *record.verdict.optional]
    present += [f"{name}_imputed" for name in layout.of_kind("observe")]
    lacking = [name for name in record.parameters if name not in present]
    if not lacking or (is_simulating and not record.families.keys() <= {*record.parameters, *layout.sites}):
        return None
    remedy = " (to predict without one, fix it with Model.condition)" if is_simulating else ""
    return f"it has the parameter {some(map(repr, lacking))}, which this one lacks or fixes{remedy}"


def _other_families(comparison: Comparison) -> str | None:
    fitted = comparison.record.families
    sites = comparison.layout.of_kind("param", "observe").items()
    others = [(site, fitted[name]) for name, site in sites if fitted.get(name, site.family) != site.family]
    return some(f"{site.where} is {site.family} here but was {old}" for site, old in others) or None


def _edit(comparison: Comparison) -> str | None:
    """What the body now makes otherwise of the rows that the fit kept. If it cannot run on them, its code decides."""
    excerpt = comparison.record.excerpt
    if excerpt is None:
        return None
    is_single = _is_single(comparison)
    if comparison.is_same_code and (is_single or not excerpt.get("is_whole")):
        return None  # the rows could come out otherwise for other reasons than an edit
    drift = _SINGLE_DRIFT if is_single else _DRIFT
    if not excerpt and comparison.starts_as_fitted:
        return None
    if not excerpt or not (probe := _on_excerpt(comparison)):
        unproven = (
            "its code has changed, and it cannot be tried on the fitted rows, which need the arguments that they had"
        )
        return None if comparison.is_same_code else unproven
    signed = excerpt["signatures"]
    for key in density_keys(probe):
        site = probe.layout.sites[site_of(key)]
        is_same = probe.begins_with(key, signed[key], drift) if key in signed else not _moves_posterior(probe, site)
        if not is_same:
            return f"{site.where} comes out otherwise than it did for the fitted rows, so the body has been edited"
    return None


def _moves_posterior(probe: Probe, site: Site) -> bool:
    """Whether a site that was added is a factor that may read a parameter."""
    graph = probe.layout.graph
    if site.kind != "factor" or not probe.layout.is_traceable:
        return site.kind == "factor"
    return graph.outputs[site.name].terms in graph.depending_on(graph.inputs)


def _is_single(comparison: Comparison) -> bool:
    """Whether the fit or this call is in single precision."""
    return comparison.groups["posterior"].attrs.get("dtype") == "float32" or not jax.config.jax_enable_x64


def _on_excerpt(comparison: Comparison) -> Probe | None:
    """The body on the fitted rows. A site that was added since may need columns that the fit did not keep."""
    model = comparison.model
    model = with_orders(model, comparison.record.verdict.orders)._under(is_simulated=False)
    for with_own_columns in (False, True):
        try:
            probe = comparison.probe_of(
                on_excerpt(model, comparison.record, comparison.record.excerpt, with_own_columns)
            )
            probe(density_keys(probe))
        except BodyError:
            continue
        return probe
    return None


def _is_comparable(comparison: Comparison, draws: Mapping[str, np.ndarray | None]) -> bool:
    """Whether `lp` must be this model's, since it has the fitted arrays and sites."""
    layout = comparison.layout
    posterior = comparison.groups["posterior"]
    statistics = comparison.groups.get("sample_stats")
    if statistics is None or "lp" not in statistics or posterior.attrs.get("inference_library") != "ppl":
        return False
    if not all(dim in statistics.dims and statistics[dim].equals(posterior[dim]) for dim in SAMPLE):
        return False
    if not layout.is_traceable or not layout.coordinates.dim or layout.angles or comparison.moved:
        return False
    if any(each is None or each.shape[1:] != layout.sites[name].shape for name, each in draws.items()):
        return False
    outcomes = layout.of_kind("observe")
    if outcomes.keys() != comparison.observed.keys() or not draws.keys() >= set(comparison.record.parameters):
        return False
    if not all(comparison.has_fitted_values(site) for site in outcomes.values()):
        return False
    # Another setting of the fitted body, such as a dose, is what `predict` is for.
    if comparison.purpose is Purpose.PREDICT and (comparison.is_same_code or comparison.record.excerpt):
        return False
    return comparison.has_fitted_arrays() if comparison.record.inputs else not comparison.purpose.simulates


def _has_other_density(comparison: Comparison, model: Model, draws: Mapping[str, np.ndarray | None]) -> bool:
    """Whether the fit's density is another, by `lp`, up to a constant."""
    layout = comparison.layout

    def log_density(values: Arrays) -> jax.Array:
        return log_joint(Density(layout, jnp.zeros(layout.coordinates.dim), given=values), model._interpret, False)

    stored = comparison.groups["sample_stats"]["lp"].transpose(*SAMPLE).values.ravel()
    rows = np.linspace(0, len(stored) - 1, _COMPARED_DRAWS).astype(int)
    points = [{name: np.asarray(values)[row].astype(float) for name, values in draws.items()} for row in rows]
    graph = trace_afresh(log_density, points[0])
    differences = stored[rows] - np.array([host.evaluate(graph, point) for point in points])
    if not np.isfinite(differences).all():
        return False
    tolerance = (0.05 + 1e-5 * np.abs(stored[rows]).max()) * (1 if _is_single(comparison) else 0.01)
    return bool(np.median(np.abs(differences - np.median(differences))) > tolerance)
