"""Leave-one-out for rows that share a discrete value, such as the visits to a site that may be occupied.

A row that rules a value out keeps every draw away from it. Importance sampling then never meets the value that the
other rows would allow, so LOO comes out too high, and with a low Pareto k. Summing the value out mends that.

A *state* is one joint value of the discrete parameters. A row with a whole weight of n stands for n identical *copies*.
"""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._fit.replaying import ForOneDraw, sites_of, tables_of
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.replay import Replay
from ppl._matching.matching import Matched
from ppl._rewrites.enumeration import with_and_without
from ppl._scoring.outcome import copies_of
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError, some
from ppl.special import logsumexp


def has_shared_values(layout: Layout) -> bool:
    """Whether some discrete parameter is not one row's own."""
    return bool(layout.summed) and set(layout.summed) != set(layout.plan.row_level)


def with_shared_values_summed(
    pointwise: ForOneDraw, matched: Matched, names: Collection[str], *, by_entry: bool, by_copy: bool
) -> tuple[ForOneDraw, int]:
    """Wrap `pointwise`, so that a row that depends on a shared value gets its log density given the other rows.

    `pointwise` gives the log density of each row at one draw. With `by_copy`, one copy of a row is scored, and its
    further copies count among the other rows. Also returns the size of the largest table of states. A model whose
    shared values cannot be summed out row by row is refused.
    """
    layout = matched.layout
    shared = [name for name in layout.summed if name not in layout.plan.row_level]

    def reads_shared(name: str) -> bool:
        """Whether this site depends on a shared value. With `by_entry`, one whose rows are vectors does not count."""
        if name not in layout.coupled or layout.plan.scopes[name].keys().isdisjoint(shared):
            return False
        return not by_entry or layout.reading.shapes[name] == layout.sites[name].shape

    readers = list(filter(reads_shared, names))
    if not readers:
        return pointwise, 1
    plan = layout.reading.jointly(layout.plan)
    if plan is None:
        raise ModelError(
            f"rows share values of {some(map(repr, shared))}, which cannot be summed out row by row, as "
            "there are too many joint values, or weighted rows with values of their own; use ppl.cross_validate"
        )
    readers = [name for name in readers if name in plan.scopes]

    def at_one_draw(values: Mapping[str, Array], key: Array) -> dict[str, Tensor]:
        def sites_given(discrete: dict[str, Array]) -> dict[str, Site]:
            return sites_of(matched.model, layout, Replay(layout, {**values, **discrete}))

        terms = dict(pointwise(values, key))
        tables = tables_of(plan, layout, sites_given)
        for name in readers:
            # By state of the shared values and by row: the log weight of the state with the row, and without it.
            with_row, without_row, is_reader = with_and_without(plan, layout.sites, tables, name)
            if by_copy:
                without_row = _less_one_copy(with_row, without_row, copies_of(layout.sites[name], is_reader.ndim))
            given_the_others = logsumexp(with_row, 0) - logsumexp(without_row, 0)
            terms[name] = jnp.where(is_reader, given_the_others, terms[name])
        return terms

    return (at_one_draw if readers else pointwise), plan.largest


def _less_one_copy(with_all: Array, with_none: Array, copies: np.ndarray) -> Array:
    """The log weight of each state without one copy of a row, from those with all its copies and with none."""
    one_copy = (with_all - with_none) / copies
    with_the_rest = jnp.where(with_all == -jnp.inf, -jnp.inf, with_all - one_copy)
    return jnp.where(copies > 1, with_the_rest, with_none)
