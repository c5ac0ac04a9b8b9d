"""Run a body on given parameter values, drawing whatever is not given."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._arrays import Shape, is_traced
from ppl._errors import ModelError
from ppl._modeling import checks
from ppl._modeling.interpreter import Site
from ppl._modeling.layout import Layout, WithLayout
from ppl.distributions import Independent, MultivariateStudentT
from ppl.distributions._family import as_counts
from ppl.distributions._real import LocationScale

Unseen = dict[int, np.ndarray]  # by axis of a parameter, flags for the labels that its fit has not met


def entries(unseen: Unseen, shape: Shape) -> np.ndarray:
    """Flags for the entries that have any such label."""
    flags = np.zeros(shape, bool)
    for axis, is_new in unseen.items():
        flags[(slice(None),) * axis + (is_new,)] = True
    return flags


class Replay(WithLayout):
    """Parameters take the given constrained values, and outcomes keep their data.

    With a key, the parameters that have no value are drawn, as are the elements flagged in `unseen`, unless those are
    to be `typical`.
    """

    def __init__(
        self,
        layout: Layout,
        values: Mapping[str, Any],
        key: Array | None = None,
        unseen: Mapping[str, Unseen] | None = None,
        typical: Mapping[str, Unseen] | None = None,
    ) -> None:
        super().__init__(layout)
        self.values, self.key, self.unseen, self.typical = values, key, unseen or {}, typical or {}

    def _random(self, site: Site, method: Callable[..., Array], *arguments: Any) -> Array:
        self.layout.check_same(site)
        assert self.key is not None
        try:
            return method(random.fold_in(self.key, list(self.layout.sites).index(site.name)), *arguments)
        except ModelError as error:
            raise ModelError(f"{site.where}: {error}") from error

    def _typed(self, site: Site, value: Array) -> Array:
        return as_counts(value) if site.name in self.layout.discrete and value.dtype.kind == "f" else value

    def draw(self, site: Site) -> Any:
        if self.key is None:
            return super().draw(site)
        return self._typed(site, self._random(site, site.distribution._draws, site.batch_shape))

    def param(self, site: Site) -> Any:
        self.layout.check_same(site)
        if site.name not in self.values:
            return self.draw(site)
        given = self.values[site.name]
        is_ready = (
            is_traced(given)
            and jnp.shape(given) == site.shape
            and given.dtype.kind == "i"
            and site.name in self.layout.discrete
        )
        value = given if is_ready else jnp.asarray(checks.shaped(given, site.shape, site.where))
        if site.name in self.layout.discrete and not is_ready and not is_traced(given):
            checks.check_support(replace(site, value=checks.shaped(given, site.shape, site.where)))
        return self._typed(site, self._extended(site, value) if site.name in self.unseen else value)

    def _extended(self, site: Site, value: Array) -> Array:
        dist, unseen, typical = site.distribution, self.unseen[site.name], self.typical.get(site.name, {})
        is_tied = max(unseen) >= site.batch_ndim and not isinstance(dist, Independent)
        if typical:
            value = jnp.where(entries(typical, site.shape), _centre(site, is_tied), value)
        if not (gaps := entries({a: flags for a, flags in unseen.items() if a not in typical}, site.shape)).any():
            return value
        if not is_tied:
            return jnp.where(gaps, self._random(site, dist._draws, site.batch_shape), value)
        try:
            dist._check_gaps(gaps)
        except ModelError:
            raise ModelError(
                f"{site.where}: {dist!r} ties its levels together, so a new one cannot be drawn alone; declare every "
                "level with ppl.dim before fitting"
            ) from None
        return self._random(site, dist._draw_missing, value, gaps)


def _centre(site: Site, is_tied: bool) -> Array:
    """The location of a location-scale prior, which is its median; the mean of any other."""
    dist = site.distribution
    standardised = dist._standardised()
    if is_tied or site.time_axis or dist.support.is_discrete:
        raise ModelError(f'{site.where}: {dist!r} has no typical value for a new level; use new_levels="sample"')
    if standardised is None or not isinstance(standardised.noise, LocationScale | MultivariateStudentT):
        return dist.mean
    return dist.support.constrain(jnp.broadcast_to(standardised.loc, dist.support.free_shape(site.shape)))[0].x


class Simulate(Replay):
    """Outcomes are drawn afresh, and their gaps given the entries that are present. Imputed predictors stay."""

    is_prior = False

    def observe(self, site: Site) -> Any:
        # The site keeps floats, in which a failed or overflowing draw of a count still shows.
        dist, has_data = site.distribution, isinstance(site.value, np.ndarray)

        def drawn(key: Array) -> Array:
            fresh = (
                dist._replicates(key, site.batch_shape, site.value) if has_data else dist._draws(key, site.batch_shape)
            )
            if site.completed is not None:
                return jnp.where(site.absent, site.completed, fresh)
            if site.gaps is None or self.is_prior:
                return fresh
            return jnp.where(site.gaps, dist._draw_missing(random.fold_in(key, 1), site.filled, site.gaps), fresh)

        site.value = self._random(site, drawn)
        return self._typed(site, site.value) if site.completed is None else site.completed


class SimulatePrior(Simulate):
    """A gap is drawn with the rest, and not given the data."""

    is_prior = True
