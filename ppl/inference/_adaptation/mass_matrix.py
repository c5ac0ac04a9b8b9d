"""Fit the mass matrix to warm-up draws and their gradients, on the host, in float64.

The fit minimises the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter 2026,
arXiv:2603.18845). It is exact for a normal posterior however little of it the draws have covered.
Arrays of draws are indexed by chain, draw and coordinate; each chain is centred on its own mean.
"""

from typing import NamedTuple

import numpy as np

from ppl.inference._adaptation.ridges import HUBS
from ppl.inference._kernels.hamiltonian import CorrelationRoot

MAX_RANK = 32
_MAX_AUTO_DENSE = 256
_DISAGREEMENT = np.log(3)  # a chain this far from the median is not pooled with the others
_FEW_CHAINS, _ENOUGH_DRAWS = 8, 20
_MAX_CHANGE = 1e4  # of a scale in one refit
_RIDGE = 1e-10
_LONG = 1.3  # what ridges must seem to gain, beyond their cost
_MARGIN = 1.15  # how much better than the diagonal a richer metric must look
_STEP_OVERHEAD, _STEP_PER_COORDINATE = 2000, 60  # the operations of a step, besides gradient and metric


class Correlation(NamedTuple):
    """W² = I + Uᵀ diag(variances − 1) U, for orthonormal rows U: what a diagonal scale leaves unwhitened."""

    directions: np.ndarray
    variances: np.ndarray

    @classmethod
    def none(cls, dim: int) -> "Correlation":
        return cls(np.zeros((0, dim)), np.zeros(0))

    def apply(self, v: np.ndarray, power: float = 1) -> np.ndarray:
        """W to a power, times vectors on the last axis."""
        if not len(self.variances):
            return v
        return v + (v @ self.directions.T * (self.variances ** (power / 2) - 1)) @ self.directions

    def strongest(self) -> "Correlation":
        strength = np.abs(np.log(self.variances))
        kept = np.argsort(-strength)[: min(MAX_RANK, np.sum(strength > np.log(2)))]
        return Correlation(self.directions[kept], self.variances[kept])

    @property
    def kind(self) -> str:
        rank, dim = self.directions.shape
        return "diag" if rank == 0 else "dense" if rank == dim else "low_rank"

    def operations(self) -> int:
        rank, dim = self.directions.shape
        return 0 if rank == 0 or dim <= MAX_RANK else 2 * dim * (dim if rank > MAX_RANK else 2 * MAX_RANK)


def initial_scale(gradient: np.ndarray) -> np.ndarray:
    """A guess from one gradient. A small one says little, so the guess is at most 1."""
    return np.clip(np.abs(gradient), 1, 1e30) ** -0.5


def agreement(logs: np.ndarray) -> np.ndarray:
    """Which chains' estimates, on the first axis, are near their median. NaN is no estimate."""
    count = np.sum(~np.isnan(logs), axis=0, keepdims=True)
    middle = np.take_along_axis(np.sort(logs, axis=0), np.concatenate([(count - 1) // 2, count // 2]), axis=0)
    return np.abs(logs - middle.mean(0)) < _DISAGREEMENT


def fit_scale(x: np.ndarray, g: np.ndarray, old: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each chain's scales (Var x / Var g)^¼ from centred draws, and which chains are typical.

    Chains that agree share one estimate. One that sits elsewhere keeps its own; one that is stuck has none,
    and takes the others'.
    """
    spread, curvature = np.einsum("cnd,cnd->cd", x, x), np.einsum("cnd,cnd->cd", g, g)
    # Where the gradient is constant, as on a flat stretch, only the draws' own spread is left to go by.
    curvature = np.where(curvature * spread > 1e-24, curvature, x.shape[1] ** 2 / spread)
    own = np.log(spread / curvature) / 4
    own[~np.isfinite(own)] = np.nan
    agrees = agreement(own)
    pooled = np.log(np.sum(spread, 0, where=agrees) / np.sum(curvature, 0, where=agrees)) / 4
    # Among many chains with a few draws each, some disagree by chance alone.
    is_credible = len(x) <= _FEW_CHAINS or x.shape[1] >= _ENOUGH_DRAWS
    scale = np.exp(np.where(agrees | np.isnan(own) | (not is_credible), pooled, own))
    scale = np.clip(np.where(np.isfinite(scale), scale, old / 3), old / _MAX_CHANGE, old * _MAX_CHANGE)
    typical = agrees.mean(1) > 0.9
    return scale, typical if typical.any() else ~np.isnan(own).any(1)


def _leading_directions(x: np.ndarray) -> np.ndarray:
    """Rows that span the first principal components, from the smaller of the two Gram matrices."""
    if x.shape[1] <= len(x):
        return np.linalg.eigh(x.T @ x)[1][:, -MAX_RANK:].T
    return np.linalg.eigh(x @ x.T)[1][:, -min(MAX_RANK, max(1, len(x) // 3)) :].T @ x


def fit_correlation(x: np.ndarray, g: np.ndarray, basis: np.ndarray | None) -> Correlation:
    """Solve S Cov(g) S = Cov(x) for S = W², in all directions or in the span of these rows."""
    basis = None if basis is None else np.linalg.qr(basis.T)[0]
    x, g = (x, g) if basis is None else (x @ basis, g @ basis)
    ridge = np.sqrt(_RIDGE * len(x)) * np.eye(x.shape[1])
    # With square roots XᵀX = AᵀA and GᵀG = BᵀB, and B Aᵀ = U Σ Vᵀ, it is S = Aᵀ V Σ⁻¹ Vᵀ A.
    a, b = (np.linalg.qr(np.concatenate([part, ridge]), mode="r") for part in (x, g))
    _, singular, right = np.linalg.svd(b @ a.T)
    _, roots, directions = np.linalg.svd((right @ a) / np.sqrt(singular)[:, None])
    return Correlation(directions if basis is None else directions @ basis.T, np.clip(roots**2, 1e-12, 1e12))


def _steps_per_draw(correlation: Correlation, x: np.ndarray, g: np.ndarray) -> float:
    """Up to a constant: the widest spread over the step size, σ_max (Σ σ⁻⁴)^¼ (Langmore et al. 2019)."""
    x, g = correlation.apply(x, -1), correlation.apply(g)
    gram_x, gram_g = (v.T @ v if v.shape[1] < len(v) else v @ v.T for v in (x, g))
    # Leaving out each draw's product with itself removes the noise that would swamp this in high dimensions.
    stiffness = np.sum(gram_g**2) - np.sum(np.sum(g**2, 1) ** 2)
    # Where ridges turn, a metric that fits them on average holds the chain where they lie that way. The size of the
    # gradient then varies more than a normal's would. It takes many stiff directions to hold a chain.
    unevenness = np.sqrt(np.var(np.sum(g**2, 1)) * len(g) * (len(g) - 1) / (2 * stiffness))
    held = max(1, unevenness) if g.shape[1] > MAX_RANK else 1
    return np.sqrt(np.linalg.eigvalsh(gram_x)[-1]) * stiffness**0.25 * held


def _flat(draws: np.ndarray) -> np.ndarray:
    return (draws - draws.mean(1, keepdims=True)).reshape(-1, draws.shape[-1])


def fitted_correlation(x: np.ndarray, g: np.ndarray, max_dense: float = _MAX_AUTO_DENSE) -> Correlation:
    """A correlation in all directions, if there are draws enough for that; else in the widest and the stiffest."""
    chains, draws, dim = x.shape
    x, g, in_full = _flat(x), _flat(g), dim <= max_dense and chains * (draws - 1) > 1.5 * dim
    return fit_correlation(x, g, None if in_full else np.concatenate([_leading_directions(x), _leading_directions(g)]))


def _step_cost(correlation: Correlation, gradient_cost: float) -> float:
    dim = correlation.directions.shape[1]
    return gradient_cost + _STEP_OVERHEAD + _STEP_PER_COORDINATE * dim + correlation.operations()


def with_ridges(
    correlation: Correlation, ridges: np.ndarray, x: np.ndarray, g: np.ndarray, gradient_cost: float
) -> Correlation:
    """Refitted in its own directions and these, if some direction is then long enough to repay the cost."""
    refitted = fit_correlation(_flat(x), _flat(g), np.concatenate([ridges, correlation.directions]))
    # If every hub gave a long direction, there are others as long as the last that were not looked for.
    longest, kept = np.sort(refitted.variances)[::-1], refitted.strongest()
    gain = np.sqrt(longest[0] / longest[HUBS - 1 :].max(initial=1))
    pays = gain > _LONG * _step_cost(kept, gradient_cost) / _step_cost(correlation, gradient_cost)
    return kept if len(correlation.variances) or pays else correlation


def _shared_where_it_fits(
    scale: np.ndarray, typical: np.ndarray, correlation: Correlation, x: np.ndarray, g: np.ndarray
) -> np.ndarray:
    """A chain that lags along a ridge finds other scales, though its curvature is the same.

    With those the shared correlation would not suit it, and it would go on lagging.
    """
    if not len(correlation.variances) or not np.ptp(scale, axis=0).any():
        return scale
    shared = np.median(scale[typical], 0)
    x, g = correlation.apply(x / shared, -1), correlation.apply(g * shared)
    fits = (np.abs(np.log(np.sum(x**2, 1) / np.sum(g**2, 1))) / 4 < _DISAGREEMENT).all(1)
    return np.where(fits[:, None], shared, scale)


class MassMatrix:
    """A kind of mass matrix: how it is estimated, and how the compiled program holds it. This one is diagonal."""

    adapts, takes_ridges = True, False

    def fit(
        self, positions: np.ndarray, gradients: np.ndarray, scale: np.ndarray, gradient_cost: float
    ) -> tuple[np.ndarray, Correlation]:
        """New scales for each chain, and the correlation that they share. `gradient_cost` counts operations."""
        dim = positions.shape[-1]
        with np.errstate(all="ignore"):
            # Subtracting the first draw makes what never changed exactly zero, which the mean alone would not.
            x, g = (part - part[:, :1] for part in (positions, gradients))
            x, g = centred = [part - part.mean(1, keepdims=True) for part in (x, g)]
            scale, typical = fit_scale(x, g, scale)
            x, g = (x / scale[:, None])[typical], (g * scale[:, None])[typical]
            # A chain that is still travelling covers far more ground, but gets no more say.
            size = (np.mean(x**2, (1, 2), keepdims=True) * np.mean(g**2, (1, 2), keepdims=True)) ** 0.25
            x, g = x / size, g / size
            if dim == 1 or not typical.any() or not (np.isfinite(x).all() and np.isfinite(g).all()):
                return scale, Correlation.none(dim)
            correlation = self.correlation(x, g, gradient_cost)
            return _shared_where_it_fits(scale, typical, correlation, *centred), correlation

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        """C, from the typical chains' centred draws and gradients, in the units of the scales."""
        return Correlation.none(x.shape[-1])

    def root(self, correlation: Correlation) -> CorrelationRoot:
        """The root of C, in arrays whose shapes depend on the dimension alone, so that no refit compiles again."""
        return CorrelationRoot()


class Unit(MassMatrix):
    adapts = False


class Dense(MassMatrix):
    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        return fitted_correlation(x, g, max_dense=np.inf)

    def root(self, correlation: Correlation) -> CorrelationRoot:
        return CorrelationRoot(matrix=correlation.apply(np.eye(correlation.directions.shape[1])))


class LowRank(Dense):
    takes_ridges = True

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        return fitted_correlation(x, g).strongest()

    def root(self, correlation: Correlation) -> CorrelationRoot:
        rank, dim = correlation.directions.shape
        if dim <= MAX_RANK:
            return super().root(correlation)
        directions, gains = np.zeros((MAX_RANK, dim)), np.zeros(MAX_RANK)
        directions[:rank], gains[:rank] = correlation.directions, np.sqrt(correlation.variances) - 1
        return CorrelationRoot(np.int32(rank > 0), directions, gains)


class Automatic(LowRank):
    """Diagonal, low-rank or dense: fitted to earlier draws, and judged on later ones by the cost of a draw."""

    def correlation(self, x: np.ndarray, g: np.ndarray, gradient_cost: float) -> Correlation:
        chains, draws, dim = x.shape
        cut = 2 * draws // 3
        if draws - cut < 2 or chains * (draws - cut) < 8:
            return Correlation.none(dim)
        trial, held_x, held_g = fitted_correlation(x[:, :cut], g[:, :cut]), _flat(x[:, cut:]), _flat(g[:, cut:])
        candidates = [Correlation.none(dim), trial.strongest()] + [trial] * (
            len(trial.variances) == dim <= _MAX_AUTO_DENSE
        )
        costs = np.array([_steps_per_draw(c, held_x, held_g) * _step_cost(c, gradient_cost) for c in candidates])
        costs[0] /= _MARGIN
        best = np.argmin(np.nan_to_num(costs, nan=np.inf))
        return (
            candidates[0]
            if best == 0
            else fitted_correlation(x, g).strongest()
            if best == 1
            else fitted_correlation(x, g)
        )

    def root(self, correlation: Correlation) -> CorrelationRoot:
        rank, dim = correlation.directions.shape
        if not MAX_RANK < dim <= _MAX_AUTO_DENSE:
            return super().root(correlation)
        if rank > MAX_RANK:
            return super().root(Correlation.none(dim))._replace(form=np.int32(2), matrix=correlation.apply(np.eye(dim)))
        return super().root(correlation)._replace(matrix=np.zeros((dim, dim)))


MASS_MATRICES = {"auto": Automatic(), "unit": Unit(), "diag": MassMatrix(), "low_rank": LowRank(), "dense": Dense()}
