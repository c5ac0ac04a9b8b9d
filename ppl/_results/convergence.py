"""R-hat and effective sample sizes, element by element. ArviZ computes them; this chooses where to look."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl._errors import element
from ppl._results.fit import SAMPLE
from ppl._results.provenance import Provenance

if TYPE_CHECKING:
    from xarray import Dataset

MAX_RHAT = 1.01
MIN_DRAWS = 4  # ArviZ needs this many in a chain
_FALSE_ALARMS = 0.001  # how often nested R-hat may flag a converged run
_BATCHES, _MARGIN = 5, 2.5  # in a half-chain; how many times within each limit a quick estimate must be
_CHUNK = 2**22  # numbers


class Element(NamedTuple):
    variable: str
    column: int


class Measures(NamedTuple):
    rhat: float  # NaN if it could not be checked
    rhat_limit: float
    ess_bulk: float
    ess_tail: float


@dataclass
class Elements:
    """The scalars of a posterior. `groups` says which chains started together, if there are many."""

    posterior: "Dataset"

    def __post_init__(self) -> None:
        self.chains, self.draws = (self.posterior.sizes[dim] for dim in SAMPLE)
        groups = self.posterior.coords.get("superchain")
        self.groups = None if groups is None else np.unique(groups.values, return_inverse=True)[1]
        self._variables = {
            str(name): variable.transpose(*SAMPLE, ...)
            for name, variable in self.posterior.data_vars.items()
            if set(SAMPLE) <= set(variable.dims) and variable.dtype.kind in "biuf" and variable.size
        }
        self.tables = {name: v.values.reshape(self.chains, self.draws, -1) for name, v in self._variables.items()}
        self.count = sum(table.shape[-1] for table in self.tables.values())

    def __iter__(self) -> Iterator[Element]:
        return (Element(name, column) for name, table in self.tables.items() for column in range(table.shape[-1]))

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance.read(self.posterior)

    def is_parameter(self, which: Element) -> bool:
        """As far as the fit says."""
        return not self._provenance.carried or which.variable in self._provenance.carried

    def label(self, which: Element) -> str:
        variable = self._variables[which.variable]
        index = np.unravel_index(which.column, variable.shape[2:])
        return element(
            which.variable, [variable[dim].values[i] for dim, i in zip(variable.dims[2:], index, strict=True)]
        )

    def values(self, which: Element) -> np.ndarray:
        return self.tables[which.variable][..., which.column].astype(float)

    def scores(self, score: Any) -> np.ndarray:
        """`score(draws)` for every element, in order, where draws are indexed by chain, draw and element."""
        width = max(1, _CHUNK // (self.chains * self.draws))
        chunks = (t[..., start : start + width] for t in self.tables.values() for start in range(0, t.shape[-1], width))
        with np.errstate(all="ignore"):
            return np.concatenate(
                [score(chunk.astype(float, copy=False)) for chunk in chunks] or [np.zeros(0)], axis=-1
            )

    def pick(self, positions: Any) -> list[Element]:
        every = list(self)
        return [every[position] for position in positions]

    def suspects(self, limit: int) -> list[Element]:
        """The elements that look worst by quick stand-ins for R-hat and the two sample sizes."""
        if self.count <= limit:
            return list(self)
        rankings = np.argsort(-np.nan_to_num(self.scores(_warning_signs), nan=-np.inf), axis=1)
        return self.pick(list(dict.fromkeys(rankings[:, :limit].T.ravel()))[:limit])

    def plainly_mixes(self, which: Element, min_ess: float) -> bool:
        """Whether an element is so far within every limit that ArviZ, which takes ten times as long, need not see it.

        R-hat and the sample sizes are made of these four series, whose means are compared by half-chain and by batch.
        """
        if self.groups is not None or self.draws % (2 * _BATCHES) or self.draws < 100 * _BATCHES or self.chains < 4:
            return False
        x = self.values(which).ravel()
        order, scores, run = np.argsort(x), _normal_scores(len(x)), len(x) // 100
        if not (x[order[run:]] > x[order[:-run]]).all():  # ties, or NaN
            return False
        series, edge = np.empty((4, len(x))), _tail()
        series[0, order] = series[1, np.argsort(np.abs(x - x[order[len(x) // 2]]))] = scores
        series[2:] = (series[0] * [[1], [-1]] < scores[int(edge * len(x))]) / np.sqrt(edge * (1 - edge))
        batches = series.reshape(4, 2 * self.chains, _BATCHES, -1).mean(-1)
        by_half, by_batch = batches.mean(-1).var(-1, ddof=1), batches.var((1, 2), ddof=1) / _BATCHES
        is_large = 2 * self.chains / np.maximum(by_half, by_batch).max() > _MARGIN * min_ess
        return bool(is_large and by_half[:2].max() < 2 * (MAX_RHAT - 1) / _MARGIN)

    def measure(self, which: Element) -> Measures | None:
        """None for an element that is constant, as the diagonal of a correlation matrix is, or not finite."""
        import arviz

        x = self.values(which)
        if not np.isfinite(x).all() or np.ptp(x) <= 1e-14 * np.abs(x).max():
            return None
        with np.errstate(all="ignore"):
            bulk = tail = np.nan
            if self.draws >= MIN_DRAWS:
                bulk, tail = float(arviz.ess(x)), float(arviz.ess(x, method="tail", prob=(_tail(), 1 - _tail())))
            if self.groups is not None:
                return Measures(*self._nested_rhat(x, bulk), bulk, tail)
            # One chain can only be compared with itself.
            halves = x if self.chains > 1 else x[0, self.draws % 2 :].reshape(2, -1)
            return Measures(float(arviz.rhat(halves)) if halves.shape[1] >= MIN_DRAWS else np.nan, MAX_RHAT, bulk, tail)

    def _nested_rhat(self, x: np.ndarray, ess: float) -> tuple[float, float]:
        """Nested R-hat (Margossian et al. 2024), and its limit: 1.01, plus what chance adds for short chains."""
        import arviz
        from scipy.special import chdtri

        assert self.groups is not None
        sizes = np.bincount(self.groups)
        if not hasattr(arviz, "rhat_nested") or len(sizes) < 2:
            return np.nan, MAX_RHAT
        equal = np.concatenate([np.flatnonzero(self.groups == group)[: sizes.min()] for group in range(len(sizes))])
        ids = list(self.groups[equal])
        # ArviZ wants a few draws in a chain. Repeating a single one changes nothing in the unsplit form.
        short = self.draws < MIN_DRAWS
        value = arviz.rhat_nested(
            np.repeat(x[equal], MIN_DRAWS if short else 1, axis=1),
            superchain_ids=ids,
            method="identity" if short else "rank",
        )
        chance = chdtri(len(sizes) - 1, _FALSE_ALARMS / self.count) / (len(sizes) - 1)
        return float(value), float(np.sqrt(MAX_RHAT**2 + chance / (sizes.min() * np.fmax(1, ess / self.chains))))


def _tail() -> float:
    """That of `az.summary`: ArviZ 1 takes it from its interval setting, and 0.23 at 5%."""
    import arviz

    return 1 - arviz.rcParams["stats.ci_prob"] if hasattr(arviz, "rhat_nested") else 0.05


@lru_cache(1)
def _normal_scores(count: int) -> np.ndarray:
    from scipy.special import ndtri

    return ndtri((np.arange(count) + 0.5) / count)


def _warning_signs(x: np.ndarray) -> np.ndarray:
    """How much half-chains differ in level and in spread, and how slowly the level and the spread move."""
    half = max(1, x.shape[1] // 2)
    x = (x - x.mean((0, 1))) / x.std((0, 1))
    spread = np.abs(x)
    spread = (spread - spread.mean((0, 1))) / spread.std((0, 1))
    signs = []
    for series in (x, spread):
        signs.append(series[:, : 2 * half].reshape(-1, half, x.shape[-1]).mean(1).var(0))
        signs.append(np.einsum("cde,cde->e", series[:, 1:], series[:, :-1]))
    return np.stack(signs)


def has_converged(posterior: "Dataset", min_ess: float) -> bool:
    """Whether every element has both sample sizes at `min_ess` and R-hat within its limit."""
    elements = Elements(posterior)

    def passes(which: Element) -> bool:
        found = elements.measure(which)
        return found is None or (min(found.ess_bulk, found.ess_tail) >= min_ess and not found.rhat > found.rhat_limit)

    return elements.draws >= 2 * MIN_DRAWS and all(map(passes, elements.suspects(8))) and all(map(passes, elements))
