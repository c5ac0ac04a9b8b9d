"""R-hat and effective sample sizes, element by element. ArviZ computes them; this chooses where to look."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl._fit.fit import SAMPLE
from ppl._fit.record import FitRecord
from ppl._utils.arviz import is_version_1
from ppl._utils.errors import element
from ppl._utils.warnings import filters_lock

if TYPE_CHECKING:
    from xarray import Dataset

MAX_RHAT = 1.01
MIN_DRAWS = 4  # ArviZ needs this many in a chain
_FALSE_ALARMS = 0.001  # how often nested R-hat may flag a converged run
_TAIL = 0.05  # of tail ESS (Vehtari et al. 2021)
_BATCHES, _QUANTILE_DRAWS = 40, 400  # of the screen
_CLEARED = 0.5  # the share of each limit within which the screen clears an element
_AFTER_FAILURE = 12
# Each series of the screen, as weights on the flags for being below each quantile.
_SERIES = np.array([[1, 0.75, 0.65, 0.75, 1], [1.3, 1.3, 0, -1.3, -1.3], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]])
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
        self._measures: dict[Element, Measures | None] = {}
        self.count = sum(table.shape[-1] for table in self.tables.values())

    def __iter__(self) -> Iterator[Element]:
        return (Element(name, column) for name, table in self.tables.items() for column in range(table.shape[-1]))

    @cached_property
    def _parameters(self) -> list[str]:
        return FitRecord.read(self.posterior).parameters

    def is_parameter(self, which: Element) -> bool:
        """Whether an element is a parameter's, as far as the fit says."""
        return not self._parameters or which.variable in self._parameters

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

    def screened(self, min_ess: float) -> tuple[list[Element], bool]:
        """The elements that ArviZ must see, the worst first; and whether the list was cut, once one had failed."""
        if self.draws < 2 * MIN_DRAWS:
            return list(self)[:_AFTER_FAILURE], self.count > _AFTER_FAILURE
        scores = self.scores(lambda x: _screen(x, self.groups, min_ess))
        suspects = self.pick(np.argsort(-scores)[: (scores > _CLEARED).sum()])
        if self.groups is not None and not suspects:  # one shows whether nested R-hat can be had
            suspects = self.pick(np.argsort(-scores)[:1])
        failure = next(
            (place for place, which in enumerate(suspects) if not self.passes(which, min_ess)), len(suspects)
        )
        return suspects[: failure + _AFTER_FAILURE], failure + _AFTER_FAILURE < len(suspects)

    def passes(self, which: Element, min_ess: float) -> bool:
        found = self.measure(which)
        return found is None or (min(found.ess_bulk, found.ess_tail) >= min_ess and not found.rhat > found.rhat_limit)

    def measure(self, which: Element) -> Measures | None:
        """None for an element that is constant, as the diagonal of a correlation matrix is, or not finite."""
        if which not in self._measures:
            self._measures[which] = self._measured(which)
        return self._measures[which]

    def _measured(self, which: Element) -> Measures | None:
        import arviz

        x = self.values(which)
        if not np.isfinite(x).all() or np.ptp(x) <= 1e-14 * np.abs(x).max():
            return None
        with np.errstate(all="ignore"), filters_lock:
            bulk = tail = np.nan
            if self.draws >= MIN_DRAWS:
                bulk, tail = float(arviz.ess(x)), float(arviz.ess(x, method="tail", prob=(_TAIL, 1 - _TAIL)))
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
        if not is_version_1() or len(sizes) < 2:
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


def _screen(x: np.ndarray, groups: np.ndarray | None, min_ess: float) -> np.ndarray:
    """For each element, a quick estimate of how near R-hat or a sample size comes to its limit, which is 1.

    They are made of four series: normal scores, those of the distance from the median, and flags for each tail. Here
    the first two are coarsened to a few quantiles, so that no sort is needed, and all are averaged by batch.
    """
    chains, draws, count = x.shape
    parts = 1 if groups is not None else 4 if chains == 1 else 2  # that R-hat splits a chain into
    batches = min(-(-_BATCHES // (chains * parts)), draws // parts)
    sample = np.sort(x.reshape(-1, count)[:: max(1, chains * draws // _QUANTILE_DRAWS) | 1], 0)
    edges = sample[(len(sample) * np.array([_TAIL, 0.25, 0.5, 0.75, 1 - _TAIL])).astype(int)]
    x = x[:, : draws - draws % (parts * batches)].reshape(chains * parts * batches, -1, count)
    flags = (x < edges[0], x < edges[1], x <= edges[2], x <= edges[3], x <= edges[4])
    below = np.stack([each.sum(1, dtype=np.int32) for each in flags]) / x.shape[1]
    shares = below.mean(1)
    variances = np.minimum(shares[:, None], shares) - shares[:, None] * shares
    series = np.einsum("sq,qbe->sbe", _SERIES, below)
    series /= np.sqrt(np.einsum("sq,qre,sr->se", _SERIES, variances, _SERIES))[:, None]
    by_part = series.reshape(len(series), -1, batches, count).mean(2)
    by_ess = np.maximum(series.var(1, ddof=1) / series.shape[1], by_part.var(1, ddof=1) / by_part.shape[1]) * min_ess
    if groups is not None:
        by_part = np.stack([by_part[:, groups == group].mean(1) for group in np.unique(groups)], 1)
    by_rhat = by_part[:2].var(1, ddof=1) / (MAX_RHAT**2 - 1)
    return np.nan_to_num(np.concatenate([by_ess, by_rhat]), nan=0, posinf=0).max(0)


def has_converged(posterior: "Dataset", min_ess: float) -> bool:
    """Whether every element has both sample sizes at `min_ess` and R-hat within its limit."""
    elements = Elements(posterior)
    likeliest = elements.screened(min_ess)[0]
    return elements.draws >= 2 * MIN_DRAWS and all(elements.passes(each, min_ess) for each in [*likeliest, *elements])
