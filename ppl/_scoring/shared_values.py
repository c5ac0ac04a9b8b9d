"""Leave-one-out for rows that share a discrete value, such as the visits to a site that may be occupied.

A row that rules a value out keeps every draw away from it. Importance sampling then never meets the value that the
other rows would allow, so LOO comes out too well, and with a low Pareto k. Summing the value out mends that.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._errors import ModelError, some
from ppl._fit.replaying import ForOneDraw, sites_of, tables_of
from ppl._matching.matching import Matched
from ppl._model.replay import Replay
from ppl._rewrites.enumeration import with_and_without
from ppl.special import logsumexp


class SharedValues:
    def __init__(self, matched: Matched, names: Collection[str], by_entry: bool) -> None:
        self._matched, layout = matched, matched.layout
        self._shared = [name for name in layout.summed if name not in layout.plan.row_level]
        readers = [n for n in names if n in layout.coupled and layout.plan.scopes[n].keys() & self._shared]
        readers = [name for name in readers if not by_entry or layout.reading.shapes[name] == layout.sites[name].shape]
        self._plan = layout.reading.jointly(layout.plan) if readers else None
        self._readers = [name for name in readers if self._plan is None or name in self._plan.scopes]
        self.cells = self._plan.largest if self._plan else 1

    def _weights(self, values: Mapping[str, Any]) -> dict[str, tuple[Array, Array, np.ndarray]]:
        plan, model, layout = self._plan, self._matched.model, self._matched.layout
        assert plan is not None

        tables = tables_of(
            plan, layout, lambda discrete: sites_of(model, layout, Replay(layout, {**values, **discrete}))
        )
        return {name: with_and_without(plan, layout.sites, tables, name) for name in self._readers}

    def summed_out(self, pointwise: ForOneDraw) -> ForOneDraw:
        """Each row's density given the others, in place of that given the draw."""
        if not self._readers:
            return pointwise
        if self._plan is None:
            raise ModelError(
                f"rows share values of {some(map(repr, self._shared))}, which cannot be summed out row by row, as "
                "there are too many joint values, or weighted rows with values of their own; use ppl.cross_validate"
            )

        def one(values: Mapping[str, Array], key: Array) -> dict[str, Any]:
            terms, weights = pointwise(values, key), self._weights(values)
            for name in self._readers:
                every, rest, reads = weights[name]
                terms[name] = jnp.where(reads, logsumexp(every, 0) - logsumexp(rest, 0), terms[name])
            return terms

        return one
