"""Run a body on given parameter values, drawing whatever is not given."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._language import checks
from ppl._language.interpreter import Site
from ppl._language.layout import Layout, WithLayout
from ppl._utils.arrays import is_traced
from ppl._utils.errors import ModelError
from ppl.distributions import Independent, MultivariateStudentT
from ppl.distributions._family import as_counts
from ppl.distributions._real import LocationScale

Flags = Mapping[str, np.ndarray]  # for some entries of some sites, each in the shape of its site


def is_partial(flags: np.ndarray, site: Site) -> bool:
    """Whether some event of a site has both entries that are flagged and ones that are not."""
    axes = tuple(range(site.batch_ndim, len(site.shape)))
    return bool((flags.any(axes) & ~flags.all(axes)).any())


class Replay(WithLayout):
    """Parameters take the given constrained values, and outcomes keep their data.

    With a key, the parameters that have no value are drawn, as are the entries flagged in `unseen`. Those flagged in
    `typical` are put at the centre of their prior.
    """

    def __init__(
        self,
        layout: Layout,
        values: Mapping[str, Any],
        key: Array | None = None,
        unseen: Flags | None = None,
        typical: Flags | None = None,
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
        if site.name in self.typical:
            value = jnp.where(self.typical[site.name], _centre(site, is_partial(self.typical[site.name], site)), value)
        if site.name in self.unseen and self.unseen[site.name].any():
            value = self._random(site, partial(_completed, site, value, self.unseen[site.name]))
        return self._typed(site, value)


def _afresh(site: Site, key: Array) -> Array:
    if isinstance(site.value, np.ndarray):
        return site.distribution._replicates(key, site.batch_shape, site.value)
    return site.distribution._draws(key, site.batch_shape)


def _completed(site: Site, value: Array, missing_mask: np.ndarray, key: Array) -> Array:
    """The value with its gaps drawn, given the other entries of their events."""
    dist = site.distribution
    if not is_partial(missing_mask, site):
        return jnp.where(missing_mask, _afresh(site, key), value)
    try:
        dist._check_missing(missing_mask)
    except ModelError:
        raise ModelError(
            f"{dist!r} ties its levels together, so a new one cannot be drawn alone; declare every level with ppl.dim "
            "before fitting"
        ) from None
    is_whole = missing_mask.all(dist.support._axes, keepdims=True)
    drawn = dist._draw_missing(random.fold_in(key, 1), value, missing_mask & ~is_whole)
    drawn = jnp.where(is_whole, _afresh(site, key), drawn) if is_whole.any() else drawn
    return jnp.where(missing_mask, drawn, value)


def _centre(site: Site, is_part: bool) -> Array:
    """The location of a location-scale prior, which is its median; the mean of any other."""
    dist = site.distribution
    standardised = dist._standardised()
    if (is_part and not isinstance(dist, Independent)) or site.time_axis or dist.support.is_discrete:
        raise ModelError(f'{site.where}: {dist!r} has no typical value for a new level; ask for "sample"')
    if standardised is None or not isinstance(standardised.noise, LocationScale | MultivariateStudentT):
        return dist.mean
    return dist.support.constrain(jnp.broadcast_to(standardised.loc, dist.support.unconstrained_shape(site.shape)))[0].x


class Simulate(Replay):
    """Outcomes are drawn afresh, but for the entries that are `held`. Imputed predictors stay as they are.

    A held entry has its value among `values` if its site is there, and otherwise in the data.
    """

    def __init__(self, *arguments: Any, held: Flags | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.held = held or {}

    def _drawn(self, site: Site, key: Array) -> Array:
        if site.name not in self.held:
            fresh = _afresh(site, key)
            return fresh if site.completed is None else jnp.where(site.absent, site.completed, fresh)
        inferred = self.values.get(site.name)
        known = jnp.asarray(site.filled if inferred is None else inferred, float)
        return known if self.held[site.name].all() else _completed(site, known, ~self.held[site.name], key)

    def draw(self, site: Site) -> Any:
        return self._typed(site, self._random(site, partial(self._drawn, site)))

    def observe(self, site: Site) -> Any:
        # The site keeps floats, in which a failed or overflowing draw of a count still shows.
        site.value = self._random(site, partial(self._drawn, site))
        return self._typed(site, site.value) if site.completed is None else site.completed
