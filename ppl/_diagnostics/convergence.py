"""R-hat and effective sample sizes (ESS), element by element. ArviZ computes them; this file chooses where to look.

An *element* is one scalar of a variable. ArviZ is slow for many elements. So a *screen* first estimates both measures
from the means of *batches* of consecutive draws, and *clears* the elements that are well within the limits. With many
chains, those that share a start make a *superchain*, and nested R-hat compares those.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl._fit.fit import SAMPLE
from ppl._fit.record import FitRecord
from ppl._utils.arviz import is_version_1
from ppl._utils.errors import element
from ppl._utils.warnings import filters_lock

if TYPE_CHECKING:
    from xarray import Dataset

MAX_RHAT = 1.01  # as Vehtari et al. (2021) advise
MIN_DRAWS = 4  # ArviZ needs this many in a chain
_TAIL = 0.05  # the share of the draws in each tail, for the tail ESS of Vehtari et al. (2021)
_FALSE_ALARMS = 0.001  # how often nested R-hat may flag a converged run: seldom enough that a warning is believed
_CONSTANT = 1e-14  # the range, relative to the values, that some dozens of roundings in float64 can make
_CHUNK = 2**22  # numbers that are scored at once, which is 32 MB

# The screen estimates each variance from this many batch means, to about a quarter; and quantiles from so many draws.
_BATCHES = 40
_QUANTILE_DRAWS = 400
_CLEARED = 0.5  # the share of each limit within which the screen clears an element, which leaves room for that error
_AFTER_FAILURE = 12  # elements that are measured once one has failed: enough to name the worst in a warning
_QUANTILES = np.array([_TAIL, 0.25, 0.5, 0.75, 1 - _TAIL])
# The series that the screen reads, as weights on the flags for being below each of those quantiles.
_SERIES = np.array(
    [
        [1, 0.75, 0.65, 0.75, 1],  # normal scores, for the bulk
        [1.3, 1.3, 0, -1.3, -1.3],  # those of the distance from the median, for folded R-hat
        [1, 0, 0, 0, 0],  # the lower tail
        [0, 0, 0, 0, 1],  # the upper tail
    ]
)


class Element(NamedTuple):
    """One scalar of a variable, by its place in the flattened variable."""

    variable: str
    column: int


class Measures(NamedTuple):
    """How well the chains of one element have mixed."""

    rhat: float  # NaN if it could not be checked
    rhat_limit: float
    ess_bulk: float
    ess_tail: float


class Elements:
    """The scalars of a posterior.

    Attributes:
        tables: the draws of each numeric variable, by chain, draw and element.
        superchains: by chain, which group it started with. It is None unless there are many chains.
    """

    def __init__(self, posterior: "Dataset") -> None:
        self.posterior = posterior
        self.chains = posterior.sizes["chain"]
        self.draws = posterior.sizes["draw"]
        self.superchains: np.ndarray | None = None
        if "superchain" in posterior.coords:
            self.superchains = np.unique(posterior["superchain"].values, return_inverse=True)[1]
        self._variables = {
            str(name): variable.transpose(*SAMPLE, ...)
            for name, variable in posterior.data_vars.items()
            if set(SAMPLE) <= set(variable.dims) and variable.dtype.kind in "biuf" and variable.size
        }
        self.tables = {
            name: variable.values.reshape(self.chains, self.draws, -1) for name, variable in self._variables.items()
        }
        self.count = sum(table.shape[-1] for table in self.tables.values())
        self._measures: dict[Element, Measures | None] = {}

    def __iter__(self) -> Iterator[Element]:
        for name, table in self.tables.items():
            for column in range(table.shape[-1]):
                yield Element(name, column)

    @cached_property
    def _parameters(self) -> list[str]:
        return FitRecord.read(self.posterior).parameters

    def is_parameter(self, which: Element) -> bool:
        """Whether an element is a parameter's, as far as the fit says."""
        return not self._parameters or which.variable in self._parameters

    def label(self, which: Element) -> str:
        """An element as a summary shows it, such as effect[north]."""
        variable = self._variables[which.variable]
        index = np.unravel_index(which.column, variable.shape[2:])
        labels = [variable[dim].values[place] for dim, place in zip(variable.dims[2:], index, strict=True)]
        return element(which.variable, labels)

    def chain_labels(self, places: np.ndarray) -> list[object]:
        """The labels of the chains at these places, which differ from the places once a user has dropped a chain."""
        return self.posterior["chain"].values[np.sort(places)].tolist()

    def values(self, which: Element) -> np.ndarray:
        """An element's draws, by chain and draw."""
        return self.tables[which.variable][..., which.column].astype(float)

    def scores(self, score: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A number for every element, in order. `score` gives them for draws by chain, draw and element."""
        width = max(1, _CHUNK // (self.chains * self.draws))
        found = [np.zeros(0)]
        with np.errstate(all="ignore"):
            for table in self.tables.values():
                for start in range(0, table.shape[-1], width):
                    found.append(score(table[..., start : start + width].astype(float, copy=False)))
        return np.concatenate(found)

    def pick(self, positions: Iterable[int]) -> list[Element]:
        """The elements at these places in the order of `scores`."""
        every = list(self)
        return [every[position] for position in positions]

    def screened(self, min_ess: float) -> tuple[list[Element], bool]:
        """The elements that the screen does not clear, the worst first; and whether that list was cut short.

        They are measured in order, and the list is cut to `_AFTER_FAILURE` elements from the first that fails. If the
        chains are too short to screen, the list is simply the posterior's first few elements.
        """
        if self.draws < 2 * MIN_DRAWS:
            return list(self)[:_AFTER_FAILURE], self.count > _AFTER_FAILURE
        scores = self.scores(lambda draws: _screen(draws, self.superchains, min_ess))
        count = int((scores > _CLEARED).sum())
        if self.superchains is not None:  # one element shows whether nested R-hat can be had at all
            count = max(count, 1)
        suspects = self.pick(np.argsort(-scores)[:count])
        for place, which in enumerate(suspects):
            if not self.passes(which, min_ess):
                end = place + _AFTER_FAILURE
                return suspects[:end], end < len(suspects)
        return suspects, False

    def passes(self, which: Element, min_ess: float) -> bool:
        """Whether an element has both sample sizes at `min_ess`, and no R-hat above its limit."""
        found = self.measure(which)
        if found is None:
            return True
        return min(found.ess_bulk, found.ess_tail) >= min_ess and not found.rhat > found.rhat_limit

    def measure(self, which: Element) -> Measures | None:
        """An element's R-hat and ESS; or None if it is not finite, or is constant like a correlation's diagonal."""
        if which not in self._measures:
            with np.errstate(all="ignore"), filters_lock:
                self._measures[which] = self._measured(self.values(which))
        return self._measures[which]

    def _measured(self, draws: np.ndarray) -> Measures | None:
        """What `measure` gives, for one element's draws by chain and draw."""
        import arviz

        if not np.isfinite(draws).all() or np.ptp(draws) <= _CONSTANT * np.abs(draws).max():
            return None
        bulk = tail = np.nan
        if self.draws >= MIN_DRAWS:
            bulk = float(arviz.ess(draws))
            tail = float(arviz.ess(draws, method="tail", prob=(_TAIL, 1 - _TAIL)))
        if self.superchains is not None:
            rhat, limit = self._nested_rhat(draws, self.superchains, bulk)
            return Measures(rhat, limit, bulk, tail)
        if self.chains == 1:  # it can only be compared with itself, half against half
            draws = draws[0, self.draws % 2 :].reshape(2, -1)
        rhat = float(arviz.rhat(draws)) if draws.shape[1] >= MIN_DRAWS else np.nan
        return Measures(rhat, MAX_RHAT, bulk, tail)

    def _nested_rhat(self, draws: np.ndarray, superchains: np.ndarray, ess: float) -> tuple[float, float]:
        """Nested R-hat (Margossian et al. 2024), and its limit: 1.01, plus what chance adds for short chains."""
        import arviz
        from scipy.special import chdtri

        sizes = np.bincount(superchains)
        if not is_version_1() or len(sizes) < 2:
            return np.nan, MAX_RHAT
        size = sizes.min()  # ArviZ wants as many chains in each superchain
        used = np.concatenate([np.flatnonzero(superchains == group)[:size] for group in range(len(sizes))])
        table = draws[used]
        method = "rank"
        if self.draws < MIN_DRAWS:  # ArviZ wants a few draws, and repeating them changes nothing in the unsplit form
            table = np.repeat(table, MIN_DRAWS, axis=1)
            method = "identity"
        rhat = arviz.rhat_nested(table, superchain_ids=list(superchains[used]), method=method)

        degrees = len(sizes) - 1
        # The means of converged superchains vary as χ² / degrees, times the variance of one of them.
        by_chance = chdtri(degrees, _FALSE_ALARMS / self.count) / degrees
        superchain_ess = size * np.fmax(1, ess / self.chains)
        return float(rhat), float(np.sqrt(MAX_RHAT**2 + by_chance / superchain_ess))


def _screen(draws: np.ndarray, superchains: np.ndarray | None, min_ess: float) -> np.ndarray:
    """For each element, a quick estimate of its worst measure, scaled so that 1 is the limit and more is worse.

    For a series of unit variance, the overall mean has a variance of 1 / ESS. The means of the parts into which R-hat
    splits the chains have a variance of R-hat² − 1.
    """
    chains, length, count = draws.shape
    parts = 2 if chains > 1 else 4  # that R-hat splits a chain into
    if superchains is not None:
        parts = 1
    batches = min(math.ceil(_BATCHES / (chains * parts)), length // parts)  # in each part
    by_batch = _batch_means(draws, parts * batches)
    by_part = by_batch.reshape(len(_SERIES), -1, batches, count).mean(2)

    from_batches = by_batch.var(1, ddof=1) / by_batch.shape[1]
    from_parts = by_part.var(1, ddof=1) / by_part.shape[1]
    ess_scores = np.maximum(from_batches, from_parts) * min_ess

    if superchains is not None:
        by_part = np.stack([by_part[:, superchains == group].mean(1) for group in np.unique(superchains)], 1)
    rhat_scores = by_part[:2].var(1, ddof=1) / (MAX_RHAT**2 - 1)
    return np.nan_to_num(np.concatenate([ess_scores, rhat_scores]), nan=0, posinf=0).max(0)


def _batch_means(draws: np.ndarray, batches: int) -> np.ndarray:
    """The batch means of each of `_SERIES`, scaled to unit variance, by series, batch and element.

    Each chain is cut into `batches` batches.

    The series are those that R-hat and ESS are made of, coarsened to a few quantiles so that no full sort is needed.
    """
    chains, length, count = draws.shape
    stride = max(1, chains * length // _QUANTILE_DRAWS) | 1  # odd, since draws may alternate between two sides
    sample = np.sort(draws.reshape(-1, count)[::stride], 0)
    edges = sample[(len(sample) * _QUANTILES).astype(int)]

    batched = draws[:, : length - length % batches].reshape(chains * batches, -1, count)
    # A discrete value that ties with an edge counts as being on the median's side of it.
    flags = [batched < edge for edge in edges[:2]] + [batched <= edge for edge in edges[2:]]
    below = np.stack([each.sum(1, dtype=np.int32) for each in flags]) / batched.shape[1]

    shares = below.mean(1)
    covariances = np.minimum(shares[:, None], shares) - shares[:, None] * shares  # of the flags
    variances = np.einsum("sq,qre,sr->se", _SERIES, covariances, _SERIES)
    return np.einsum("sq,qbe->sbe", _SERIES, below) / np.sqrt(variances)[:, None]


def has_converged(posterior: "Dataset", min_ess: float) -> bool:
    """Whether every element has both sample sizes at `min_ess` and R-hat within its limit."""
    elements = Elements(posterior)
    if elements.draws < 2 * MIN_DRAWS:
        return False
    suspects, _ = elements.screened(min_ess)  # these go first, since one failure settles it
    return all(elements.passes(each, min_ess) for each in [*suspects, *elements])
