"""Line a fit's draws up with a model that may have other rows and other groups, or refuse where that is not right.

The *body* is the model's function, and a *probe* is the body run at one value of the parameters. The *verdict* is what
the test of rows (`rows.py`) found of how a body's rows depend on each other. Rows that are "in order" depend only on
earlier ones, as in a series. A fit's *format* is the version of its record.
"""

import contextlib
import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl._fit.fit import Groups
from ppl._fit.record import ROWS, FitRecord, Verdict
from ppl._fit.replaying import Arrays
from ppl._fit.restating import with_parameters
from ppl._language.layout import Layout
from ppl._language.replay import Flags
from ppl._matching.column_types import other_orders, with_fitted_types
from ppl._matching.draws import FittedDraws, along_fit, draws_of, in_new_order, is_rows_own, keeps_rows
from ppl._matching.fitted_rows import Comparison, Purpose
from ppl._matching.gaps import check_gaps
from ppl._matching.new_levels import (
    Along,
    NewLevels,
    check_new_entries,
    new_entries,
    open_dimensions,
    typical_dimensions,
)
from ppl._matching.new_rows import check_new_rows
from ppl._matching.other_model import check_same_model
from ppl._matching.probing import BodyError, probe_at
from ppl._matching.recording import outline, value_at_point
from ppl._matching.rows import examine, examine_again
from ppl._matching.trials import runs, trial, with_orders
from ppl._model import Model
from ppl._utils.errors import ModelError

if TYPE_CHECKING:
    from xarray import Dataset


class Matched(NamedTuple):
    """A model together with a fit's draws, which lie along the model's own axes."""

    model: Model  # with the fit's constants, levels and types
    layout: Layout
    values: Arrays  # of the parameters that the fit has, with chains and draws on one first axis
    unseen: Flags  # the entries that the fit lacks, and that are unknown
    typical: Flags  # those that are put at the centre of their prior instead
    is_fitted: bool  # whether the rows are all the fitted ones, as they were
    comparison: Comparison | None = None


def match(
    model: Model,
    groups: Groups,
    where: str,
    purpose: Purpose,
    *,
    new_levels: NewLevels = "error",
    scored: bool = False,
    wanted: Collection[str] | None = (),
    alone: bool = False,
) -> Matched:
    """Match a model with a fit, or refuse.

    Args:
        model: called with any data.
        groups: of the fit.
        where: the user's call, which starts each refusal.
        purpose: what the draws are wanted for.
        new_levels, alone: as `predict` takes them.
        scored: whether the outcomes must be there.
        wanted: the derived values that must be right on this data, or None for all.
    """
    record = FitRecord.read(groups["posterior"])
    with explained(where):
        if not isinstance(alone, bool | np.bool_):
            raise ModelError(f"alone must be True or False, not {alone!r}")
        verdict = copy.deepcopy(record.verdict)
        if alone:
            _unlabel_series(verdict)

        # Run the body under the fit.
        frozen = replace(record.frozen(groups), orders=verdict.orders, open=open_dimensions(new_levels, verdict))
        model = with_fitted_types(model._under(frozen=frozen, is_simulated=not scored), record)
        if not record.body and not runs(model):  # formats 1 and 2 do not say which levels the body takes
            model = with_orders(model, dict.fromkeys(frozen.labels, "given"))
        with _as_body_errors():
            layout = model._scored_layout() if scored else model._layout()
        posterior = with_parameters(groups["posterior"], layout)
        draws = draws_of(posterior, layout)

        # Compare it with the fitted one, and test its rows.
        probe_of = partial(probe_at, _tested_point(record, model, layout, posterior, draws), verdict)
        comparison = Comparison(probe_of(model, layout), layout, record, groups, verdict, probe_of, purpose, alone)
        _compare(comparison, model, draws)
        if alone:  # again, since for a fit of an earlier format only the new rows show which labels are a series'
            _unlabel_series(verdict)

        # Find each entry of each parameter in the fit, and refuse what the verdict does not allow.
        along = {name: along_fit(layout.sites[name], each, comparison) for name, each in draws.items()}
        typical = typical_dimensions(new_levels, comparison, along)
        check_new_entries(comparison, along)
        kept = _kept_rows(comparison, along, may_be_new=alone or new_levels != "error")
        check_new_rows(comparison, along, kept, wanted)

    values = {name: in_new_order(each, along[name]) for name, each in draws.items() if each is not None}
    unseen_entries = new_entries(layout, along, lambda dim: dim not in typical)
    typical_entries = new_entries(layout, along, lambda dim: dim in typical)
    return Matched(model, layout, values, unseen_entries, typical_entries, comparison.is_fitted, comparison)


def match_fitted(model: Model, layout: Layout, groups: Groups) -> Matched:
    """The match for the very model that made the fit, whatever weights its rows had."""
    draws = draws_of(with_parameters(groups["posterior"], layout), layout)
    values = {name: each for name, each in draws.items() if each is not None}
    return Matched(model, layout, values, unseen={}, typical={}, is_fitted=True)


def with_constants(model: Model, groups: Groups, where: str) -> tuple[Model, Layout]:
    """The model under a fit's constants and the levels that those go with, and its layout. No draws are matched."""
    model = model._under(frozen=FitRecord.read(groups.get("posterior")).frozen(groups))
    with explained(where), _as_body_errors():
        return model, model._layout()


@contextlib.contextmanager
def explained(where: str) -> Iterator[None]:
    """Start each refusal with the call that the user made, and explain a failure of their body."""
    try:
        yield
    except ModelError as error:
        if not str(error).startswith(where):
            error.args = (f"{where}: {error}",)
        raise
    except BodyError as error:
        raise ModelError(
            f"{where}: the body fails on this data, with {error.args[0]!r}. If it works something out from the rows, "
            "or counts the groups, keep that with ppl.constant, or let ppl.index make the codes and give parameters "
            "dims="
        ) from error.args[0]


@contextlib.contextmanager
def _as_body_errors() -> Iterator[None]:
    """Turn the errors that new data can cause in a body into a `BodyError`. Our own refusals pass."""
    try:
        yield
    except ModelError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise BodyError(error) from error


def _unlabel_series(verdict: Verdict) -> None:
    """Treat the labels of each fitted series as row numbers, so that no new row is matched to a fitted one by them."""
    series = [extent for extent in verdict.extents if "in order" in extent.causes.values()]
    for dim in (dim for extent in series for dim in extent.dims):
        verdict.numbered.append(dim)
        if dim in verdict.orders:
            verdict.orders[dim] = "given"


def _tested_point(record: FitRecord, model: Model, layout: Layout, posterior: "Dataset", draws: FittedDraws) -> Arrays:
    """The value of the parameters, fixed ones included, at which the fit's record was tested.

    A parameter for which the record has no value takes the fit's first draw.
    """
    point = {name: each[0] for name, each in draws.items() if each is not None and not layout.sites[name].imputes}
    for name in record.point:
        if name in posterior:
            shape = point[name].shape if name in point else posterior[name].shape[2:]
            point[name] = value_at_point(record, name, shape)
    kept = model._frozen.arrays
    return {name: kept[name] for name in model._context.fixed if name in kept} | point


def _compare(comparison: Comparison, model: Model, draws: FittedDraws) -> None:
    """Refuse a fit that was cut or is of another model, and data that the body misreads. Then test this data's rows.

    The body misreads data if it takes a gap for a value, or goes by the order of categories or columns that have
    changed. The test of rows updates `comparison.verdict` in place.
    """
    record = comparison.record
    probe = comparison.probe
    _check_not_cut(comparison)
    for name, reordered in other_orders(probe.model, record).items():
        found = trial(probe, Verdict(), reordered)
        if found is None or found.differing.intersection(probe.layout.likelihoods):
            raise ModelError(
                f"the body goes by the order of {name}, which does not list just what was fitted; pass the fitted "
                "categories or columns, in their order, or use ppl.index for groups that may be new"
            )
    has_verdict = bool(record.body)  # formats 1 and 2 have none
    if not has_verdict:
        examine(probe, comparison.verdict)
    check_same_model(comparison, model, draws)
    if not comparison.is_fitted:
        check_gaps(probe, record, comparison.probe_of)
    if has_verdict and not comparison.is_fitted_call:
        examine_again(probe, comparison.verdict, record)


def _check_not_cut(comparison: Comparison) -> None:
    """Refuse a fit that the user cut or sorted along a dimension whose positions matter.

    They matter if `index` makes codes for the dimension, or a constant or a parameter's axis was found to follow it.
    """
    record = comparison.record
    relied_on = {dim for dims in (*record.verdict.follows.values(), *record.constants.values()) for dim in dims}
    relied_on |= {dim for dim, each in comparison.layout.dimensions.items() if each.is_indexed}
    for dim, fitted in record.dimensions.items():
        if dim in relied_on and dim in comparison.labels and outline(comparison.labels[dim]) != fitted:
            raise ModelError(f'the fit was cut or sorted along "{dim}"; pass the whole fit')


def _kept_rows(comparison: Comparison, along: Along, may_be_new: bool) -> list[str]:
    """The names of the parameters that have an entry for each unlabelled row, and that keep their fitted draws.

    If there are such parameters, none keeps its draws and the rows look like the fitted ones, the call is ambiguous. It
    is refused unless it says that the rows `may_be_new`.
    """
    layout = comparison.layout
    by_row = [layout.sites[name] for name, axes in along.items() if any(axis and axis.name == ROWS for axis in axes)]
    latents = [site for site in by_row if not is_rows_own(site, layout)]
    kept = [site.name for site in latents if keeps_rows(site, comparison)]
    if latents and not kept and not may_be_new and comparison.may_be_fitted:
        raise ModelError(
            f"{latents[0].where} has a value for each row, and these may be the fitted rows or new ones like "
            'them; pass the outcomes too for the fitted rows, or new_levels="sample" for new ones'
        )
    return kept
