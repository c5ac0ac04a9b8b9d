"""The missing entries of an outcome as a parameter. Its prior is the outcome's own density, so it adds none."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._language.dimensions import Dimension, Dimensions
from ppl._language.interpreter import Site
from ppl._utils.arrays import Numbers, Shape, namespace
from ppl._utils.errors import ModelError
from ppl._utils.labels import as_labels
from ppl.distributions import Distribution
from ppl.distributions._series import Walks
from ppl.distributions._supports import Integers, Interval
from ppl.distributions._vector_supports import entry_support


class Imputed(Distribution):
    """The prior of missing entries, whose values are single entries where the support allows that, and otherwise whole
    events.
    """

    def __init__(self, site: Site) -> None:
        dist, self._site = site.distribution, site
        support = entry_support(dist.support) or dist.support
        if (
            (dist._has_atoms and not support.is_discrete)
            or isinstance(support, Walks)
            or (support.event_ndim and site.missing_mask is not None)
        ):
            raise ModelError(
                f"{site.where}: the gaps of {dist!r} cannot be imputed, as they have no density of their own; "
                "impute the quantity that it is made from, or drop those rows"
            )
        ndim = len(site.shape) - support.event_ndim
        self.flags = site.absent.all(tuple(range(ndim, len(site.shape))))
        self.batch_shape, self.event_shape = (int(self.flags.sum()),), site.shape[ndim:]
        bounds = [self._at_missing(bound) if np.ndim(bound) else bound for bound in (support.low, support.high)]
        is_by_row = not support.event_ndim and any(map(np.ndim, bounds))
        self.support = (Integers if support.is_discrete else Interval)(*bounds) if is_by_row else support

    def __repr__(self) -> str:
        return repr(self._site.distribution)

    def _at_missing(self, array: Any) -> Any:
        return namespace(array).broadcast_to(array, self._site.shape)[
            np.nonzero(self.flags) if self.flags.ndim else None
        ]

    def logpdf(self, x: Numbers) -> Array:
        return jnp.where(self.support.contains(jnp.asarray(x, float)), 0.0, -jnp.inf)

    def _logpdf_at(self, value: Any) -> Array:
        return jnp.zeros(self.batch_shape)

    def _draws(self, key: Array, batch: Shape) -> Array:
        dist, missing_mask = self._site.distribution, self._site.absent
        dist._check_missing(missing_mask)
        return self._at_missing(dist._draw_missing(key, self._site.filled, missing_mask))

    def completed(self, values: Array) -> Array:
        """The outcome with these in its gaps. A lookup, unlike a scatter, shows which entry reads which."""
        places = np.maximum(np.cumsum(self.flags) - 1, 0).reshape(self.flags.shape)
        data = np.nan_to_num(self._site.value).astype(int if self.support.is_discrete else float)
        return jnp.where(self._site.absent, values[places], data)

    def dimension(self, dimensions: Dimensions) -> Dimension:
        """Labelled as the rows are, or by their numbers. The label of an entry of a table is that of a pair."""
        own = [dimensions[dim].labels for dim in self._site.dims] if self._site.dims else [None] * len(self._site.shape)
        places = np.nonzero(np.atleast_1d(self.flags))
        labels = [each if known is None else known[each] for known, each in zip(own or [None], places, strict=False)]
        entries = labels[0] if len(labels) == 1 else list(zip(*labels, strict=True))
        return Dimension(len(places[0]), as_labels(entries, self._site.where))
