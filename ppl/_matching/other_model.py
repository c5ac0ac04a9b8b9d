"""Refuse a fit that can be seen to be of another model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._decorator import Model
from ppl._errors import ModelError, some
from ppl._fit.fit import SAMPLE
from ppl._graph import host
from ppl._graph.tracing import trace_afresh
from ppl._matching import arguments
from ppl._matching.other_data import Comparison
from ppl._matching.provenance import family
from ppl._model.density import Density
from ppl._rewrites.joint import log_joint

_COMPARED_DRAWS = 7
_SIMULATING = ("predict", "posterior_predictive")


def check_same_model(comparison: Comparison, model: Model, draws: Mapping[str, np.ndarray | None]) -> None:
    reason = _other_parameters(comparison) or _other_families(comparison)
    if reason is None and _is_comparable(comparison, draws) and _has_other_density(comparison, model, draws):
        reason = "its log density at its own draws is not this model's"
    if reason:
        raise ModelError(f"the fit is of another model: {reason}; fit this model itself")


def _other_parameters(comparison: Comparison) -> str | None:
    """A model that predicts may fix a parameter, or leave one out with its outcome or with its group's rows."""
    layout, record = comparison.layout, comparison.record
    kinds = ("param", "fixed") if comparison.where in _SIMULATING else ("param",)
    present = [*layout.of_kind(*kinds), *(f"{name}_imputed" for name in layout.of_kind("observe"))]
    lacking = [name for name in record.carried if name not in present and name not in comparison.verdict.optional]
    is_part = comparison.where in _SIMULATING and not record.families.keys() <= {*record.carried, *layout.sites}
    if not lacking or is_part:
        return None
    remedy = " (to predict without one, fix it with Model.condition)" if comparison.where in _SIMULATING else ""
    return f"it has the parameter {some(map(repr, lacking))}, which this one lacks or fixes{remedy}"


def _other_families(comparison: Comparison) -> str | None:
    fitted = comparison.record.families
    sites = [site for name, site in comparison.layout.of_kind("param", "observe").items() if name in fitted]
    others = [site for site in sites if fitted[site.name] != family(site.distribution)]
    return some(f"{s.where} is {family(s.distribution)} here but was {fitted[s.name]}" for s in others) or None


def _is_comparable(comparison: Comparison, draws: Mapping[str, np.ndarray | None]) -> bool:
    """Whether `lp` must be this model's: it has the fitted arrays and sites, and is not known to be the fitted call."""
    layout, record, posterior = comparison.layout, comparison.record, comparison.groups["posterior"]
    statistics, outcomes = comparison.groups.get("sample_stats"), layout.of_kind("observe")
    if statistics is None or "lp" not in statistics or posterior.attrs.get("inference_library") != "ppl":
        return False
    if not all(dim in statistics.dims and statistics[dim].equals(posterior[dim]) for dim in SAMPLE):
        return False
    if not layout.is_traceable or not layout.coordinates.dim or layout.angles or comparison.moved:
        return False
    shapes = {name: None if each is None else each.shape[1:] for name, each in draws.items()}
    if shapes != {name: layout.sites[name].shape for name in draws} or not record.carried.keys() <= draws.keys():
        return False
    if outcomes.keys() != comparison.observed.keys() or not all(
        isinstance(site.value, np.ndarray) and np.array_equal(comparison.observed[name], site.value, equal_nan=True)
        for name, site in outcomes.items()
    ):
        return False
    # Another setting of the fitted body, such as a dose, is what `predict` is for.
    if (
        comparison.where == "predict"
        and record.verdict
        and record.verdict.body == arguments.identity(comparison.model)[0]
    ):
        return False
    return record.has_arrays_of(comparison.model) if record.inputs is not None else comparison.where not in _SIMULATING


def _has_other_density(comparison: Comparison, model: Model, draws: Mapping[str, Any]) -> bool:
    """Whether the fit's density is another, by `lp`, up to a constant."""
    layout = comparison.layout

    def log_density(values: dict[str, Any]) -> Any:
        return log_joint(Density(layout, jnp.zeros(layout.coordinates.dim), given=values), model._interpret, False)

    stored = comparison.groups["sample_stats"]["lp"].transpose(*SAMPLE).values.ravel()
    rows = np.linspace(0, len(stored) - 1, _COMPARED_DRAWS).astype(int)
    points = [{name: values[row].astype(float) for name, values in draws.items()} for row in rows]
    graph = trace_afresh(log_density, points[0])
    missing_mask = stored[rows] - np.array([host.evaluate(graph, point) for point in points])
    if not np.isfinite(missing_mask).all():
        return False
    is_single = comparison.groups["posterior"].attrs.get("dtype") == "float32" or not jax.config.jax_enable_x64
    tolerance = (0.05 + 1e-5 * np.abs(stored[rows]).max()) * (1 if is_single else 0.01)
    return bool(np.median(np.abs(missing_mask - np.median(missing_mask))) > tolerance)
