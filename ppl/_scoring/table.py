"""The log density of each row at each draw of a fit. It may be too large to hold, so it is read in pieces.

A *term* is a row's log density, and its *place* is its position in the flattened outcome. A row with a whole weight of
n stands for n identical *copies*. A *piece* is a set of places that fits in memory. A *block* is a run of consecutive
draws, for the Monte Carlo error. A *group* is a few draws that are evaluated at once.
"""

import math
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
_GROUP_NUMBERS = 2**22  # in the largest array of a group: 32 MiB, so that every core can hold a group


class RawWeights(NamedTuple):
    """What leave-one-out by importance sampling gives with no smoothing, by place.

    A draw's weight is the reciprocal of the row's density there. Where a weight overflowed, the results are not finite.
    """

    logs: np.ndarray  # the score
    errors: np.ndarray  # its Monte Carlo error
    fitted_logs: np.ndarray  # the log mean density
    largest_share: np.ndarray  # of one draw in the sum of the weights


class _WeightSums(NamedTuple):
    """The sum of the importance weights over some draws, the sum of their reciprocals, and the largest, by place.

    The weights are relative to that of one reference draw, so that few overflow.
    """

    weights: Array
    reciprocals: Array
    largest: Array


class DensityTable:
    """The log density of one copy of each term of an outcome, given the others, at `count` draws."""

    def __init__(self, matched: Matched, outcome: ScoredOutcome, count: int) -> None:
        self.matched = matched
        self.count = count
        self._name = outcome.site.name
        self._at_one_draw, self._cells = given_the_others(
            matched, [self._name], by_entry=outcome.splits_events, by_copy=True
        )

    def at(self, values: Mapping[str, Array]) -> Array:
        """Every place's term at one draw. No fitted density reads a random number, so any key will do."""
        return jnp.ravel(self._at_one_draw(values, random.key(0))[self._name])

    def batches(self, values: Arrays) -> Iterator[np.ndarray]:
        """The terms by draw and place, a few of these draws at a time."""
        for batch in in_batches(self._at_one_draw, values, self.count, self.matched.layout, cells=self._cells):
            terms = batch[self._name]
            yield terms.reshape(len(terms), -1)

    def pieces(self, places: np.ndarray) -> list[np.ndarray]:
        """These places, in sets whose `terms` fit in memory."""
        room = min(_MAX_PIECE, free_memory() // 4)  # smoothing makes copies
        size = max(1, room // (8 * self.count))
        return [places[start : start + size] for start in range(0, len(places), size)]

    def terms(self, places: np.ndarray) -> np.ndarray:
        """The terms by place and draw."""
        found = np.empty((self.count, len(places)))
        start = 0
        for batch in self.batches(self.matched.values):
            found[start : start + len(batch)] = batch[:, places]
            start += len(batch)
        return found.T

    def grouping(self, draws: int) -> tuple[int, int]:
        """How many groups so many draws are evaluated in, and the size of each. The last may need padding."""
        layout = self.matched.layout
        largest = max(layout.graph.largest(), layout.largest_table, self._cells)
        most = int(np.clip(_GROUP_NUMBERS // largest, 1, _MAX_GROUP))
        groups = math.ceil(draws / most)
        return groups, math.ceil(draws / groups)

    def raw_weights(self) -> RawWeights:
        """Every place's unsmoothed result, from one compiled pass that stores no term. The blocks run in parallel."""
        values = self.matched.values
        blocks = block_of_draw(self.count)
        sizes = np.bincount(blocks)
        shape = self.grouping(int(sizes.max()))
        middle = {name: draws[self.count // 2] for name, draws in values.items()}

        def inputs(block: int) -> tuple[Arrays, Arrays, np.ndarray]:
            """The arguments of `_sums` for one block, whose draws are repeated to fill whole groups."""
            rows = np.resize(np.flatnonzero(blocks == block), shape)
            is_counted = np.arange(rows.size).reshape(shape) < sizes[block]  # the others fill up the last group
            return middle, {name: draws[rows] for name, draws in values.items()}, is_counted

        program = staged(self._sums, *inputs(0))

        def summed(block: int) -> np.ndarray:
            with library_code():
                return np.array(program(*inputs(block)))

        first = summed(0)  # by itself, since it compiles
        by_block = np.stack([first, *side_by_side.map(summed, range(1, len(sizes)))], axis=1)
        references, weights, reciprocals, largest = by_block
        reference = references[0]
        total = weights.sum(0)
        with np.errstate(all="ignore"):
            return RawWeights(
                logs=reference - np.log(total / self.count),
                errors=np.linalg.norm(deviations_of(weights / total, sizes / self.count), axis=0),
                fitted_logs=reference + np.log(reciprocals.sum(0) / self.count),
                largest_share=largest.max(0) / total,
            )

    def _sums(self, middle: Mapping[str, Array], groups: Mapping[str, Array], is_counted: Array) -> tuple[Array, ...]:
        """The terms at the `middle` draw, followed by the fields of `_WeightSums` over some groups of draws.

        The middle draw is the reference for the weights. `is_counted` is false for a draw that only pads a group.
        """
        reference = self.at(middle)

        def add_group(sums: _WeightSums, group: tuple[Mapping[str, Array], Array]) -> tuple[_WeightSums, None]:
            values, counts = group  # a count is 1, or 0 for a draw that only fills up the group
            # Single precision is quicker, and within one group its rounding is far below the Monte Carlo error.
            log_weights = (reference - vectorised(self.at)(values)).astype(np.float32)
            weights = reciprocals = largest = jnp.zeros(reference.shape, np.float32)
            for weight, count in zip(jnp.exp(log_weights), counts, strict=True):  # quicker than sums along an axis
                weights += count * weight
                reciprocals += count / weight
                largest = jnp.where(weight > largest, weight, largest)
            largest = jnp.maximum(sums.largest, largest)
            return _WeightSums(sums.weights + weights, sums.reciprocals + reciprocals, largest), None

        zeros = jnp.zeros_like(reference)
        sums, _ = jax.lax.scan(add_group, _WeightSums(zeros, zeros, zeros), (groups, is_counted))
        return reference, *sums
