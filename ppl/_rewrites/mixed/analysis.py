"""Trace a model in terms of its latent noise, and find which sites its outcome's mean is linear in.

A parameter is *latent* if it is loc + scale × ε, with noise ε that is normal, Student-t or flat, and only the outcome's
mean reads it, linearly. Every other parameter is a hyperparameter, and θ is all of those. x has θ and each ε.

A *site* is one statement of a model, and its *terms* are its log densities. A *demoted* site has a prior that could be
latent, but was found not to be read linearly. The model's *own coordinates* are its parameters, unconstrained.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._graph import host
from ppl._graph.dependence import Dependence
from ppl._graph.graph import PLAIN_CALLS
from ppl._graph.linear import Linear
from ppl._graph.tracing import trace_afresh
from ppl._language.density import Density, total
from ppl._language.interpreter import Site
from ppl._language.layout import Interpret, Layout
from ppl._regression.normal_prior import NotMixed
from ppl._rewrites.assembly import declared
from ppl._utils.arrays import Tensor, is_traced
from ppl.distributions import Cauchy, Distribution, Flat, Normal, StudentT
from ppl.distributions._base import Scaled, ScaledVectors, Squares
from ppl.distributions._family import constrained, log_density_at
from ppl.distributions._supports import Value, real
from ppl.distributions._vector_supports import diagonal, real_vector, zero_sum

Degrees = np.ndarray | float  # of freedom: infinite for a normal, and 0 for a flat prior


class _Outputs(NamedTuple):
    """What the non-centred model gives; in its graph, the variables."""

    loc: Any
    scale: Any
    hyper_values: dict[str, Any]
    hyper_terms: Any  # every term but those of the outcome and of the latent sites
    prior_scales: list[Any]  # of the latent sites
    log_prior: Any  # every term but the outcome's, in the model's own coordinates
    unconstrained: Any


class _NonCentred(Density):
    """Runs a model with each latent site's input taken as its noise ε.

    Every site whose prior allows it is treated as latent, unless it is in `demoted`.
    """

    def __init__(self, layout: Layout, inputs: dict[str, Array], demoted: Collection[str]) -> None:
        super().__init__(layout, jnp.zeros(0))
        self._inputs = inputs
        self._demoted = demoted
        self.degrees: dict[str, Degrees] = {}  # of each latent site
        self.prior_scales: list[Array] = []
        self.latent_terms: list[Array] = []

    def param(self, site: Site) -> Tensor:
        """The site's value. A latent one is loc + scale × its noise; any other is scored as usual."""
        name = site.name
        degrees = None if name in self._demoted else _degrees_of_freedom(site.distribution)
        if degrees is None:
            return self.scored(site, self._inputs[name])
        noise = self._inputs[name]
        self.degrees[name] = degrees
        self.unconstrained[name] = noise
        prior = site.distribution._standardised()
        if prior is not None:  # a flat one has no scale
            is_matrix = isinstance(prior, ScaledVectors)
            deviation = jnp.sum(prior.scale * noise[..., None, :], -1) if is_matrix else prior.scale * noise
            widths = jnp.asarray(diagonal(prior.scale) if is_matrix else prior.scale)
            self.unconstrained[name] = jnp.add(prior.loc, deviation)
            self.prior_scales.append(jnp.asarray(prior.scale))
            self.latent_terms.append(log_density_at(prior.noise, Value(noise))[1])
            self.latent_terms.append(-jnp.broadcast_to(jnp.log(widths), noise.shape))  # from ε's density to the value's
            self.log_priors[name] = jnp.where(jnp.all(widths > 0), 0.0, -jnp.inf)  # only to rule out a bad scale
        return constrained(site.distribution.support, self.unconstrained[name])[0].x


class _HeavyTailedNoise(Density):
    """Runs a model at its own coordinates, so that `position()` gives an x to start Gibbs from.

    That x has θ, the noise of each Student-t site, and 0 for the other latent sites. Given θ, only a heavy tail can
    give the effects several modes, so only there does their start matter.
    """

    def __init__(self, layout: Layout, centred: Array, degrees: Mapping[str, Degrees]) -> None:
        super().__init__(layout, centred)
        self._degrees = degrees

    def param(self, site: Site) -> Tensor:
        value = super().param(site)
        degrees = self._degrees.get(site.name)
        if degrees is None:
            return value
        self.unconstrained[site.name] = jnp.zeros_like(self.unconstrained[site.name])
        prior = site.distribution._standardised()
        is_student_t = np.any((degrees > 0) & (degrees < np.inf))
        if prior is not None and is_student_t:
            self.unconstrained[site.name] = (value - prior.loc) / prior.scale
        return value


def _degrees_of_freedom(dist: Distribution) -> Degrees | None:
    """The degrees of freedom of a prior that is normal, flat or Student-t in its noise; otherwise None.

    Gibbs needs a Student-t's to be known, and takes no tail that is heavier than a Cauchy's.
    """
    if type(dist) is Flat:
        return 0.0
    prior = dist._standardised()
    is_linear = any(dist.support is support for support in (real, real_vector, zero_sum))
    if not (is_linear and isinstance(prior, Scaled | ScaledVectors)):
        return None
    if type(prior.noise) is StudentT and not is_traced(prior.noise.df) and np.all(prior.noise.df >= 1):
        return prior.noise.df
    degrees: dict[type, float] = {Normal: np.inf, Cauchy: 1.0}
    return degrees.get(type(prior.noise))


class NonCentredGraph:
    """The graph of a model with some sites latent, and the linear form of its outcome's mean.

    The form is a sum of terms. Each is a product of *lookups*: entries of one of the `sources`, which are the noises
    and the hyperparameters' values, or a function of such entries.
    """

    def __init__(self, interpret: Interpret, layout: Layout, outcome: Site, demoted: Collection[str]) -> None:
        self._interpret = interpret
        self.layout = layout
        self.outcome = outcome

        def outputs(inputs: list[Array]) -> _Outputs:
            """Run the model, and raise `NotMixed` unless the outcome is normal or log-normal.

            This also notes the sites' `degrees`, and the outcome's `weights` and `response`.
            """
            handler = _NonCentred(layout, dict(zip(layout.coordinates, inputs, strict=True)), demoted)
            run = handler.run(interpret, eager=False)
            arrays, known = declared(run.sites[outcome.name])
            likelihood = known.reductions[0] if known.reductions else None
            if not isinstance(likelihood, Squares):  # the form of a normal's, whose arguments are its loc and scale
                raise NotMixed(f"{outcome.where} is not Normal or LogNormal, with all its rows given")
            self.degrees = handler.degrees
            self.weights = known.weights
            self.response = likelihood.response
            others = [name for name in layout.of_kind("observe", "fixed", "factor") if name != outcome.name]
            hyper_terms = handler.total(run, others)
            values = {name: point.x for name, point in handler.points.items()}
            log_prior = hyper_terms + total(handler.latent_terms)
            loc, scale = arrays.arguments[0]
            return _Outputs(loc, scale, values, hyper_terms, handler.prior_scales, log_prior, handler.position())

        shapes = layout.coordinates.shapes
        self.graph = trace_afresh(outputs, [np.zeros(shape) for shape in shapes.values()], inline=PLAIN_CALLS)
        self.inputs = dict(zip(shapes, self.graph.inputs, strict=True))
        self.latent = {variable: name for name, variable in self.inputs.items() if name in self.degrees}
        self.dependence = Dependence(self.graph, self.graph.inputs)
        self.sources = [*self.latent, *self.graph.outputs.hyper_values.values()]
        self.mean = Linear(self.dependence, self.sources).checked(self.graph.outputs.loc)

    def heavy_tailed_noise(self, positions: np.ndarray) -> np.ndarray:
        """The x of each row of the model's own coordinates, with 0 for all noise that is not Student-t."""

        def noise(centred: Array) -> Array:
            handler = _HeavyTailedNoise(self.layout, centred, self.degrees)
            handler.run(self._interpret, eager=False)
            return handler.position()

        graph = trace_afresh(noise, positions[0])
        return np.array([host.evaluate(graph.only(graph.outputs), centred) for centred in positions])

    def not_linear(self) -> set[str]:
        """The names of the latent sites that must be demoted, because the model is not linear in their noise.

        Such a site is read outside the mean, or read through a function, or multiplied by the noise of a larger site.
        """
        outputs = self.graph.outputs
        read = [outputs.scale, outputs.hyper_terms, outputs.prior_scales]
        found: set[int] = set()
        for term in self.mean:
            noises: list[int] = []
            for lookup in term.lookups:
                if lookup.variable in self.latent and not lookup.function:
                    noises.append(lookup.variable)
                else:
                    read.append(lookup.variable)
            noises.sort(key=lambda variable: self.graph.types[variable].size)
            found.update(noises[:-1])  # of a product of noises, only the largest can stay latent
        return {self.latent[each] for each in found | self.dependence.sources_of(read) if each in self.latent}

    def reads(self, variable: int) -> np.ndarray:
        """A matrix of flags, by element of θ and element of a variable, for whether the second depends on the first."""
        flags = [
            self.dependence.reading(variable, source, one.reshape(self.graph.types[source].shape)).ravel()
            for source in self.graph.inputs
            if source not in self.latent
            for one in np.eye(self.graph.types[source].size, dtype=bool)
        ]
        return np.array(flags, bool).reshape(len(flags), self.graph.types[variable].size)
