"""One sweep. For each tree in turn, given the effects of the others:

1. Update the hyperparameters of the dense block, with that block and the tree integrated out.
2. Draw the dense block, with the tree integrated out.
3. Update the tree's hyperparameters and the outcome's scale, with the tree integrated out.
4. Draw the tree's effects.

The order matters: whatever was integrated out is drawn again before anything conditions on it. Hyperparameters that
several blocks share are updated before all this, with the dense block alone integrated out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._mixed_model import Hyper, NotMixed
from ppl._speedups.runs import taken
from ppl.inference._gibbs.dense import Loadings
from ppl.inference._gibbs.design import Design
from ppl.inference._gibbs.slice_sampling import UNIFORMS, slice_sample
from ppl.inference._gibbs.tree import Elimination, log_prior_of, summarised, times

REJECTIONS, _MAX_WIDTH = 3.0, 10.0  # that warm-up tunes each window towards, and within


class Chain(NamedTuple):
    theta: Any
    widths: Any  # of the window of each update of a hyperparameter
    noise: Any  # of the dense block
    mixing: Any  # the precision of each element of that, which is drawn for a Student-t
    effects: list[Any]  # of each tree


class Draw(NamedTuple):
    position: Any  # in the model's own coordinates
    log_density: Any
    least_pivot: Any  # the least share of its diagonal that a pivot of the dense block kept
    theta: Any


class Plan:
    """Which hyperparameters each step updates, and how many random numbers a sweep takes."""

    def __init__(self, design: Design) -> None:
        self.design, model, trees = design, design.model, design.trees
        by_trees = sum((tree.reads.astype(int) for tree in trees), np.zeros(len(model.scale_reads), int))
        in_dense, is_left = design.dense.reads, np.ones(len(by_trees), bool)
        self.dense, self.trees = list[np.ndarray](), list[np.ndarray]()
        # The dense block's scales move with the coarsest tree integrated out, as that can stand in for it best.
        coarsest = min(range(len(trees)), key=lambda number: trees[number].factors[-1].levels, default=None)
        for number, tree in enumerate(trees):
            is_dense = in_dense & ~model.scale_reads & (by_trees == 0) & (number == coarsest)
            is_tree = ~in_dense & (by_trees == tree.reads) & (tree.reads | (number == 0))
            self.dense.append(np.flatnonzero(is_dense))
            self.trees.append(np.flatnonzero(is_tree))
            is_left &= ~(is_dense | is_tree)
        self.shared = np.flatnonzero(is_left)
        for factor in (factor for tree in trees for factor in tree.factors if tree.reads[self.shared].any()):
            if len(factor.columns) > len(factor.noise):
                raise NotMixed(f"{factor.site} has several loadings, and shares their parameters with other effects")
        self.updates = len(self.shared) + sum(map(len, self.dense + self.trees))
        self.degrees = model.degrees[design.dense.noise]
        self.normals = len(model.degrees) + (len(trees) + 1) * len(self.degrees)
        self.uniforms = UNIFORMS * self.updates + len(self.degrees)

    def start(self, x: np.ndarray) -> Chain:
        """From θ and the noise, laid out as the model's coordinates are. A sweep draws each tree afresh."""
        theta = x[np.isnan(self.design.model.degrees)]
        effects = [np.zeros(tree.response.shape) for tree in self.design.trees]
        noise = x[self.design.dense.noise]
        mixing = np.where(self.degrees > 0, 1 / (1 + noise**2 / np.maximum(self.degrees, 1)), 0)
        return Chain(theta, np.full(self.updates, 2.0), noise, mixing, effects)


class Sweep:
    """A sweep as it is traced. `gain` is the rate at which the windows are tuned."""

    def __init__(self, plan: Plan, chain: Chain, normals: Array, uniforms: Array, gain: Array) -> None:
        self._plan, self._design, self._model = plan, plan.design, plan.design.model
        self._hyper = jax.jit(self._model.hyper, inline=True)  # so that it is traced once
        self._normals, self._uniforms, self._gain = _Stream(normals), _Stream(uniforms), gain
        self._old_widths, self._widths = _Stream(chain.widths), [jnp.zeros(0)]
        self._theta, self._noise, self._effects = chain.theta, chain.noise, list(chain.effects)
        self._mixing = self._mixed(chain.mixing)
        self._products: dict[tuple[int, int], Array] = {}  # ZₖᵀZₗ uₗ
        self._pivots: list[Array] = []
        self._parts: list[tuple[np.ndarray, Array]] = []  # places in x, and their values

    def run(self) -> tuple[Chain, Draw]:
        design, plan = self._design, self._plan
        if len(plan.shared) or not design.trees:
            self._update_shared()
        for number in range(len(design.trees)):
            self._update_dense(number)
            self._update_tree(number)
        hyper = self._hyper(self._theta)
        self._parts += [
            (np.flatnonzero(np.isnan(self._model.degrees)), self._theta),
            (design.dense.noise, self._noise),
            (design.idle, self._normals.take(len(design.idle))),
        ]
        places, values = zip(*self._parts, strict=True)
        x = taken(jnp.concatenate(values), np.argsort(np.concatenate(places)).astype(np.int32))
        position, log_prior = self._model.unconstrained(x)
        squares = self._residual_squares(self._dense_effects(hyper), None)
        log_density = log_prior + self._log_likelihood(squares, hyper.scale) + jnp.asarray(self._model.totals)[1]
        chain = Chain(self._theta, jnp.concatenate(self._widths), self._noise, self._mixing, self._effects)
        return chain, Draw(position, log_density, jnp.min(jnp.stack(self._pivots)), self._theta)

    def _update_shared(self) -> None:
        dense, coordinates = self._design.dense, self._plan.shared
        pull, squares = self._dense_pull(None), self._residual_squares(jnp.zeros(len(dense.response)), None)
        moved = [number for number, tree in enumerate(self._design.trees) if tree.reads[coordinates].any()]

        def log_density(hyper: Hyper) -> Array:
            priors = sum(log_prior_of(self._design.trees[each], hyper.pool, self._effects[each]) for each in moved)
            return priors + self._log_likelihood(squares, hyper.scale) + self._dense_normal(dense.gram, pull, hyper)[0]

        self._update(coordinates, log_density)
        self._draw_dense(dense.gram, pull)

    def _update_dense(self, number: int) -> None:
        """Steps 1 and 2."""
        tree, hyper = self._design.trees[number], self._hyper(self._theta)
        elimination = Elimination(tree, hyper)
        mean = elimination.draw(self._tree_pull(number), [0.0] * len(tree.factors))[0]
        gram = self._design.dense.gram - elimination.explained_gram()
        pull = self._dense_pull(number) - tree.to_dense(mean.ravel())
        self._update(self._plan.dense[number], lambda hyper: self._dense_normal(gram, pull, hyper)[0])
        self._draw_dense(gram, pull)

    def _update_tree(self, number: int) -> None:
        """Steps 3 and 4."""
        tree, dense_effects = self._design.trees[number], self._dense_effects(self._hyper(self._theta))
        residuals = self._tree_pull(number) - tree.from_dense(dense_effects).reshape(tree.response.shape)
        squares, summary = self._residual_squares(dense_effects, number), summarised(tree, residuals)

        def log_density(hyper: Hyper) -> Array:
            return self._log_likelihood(squares, hyper.scale) + Elimination(tree, hyper).log_marginal(summary)

        self._update(self._plan.trees[number], log_density)
        normals = [self._normals.take(factor.noise.size).reshape(factor.noise.shape) for factor in tree.factors]
        self._effects[number], noises = Elimination(tree, self._hyper(self._theta)).draw(residuals, normals)
        self._products = {pair: product for pair, product in self._products.items() if pair[1] != number}
        self._parts += [(f.noise.ravel(), noise.ravel()) for f, noise in zip(tree.factors, noises, strict=True)]

    def _update(self, coordinates: np.ndarray, log_density: Callable[[Hyper], Array]) -> None:
        """Slice-sample some hyperparameters, given the terms of their density besides their prior."""
        if not len(coordinates):
            return

        def whole(theta: Array) -> Array:
            hyper = self._hyper(theta)
            return hyper.log_prior + log_density(hyper)

        widths = self._old_widths.take(len(coordinates))
        uniforms = self._uniforms.take(UNIFORMS * len(coordinates)).reshape(-1, UNIFORMS)
        self._theta, rejections = slice_sample(whole, self._theta, coordinates, widths, uniforms)
        self._widths.append(jnp.minimum(widths * jnp.exp(self._gain * (REJECTIONS - rejections)), _MAX_WIDTH))

    def _log_likelihood(self, squares: Array, scale: Array) -> Array:
        return -jnp.asarray(self._model.totals)[0] * jnp.log(scale) - squares / (2 * scale**2)

    def _product(self, one: int, other: int) -> Array:
        if (one, other) not in self._products:
            product = self._design.crossed[one, other](self._effects[other].ravel())
            self._products[one, other] = product.reshape(self._effects[one].shape)
        return self._products[one, other]

    def _others(self, number: int | None) -> list[int]:
        return [other for other in range(len(self._effects)) if other != number]

    def _tree_pull(self, number: int) -> Array:
        """Zᵀ times the response less the other trees' effects."""
        response = jnp.asarray(self._design.trees[number].response)
        return response - sum(self._product(number, other) for other in self._others(number))

    def _dense_pull(self, without: int | None) -> Array:
        """Dᵀ times the response less the effects of every tree but one."""
        parts = (self._design.trees[each].to_dense(self._effects[each].ravel()) for each in self._others(without))
        return jnp.asarray(self._design.dense.response) - sum(parts)

    def _residual_squares(self, dense_effects: Array, without: int | None) -> Array:
        """The sum of squares of the response less the dense block and every tree but one."""
        design = self._design
        total = design.squares + dense_effects @ (design.dense.gram @ dense_effects - 2 * self._dense_pull(without))
        for number in self._others(without):
            tree, effects = design.trees[number], self._effects[number]
            gram = tree.gram if tree.classes is None else tree.gram[..., tree.classes]
            earlier = sum(self._product(number, other) for other in self._others(without) if other < number)
            total += jnp.sum(effects * (times(gram, effects) + 2 * earlier - 2 * tree.response))
        return total[0]

    def _dense_effects(self, hyper: Hyper) -> Array:
        return Loadings(self._design.dense, hyper.pool).effects(self._noise)

    def _dense_normal(self, gram: Array | np.ndarray, pull: Array, hyper: Hyper) -> tuple[Array, Array, Array]:
        """The log marginal of the dense block, the Cholesky factor of its precision, and its whitened gradient.

        All is expanded about the current noise, which is near the mode however far that is from the prior's centre.
        """
        loadings, variance = Loadings(self._design.dense, hyper.pool), hyper.scale**2
        effects = loadings.effects(self._noise)
        fitted = jnp.sum(gram * effects, 1)
        root = lax.linalg.cholesky(jnp.diag(self._mixing) + loadings.around(gram) / variance, symmetrize_input=False)
        whitened = _solved(root, loadings.transposed(pull - fitted) / variance - self._mixing * self._noise)
        here = jnp.sum(effects * (pull - fitted / 2)) / variance
        return (
            here + jnp.sum(whitened**2 / 2 - self._mixing * self._noise**2 / 2 - jnp.log(jnp.diag(root))),
            root,
            whitened,
        )

    def _draw_dense(self, gram: Array | np.ndarray, pull: Array) -> None:
        hyper, dense = self._hyper(self._theta), self._design.dense
        _, root, whitened = self._dense_normal(gram, pull, hyper)
        before = Loadings(dense, hyper.pool).transposed(np.diag(dense.gram), power=2) / hyper.scale**2
        self._pivots.append(jnp.min(jnp.diag(root) ** 2 / (self._mixing + before), initial=1.0))
        self._noise += _solved(root, whitened + self._normals.take(len(whitened)), transpose_a=True)

    def _mixed(self, old: Array) -> Array:
        """A Student-t is a normal whose precision is a gamma. One try of Marsaglia and Tsang's method draws that.

        Whether a try is accepted does not depend on the chain, so a precision may stay as it is if not.
        """
        is_student = (self._plan.degrees > 0) & (self._plan.degrees < np.inf)
        if not is_student.any():
            return old
        degrees = np.where(is_student, self._plan.degrees, 1)
        shape, normals = (degrees + 1) / 2 - 1 / 3, self._normals.take(len(old))
        cube = (1 + normals / np.sqrt(9 * shape)) ** 3
        is_accepted = jnp.log(self._uniforms.take(len(old))) < normals**2 / 2 + shape * (1 - cube + jnp.log(cube))
        return jnp.where(is_student & is_accepted, 2 * shape * cube / (degrees + self._noise**2), old)


class _Stream:
    """Hands out the elements of a vector, each once."""

    def __init__(self, numbers: Array) -> None:
        self._numbers = numbers

    def take(self, count: int) -> Array:
        taken, self._numbers = self._numbers[:count], self._numbers[count:]
        return taken


def _solved(root: Array, vector: Array, transpose_a: bool = False) -> Array:
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, transpose_a=transpose_a)
    return solve(root, vector[:, None])[:, 0]
