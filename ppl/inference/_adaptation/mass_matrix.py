"""Fit the mass matrix to warm-up draws and their gradients, on the host, in float64.

The fit minimises the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter 2026,
arXiv:2603.18845). It is exact for a normal posterior however little of it the draws have covered.
Throughout, x is the draws and g their gradients, by chain, draw and coordinate, or as rows once they are pooled.
Each chain is centred on its own mean. The metric is a scale for each coordinate and chain, and a `Correlation` that the
chains share. A typical chain is one whose scales agree with the others'.

To *whiten* a vector is to put it in the units of the metric. A *stiff* direction is one of high curvature. *Ridges* are
the long, thin directions that `ridges.py` finds, starting from a few stiff coordinates that it calls *hubs*.
"""

from typing import NamedTuple

import numpy as np

from ppl.inference._adaptation.ridges import HUBS
from ppl.inference._kernels.hamiltonian import CorrelationRoot

MAX_RANK = 32  # of a low-rank correlation; every step pays for all of them, since the program's shapes are fixed
_MAX_AUTO_DENSE = 256  # dimensions; beyond this, default warm-up has too few draws in a window for a dense fit
# A chain whose scale is three times the median, or a third of it, is somewhere else and is not pooled with the others.
_DISAGREEMENT = np.log(3)
# Among more than `_FEW_CHAINS` chains with under `_ENOUGH_DRAWS` draws each, some disagree by chance, so all pool.
_FEW_CHAINS = 8
_ENOUGH_DRAWS = 20
_MAX_CHANGE = 1e4  # of a scale in one refit, so that the next can undo a wild one
_JITTER = 1e-10  # added to each covariance, so that a direction which no draw has seen keeps a variance of 1
# A richer metric must be estimated to beat the diagonal by this factor, since the estimate is noisy. Ridges are judged
# on the draws that they were fitted to, so their margin is larger.
_MARGIN = 1.15
_RIDGE_MARGIN = 1.3
# A rough count of the operations of a step, besides its gradient and its metric.
_STEP_OVERHEAD = 2000
_STEP_PER_COORDINATE = 60


class Correlation(NamedTuple):
    """What a diagonal scale leaves unwhitened: the covariance W² = I + Uᵀ diag(variances − 1) U."""

    directions: np.ndarray  # U, whose rows are orthonormal
    variances: np.ndarray

    @classmethod
    def none(cls, dim: int) -> "Correlation":
        """The identity."""
        return cls(np.zeros((0, dim)), np.zeros(0))

    @property
    def rank(self) -> int:
        return len(self.variances)

    @property
    def dim(self) -> int:
        return self.directions.shape[1]

    @property
    def kind(self) -> str:
        """The name of the metric that it makes."""
        if not self.rank:
            return "diag"
        return "dense" if self.rank == self.dim else "low_rank"

    def apply(self, v: np.ndarray, power: float = 1) -> np.ndarray:
        """W to a power, times vectors on the last axis."""
        if not self.rank:
            return v
        gains = self.variances ** (power / 2) - 1
        return v + (v @ self.directions.T * gains) @ self.directions

    def strongest(self) -> "Correlation":
        """The low-rank part: up to `MAX_RANK` directions, those whose variances are furthest from 1.

        As in nutpie, a direction is kept only if its variance is above 2 or below ½.
        """
        strength = np.abs(np.log(self.variances))
        count = min(MAX_RANK, np.sum(strength > np.log(2)))
        kept = np.argsort(-strength)[:count]
        return Correlation(self.directions[kept], self.variances[kept])

    def step_cost(self, gradient_cost: float) -> float:
        """The operations of a step under this correlation. A small one is lost in the step's overhead."""
        cost = gradient_cost + _STEP_OVERHEAD + _STEP_PER_COORDINATE * self.dim
        if not self.rank or self.dim <= MAX_RANK:
            return cost
        rows = self.dim if self.rank > MAX_RANK else 2 * MAX_RANK  # of a matrix, or of U and its transpose
        return cost + 2 * self.dim * rows


def agreement(logs: np.ndarray) -> np.ndarray:
    """Flags for the estimates within a factor of 3 of the chains' median. `logs` has their logs, by chain first.

    A NaN stands for a chain with no estimate, and is never flagged.
    """
    # This is `nanmedian`, which is slow along a short axis and warns where there is no estimate.
    count = np.sum(~np.isnan(logs), axis=0, keepdims=True)
    middle = np.concatenate([(count - 1) // 2, count // 2])
    median = np.take_along_axis(np.sort(logs, axis=0), middle, axis=0).mean(0)
    return np.abs(logs - median) < _DISAGREEMENT


def _fitted_scale(x: np.ndarray, g: np.ndarray, old: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each chain's scales (Var x / Var g)^¼ from centred draws, and which chains are typical.

    In each coordinate, the chains that agree share one estimate. A chain that sits elsewhere keeps its own. A stuck
    chain has no estimate, and takes the shared one. No scale changes from `old` by more than `_MAX_CHANGE` times.
    """
    chains, draws, _ = x.shape
    spread = np.einsum("cnd,cnd->cd", x, x)  # sums of squares, by chain and coordinate
    curvature = np.einsum("cnd,cnd->cd", g, g)
    # Where the gradient is constant but for rounding, as on a flat stretch, only the draws' spread is left to go by.
    curvature = np.where(curvature * spread > 1e-24, curvature, draws**2 / spread)
    own = np.log(spread / curvature) / 4  # each chain's own log scales
    own[~np.isfinite(own)] = np.nan
    agrees = agreement(own)
    pooled = np.log(np.sum(spread, 0, where=agrees) / np.sum(curvature, 0, where=agrees)) / 4
    is_noisy = chains > _FEW_CHAINS and draws < _ENOUGH_DRAWS
    scale = np.exp(np.where(agrees | np.isnan(own) | is_noisy, pooled, own))
    scale = np.where(np.isfinite(scale), scale, old / 3)  # if no chain moved, the old scale was too wide
    is_typical = agrees.mean(1) > 0.9  # among many coordinates, a few differ by chance
    if not is_typical.any():
        is_typical = ~np.isnan(own).any(1)
    return np.clip(scale, old / _MAX_CHANGE, old * _MAX_CHANGE), is_typical


def _from_first(draws: np.ndarray) -> np.ndarray:
    """Each chain's draws less its first. That makes what never changed exactly zero, which the mean would not."""
    first = draws[:, :1]
    return draws - first


def _centred(draws: np.ndarray) -> np.ndarray:
    """Each chain's draws less their mean."""
    return draws - draws.mean(1, keepdims=True)


def _pooled(draws: np.ndarray) -> np.ndarray:
    """The centred draws of every chain, as rows."""
    return _centred(draws).reshape(-1, draws.shape[-1])


def fitted_correlation(x: np.ndarray, g: np.ndarray, max_dense: float = _MAX_AUTO_DENSE) -> Correlation:
    """A correlation in all directions, if there are draws enough for that; else in the widest and the stiffest."""
    chains, draws, dim = x.shape
    x = _pooled(x)
    g = _pooled(g)
    if dim <= max_dense and chains * (draws - 1) > 1.5 * dim:  # with barely dim draws, a covariance is all but singular
        return _least_divergence(x, g)
    return _within_span(x, g, np.concatenate([_leading_directions(x), _leading_directions(g)]))


def _leading_directions(rows: np.ndarray) -> np.ndarray:
    """Vectors that span the first principal components of some rows, from the smaller of their two Gram matrices."""
    if rows.shape[1] <= len(rows):
        return np.linalg.eigh(rows.T @ rows).eigenvectors[:, -MAX_RANK:].T
    count = np.clip(len(rows) // 3, 1, MAX_RANK)  # so that those of x and g together have 1.5 rows each
    return np.linalg.eigh(rows @ rows.T).eigenvectors[:, -count:].T @ rows


def _least_divergence(x: np.ndarray, g: np.ndarray) -> Correlation:
    """The correlation of least Fisher divergence at pooled rows, which solves S Cov(g) S = Cov(x) for S = W²."""
    jitter = np.sqrt(_JITTER * len(x)) * np.eye(x.shape[1])
    # With square roots XᵀX = AᵀA and GᵀG = BᵀB, and B Aᵀ = U Σ Vᵀ, it is S = Aᵀ V Σ⁻¹ Vᵀ A.
    a = np.linalg.qr(np.concatenate([x, jitter]), mode="r")
    b = np.linalg.qr(np.concatenate([g, jitter]), mode="r")
    _, singular, right = np.linalg.svd(b @ a.T)
    _, roots, directions = np.linalg.svd((right @ a) / np.sqrt(singular)[:, None])
    return Correlation(directions, np.clip(roots**2, 1e-12, 1e12))  # so that W can be inverted


def _within_span(x: np.ndarray, g: np.ndarray, span: np.ndarray) -> Correlation:
    """The correlation of least Fisher divergence that differs from the identity only in the span of these rows."""
    basis = np.linalg.qr(span.T).Q
    directions, variances = _least_divergence(x @ basis, g @ basis)
    return Correlation(directions @ basis.T, variances)


def _steps_per_draw(correlation: Correlation, x: np.ndarray, g: np.ndarray) -> float:
    """The steps that a draw takes under a correlation, up to a constant, as judged at pooled rows.

    That is the widest spread over the step size, σ_max (Σ σ⁻⁴)^¼ (Langmore et al. 2019).
    """
    x = correlation.apply(x, -1)
    g = correlation.apply(g)
    count, dim = g.shape
    widest = np.sqrt(np.linalg.eigvalsh(_gram(x))[-1])
    squared_norms = np.sum(g**2, 1)
    # Leaving out each draw's product with itself removes the noise that would swamp this in high dimensions.
    stiffness = np.sum(_gram(g) ** 2) - np.sum(squared_norms**2)
    steps = widest * stiffness**0.25
    # Where ridges turn, a metric that fits them on average holds the chain where they lie that way. The size of the
    # gradient then varies more than a normal's would. It takes many stiff directions to hold a chain.
    if dim > MAX_RANK:
        unevenness = np.sqrt(np.var(squared_norms) * count * (count - 1) / (2 * stiffness))
        steps *= max(1, unevenness)
    return steps


def _gram(rows: np.ndarray) -> np.ndarray:
    """The smaller of the two Gram matrices, which have the same eigenvalues but for zeros."""
    return rows.T @ rows if rows.shape[1] < len(rows) else rows @ rows.T


def with_ridges(
    correlation: Correlation, ridges: np.ndarray, x: np.ndarray, g: np.ndarray, gradient_cost: float
) -> Correlation:
    """The correlation, refitted in the span of its own directions and the rows of `ridges`.

    The identity is returned as it is unless the ridges pay: they must narrow the widest direction by more than they
    raise the cost of a step.
    """
    refitted = _within_span(_pooled(x), _pooled(g), np.concatenate([ridges, correlation.directions]))
    kept = refitted.strongest()
    # At most `HUBS` ridges were looked for. If that many are long, assume that others as long as the last remain.
    longest = np.sort(refitted.variances)[::-1]
    gain = np.sqrt(longest[0] / longest[HUBS - 1 :].max(initial=1))
    pays = gain > _RIDGE_MARGIN * kept.step_cost(gradient_cost) / correlation.step_cost(gradient_cost)
    return kept if correlation.rank or pays else correlation


def _shared_where_it_fits(
    scale: np.ndarray, is_typical: np.ndarray, correlation: Correlation, x: np.ndarray, g: np.ndarray
) -> np.ndarray:
    """The scales, with a chain's own replaced by the typical chains' median wherever that suits the chain.

    The median suits a chain if, with the correlation, it whitens that chain's draws. A chain that lags along a ridge
    estimates other scales, though its curvature is the same. With those scales the shared correlation would not suit
    it, and it would go on lagging.
    """
    if not correlation.rank or not np.ptp(scale, axis=0).any():
        return scale
    shared = np.median(scale[is_typical], 0)
    x = correlation.apply(x / shared, -1)
    g = correlation.apply(g * shared)
    log_misfit = np.log(np.sum(x**2, 1) / np.sum(g**2, 1)) / 4
    fits = (np.abs(log_misfit) < _DISAGREEMENT).all(1, keepdims=True)
    return np.where(fits, shared, scale)


class MassMatrix:
    """A kind of mass matrix: how it is estimated, and how the compiled program holds it. This one is diagonal."""

    adapts = True
    takes_ridges = False

    @np.errstate(all="ignore")
    def fit(
        self, positions: np.ndarray, gradients: np.ndarray, scale: np.ndarray, gradient_cost: float
    ) -> tuple[np.ndarray, Correlation]:
        """New scales for each chain, and the correlation that they share. `gradient_cost` counts operations."""
        dim = positions.shape[-1]
        positions = _centred(_from_first(positions))
        gradients = _centred(_from_first(gradients))
        scale, is_typical = _fitted_scale(positions, gradients, scale)
        by_draw = scale[:, None]
        x = (positions / by_draw)[is_typical]
        g = (gradients * by_draw)[is_typical]
        # Bring the chains to one size, or one that is still travelling would dominate the correlation.
        size = (np.mean(x**2, (1, 2), keepdims=True) * np.mean(g**2, (1, 2), keepdims=True)) ** 0.25
        x /= size
        g /= size
        if dim == 1 or not (is_typical.any() and np.isfinite(x).all() and np.isfinite(g).all()):
            return scale, Correlation.none(dim)
        correlation = self.correlation(x, g, gradient_cost)
        return _shared_where_it_fits(scale, is_typical, correlation, positions, gradients), correlation

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        """The correlation, from the typical chains' centred draws and gradients in the units of the scales."""
        return Correlation.none(x.shape[-1])

    def root(self, correlation: Correlation) -> CorrelationRoot:
        """The root W, in arrays whose shapes depend on the dimension alone, so that no refit compiles again."""
        return CorrelationRoot()


class Unit(MassMatrix):
    """The identity, which warm-up leaves as it is."""

    adapts = False


class Dense(MassMatrix):
    """Scales and a correlation in all directions, once there are draws enough."""

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        return fitted_correlation(x, g, max_dense=np.inf)

    def root(self, correlation: Correlation) -> CorrelationRoot:
        return CorrelationRoot(matrix=correlation.apply(np.eye(correlation.dim)))


class LowRank(Dense):
    """Scales and the strongest directions of the correlation. In few dimensions its root is held as a matrix."""

    takes_ridges = True

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        return fitted_correlation(x, g).strongest()

    def root(self, correlation: Correlation) -> CorrelationRoot:
        rank, dim = correlation.directions.shape
        if dim <= MAX_RANK:
            return super().root(correlation)
        directions = np.zeros((MAX_RANK, dim))
        directions[:rank] = correlation.directions
        gains = np.zeros(MAX_RANK)
        gains[:rank] = np.sqrt(correlation.variances) - 1
        return CorrelationRoot(np.int32(rank > 0), directions, gains)


class Automatic(LowRank):
    """Diagonal, low-rank or dense: each is fitted to earlier draws, and judged on later ones by the cost of a draw."""

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        chains, draws, dim = x.shape
        diagonal = Correlation.none(dim)
        cut = 2 * draws // 3
        if draws - cut < 2 or chains * (draws - cut) < 8:  # too few are held out to centre them, or to judge by
            return diagonal
        early_fit = fitted_correlation(x[:, :cut], g[:, :cut])
        held_out = _pooled(x[:, cut:]), _pooled(g[:, cut:])
        candidates = [diagonal, early_fit.strongest()]
        if early_fit.rank == dim <= _MAX_AUTO_DENSE:
            candidates.append(early_fit)
        costs = [_steps_per_draw(each, *held_out) * each.step_cost(gradient_cost) for each in candidates]
        costs[0] /= _MARGIN
        best = candidates[np.argmin(np.nan_to_num(costs, nan=np.inf))]
        if best is diagonal:
            return diagonal
        refitted = fitted_correlation(x, g)
        return refitted if best is early_fit else refitted.strongest()

    def root(self, correlation: Correlation) -> CorrelationRoot:
        """Where it may be either low-rank or dense, the root has room for both, and its `form` says which is used."""
        rank, dim = correlation.directions.shape
        if not MAX_RANK < dim <= _MAX_AUTO_DENSE:
            return super().root(correlation)
        if rank <= MAX_RANK:
            return super().root(correlation)._replace(matrix=np.zeros((dim, dim)))
        unused = super().root(Correlation.none(dim))
        return unused._replace(form=np.int32(2), matrix=correlation.apply(np.eye(dim)))


MASS_MATRICES = {"auto": Automatic(), "unit": Unit(), "diag": MassMatrix(), "low_rank": LowRank(), "dense": Dense()}
