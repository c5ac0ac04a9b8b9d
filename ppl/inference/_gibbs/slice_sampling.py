"""Slice sampling by shrinkage (Neal 2003), one coordinate after another, in a loop that holds the density once.

A coordinate's *window* is an interval placed at random around it. Each *try* is a uniform point of the window, and is
accepted if its density is above a random *level*. A rejected try shrinks the window.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_TRIES = 30  # which shrink a window a millionfold. A coordinate then stays where it is, which is reversible too
UNIFORMS = _TRIES + 2  # for each coordinate: its level, the place of its window, and its tries


class _Shrinking(NamedTuple):
    """The state of the loop, which takes one evaluation of the density at each step."""

    turn: Array  # which of the coordinates is being moved; −1 while the density at the start is found
    tries: Array
    x: Array
    log_density: Array
    low: Array  # what shrinking has left of the window, as distances from x
    high: Array
    rejections: Array


def slice_sample(
    log_density: Callable[[Array], Array], x: Array, coordinates: np.ndarray, widths: Array, uniforms: Array
) -> tuple[Array, Array]:
    """Move each of these coordinates of x once. It returns the new x, and each coordinate's rejected tries.

    `widths` has the width of each coordinate's window, and `uniforms` has a row of `UNIFORMS` numbers for each.
    """

    def step(now: _Shrinking) -> _Shrinking:
        turn = jnp.maximum(now.turn, 0)
        is_first = now.turn < 0
        own = uniforms[turn]
        level = now.log_density + jnp.log(own[0])
        low = jnp.where(now.tries == 0, -own[1] * widths[turn], now.low)
        high = jnp.where(now.tries == 0, low + widths[turn], now.high)
        move = jnp.where(is_first, 0, low + own[2 + now.tries] * (high - low))
        proposal = now.x + move * (jnp.arange(len(x)) == jnp.asarray(coordinates)[turn])
        found = jnp.nan_to_num(log_density(proposal), nan=-jnp.inf, posinf=-jnp.inf, neginf=-jnp.inf)
        is_accepted = is_first | (found > level)
        is_done = is_accepted | (now.tries == _TRIES - 1)
        return _Shrinking(
            turn=now.turn + is_done,
            tries=jnp.where(is_done, 0, now.tries + 1),
            x=jnp.where(is_accepted, proposal, now.x),
            log_density=jnp.where(is_accepted, found, now.log_density),
            low=jnp.where(move < 0, move, low),
            high=jnp.where(move < 0, high, move),
            rejections=now.rejections + (~is_accepted & (jnp.arange(len(widths)) == turn)),
        )

    zero = jnp.zeros(())
    start = _Shrinking(jnp.int32(-1), jnp.int32(0), x, zero, zero, zero, jnp.zeros(len(widths)))
    end = lax.while_loop(lambda now: now.turn < len(coordinates), step, start)
    return end.x, end.rejections
