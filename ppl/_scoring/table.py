"""The log density of each row at each draw of a fit. It may be too large to hold, so it is read in pieces."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._fit.replaying import Arrays, in_batches
from ppl._graph.cache import staged
from ppl._graph.tracing import library_code
from ppl._graph.vectorising import vectorised
from ppl._matching.matching import Matched
from ppl._scoring.averages import block_of_draw, deviations_of
from ppl._scoring.outcome import ScoredOutcome
from ppl._scoring.terms import given_the_others
from ppl._utils.memory import free_memory
from ppl._utils.threads import side_by_side

_MAX_PIECE = 2**30  # bytes; each piece costs a pass over the draws, so they are as large as is harmless
_MAX_GROUP = 20  # draws that are evaluated at once; larger groups were no quicker, and take longer to compile
_GROUP_NUMBERS = 2**22  # what the largest array of a group may hold


class RawWeights(NamedTuple):
    """By place, what importance sampling gives with no smoothing. It is not finite where a weight overflowed."""

    logs: np.ndarray
    errors: np.ndarray
    fitted_logs: np.ndarray  # the log mean density
    largest_share: np.ndarray  # of one draw in the weights


class DensityTable:
    """The log density of one copy of each term of an outcome, given the others, at `count` draws."""

    def __init__(self, matched: Matched, outcome: ScoredOutcome, count: int) -> None:
        self.matched = matched
        self.count = count
        self._name = outcome.site.name
        self._one, self._cells = given_the_others(matched, [self._name], by_entry=outcome.splits_events, by_copy=True)

    def at(self, values: Mapping[str, Array]) -> Array:
        """Every place's term at one draw. No fitted density reads a random number, so any key will do."""
        return self._one(values, random.key(0))[self._name].ravel()

    def batches(self, values: Arrays) -> Iterator[np.ndarray]:
        """The terms by draw and place, a few of these draws at a time."""
        for batch in in_batches(self._one, values, self.count, self.matched.layout, cells=self._cells):
            yield batch[self._name].reshape(len(batch[self._name]), -1)

    def pieces(self, places: np.ndarray) -> list[np.ndarray]:
        """These places, in sets whose `terms` fit in memory."""
        size = max(1, min(_MAX_PIECE, free_memory() // 4) // (8 * self.count))
        return [places[start : start + size] for start in range(0, len(places), size)]

    def terms(self, places: np.ndarray) -> np.ndarray:
        """The terms by place and draw."""
        found = np.empty((self.count, len(places)))
        start = 0
        for batch in self.batches(self.matched.values):
            found[start : start + len(batch)] = batch[:, places]
            start += len(batch)
        return found.T

    @property
    def draws_at_once(self) -> int:
        layout = self.matched.layout
        largest = max(layout.graph.largest(), layout.largest_table, self._cells)
        return int(np.clip(_GROUP_NUMBERS // largest, 1, _MAX_GROUP))

    def raw_weights(self) -> RawWeights:
        """One compiled pass over the draws, block by block on every core, which stores no term."""
        blocks = block_of_draw(self.count)
        sizes = np.bincount(blocks)
        groups = -(-sizes.max() // self.draws_at_once)
        shape = groups, -(-sizes.max() // groups)
        middle = {name: each[self.count // 2] for name, each in self.matched.values.items()}

        def inputs(block: int) -> tuple[Arrays, Arrays, np.ndarray]:
            draws = np.resize(np.flatnonzero(blocks == block), shape)
            is_real = np.arange(draws.size).reshape(shape) < sizes[block]  # the others fill the last group
            return middle, {name: each[draws] for name, each in self.matched.values.items()}, is_real

        def summed(block: int) -> np.ndarray:
            with library_code():
                return np.array(program(*inputs(block)))

        program = staged(self._sums, *inputs(0))
        by_block = np.stack([summed(0), *side_by_side.map(summed, range(1, len(sizes)))], axis=1)
        reference, weights, reciprocals, largest = by_block
        total = weights.sum(0)
        with np.errstate(all="ignore"):
            return RawWeights(
                logs=reference[0] - np.log(total / self.count),
                errors=np.linalg.norm(deviations_of(weights / total, sizes / self.count), axis=0),
                fitted_logs=reference[0] + np.log(reciprocals.sum(0) / self.count),
                largest_share=largest.max(0) / total,
            )

    def _sums(self, middle: Mapping[str, Array], groups: Mapping[str, Array], is_real: Array) -> tuple[Array, ...]:
        """The terms at one draw; and of the weights over that draw's: their sum, their inverses', and the largest."""
        reference = self.at(middle)

        def add(sums: tuple[Array, ...], group: tuple[Mapping[str, Array], Array]) -> tuple[tuple[Array, ...], None]:
            values, are_counted = group
            # Single precision is quicker, and within one group its rounding is far below the Monte Carlo error.
            log_weights = (reference - vectorised(self.at)(values)).astype(np.float32)
            weights = reciprocals = largest = jnp.zeros(reference.shape, np.float32)
            for weight, is_counted in zip(jnp.exp(log_weights), are_counted, strict=True):
                weights += is_counted * weight
                reciprocals += is_counted / weight
                largest = jnp.where(weight > largest, weight, largest)
            return (sums[0] + weights, sums[1] + reciprocals, jnp.maximum(sums[2], largest)), None

        zeros: tuple[Array, ...] = (jnp.zeros_like(reference),) * 3
        return reference, *jax.lax.scan(add, zeros, (groups, is_real))[0]
