"""Test that what a body makes of a row depends on that row and the fit alone.

With its constants frozen, the body runs again on some of its rows, or some of its levels, and must give each the same
numbers. That also shows how to present a dimension's levels to the body, and what each parameter's axes follow.
"""

import contextlib
import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ppl._decorator import Model
from ppl._labels import categories, column_names, with_column_order
from ppl._matching import arguments
from ppl._matching.probing import Probe
from ppl._matching.sides import examine_side, other_sizes
from ppl._matching.trials import (
    LONG_BODY,
    MAX_GROUPS,
    Cut,
    Failures,
    Orders,
    Trials,
    Verdict,
    brief_layout,
    members_of,
    row_counts,
    row_cuts,
    with_cuts,
    with_orders,
)
from ppl._model.layout import Layout


def candidate_orders(layout: Layout) -> list[Orders]:
    """The ways to present the dimensions that rows look up, the likeliest first."""
    indexed = {dim: each for dim, each in layout.dimensions.items() if each.is_indexed}
    usual: Orders = {dim: "given" if each.is_declared else "fitted" for dim, each in indexed.items()}
    options: list[Orders] = [usual, dict.fromkeys(indexed, "given"), dict.fromkeys(indexed, "fitted")]
    for dim, each in indexed.items():
        options.append(usual | {dim: "fitted" if each.is_declared else "given"})
        if not each.is_declared and len(each.codes[0]) == each.size:
            options.append(usual | {dim: "rows"})
    return [each for place, each in enumerate(options) if each not in options[:place]]


def _untyped(model: Model, names: Collection[str]) -> Model:
    """The model with these columns stripped of their categories, and the columns of these tables reversed."""

    def reverse(name: str, value: Any) -> Any:
        return with_column_order(value, (column_names(value) or [])[::-1]) if name in names else value

    columns = {name: arguments.without_categories for name in names if name not in _tables(model)}
    return arguments.with_variables(arguments.with_columns(model, columns), reverse)


def _tables(model: Model) -> list[str]:
    return [name for name, value in arguments.variables(model).items() if len(column_names(value) or ()) > 1]


def _read_types(trials: Trials, model: Model, cuts: Sequence[Cut], names: list[str]) -> list[str]:
    """The columns and tables that bring new failures when they are `_untyped`, found by halving."""
    weight = trials.weight(trials.verdict.failures)
    failures = trials.on_rows(_untyped(model, names), cuts, weight + 1) if names else {}
    if failures.keys() <= trials.verdict.failures.keys():
        return []
    halves = names[: len(names) // 2], names[len(names) // 2 :]
    return names if len(names) == 1 else [name for half in halves for name in _read_types(trials, model, cuts, half)]


def examine(probe: Probe, orders: Sequence[Orders], summed: Collection[int] = ()) -> Verdict:
    """The verdict on a body under the best of these orders, all of which give the run that was probed."""
    model, layout = probe.model, probe.layout
    cuts = row_cuts(model, layout)
    categorical = [name for name, column in arguments.columns_of(model).items() if categories(column) is not None]
    typed = categorical + _tables(model)
    trials = Trials(probe, Verdict(orders=orders[0]), summed)
    # Most bodies pass at once, whatever the types.
    if trials.on_rows(_untyped(with_orders(model, orders[0]), typed), cuts, 1e-9):
        trials = _best(probe, orders, cuts, summed)
        trials.verdict.typed = _read_types(trials, with_orders(model, trials.verdict.orders), cuts, typed)
    verdict = trials.verdict
    verdict.failures = _with_outlier(trials, with_orders(model, verdict.orders), cuts) | verdict.failures
    verdict.body, verdict.settings = arguments.identity(model)
    verdict.rows = list({cut.size: cut.members for cut in cuts}.values())
    told = {1, *(cut.size for cut in cuts)}
    for name, site in layout.likelihoods.items():
        is_untold = site.shape and site.shape[0] not in told
        if is_untold and (site.is_tied or any(site.shape[0] in each.shape for each in probe([name])[name])):
            verdict.failures = trials.failing("untold", site.shape[0]) | verdict.failures
    verdict.sides = [examine_side(trials, size, cuts) for size in other_sizes(model, layout)[:MAX_GROUPS]]
    return verdict


def _with_outlier(trials: Trials, model: Model, cuts: Sequence[Cut]) -> Failures:
    """What differs for a far row when it is alone, as under a clip that no fitted row reaches."""
    if not cuts or trials.verdict.failures or len(trials.base.layout.graph.equations) > LONG_BODY:
        return {}
    with contextlib.suppress(Exception):  # the body need not take such a row
        part, size = trials.probed(model, cuts[:1])[0], len(cuts[0].places)
        raised = arguments.with_last_row_raised(part.model, size, "f")
        base = Probe(raised, brief_layout(raised, part.layout.is_traceable), part.values)
        alone = Cut(cuts[0].members, size, np.array([size - 1]))
        return Trials(base, copy.deepcopy(trials.verdict), trials.summed).compared(raised, [alone])
    return {}


def examine_on_new_data(model: Model, probe_of: Callable[[Model], Probe], stored: Verdict) -> Verdict:
    """The verdict on another body than the fit's, or for a fit that has none, as far as this data can show it."""
    found: list[tuple[int, Verdict]] = []
    options: list[Orders] = [{}, dict.fromkeys(model._frozen.labels, "given")]
    for orders in options:
        try:
            probe = probe_of(with_orders(model, orders))
        except Exception:  # the body is the user's, and may raise anything
            if orders is options[-1] and not found:
                raise
            continue
        sizes = [each.size for each in probe.layout.dimensions.values() if each.is_indexed]
        verdict = examine(probe, [orders], sizes)
        verdict.numbered += stored.numbered
        verdict.optional += stored.optional
        with_jacobian = _stretched(probe, probe_of, verdict)
        verdict.failures |= stored.failures if with_jacobian is None else with_jacobian
        found.append((len(verdict.failures.keys() - probe.values.keys()), verdict))
        if not found[-1][0]:
            break
    return min(found, key=lambda each: each[0])[1]


def _stretched(probe: Probe, probe_of: Callable[[Model], Probe], verdict: Verdict) -> Failures | None:
    """What changes with one more row, of larger numbers, which one row or a grid cannot show. None if there is none."""
    for size in row_counts(probe.layout)[:1]:
        members, places = members_of(probe.model, size), np.append(np.arange(size), size - 1)
        longer = with_cuts(probe.model, [Cut(members, size, places)], verdict.counts)
        for kinds in ("iuf", "f"):  # whole numbers may be labels, or outcomes that have a bound
            with contextlib.suppress(Exception):
                base = probe_of(arguments.with_last_row_raised(longer, size + 1, kinds))
                return Trials(base, verdict).compared(base.model, [Cut(members, size + 1, places[:-1])])
    return None


def _best(probe: Probe, orders: Sequence[Orders], cuts: Sequence[Cut], summed: Collection[int]) -> Trials:
    integers = [value for value in arguments.variables(probe.model).values() if type(value) is int]
    has_counts = any(cut.size in integers for cut in cuts)
    best, least = None, np.inf
    for counts, order in ((counts, order) for order in orders for counts in (False, True)[: 1 + has_counts]):
        trials = Trials(probe, Verdict(counts=counts, orders=order), summed)
        trials.verdict.failures = trials.on_rows(with_orders(probe.model, order), cuts, least)
        if (weight := trials.weight(trials.verdict.failures)) < least:
            best, least = trials, weight
        if not least:
            break
    assert best is not None
    return best
