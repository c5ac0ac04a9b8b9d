"""The missing entries of an outcome as a parameter. They are called its *gaps*.

The outcome's own density already scores the gaps, so the parameter's prior is flat. An *event* is the part of an
outcome that has one log density, such as a vector of a multivariate normal.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._language.dimensions import Dimension, Dimensions
from ppl._language.interpreter import Site
from ppl._utils.arrays import Numbers, Shape, Tensor, namespace
from ppl._utils.errors import ModelError
from ppl._utils.labels import as_labels
from ppl.distributions import Distribution
from ppl.distributions._series import Walks
from ppl.distributions._supports import Integers, Interval, Value
from ppl.distributions._vector_supports import entry_support


class Imputed(Distribution):
    """A flat prior over the gaps of an outcome, within its support.

    A gap is a single entry where the support allows that, and otherwise a whole event. The parameter lists the gaps
    along its first axis.
    """

    def __init__(self, outcome: Site) -> None:
        dist = outcome.distribution
        support = entry_support(dist.support) or dist.support
        is_discrete_in_part = dist._has_atoms and not support.is_discrete  # as a censored normal is
        is_missing_in_part = outcome.missing_mask is not None  # only then does a site keep a mask by entry
        has_partial_events = support.event_ndim and is_missing_in_part  # as with one share of a simplex
        has_bounded_steps = isinstance(support, Walks)  # so a gap's bounds are set by its neighbours
        if is_discrete_in_part or has_partial_events or has_bounded_steps:
            raise ModelError(
                f"{outcome.where}: the gaps of {dist!r} cannot be imputed, as they have no density of their own; "
                "impute the quantity that it is made from, or drop those rows"
            )
        self._outcome = outcome
        self._is_gap = outcome.absent.all(support._axes)
        self.batch_shape = (int(self._is_gap.sum()),)
        self.event_shape = outcome.shape[self._is_gap.ndim :]
        self.support = support
        bounds = [support.low, support.high]
        if not support.event_ndim and any(map(np.ndim, bounds)):  # each gap has the bounds of its own row
            kind = Integers if support.is_discrete else Interval
            self.support = kind(*(self._at_gaps(bound) if np.ndim(bound) else bound for bound in bounds))

    def __repr__(self) -> str:
        return repr(self._outcome.distribution)

    def _at_gaps(self, array: Tensor) -> Tensor:
        """The entries at the gaps, of an array that broadcasts to the outcome's shape."""
        whole = namespace(array).broadcast_to(array, self._outcome.shape)
        return whole[np.nonzero(self._is_gap)] if self._is_gap.ndim else whole[None]

    def logpdf(self, x: Numbers) -> Array:
        return jnp.where(self.support.contains(jnp.asarray(x, float)), 0.0, -jnp.inf)

    def _logpdf_at(self, value: Value) -> Array:
        return jnp.zeros(self.batch_shape)

    def _draws(self, key: Array, batch: Shape) -> Array:
        """The gaps, drawn from the outcome's distribution given its other entries."""
        outcome = self._outcome
        outcome.distribution._check_missing(outcome.absent)
        return jnp.asarray(self._at_gaps(outcome.distribution._draw_missing(key, outcome.filled, outcome.absent)))

    def completed(self, values: Array) -> Array:
        """The outcome with these values in its gaps."""
        # A lookup, unlike a scatter, lets the analysis of dependence see which entry reads which.
        # `latest_gap` has each gap's place in `values`. Elsewhere it repeats a place, which `where` then discards.
        latest_gap = np.maximum(np.cumsum(self._is_gap) - 1, 0).reshape(self._is_gap.shape)
        data = np.nan_to_num(self._outcome.value).astype(int if self.support.is_discrete else float)
        return jnp.where(self._outcome.absent, values[latest_gap], data)

    def dimension(self, dimensions: Dimensions) -> Dimension:
        """The dimension of the gaps. Each has its row's label or number; in a table, a tuple of one for each axis."""
        dims = self._outcome.dims
        by_axis = []
        for axis, places in enumerate(np.nonzero(np.atleast_1d(self._is_gap))):
            labels = dimensions[dims[axis]].labels if dims else None
            by_axis.append(places if labels is None else labels[places])
        entries = by_axis[0] if len(by_axis) == 1 else list(zip(*by_axis, strict=True))
        return Dimension(self.batch_shape[0], as_labels(entries, self._outcome.where))
