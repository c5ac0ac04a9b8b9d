"""Leave-one-out for rows that share a discrete value, such as the visits to a site that may be occupied.

A row that rules a value out keeps every draw away from it. Importance sampling then never meets the value that the
other rows would allow, so LOO comes out too well, and with a low Pareto k. Summing the value out mends that.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._compiler import host
from ppl._compiler.tracing import trace_afresh
from ppl._errors import ModelError, some, warn
from ppl._modeling.replay import Replay
from ppl._modeling.summing import with_and_without
from ppl._results.matching import Matched
from ppl._results.replaying import ForOneDraw, sites_of, some_draws, tables_of
from ppl.special import logsumexp

_CHECKED_DRAWS = 5
_TOLERATED = 0.5  # of the expected log predictive density, over all rows


class SharedValues:
    def __init__(self, matched: Matched, names: Collection[str]) -> None:
        self._matched, layout = matched, matched.layout
        self._shared = [name for name in layout.summed if name not in layout.plan.own]
        self.readers = [n for n in names if n in layout.coupled and layout.plan.scopes[n].keys() & self._shared]
        self._plan = layout.reading.jointly(layout.plan) if self.readers else None
        self.readers = [name for name in self.readers if self._plan is None or name in self._plan.scopes]
        self.scalar_readers = [n for n in self.readers if layout.reading.shapes[n] == layout.sites[n].shape]
        self.cells = self._plan.largest if self._plan else 1

    def _weights(self, values: Mapping[str, Any]) -> dict[str, tuple[Array, Array, np.ndarray]]:
        plan, model, layout = self._plan, self._matched.model, self._matched.layout
        assert plan is not None

        tables = tables_of(
            plan, layout, lambda discrete: sites_of(model, layout, Replay(layout, {**values, **discrete}))
        )
        return {name: with_and_without(plan, layout.sites, tables, name) for name in self.readers}

    def summed_out(self, pointwise: ForOneDraw) -> ForOneDraw:
        """Each row's density given the others, in place of that given the draw."""
        if self._plan is None:
            raise ModelError(
                f"log_likelihood: by_entry=True cannot sum out {some(map(repr, self._shared))} row by row, as there "
                "are too many joint values, or weighted rows with values of their own; use ppl.cross_validate"
            )

        def one(values: Mapping[str, Array], key: Array) -> dict[str, Any]:
            terms, weights = pointwise(values, key), self._weights(values)
            for name in self.scalar_readers:
                every, rest, reads = weights[name]
                terms[name] = jnp.where(reads, logsumexp(every, 0) - logsumexp(rest, 0), terms[name])
            return terms

        return one

    def warn_if_decided(self, count: int) -> None:
        """From the weight that leaving a row out would give to values too rare for so many draws."""

        def excess(values: Mapping[str, Any]) -> dict[str, Array]:
            found = {}
            for name, (every, rest, reads) in self._weights(values).items():
                is_met = every - logsumexp(every, 0) > -np.log(max(count, 1000))
                met = logsumexp(jnp.where(is_met, rest, -jnp.inf), 0) - logsumexp(rest, 0)
                before = logsumexp(jnp.where(is_met, every, -jnp.inf), 0) - logsumexp(every, 0)
                found[name] = jnp.where(reads & is_met.any(0), before - met, 0).sum()
            return found

        if self._plan is None:
            warn(
                f"log_likelihood: rows share values of {some(map(repr, self._shared))}, and if one row can rule a "
                "value out, which could not be checked, az.loo would be too high; use ppl.cross_validate"
            )
            return
        points = some_draws(self._matched.values, count, _CHECKED_DRAWS)
        graph = trace_afresh(excess, points[0])
        found = [host.evaluate(graph, point) for point in points]
        for name in self.readers:
            if np.median([each[name] for each in found]) > _TOLERATED:
                remedy = "pass by_entry=True, or " * (name in self.scalar_readers) + "use ppl.cross_validate"
                warn(
                    f"log_likelihood: single rows of {self._matched.layout.sites[name].where} all but decide a value "
                    f"of {some(map(repr, self._shared))} that they share with others, so az.loo would be too high, "
                    f"whatever its Pareto k; {remedy}"
                )
