"""Hierarchical centring: the mean of a batch of effects moves into the intercept (Vines, Gilks and Wild 1996).

A batch is a vector of effects z = loc + s ε, one for each group, where ε is its `noise`. The sampler moves in w, which
the code calls `u`. Warm-up fits a normal stand-in, of precision λ, for each effect's likelihood (see `partial.py`).
A batch is a *child* of a coarser one that it is nested in, its *parent*, as classes are of schools.

The likelihood then sees only z − p · z, with the *shares* p = λ / (Σ λ + the intercept's own precision).
So ε has the precision I + S (diag(λ) − λ pᵀ) S, with S = diag(s). Any shares give the same posterior.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._language.layout import Layout
from ppl._rewrites.centring.nested import Nested
from ppl._rewrites.centring.nesting import find_nesting
from ppl._rewrites.centring.partial import Mapped, is_beyond_rounding, moments, regressed
from ppl._rewrites.interfaces import MappedSite, Parameters, Reparameterisation, RunState
from ppl._rewrites.reparameterising import final_after_each_run
from ppl._utils.arrays import PyTree, Shape, Tensor, namespace
from ppl.distributions import Distribution


class Intercept(Reparameterisation):
    """The sampler moves in the intercept plus the means of its batches. `elements` flags, by batch, where each goes."""

    def __init__(self, name: str, shape: Shape, elements: Mapping[str, np.ndarray]) -> None:
        super().__init__(name, shape)
        self.elements = elements
        self.reads = elements

    def _means(self, state: RunState) -> Array | int:
        """By element of the intercept, the sum of its batches' means p · z. A batch not yet reached is left out."""
        made = {batch: state.transformed[batch].draw.z for batch in self.elements if batch in state.transformed}
        means = {batch: jnp.sum(state.centring[batch]["share"] * z) for batch, z in made.items()}
        return sum(jnp.where(self.elements[batch], mean, 0) for batch, mean in means.items())

    def forward(self, prior: Distribution, u: Array, state: RunState) -> MappedSite:
        value = u - self._means(state)
        return MappedSite(value, 0.0, draw=value)

    def inverse(self, prior: Distribution, unconstrained: Array, state: RunState) -> Array:
        return unconstrained + self._means(state)

    def move(self, centring: Mapping[str, Parameters], draws: Mapping[str, PyTree]) -> np.ndarray:
        means = {batch: draws[batch].z @ centring[batch]["share"] for batch in self.elements}
        return draws[self.name] + sum(np.multiply.outer(mean, self.elements[batch]) for batch, mean in means.items())


class Hierarchical(Nested):
    """A batch that is added to an intercept.

    The mean of a parent is part of its child's, so only the child's mean is moved into the intercept.
    """

    def __init__(self, name: str, shape: Shape, parents: Mapping[str, np.ndarray]) -> None:
        super().__init__(name, shape, parents)
        self.intercept: Intercept | None = None  # that its own mean is moved into, if it is moved
        self.moved: Sequence[Hierarchical] = ()  # all the batches of the model whose means are moved

    @classmethod
    def find(cls, layout: Layout) -> Sequence[Reparameterisation]:
        """The maps of the batches that have an intercept, of those intercepts, and of the other nested batches.

        If their maps would read each other in a circle, it returns the nested batches alone, or failing that nothing.
        """
        parents, intercepts = find_nesting(layout)
        shapes = layout.coordinates.shapes
        nested = {name: Nested(name, shapes[name], each) for name, each in parents.items()}
        batches = {name: cls(name, shapes[name], parents.get(name, {})) for name in intercepts}
        elders = {parent for child in intercepts for parent in parents.get(child, ())}
        moved = {name: intercept for name, intercept in intercepts.items() if name not in elders}
        elements: dict[str, dict[str, np.ndarray]] = {}  # by intercept and batch
        for name, intercept in moved.items():
            elements.setdefault(intercept.name, {})[name] = intercept.elements
        levels = {site: Intercept(site, shapes[site], each) for site, each in elements.items()}
        for name, batch in batches.items():
            batch.intercept = levels[moved[name].name] if name in moved else None
            batch.moved = [batches[each] for each in moved]
        choices: list[Mapping[str, Reparameterisation]] = [{**nested, **batches, **levels}, nested]
        return next((list(choice.values()) for choice in choices if final_after_each_run(layout, choice)), [])

    def from_sampler(self, prior: Any, u: Array, parameters: Parameters) -> Mapped:
        scale = jnp.broadcast_to(prior.scale, u.shape)
        root = _Root(parameters, prior.loc, scale)
        noise = jnp.asarray(root.noise(u))
        return Mapped(prior.loc + scale * noise, noise, root.log_factors(), jnp.log(prior.scale))

    def from_noise(self, prior: Any, noise: Tensor, parameters: Parameters) -> Tensor:
        """The w at which the batch has this ε."""
        return _Root(parameters, prior.loc, prior.scale).coordinates(noise)

    def initial(self) -> Parameters:
        return super().initial() | self.filled({"share": 1 / self.shape[0]})

    def trial(self) -> Parameters:
        """Arbitrary parameters at which the compiled model is checked. The shares sum to 0.6, and not to 1."""
        return super().trial() | self.filled({"share": 0.6 / self.shape[0]})

    def _gradients(
        self, old: Parameters, gradients: Mapping[str, np.ndarray], draws: Mapping[str, PyTree]
    ) -> tuple[Tensor, Tensor, float]:
        """The likelihood's gradient in z, the gradient in the intercept, and the intercept's own precision.

        The precision is estimated as sd(gradient) / sd(intercept), along the direction in which the batch rises and the
        intercept falls alike. If this batch's mean is not moved, the last two results are 0 and NaN.
        """
        draw = draws[self.name]
        by_noise = _Root(old, draw.prior.loc, draw.prior.scale).gradient_in_noise(gradients[self.name]) - draw.score
        if self.intercept is None:
            return by_noise / draw.prior.scale, np.zeros(1), np.nan
        name = self.intercept.name
        elements = self.intercept.elements[self.name]
        pull = gradients[name][..., elements].sum(-1, keepdims=True)
        likelihood = by_noise / draw.prior.scale + old["share"] * pull
        # What resists a rise of the batch that the intercept makes up for; as a rule, the intercept's prior.
        resistance = likelihood.sum(-1) - pull[..., 0]
        level = draws[name][..., elements].mean(-1)
        level_squares, resistance_squares, _ = moments(level, resistance, is_beyond_rounding(by_noise, draw).any(-1))
        ratio = np.sqrt(resistance_squares / level_squares)
        return likelihood, pull, np.nan_to_num(ratio)

    def refit(
        self, centring: Mapping[str, Parameters], gradients: Mapping[str, np.ndarray], draws: Mapping[str, PyTree]
    ) -> Parameters:
        """New precisions and shares. Each follows from the other, so they are fitted in turn, three times."""
        old = centring[self.name]
        draw = draws[self.name]
        likelihood, pull, intercept_precision = self._gradients(old, gradients, draws)
        if self.intercept is None:  # its mean is moved as part of its children's
            of_moved = [each._gradients(centring[each.name], gradients, draws) for each in self.moved]
            intercept_precision = min((each for _, _, each in of_moved), default=0)
        scale = draw.prior.scale
        share = old["share"]
        fitted = []
        is_used = is_beyond_rounding(scale * likelihood, draw)
        for _ in range(3):
            contrasts = draw._replace(z=draw.z - (draw.z @ share)[..., None])
            new = regressed(contrasts, likelihood - share * pull, scale, is_used, fits_coupling=False)
            fitted.append(new._asdict() | {"share": share})
            share = np.nan_to_num(new.precision / (np.sum(new.precision) + intercept_precision))
        # The last fit's shares were made from the fit before it, so that one's precisions are kept. The batch's common
        # shift has so little precision that the slopes must cancel exactly along it, under those same shares.
        return old | fitted[-1] | {"precision": fitted[-2]["precision"]}


class _Root:
    """The map from w to ε, whose covariance is a diagonal matrix plus one of rank 1.

    ε = √v R (R b + w), where R = I + c a aᵀ and R² = I + a aᵀ / ρ. v is each element's variance by itself, a is the
    direction of the common shift, ρ = 1 − a · a, and b is the likelihood's pull. Arrays may start with axes of draws.
    """

    def __init__(self, parameters: Parameters, loc: Tensor, scale: Tensor) -> None:
        precision = parameters["precision"]
        share = parameters["share"]
        variance = 1 / (1 + precision * scale * scale)
        xp = namespace(variance)
        whole = share.sum()
        unseen = _dot(share, variance)  # Σ p v, which is Σ p − a · a
        self._unit = parameters["unit"]
        self._root = xp.sqrt(variance)
        self._rho = xp.maximum(1 - whole, 0) + unseen  # 1 − a · a, without its cancellation
        self._c = 1 / (xp.sqrt(self._rho) + self._rho)
        self._determinant = 1 + self._c * (whole - unseen)  # of R
        has_one_loc = xp.shape(loc)[-1:] < share.shape
        contrasts = loc * (1 - whole) if has_one_loc else loc - _dot(share, loc)
        self._a = scale * self._root * xp.sqrt(precision * share)
        self._b = scale * self._root * (parameters["slope"] - precision * (contrasts - parameters["anchor"]))

    def _shrunk(self, x: Tensor) -> Tensor:
        """R⁻¹ x."""
        return x - self._c / self._determinant * _dot(self._a, x) * self._a

    def noise(self, w: Tensor) -> Tensor:
        """ε at w."""
        w = w / self._unit
        return self._root * (self._b + w + self._a * _dot(self._a, self._b * (1 / self._rho) + self._c * w))

    def coordinates(self, noise: Tensor) -> Tensor:
        """w at ε."""
        return self._unit * self._shrunk(noise / self._root - self._b - self._a * _dot(self._a, self._b) / self._rho)

    def gradient_in_noise(self, gradient: Tensor) -> Tensor:
        """The gradient in ε, from that in w."""
        return self._shrunk(self._unit * gradient) / self._root

    def log_factors(self) -> Array:
        """Terms that sum to the log determinant of dε/dw."""
        return jnp.log(self._root / self._unit) + jnp.log(self._determinant) / len(self._root)


def _dot(a: PyTree, b: PyTree) -> Tensor:
    return (a * b).sum(-1, keepdims=True)
