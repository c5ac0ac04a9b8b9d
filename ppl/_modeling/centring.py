"""Fit the weights of `uncentring` to warm-up draws and their gradients. Arrays are indexed by chain and draw first."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import numpy as np

from ppl._arrays import PyTree, Tensor
from ppl._compiler import host
from ppl._compiler.graph import trace
from ppl._compiler.recent import traced
from ppl._modeling.uncentring import Standardisation, Weights, noise_of, to_sampler
from ppl._target import Coordinates
from ppl.distributions._base import Standardised

_LEAST_CORRELATION = 0.5
_STORED = ("precision", "slope", "anchor", "unit", "sums", "coupling", "degree", "nested")  # `Weights`, in a checkpoint
Tuning = dict[str, Weights]


def _moments(a: PyTree, b: PyTree, counts: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sums of a², b² and a b for each element, over the draws that count, with each chain about its own mean."""
    if np.all(counts):
        a, b = a - a.mean(1, keepdims=True), b - b.mean(1, keepdims=True)
    else:
        a, b = (np.where(counts, x - _mean(x, 1, counts)[:, None], 0) for x in (a, b))
    return (a * a).sum((0, 1)), (b * b).sum((0, 1)), (a * b).sum((0, 1))


def _mean(x: PyTree, axis: int | tuple[int, int], counts: np.ndarray | bool) -> np.ndarray:
    return x.mean(axis) if np.all(counts) else np.where(counts, x, 0).sum(axis) / np.sum(counts, axis)


def _misfit(w: Tensor, gradient: Tensor) -> float:
    """Half the Fisher divergence of the coordinates from their best normals: 0 if normal and independent."""
    spread, curvature, cross = _moments(w, gradient)
    return np.nan_to_num(np.sum(np.sqrt(spread * curvature) + cross), nan=np.inf)


def _coupling(deviation: Tensor, loc: Tensor, likelihood: Tensor, counts: np.ndarray | bool) -> np.ndarray:
    """The ratio of the coefficients of m and of z − m, in a regression of the likelihood's gradient on both."""
    if (loc == loc[:1, :1]).all():
        return np.ones(deviation.shape[2:])
    own, other, shared = _moments(deviation, loc, counts)
    with_own, with_other = (_moments(each, likelihood, counts)[2] for each in (deviation, loc))
    return np.nan_to_num((own * with_other - shared * with_own) / (other * with_own - shared * with_other), nan=1).clip(
        0, 1
    )


def _regressed(
    draws: Standardisation, likelihood: Tensor, scale: Tensor, counts: np.ndarray | bool = True, is_nested: bool = False
) -> Weights:
    """From the likelihood's gradient against z, at the draws that count. With none, an element is non-centred."""
    loc = draws.prior.loc
    coupling = np.ones(draws.z.shape[2:]) if is_nested else _coupling(draws.z - loc, loc, likelihood, counts)
    z = draws.z - (1 - coupling) * loc
    spread, curvature, cross = _moments(z, likelihood, counts)
    # Where other elements move that gradient more than z does, the slope is noisy, so it has a floor.
    precision = np.maximum(-cross, _LEAST_CORRELATION * np.sqrt(spread * curvature)) / spread
    means = (_mean(x, (0, 1), counts) for x in (likelihood, z))
    precision, slope, anchor = (np.where(np.isfinite(x) & np.isfinite(precision), x, 0) for x in (precision, *means))
    ratio = precision * np.exp(2 * np.log(scale).mean((0, 1)))
    return Weights(precision, slope, anchor, np.ones_like(precision), np.array(False), coupling, ratio / (1 + ratio))


def _coordinate(draws: Standardisation, weights: Weights) -> Tensor:
    shift, factor = weights.standardising(draws.prior.loc, draws.prior.scale)
    return (draws.noise - shift) / factor


def _fit_elements(old: Weights, gradient: np.ndarray, draws: Standardisation, kind: str) -> Weights:
    loc, scale = draws.prior.loc, draws.prior.scale
    if old.sums:
        gradient = np.cumsum(gradient[..., ::-1], -1)[..., ::-1]
    # The gradient in ε does not depend on a site's own weights. At a tiny scale the likelihood's part is rounding.
    by_noise = gradient / old.standardising(loc, scale)[1]
    rest = by_noise - draws.score
    new = _regressed(draws, rest / scale, scale, np.abs(rest) > 1e4 * np.finfo(draws.score.dtype).eps, kind == "nested")
    if kind != "walk":
        return new
    # Running sums need all the steps in the same units.
    new = new._replace(unit=np.exp(np.log(scale).mean((0, 1))) * np.sqrt(1 - new.degree).clip(1e-8))
    w, by_step = _coordinate(draws, new), by_noise * new.standardising(loc, scale)[1]
    return new._replace(sums=np.array(_misfit(np.cumsum(w, -1), -np.diff(by_step, append=0)) < _misfit(w, by_step)))


def _as_prior(stored: Standardised) -> Standardised:
    return stored._replace(is_matrix=stored.coefficients is None)


def _vector_coordinate(weights: Weights, draw: Standardisation) -> Tensor:
    return to_sampler(_as_prior(draw.prior), draw.z, weights)


def _likelihood_gradient(weights: Weights, draw: Standardisation, gradient: jax.Array) -> Tensor:
    """The whole gradient in z, less that of the site's own prior."""
    prior = _as_prior(draw.prior)
    maps = partial(to_sampler, prior, weights=weights), partial(noise_of, prior)
    return jax.vjp(lambda z: [each(z) for each in maps], draw.z)[1]([gradient, -draw.score])[0]


def _for_each_draw(function: Callable[..., Tensor], weights: Weights, *draws: PyTree) -> np.ndarray:
    """On the host, which spares a compilation."""
    arguments = jax.tree.map(lambda a: np.asarray(a, float), (weights, *draws))
    each = jax.vmap(jax.vmap(function, (None, *[0] * len(draws))), (None, *[0] * len(draws)))
    key = function, jax.tree.structure(arguments), tuple(leaf.shape for leaf in jax.tree.leaves(arguments))
    with jax.enable_x64(True):
        return host.evaluate(traced.get(key, lambda: trace(each, *arguments)), arguments)


def _fit_vector(old: Weights, gradient: np.ndarray, draws: Standardisation) -> Weights:
    scale = draws.prior.scale
    scale = np.linalg.norm(scale, axis=-1) if draws.prior.coefficients is None else scale
    return _regressed(draws, _for_each_draw(_likelihood_gradient, old, draws, gradient), scale)


class Centring:
    """A model's `Tuner`. `kinds` says of each site if it has "elements", is "nested", a "walk" or a "vector"."""

    def __init__(self, coordinates: Coordinates, kinds: dict[str, str]) -> None:
        self._coordinates, self._kinds = coordinates, kinds

    def _filled(self, numbers: Weights) -> Tuning:
        def filled(shape: tuple[int, ...]) -> Weights:
            return Weights(*(np.full(shape, number, float) for number in numbers))._replace(sums=np.array(numbers.sums))

        return {name: filled(self._coordinates.shapes[name]) for name in self._kinds}

    @property
    def initial(self) -> Tuning:
        return self._filled(Weights(precision=1, degree=0.5))

    @property
    def trial(self) -> Tuning:
        return self._filled(Weights(precision=0.7, slope=0.2, anchor=0.3, unit=1.1, sums=True, coupling=0.8))

    def refit(self, tuning: Tuning, gradients: np.ndarray, standardised: dict[str, Standardisation]) -> Tuning:
        def fit(name: str, kind: str) -> Weights:
            parts = tuning[name], self._coordinates.take(gradients, name), standardised[name]
            weights = _fit_vector(*parts) if kind == "vector" else _fit_elements(*parts, kind)
            return weights._replace(nested=tuning[name].nested)

        return {name: jax.tree.map(np.asarray, fit(name, kind)) for name, kind in self._kinds.items()}

    def move(self, tuning: Tuning, positions: np.ndarray, standardised: dict[str, Standardisation]) -> np.ndarray:
        moved = positions.copy()
        for name, weights in tuning.items():
            if self._kinds[name] == "vector":
                u = _for_each_draw(_vector_coordinate, weights, standardised[name])
            else:
                w = _coordinate(standardised[name], weights)
                u = np.cumsum(w, -1) if weights.sums and self._kinds[name] == "walk" else np.asarray(w)
            moved[..., self._coordinates[name]] = u.reshape(*moved.shape[:2], -1)
        return moved

    def degrees(self, tuning: Tuning) -> dict[str, np.ndarray]:
        return {name: weights.degree for name, weights in tuning.items()}

    def stored(self, tuning: Tuning) -> dict[str, np.ndarray]:
        return {f"{name}/{key}": a for name, weights in tuning.items() for key, a in zip(_STORED, weights, strict=True)}

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Tuning:
        return {name: Weights(*(arrays[f"{name}/{key}"] for key in _STORED)) for name in self._kinds}
