"""Line a fit's draws up with a model that may have other rows and other groups, or refuse where that is not right."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppl._decorator import Model
from ppl._errors import ModelError, some
from ppl._fit.fit import SAMPLE, Groups, axes
from ppl._fit.restating import with_parameters
from ppl._labels import column_names, with_column_order
from ppl._matching import arguments
from ppl._matching.consistency import examine_on_new_data
from ppl._matching.new_levels import NewLevels, Unseen, check_new_entries, entries, open_dimensions, typical_dimensions
from ppl._matching.other_data import Comparison
from ppl._matching.other_model import check_same_model
from ppl._matching.probing import FIRST, ROWS, Arrays, Axis, Probe, followed, labelled_axes, lined_up
from ppl._matching.provenance import Provenance
from ppl._matching.trials import Verdict, brief_layout, with_orders
from ppl._model.interpreter import Site
from ppl._model.layout import Layout
from ppl._model.replay import Flags


class Matched(NamedTuple):
    model: Model  # with the fit's constants, levels and types
    layout: Layout
    values: Arrays  # of the parameters that the fit has, with chains and draws on one first axis
    unseen: Flags  # the entries that the fit lacks, and that are unknown
    typical: Flags  # those that are put at the centre of their prior instead
    is_fitted: bool  # whether the rows are all the fitted ones, as they were


def match(
    model: Model,
    groups: Groups,
    where: str,
    *,
    new_levels: NewLevels = "error",
    scored: bool = False,
    wanted: Collection[str] | None = (),
) -> Matched:
    """`scored` says that the outcomes must be there. `wanted` names the derived values that count; None is for all."""
    posterior = groups["posterior"]
    record = Provenance.read(posterior)
    frozen = replace(record.frozen(groups), open=open_dimensions(new_levels, record.verdict))
    with explained(where):
        model, verdict = _prepared(model._under(frozen=frozen, is_simulated=not scored), record, posterior)
        layout = model._scored_layout() if scored else model._layout()
        parameters = with_parameters(posterior, layout)
        draws = {name: _draws(site, parameters, layout) for name, site in layout.of_kind("param").items()}
        probe = partial(_probe, record, posterior, verdict)
        comparison = Comparison(probe(model, layout), layout, record, groups, verdict, probe, where)
        check_same_model(comparison, model, draws)
        along = {name: _followed(layout.sites[name], each, comparison) for name, each in draws.items()}
        unseen = {name: flags for name, each in along.items() if (flags := _unseen(each))}
        typical = typical_dimensions(new_levels, layout, frozen.labels, along, verdict.numbered)
        check_new_entries(layout, frozen.labels, unseen, along)
        comparison.check(unseen, along, wanted, may_be_new=new_levels != "error")
    values = {name: _lined_up(each, along[name]) for name, each in draws.items() if each is not None}

    def new_entries(is_typical: bool) -> Flags:
        axes = {name: [a if a and (a.name in typical) == is_typical else None for a in along[name]] for name in unseen}
        flags = {name: entries(_unseen(each), layout.sites[name].shape) for name, each in axes.items()}
        return {name: each for name, each in flags.items() if each.any()}

    return Matched(model, layout, values, new_entries(False), new_entries(True), comparison.is_fitted)


def match_fitted(model: Model, layout: Layout, groups: Groups) -> Matched:
    """The match for the very model that made the fit, whatever weights its rows had."""
    parameters = layout.of_kind("param").items()
    posterior = with_parameters(groups["posterior"], layout)
    draws = {name: _draws(site, posterior, layout) for name, site in parameters}
    return Matched(model, layout, {name: each for name, each in draws.items() if each is not None}, {}, {}, True)


def with_constants(model: Model, groups: Groups, where: str) -> tuple[Model, Layout]:
    """The match for a model that takes nothing from a fit but its constants, and the levels that those go with."""
    record = Provenance.read(groups.get("posterior"))
    frozen = replace(record.frozen(groups), orders=record.verdict.orders if record.verdict else {})
    with explained(where):
        return (model := model._under(frozen=frozen)), model._layout()


@contextlib.contextmanager
def explained(where: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        error.args = (f"{where}: {error}",)
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"{where}: the body fails on this data, with {error!r}. If it works something out from the rows, or counts "
            "the groups, keep that with ppl.constant, or let ppl.index make the codes and give parameters dims="
        ) from error


def _prepared(model: Model, record: Provenance, posterior: Any) -> tuple[Model, Verdict]:
    """The model on the fitted types and levels, and the verdict on its body: the fit's, or else one from this data."""
    changes = {name: partial(arguments.with_zone, name, zone) for name, zone in record.zones.items()}
    changes |= {name: partial(arguments.with_categories, name, *kept) for name, kept in record.categories.items()}
    model = arguments.with_variables(model, lambda _, value: value, record.entries) if record.entries else model
    model, verdict = arguments.with_columns(model, changes), record.verdict
    if verdict is None or not verdict.is_about(model):
        stored = verdict or Verdict()
        verdict = examine_on_new_data(model, partial(_probe, record, posterior, stored), stored)
    sides = [side for side in verdict.sides if record.has_other(model, side, verdict)]
    model = with_orders(model, verdict.orders | {side.dim: side.order for side in sides if side.dim and side.order})
    tables = {name: fitted for name in verdict.typed if (fitted := record.columns.get(f"the argument {name}"))}
    return _with_fitted_columns(model, tables) if tables else model, verdict


def _with_fitted_columns(model: Model, tables: dict[str, list[str]]) -> Model:
    """A table that is taken whole needs the fitted columns, in the order of any dimension that they label."""

    def in_order(name: str, table: Any) -> Any:
        return _in_order(table, name, tables.get(name))

    for labels in brief_layout(arguments.with_variables(model, in_order)).dimensions.labels.values():
        alike = [name for name, fitted in tables.items() if len(fitted) == len(labels) and set(fitted) == set(labels)]
        tables |= {name: list(labels) for name in alike}
    return arguments.with_variables(model, in_order)


def _in_order(table: Any, name: str, fitted: list[str] | None) -> Any:
    if fitted is None:
        return table
    if others := [column for column in column_names(table) or () if column not in fitted]:
        raise ModelError(f"the body takes the columns of {name} by position, but {some(others)} was not fitted")
    return with_column_order(table, fitted)


def _probe(record: Provenance, posterior: Any, verdict: Verdict, model: Model, layout: Layout | None = None) -> Probe:
    """The model at the fit's own point, with the fitted rows taken to come first."""
    if not record.point.keys().isdisjoint(model._context.fixed):
        fixed = {name: value for name, value in model._context.fixed.items() if name not in record.point}
        model, layout = model._under(fixed=fixed), None
    layout, values = layout or brief_layout(model), {}
    posterior = with_parameters(posterior, layout)
    along = labelled_axes(layout, model._frozen.labels, verdict.numbered)
    for name, site in layout.of_kind("param").items():
        if not site.imputes and (draws := _draws(site, posterior, layout)) is not None:
            value = record.value_at_point(name, draws.shape[1:]) if name in record.point else draws[0]
            found = followed(site, value.shape, along, record.carried.get(name, ()))
            sizes = zip(found, value.shape, site.shape, strict=True)
            values[name] = lined_up(value, [axis or _first_rows(old, new) for axis, old, new in sizes])
    return Probe(model, layout, values)


def _first_rows(fitted: int, size: int) -> Axis:
    return Axis(ROWS, fitted, np.where(np.arange(size) < fitted, np.arange(size), -1))


def _draws(site: Site, posterior: Any, layout: Layout) -> np.ndarray | None:
    """The draws of a parameter, on one first axis. An imputed value needs none, as the fit may have had no gap."""
    if site.name not in posterior and site.imputes:
        return None
    if site.name not in posterior:
        absent = [name for name, each in layout.of_kind("param").items() if name not in posterior and not each.imputes]
        raise ModelError(
            f"the fit has no draws of {some(map(repr, absent))}; fit this model, and if you pass keep=, keep every "
            "parameter"
        )
    draws, names = posterior[site.name], axes(site.name, len(site.shape), layout)
    if not set(SAMPLE) <= set(draws.dims) or not all(draws.sizes[dim] for dim in SAMPLE):
        raise ModelError("the fit has no draws, or lacks a chain or draw dimension; select with a list: chain=[0]")
    if draws.ndim != len(SAMPLE) + len(site.shape):
        raise _other_shape(site, draws.shape[len(SAMPLE) :])
    values = draws.transpose(*SAMPLE, *(names if set(names) <= set(draws.dims) else ()), ...).values
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def _followed(site: Site, draws: np.ndarray | None, comparison: Comparison) -> list[Axis | None]:
    """Where each entry of a parameter stands in the fit, axis by axis."""
    if draws is None:
        return [Axis(ROWS, 0, np.full(site.shape[0], -1)), *[None] * (len(site.shape) - 1)]
    layout, record, verdict = comparison.layout, comparison.record, comparison.verdict
    known = verdict.follows.get(site.name) or record.carried.get(site.name) or [None] * len(site.shape)
    unlabelled = [ROWS, *verdict.numbered]
    if site.imputes and site.dims and not comparison.has_labelled_rows(layout.sites[site.imputes]):
        unlabelled.append(site.dims[0])
    found = followed(site, draws.shape[1:], labelled_axes(layout, comparison.labels, unlabelled), known)
    for number, (old, new, carried) in enumerate(zip(draws.shape[1:], site.shape, known, strict=True)):
        is_series = number - len(site.shape) == site.time_axis
        if found[number] is not None:
            continue
        if carried in unlabelled or (site.dims and site.dims[number] in unlabelled):
            found[number] = _first_rows(old, new) if comparison.keeps_rows(site) else Axis(ROWS, old, np.full(new, -1))
        elif old < new and (is_series or comparison.has_grown(old, new)):
            found[number] = _first_rows(old, new)
        elif old > new and carried == FIRST:
            found[number] = Axis(FIRST, old, np.arange(new))
        elif old != new:
            raise _other_shape(site, draws.shape[1:])
    return found


def _other_shape(site: Site, fitted: tuple[int, ...]) -> ModelError:
    return ModelError(
        f"{site.where} has shape {site.shape} here but {fitted} in the fit; give it dims= with labels, from ppl.index "
        "or ppl.dim, so that its entries can be matched"
    )


def _unseen(along: list[Axis | None]) -> Unseen:
    return {number: axis.places < 0 for number, axis in enumerate(along) if axis and (axis.places < 0).any()}


def _lined_up(draws: np.ndarray, along: list[Axis | None]) -> np.ndarray:
    for number, axis in enumerate(along):
        if axis and not np.array_equal(axis.places, np.arange(axis.size)):
            draws = draws.take(np.maximum(axis.places, 0), number + 1)
    return draws
