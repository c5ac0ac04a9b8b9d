"""Effect handlers that run a body on given parameter values, and draw whatever is not given.

An *effect handler* supplies the value of each *site*, which is what one statement makes. An *outcome* is the site of an
`observe`. An *event* is the part of a site that is drawn as one, such as a vector of a multivariate normal.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._language import checks
from ppl._language.interpreter import Site
from ppl._language.layout import Layout, WithLayout
from ppl._utils.arrays import Numbers, Tensor, is_traced
from ppl._utils.errors import ModelError
from ppl.distributions import Independent, MultivariateStudentT
from ppl.distributions._family import as_counts
from ppl.distributions._real import LocationScale

Flags: TypeAlias = Mapping[str, np.ndarray]  # for some entries of some sites, each in the shape of its site


def is_partial(flags: np.ndarray, site: Site) -> bool:
    """Whether some event of a site has both entries that are flagged and ones that are not."""
    return bool((flags.any(site.event_axes) & ~flags.all(site.event_axes)).any())


class Replay(WithLayout):
    """Parameters take the given constrained values, and outcomes keep their data.

    With a key, the parameters that have no value are drawn, as are the entries flagged in `unseen`. Those flagged in
    `typical` are put at the centre of their prior.
    """

    def __init__(
        self,
        layout: Layout,
        values: Mapping[str, Numbers],
        key: Array | None = None,
        unseen: Flags | None = None,
        typical: Flags | None = None,
    ) -> None:
        super().__init__(layout)
        self.values = values
        self.key = key
        self.unseen = unseen or {}
        self.typical = typical or {}

    def param(self, site: Site) -> Tensor:
        self.layout.check_same(site)
        if site.name not in self.values:
            return self.draw(site)
        value = self._given(site)
        if site.name in self.typical:
            flags = self.typical[site.name]
            value = jnp.where(flags, _centre(site, flags), value)
        if site.name in self.unseen and self.unseen[site.name].any():
            value = self._random(site, partial(_completed, site, value, self.unseen[site.name]))
        return self._typed(site, value)

    def draw(self, site: Site) -> Tensor:
        if self.key is None:
            return super().draw(site)
        return self._typed(site, self._random(site, partial(_afresh, site)))

    def _given(self, site: Site) -> Array:
        """A parameter's given value, in its shape. An untraced discrete value outside its support is refused."""
        given = self.values[site.name]
        is_discrete = site.name in self.layout.discrete
        if is_discrete and isinstance(given, Array) and is_traced(given):
            is_ready = given.dtype.kind == "i" and given.shape == site.shape
            if is_ready:  # summing out passes such values, which need no conversion to floats and back
                return given
        value = checks.shaped(given, site)
        if is_discrete and not is_traced(given):
            checks.check_support(replace(site, value=value))
        return jnp.asarray(value)

    def _random(self, site: Site, sampler: Callable[[Array], Array]) -> Array:
        """What a sampler draws with the site's own key. Its refusals name the site."""
        self.layout.check_same(site)
        assert self.key is not None
        number = list(self.layout.sites).index(site.name)
        try:
            return sampler(random.fold_in(self.key, number))
        except ModelError as error:
            raise ModelError(f"{site.where}: {error}") from error

    def _typed(self, site: Site, value: Array) -> Array:
        """A value as the body gets it: in integers if the site is discrete."""
        return as_counts(value) if site.name in self.layout.discrete and value.dtype.kind == "f" else value


class Simulate(Replay):
    """As `Replay`, but outcomes are drawn afresh, except for the entries that are flagged in `held`.

    A held entry has its value among `values` if its site is there, and otherwise in the data. For an outcome with
    `impute=True`, the body still gets the data with its gaps filled, and not the new draw.
    """

    def __init__(
        self,
        layout: Layout,
        values: Mapping[str, Numbers],
        key: Array,
        unseen: Flags | None = None,
        typical: Flags | None = None,
        held: Flags | None = None,
    ) -> None:
        super().__init__(layout, values, key, unseen, typical)
        self.held = held or {}

    def draw(self, site: Site) -> Tensor:
        return self._typed(site, self._random(site, partial(self._drawn, site)))

    def observe(self, site: Site) -> Tensor:
        # The site keeps floats, in which a failed or overflowing draw of a count still shows.
        site.value = self._random(site, partial(self._drawn, site))
        return self._typed(site, site.value) if site.completed is None else site.completed

    def _drawn(self, site: Site, key: Array) -> Array:
        """A site's value with its held entries kept, and the rest drawn given those. Imputed gaps stay as they are."""
        if site.name not in self.held:
            fresh = _afresh(site, key)
            return fresh if site.completed is None else jnp.where(site.absent, site.completed, fresh)
        is_held = self.held[site.name]
        inferred = self.values.get(site.name)
        known = jnp.asarray(site.filled if inferred is None else inferred, float)
        return known if is_held.all() else _completed(site, known, ~is_held, key)


def _afresh(site: Site, key: Array) -> Array:
    """A new draw of a whole site. Some distributions take part of it from the data, such as a series' start."""
    if site.has_data:
        return site.distribution._replicates(key, site.batch_shape, site.value)
    return site.distribution._draws(key, site.batch_shape)


def _completed(site: Site, value: Array, is_missing: np.ndarray, key: Array) -> Array:
    """The value with its missing entries drawn, given the other entries of their events.

    A distribution that cannot draw part of an event is refused, if some event is missing in part.
    """
    dist = site.distribution
    if not is_partial(is_missing, site):
        return jnp.where(is_missing, _afresh(site, key), value)
    try:
        dist._check_missing(is_missing)
    except ModelError:
        raise ModelError(
            f"{dist!r} ties its levels together, so a new one cannot be drawn alone; declare every level with ppl.dim "
            "before fitting"
        ) from None
    is_wholly_missing = is_missing.all(site.event_axes, keepdims=True)
    drawn = dist._draw_missing(random.fold_in(key, 1), value, is_missing & ~is_wholly_missing)
    if is_wholly_missing.any():
        drawn = jnp.where(is_wholly_missing, _afresh(site, key), drawn)
    return jnp.where(is_missing, drawn, value)


def _centre(site: Site, flags: np.ndarray) -> Array:
    """The typical value for the flagged entries: the median of a location-scale prior, and the mean of any other.

    A discrete prior is refused, and so is one under which flagged entries depend on unflagged ones of their event.
    """
    dist = site.distribution
    is_tied_to_fitted_entries = is_partial(flags, site) and not isinstance(dist, Independent)
    if is_tied_to_fitted_entries or dist.support.is_discrete:
        raise ModelError(f'{site.where}: {dist!r} has no typical value for a new level; ask for "sample"')
    standardised = dist._standardised()
    if standardised is None or not isinstance(standardised.noise, LocationScale | MultivariateStudentT):
        return dist.mean
    location = jnp.broadcast_to(standardised.loc, dist.support.unconstrained_shape(site.shape))
    point, _ = dist.support.constrain(location)
    return point.x
