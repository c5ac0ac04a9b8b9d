"""Leave-one-out for rows that share a discrete value, such as the visits to a site that may be occupied.

A row that rules a value out keeps every draw away from it. Importance sampling then never meets the value that the
other rows would allow, so LOO comes out too well, and with a low Pareto k. Summing the value out mends that.
"""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._fit.replaying import ForOneDraw, sites_of, tables_of
from ppl._language.layout import Layout
from ppl._language.replay import Replay
from ppl._matching.matching import Matched
from ppl._rewrites.enumeration import with_and_without
from ppl._scoring.outcome import copies_of
from ppl._utils.errors import ModelError, some
from ppl.special import logsumexp


def has_shared_values(layout: Layout) -> bool:
    """Whether some discrete parameter is not one row's own."""
    return bool(layout.summed) and set(layout.summed) != set(layout.plan.row_level)


class SharedValues:
    """The discrete values that rows of these likelihoods share. `cells` is the size of their largest table."""

    def __init__(self, matched: Matched, names: Collection[str], by_entry: bool) -> None:
        layout = matched.layout
        self._matched = matched
        self._shared = [name for name in layout.summed if name not in layout.plan.row_level]
        readers = [n for n in names if n in layout.coupled and layout.plan.scopes[n].keys() & self._shared]
        readers = [name for name in readers if not by_entry or layout.reading.shapes[name] == layout.sites[name].shape]
        self._plan = layout.reading.jointly(layout.plan) if readers else None
        self._readers = [name for name in readers if self._plan is None or name in self._plan.scopes]
        self.cells = self._plan.largest if self._plan else 1

    def summed_out(self, pointwise: ForOneDraw, by_copy: bool) -> ForOneDraw:
        """Each row's density given the others, in place of that given the draw.

        With `by_copy`, the others include the row's own further copies.
        """
        plan = self._plan
        model = self._matched.model
        layout = self._matched.layout
        if not self._readers:
            return pointwise
        if plan is None:
            raise ModelError(
                f"rows share values of {some(map(repr, self._shared))}, which cannot be summed out row by row, as "
                "there are too many joint values, or weighted rows with values of their own; use ppl.cross_validate"
            )

        def one(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
            terms = pointwise(values, key)
            tables = tables_of(plan, layout, lambda given: sites_of(model, layout, Replay(layout, {**values, **given})))
            for name in self._readers:
                every, rest, reads = with_and_without(plan, layout.sites, tables, name)
                if by_copy:
                    rest = _less_one_copy(every, rest, copies_of(layout.sites[name], reads.ndim))
                terms[name] = jnp.where(reads, logsumexp(every, 0) - logsumexp(rest, 0), terms[name])
            return terms

        return one


def _less_one_copy(every: Array, rest: Array, copies: np.ndarray) -> Array:
    """The log weight of each state without one copy of a row, from those with all its copies and with none."""
    between = jnp.where(every == -jnp.inf, -jnp.inf, every + (rest - every) / copies)
    return jnp.where(copies > 1, between, rest)
