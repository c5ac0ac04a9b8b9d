"""One sweep of Gibbs sampling, which updates every parameter. For each tree in turn, given the others' effects:

1. Update the hyperparameters of the dense block, with that block and the tree integrated out.
2. Draw the dense block, with the tree integrated out.
3. Update the tree's hyperparameters and the outcome's scale, with the tree integrated out.
4. Draw the tree's effects.

The order matters: whatever was integrated out is drawn again before anything conditions on it. Hyperparameters that
several blocks share are updated before all this, with the dense block alone integrated out.

A *tree* is a line of nested factors, with the design matrix Z. The *dense block* has all the other effects, with the
design matrix D (`design.py`). Each of them is a *block*. The vector x holds the hyperparameters θ and independent
*noise*, which the *loadings* turn into effects (`_regression/normal_prior.py`). A block *reads* the hyperparameters
that its loadings depend on. A *window* is the interval that slice sampling starts from.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._regression.normal_prior import Hyper, NotMixed
from ppl._speedups.runs import taken
from ppl._utils.arrays import Tensor
from ppl.inference._gibbs.dense import DenseLoadings
from ppl.inference._gibbs.design import Design
from ppl.inference._gibbs.slice_sampling import UNIFORMS, slice_sample
from ppl.inference._gibbs.tree import Elimination, log_prior_of, summarised, times

REJECTIONS = 3.0  # in an update, which warm-up tunes each window towards. It is then several times its slice's width
_FIRST_WIDTH = 2.0  # of a window, in unconstrained coordinates, as the starts' own range is ±2
_MAX_WIDTH = 10.0  # a factor of 20,000 in a scale


class GibbsChain(NamedTuple):
    """The state of one chain, on the host or traced. The fields' names are part of the checkpoint format."""

    theta: Any
    widths: Any  # of the window of each update of a hyperparameter
    noise: Any  # of the dense block
    mixing: Any  # the prior precision of each element of the noise, which is drawn anew for a Student-t
    effects: list[Any]  # of each tree


class GibbsDraw(NamedTuple):
    """What a sweep reports, on the host or traced."""

    position: Any  # in the model's own coordinates
    log_density: Any
    least_pivot: Any  # the dense block's least Cholesky pivot over its diagonal entry; a tiny one shows lost digits
    theta: Any


class Plan:
    """Which hyperparameters each step updates, and how many random numbers a sweep takes.

    It raises `NotMixed` if the hyperparameters that several blocks share cannot be updated.
    """

    def __init__(self, design: Design) -> None:
        self.design = design
        prior = design.prior
        trees = design.trees
        # For each hyperparameter, how many trees' priors depend on it.
        readers = sum((tree.reads for tree in trees), np.zeros(len(prior.scale_reads), int))
        is_shared = np.ones(len(readers), bool)
        self.dense: list[np.ndarray] = []  # for each tree, the hyperparameters of step 1
        self.trees: list[np.ndarray] = []  # and those of step 3
        # Update the dense block's scales with the coarsest tree integrated out, which best stands in for that block.
        coarsest = min(trees, key=lambda tree: tree.factors[-1].levels, default=None)
        for tree in trees:
            is_dense = design.dense.reads & ~prior.scale_reads & (readers == 0) & (tree is coarsest)
            no_other_block_reads = ~design.dense.reads & (readers == tree.reads)
            # Those that no effects read, such as the outcome's scale, go with the first tree.
            is_tree = no_other_block_reads & (tree.reads | (tree is trees[0]))
            self.dense.append(np.flatnonzero(is_dense))
            self.trees.append(np.flatnonzero(is_tree))
            is_shared &= ~(is_dense | is_tree)
        self.shared = np.flatnonzero(is_shared)
        # The shared update needs the density of a tree's effects. There is none if it has fewer noises than effects.
        sharing_trees = [tree for tree in trees if tree.reads[self.shared].any()]
        for factor in (factor for tree in sharing_trees for factor in tree.factors):
            if factor.width > len(factor.noise):
                raise NotMixed(f"{factor.site} has several loadings, and shares their parameters with other effects")
        self.updates = len(self.shared) + sum(map(len, self.dense + self.trees))
        self.degrees = prior.degrees[design.dense.noise]
        self.normals = len(prior.degrees) + (len(trees) + 1) * len(self.degrees)
        self.uniforms = UNIFORMS * self.updates + len(self.degrees)

    def start(self, x: np.ndarray) -> GibbsChain:
        """A chain with the θ and the dense block's noise of x. Its trees' effects are 0 until a sweep draws them."""
        theta = x[np.isnan(self.design.prior.degrees)]
        effects = [np.zeros(tree.shape) for tree in self.design.trees]
        noise = x[self.design.dense.noise]
        mixing = np.where(self.degrees > 0, 1 / (1 + noise**2 / np.maximum(self.degrees, 1)), 0)
        return GibbsChain(theta, np.full(self.updates, _FIRST_WIDTH), noise, mixing, effects)


class Sweep:
    """A sweep as it is traced. `run` is a pure function of these arguments. `gain` is the rate of tuning the windows.

    A block's pull is its design, transposed, times the response less the effects that are taken as given.
    """

    def __init__(self, plan: Plan, chain: GibbsChain, normals: Array, uniforms: Array, gain: Array) -> None:
        self._plan = plan
        self._design = plan.design
        self._prior = plan.design.prior
        self._hyper = jax.jit(self._prior.hyper, inline=True)  # so that it is traced once
        self._normals = _Dispenser(normals)
        self._uniforms = _Dispenser(uniforms)
        self._gain = gain
        self._old_widths = _Dispenser(chain.widths)
        self._widths = [jnp.zeros(0)]
        self._theta = chain.theta
        self._noise = chain.noise
        self._effects = list(chain.effects)
        self._mixing = self._mixed(chain.mixing)
        self._products: dict[tuple[int, int], Array] = {}  # by (k, l), ZₖᵀZₗ times the effects of tree l
        self._pivots: list[Array] = []
        self._parts: list[tuple[np.ndarray, Array]] = []  # places in x, and their values

    def run(self) -> tuple[GibbsChain, GibbsDraw]:
        """The chain after the sweep, and its draw."""
        design = self._design
        if len(self._plan.shared) or not design.trees:
            self._update_shared()
        for number in range(len(design.trees)):
            self._update_dense(number)
            self._update_tree(number)
        hyper = self._hyper(self._theta)
        self._parts += [
            (np.flatnonzero(np.isnan(self._prior.degrees)), self._theta),
            (design.dense.noise, self._noise),
            (design.idle, self._normals.take(len(design.idle))),
        ]
        places, values = zip(*self._parts, strict=True)
        x = taken(jnp.concatenate(values), np.argsort(np.concatenate(places)).astype(np.int32))
        position, log_prior = self._prior.unconstrained(x)
        squares = self._residual_squares(self._dense_effects(hyper), without=None)
        log_likelihood = self._log_likelihood(squares, hyper.scale)
        constant = jnp.asarray(self._prior.totals)[1]
        log_density = log_prior + log_likelihood + constant
        chain = GibbsChain(self._theta, jnp.concatenate(self._widths), self._noise, self._mixing, self._effects)
        return chain, GibbsDraw(position, log_density, jnp.min(jnp.stack(self._pivots)), self._theta)

    def _update_shared(self) -> None:
        """Update the hyperparameters that several blocks read, and draw the dense block, given all the trees."""
        dense = self._design.dense
        pull = self._dense_pull(without=None)
        squares = self._residual_squares(jnp.zeros(dense.size), without=None)
        pairs = zip(self._design.trees, self._effects, strict=True)
        readers = [(tree, effects) for tree, effects in pairs if tree.reads[self._plan.shared].any()]

        def log_density(hyper: Hyper) -> Array:
            priors = sum(log_prior_of(tree, hyper.pool, effects) for tree, effects in readers)
            return priors + self._log_likelihood(squares, hyper.scale) + self._dense_normal(dense.gram, pull, hyper)[0]

        self._update(self._plan.shared, log_density)
        self._draw_dense(dense.gram, pull)

    def _update_dense(self, number: int) -> None:
        """Steps 1 and 2: update the dense block's hyperparameters and draw it, with this tree integrated out."""
        tree = self._design.trees[number]
        elimination = Elimination(tree, self._hyper(self._theta))
        mean, _ = elimination.draw(self._tree_pull(number), [0.0] * len(tree.factors))
        gram = self._design.dense.gram - elimination.explained_gram()
        pull = self._dense_pull(without=number) - tree.to_dense(mean.ravel())
        self._update(self._plan.dense[number], lambda hyper: self._dense_normal(gram, pull, hyper)[0])
        self._draw_dense(gram, pull)

    def _update_tree(self, number: int) -> None:
        """Steps 3 and 4: update this tree's hyperparameters with its effects integrated out, and then draw those."""
        tree = self._design.trees[number]
        dense_effects = self._dense_effects(self._hyper(self._theta))
        residuals = self._tree_pull(number) - tree.from_dense(dense_effects).reshape(tree.shape)
        squares = self._residual_squares(dense_effects, without=number)
        summary = summarised(tree, residuals)

        def log_density(hyper: Hyper) -> Array:
            return self._log_likelihood(squares, hyper.scale) + Elimination(tree, hyper).log_marginal(summary)

        self._update(self._plan.trees[number], log_density)
        normals = [self._normals.take(factor.noise.size).reshape(factor.noise.shape) for factor in tree.factors]
        self._effects[number], noises = Elimination(tree, self._hyper(self._theta)).draw(residuals, normals)
        self._products = {pair: product for pair, product in self._products.items() if pair[1] != number}
        for factor, noise in zip(tree.factors, noises, strict=True):
            self._parts.append((factor.noise.ravel(), noise.ravel()))

    def _update(self, coordinates: np.ndarray, log_density: Callable[[Hyper], Array]) -> None:
        """Slice-sample some hyperparameters, and tune their windows. `log_density` leaves out their prior."""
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
        """The outcome's log likelihood without its constant, from the residual sum of squares."""
        return -jnp.asarray(self._prior.totals)[0] * jnp.log(scale) - squares / (2 * scale**2)

    def _product(self, one: int, other: int) -> Array:
        """ZₖᵀZₗ times the effects of tree l, which is kept until those change."""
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
        """Dᵀ times the response less the effects of every tree but `without`, which may be None."""
        parts = (self._design.trees[each].to_dense(self._effects[each].ravel()) for each in self._others(without))
        return jnp.asarray(self._design.dense.response) - sum(parts)

    def _residual_squares(self, dense_effects: Array, without: int | None) -> Array:
        """The sum of squares of the response less the dense effects and every tree but `without`, which may be None."""
        dense = self._design.dense
        total = dense.squares + dense_effects @ (dense.gram @ dense_effects - 2 * self._dense_pull(without))
        for number in self._others(without):
            tree = self._design.trees[number]
            effects = self._effects[number]
            gram = tree.gram if tree.classes is None else tree.gram[..., tree.classes]
            earlier = sum(self._product(number, other) for other in self._others(without) if other < number)
            total += jnp.sum(effects * (times(gram, effects) + 2 * earlier - 2 * tree.response))
        return total[0]

    def _dense_effects(self, hyper: Hyper) -> Array:
        return DenseLoadings(self._design.dense, hyper.pool).effects(self._noise)

    def _dense_normal(self, gram: Tensor, pull: Array, hyper: Hyper) -> tuple[Array, Array, Array]:
        """The log marginal of the dense block, the Cholesky factor of its precision, and its whitened gradient.

        All is expanded about the current noise, which is near the mode however far that is from the prior's centre.
        """
        loadings = DenseLoadings(self._design.dense, hyper.pool)
        variance = hyper.scale**2
        effects = loadings.effects(self._noise)
        fitted = jnp.sum(gram * effects, 1)
        precision = jnp.diag(self._mixing) + loadings.around(gram) / variance
        # LAPACK goes by columns. Left to itself, XLA would make the whole matrix in that order, ten times as slowly.
        root = lax.linalg.cholesky(lax.optimization_barrier(precision).T, symmetrize_input=False)
        whitened = _solved(root, loadings.transposed(pull - fitted) / variance - self._mixing * self._noise)
        log_likelihood = jnp.sum(effects * (pull - fitted / 2)) / variance
        by_element = whitened**2 / 2 - self._mixing * self._noise**2 / 2 - jnp.log(jnp.diag(root))
        return log_likelihood + jnp.sum(by_element), root, whitened

    def _draw_dense(self, gram: Tensor, pull: Array) -> None:
        """Draw the dense block's noise from its normal conditional, and note the least pivot, which shows rounding."""
        hyper = self._hyper(self._theta)
        dense = self._design.dense
        _, root, whitened = self._dense_normal(gram, pull, hyper)
        diagonal = DenseLoadings(dense, hyper.pool).transposed(np.diag(dense.gram), power=2) / hyper.scale**2
        self._pivots.append(jnp.min(jnp.diag(root) ** 2 / (self._mixing + diagonal), initial=1.0))
        self._noise += _solved(root, whitened + self._normals.take(len(whitened)), transpose=True)

    def _mixed(self, old: Array) -> Array:
        """New prior precisions for the dense block's noise. Only those of Student-t elements change.

        A Student-t is a normal whose precision has a gamma distribution. One try of Marsaglia and Tsang's method draws
        that precision. If the try is rejected the old precision stays, which is valid because the rejection does not
        depend on the chain.
        """
        is_student = (self._plan.degrees > 0) & (self._plan.degrees < np.inf)
        if not is_student.any():
            return old
        degrees = np.where(is_student, self._plan.degrees, 1)
        shape = (degrees + 1) / 2 - 1 / 3
        normals = self._normals.take(len(old))
        cube = (1 + normals / np.sqrt(9 * shape)) ** 3
        is_accepted = jnp.log(self._uniforms.take(len(old))) < normals**2 / 2 + shape * (1 - cube + jnp.log(cube))
        return jnp.where(is_student & is_accepted, 2 * shape * cube / (degrees + self._noise**2), old)


class _Dispenser:
    """Hands out the elements of a vector, each once."""

    def __init__(self, numbers: Array) -> None:
        self._numbers = numbers

    def take(self, count: int) -> Array:
        first = self._numbers[:count]
        self._numbers = self._numbers[count:]
        return first


def _solved(root: Array, vector: Array, transpose: bool = False) -> Array:
    """The inverse of a lower triangular matrix, or of its transpose, times a vector."""
    return lax.linalg.triangular_solve(root, vector[:, None], left_side=True, lower=True, transpose_a=transpose)[:, 0]
