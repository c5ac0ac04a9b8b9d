"""Run a body in the sampler's coordinates, and let warm-up tune those.

A map is one site's reparameterisation, from the sampler's coordinates u to the site's own unconstrained ones. The
centring holds the maps' tuned parameters, by site. The body is the model's function, and a site is one statement in it.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._language.density import Density, total
from ppl._language.interpreter import ModelTrace, Site
from ppl._language.layout import Interpret, Layout
from ppl._rewrites.interfaces import MappedSite, Reparameterisation, RunState
from ppl._target import Centring, Record
from ppl._utils.arrays import PyTree, Tensor
from ppl.distributions._family import constrained

_MAX_RUNS = 4  # of the body. Each is traced and compiled, and these serve an intercept over deeply nested batches


def final_after_each_run(layout: Layout, by_site: Mapping[str, Reparameterisation]) -> list[frozenset[str]] | None:
    """For each run of the body that is needed, the parameters whose values are final after it.

    A map may read a site that is declared later, so the body runs until all values are final. A value is final once all
    the sites that its prior and its map read are final. It gives None if `_MAX_RUNS` are not enough, as when maps read
    each other in a circle. If no map reads another site, it gives one empty set: one run, with nothing to carry over.
    """
    if not any(each.reads for each in by_site.values()):
        return [frozenset()]
    variables = layout.graph.outputs
    names = {variables[name].value: name for name in layout.coordinates}
    reads = {}
    for name in layout.coordinates:
        sources = layout.dependence.sources_of([variables[name].terms, variables[name].log_jacobian])
        reads[name] = {names.get(source, name) for source in sources}
    for name, each in by_site.items():
        reads[name].update(each.reads)
    final: set[str] = set()
    runs = []
    for _ in range(_MAX_RUNS):
        for name in layout.coordinates:
            if reads[name] <= final | {name}:
                final.add(name)
        runs.append(frozenset(final))
        if len(final) == len(names):
            return runs
    return None


class Reparameterisations:
    """All of a model's reparameterisations, as the `Reparameteriser` that warm-up tunes."""

    def __init__(self, layout: Layout, by_site: Mapping[str, Reparameterisation]) -> None:
        runs = final_after_each_run(layout, by_site)
        assert runs is not None, "the reparameterisations read each other in a circle"
        self.layout = layout
        self.by_site = by_site
        self.runs = runs

    @cached_property
    def initial(self) -> Centring:
        """The centring that warm-up starts from. It names only the sites that have something to tune."""
        by_site = {name: each.initial() for name, each in self.by_site.items()}
        return {name: parameters for name, parameters in by_site.items() if parameters}

    @property
    def trial(self) -> Centring:
        """An arbitrary centring that exercises every part of the maps, at which the compiled model is checked."""
        return {name: self.by_site[name].trial() for name in self.initial}

    def refit(self, centring: Centring, gradients: np.ndarray, draws: PyTree) -> Centring:
        """A better centring, from warm-up's gradients in the sampler's coordinates and each map's `draw` arrays."""
        by_site = {name: self.layout.coordinates.take(gradients, name) for name in self.by_site}
        return {name: jax.tree.map(np.asarray, self.by_site[name].refit(centring, by_site, draws)) for name in centring}

    def move(self, centring: Centring, positions: np.ndarray, draws: PyTree) -> np.ndarray:
        """The positions of the same draws under a new centring."""
        moved = positions.copy()
        for name, each in self.by_site.items():
            u = each.move(centring, draws)
            if u is not None:
                moved[..., self.layout.coordinates[name]] = u.reshape(*moved.shape[:2], -1)
        return moved

    def degrees(self, centring: Centring) -> dict[str, np.ndarray]:
        """By site, how far each element is centred: from 0 for non-centred to 1."""
        return {name: centring[name]["degree"] for name, parameters in self.initial.items() if "degree" in parameters}

    def stored(self, centring: Centring) -> dict[str, np.ndarray]:
        """The centring as a flat dict for a checkpoint, with keys "site/parameter". `restored` undoes it."""
        return {f"{name}/{key}": array for name, parameters in centring.items() for key, array in parameters.items()}

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Centring:
        return {name: {key: arrays[f"{name}/{key}"] for key in keys} for name, keys in self.initial.items()}


class Reparameterised(Density):
    """A `Density` whose x holds the sampler's coordinates; or with `is_unconstrained` the model's own.

    Either way, `position` gives the sampler's.
    """

    def __init__(
        self,
        maps: Reparameterisations,
        centring: Centring,
        x: Array,
        given: Mapping[str, Any] | None = None,
        is_unconstrained: bool = False,
    ) -> None:
        super().__init__(maps.layout, x, given)
        self._maps = maps
        self._centring = centring or {}
        self._is_unconstrained = is_unconstrained
        self._transformed: dict[str, MappedSite] = {}
        self._sampled: dict[str, Array] = {}  # the sampler's coordinates for each site that has a map
        self._final: dict[str, Array] = {}  # values kept from an earlier run, so as to differentiate each only once

    def run(self, interpret: Interpret, eager: bool) -> ModelTrace:
        """Run the body as often as the maps need, keeping each value once it is final, and return the last run."""
        self._final = {}
        for final in self._maps.runs:
            run = interpret(self, eager=eager)
            self._final = {name: run.sites[name].value for name in final}
        return run

    def param(self, site: Site) -> Tensor:
        """A parameter's value, by way of its map if it has one. Its coordinates and its log prior are noted too.

        If x holds the model's own coordinates, or the value is given, the map is first inverted to find u.
        """
        name = site.name
        prior = site.distribution
        if name in self._final:
            return self._final[name]
        mapping = self._maps.by_site.get(name)
        if mapping is None:
            return super().param(site)
        self.layout.check_same(site)
        u = self.coordinates_of(site)
        state = RunState(self._centring, self._transformed)
        if self._is_unconstrained or name in self.given:
            u = mapping.inverse(prior, u, state)
        self._sampled[name] = u
        found = mapping.forward(prior, u, state)
        self._transformed[name] = found
        if found.log_prior is None:
            value = self.scored(site, found.unconstrained)
            self.log_priors[name] += jnp.sum(found.log_jacobian)
            return value
        self.unconstrained[name] = found.unconstrained
        self.log_priors[name] = found.log_prior
        return constrained(prior.support, found.unconstrained)[0].x

    def record(self, run: ModelTrace) -> Record:
        """What is kept of a run: the values to store, the maps' log Jacobian, and what refitting the maps needs."""
        sites = [site for site in run.of_kind("param", "deterministic") if site.name not in self.layout.derived]
        return Record(
            values={site.name: jnp.asarray(site.value) for site in sites},
            log_jacobian=total([jnp.asarray(each.log_jacobian) for each in self._transformed.values()]),
            draws={name: each.draw for name, each in self._transformed.items() if each.draw is not None},
        )

    def position(self) -> Array:
        parts = self.unconstrained | self._sampled
        return jnp.concatenate([parts[name].ravel() for name in self.layout.coordinates])
