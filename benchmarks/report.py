"""What the benchmarks share: timing, and printing a table."""

import time

import numpy as np


def table(header, rows):
    """Print Markdown, a row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def smallest_ess(arrays):
    """The smallest of bulk and tail ESS, and the largest R-hat, of arrays indexed by chain and draw first."""
    import arviz as az
    import xarray

    table = np.concatenate([np.reshape(x, (*np.shape(x)[:2], -1)) for x in arrays.values()], axis=-1, dtype=float)
    draws = xarray.Dataset({"x": (("chain", "draw", "element"), table[..., np.ptp(table, (0, 1)) > 1e-12])})
    sizes = az.ess(draws), az.ess(draws, method="tail", prob=(0.05, 0.95))
    return min(float(size["x"].min()) for size in sizes), float(az.rhat(draws)["x"].max())


def sampled_ess(arrays, elements=500):
    """The smallest ESS, which is slow to work out, over about so many elements of each array."""
    flat = {name: np.reshape(x, (*np.shape(x)[:2], -1)) for name, x in arrays.items()}
    return smallest_ess({name: x[..., :: 1 + x.shape[-1] // elements] for name, x in flat.items()})[0]


def timed(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - started


def seconds_per_gradient(functions, x, data=(), budget=0.1, rounds=5):
    """The time of each `(x, data) -> (value, gradient)`, as a sampler meets it: inside a compiled loop.

    The functions take turns, and each keeps its best round, so that a busy moment does not favour one.
    """
    import jax

    def looped(function):
        def step(_, state):
            value, gradient = function(state[0], state[2])
            return state[0] + 1e-300 * gradient, state[1] + value, state[2]

        program = jax.jit(lambda count, x, data: jax.lax.fori_loop(0, count, step, (x, 0.0, data))[:2])
        return lambda count: timed(lambda: jax.block_until_ready(program(count, x, data)))[1] / count

    data = jax.device_put(data)
    loops = [looped(function) for function in functions]
    counts = [(loop(1), max(1, int(budget / loop(3))))[1] for loop in loops]
    return np.min([[loop(count) for loop, count in zip(loops, counts, strict=True)] for _ in range(rounds)], axis=0)
