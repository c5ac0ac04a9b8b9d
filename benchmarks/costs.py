"""What each family costs for a row, and what each public call costs on a small and a large input.

    python -m benchmarks.costs gradients --against COMMIT --only Beta Censored

runs one part, on the cases whose names match one of those patterns. Each part and commit has a fresh process.

- gradients: nanoseconds of processor time for a row's value and gradient, inside four chains of NUTS.
- draws: nanoseconds of processor time for a row's draw, in a compiled program, beside NumPy or SciPy.
- calls: seconds of processor time for a first call, which compiles, and for a second.
"""

import argparse
import re
import time
import warnings
from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np

import ppl
from benchmarks.call_cases import SIZES, calls_on
from benchmarks.family_cases import FAMILIES, NUMPY_DRAWS
from benchmarks.regression import ROOT, checked_out, in_fresh_process
from benchmarks.report import table
from ppl import distributions as dist

ROWS = 10_000
COLUMN = np.random.default_rng(0).uniform(-1, 1, ROWS)
BUDGET = 0.5  # seconds of gradients, which is several times the rest of a call that has its programs


def processor_seconds(function):
    started = time.process_time()
    result = function()
    if isinstance(result, jax.Array):
        result.block_until_ready()
    return time.process_time() - started


def simulator(name):
    """A compiled function that draws the rows, or None if this commit of `ppl` lacks the family."""
    draw = jax.jit(lambda eta, s: FAMILIES[name](eta, s).sample(jax.random.key(0)))
    try:
        draw.eval_shape(COLUMN, 1.0)
    except (AttributeError, TypeError):
        return None
    return lambda: draw(COLUMN, 1.0)


def gradient(name):
    """The step is too short for any tree to end early, and the time of a run of one draw is taken off."""
    if (simulate := simulator(name)) is None:
        return None

    @ppl.model
    def model(y):
        intercept, slope, bend, log_s = ppl.param("x", dist.Normal(0, 1), shape=4)
        eta = intercept + slope * COLUMN / (1 + bend * COLUMN)  # which no rewrite takes for a linear predictor
        ppl.observe("y", FAMILIES[name](eta, jnp.exp(log_s)), y)

    def seconds_and_gradients(draws):
        started = time.process_time()
        fit = ppl.sample(bound, sampler, warmup=0, draws=draws, init=start, seed=0, progress=False)
        return np.array([time.process_time() - started, fit.posterior.attrs["gradient_evaluations"]])

    bound = model(np.asarray(simulate()))
    sampler = ppl.NUTS(step_size=1e-9, max_depth=4, metric="diag")
    start = {"x": np.array([0.0, 1, 0, 0])}
    seconds_and_gradients(1)
    least = seconds_and_gradients(1)
    draws = 4
    while (extra := seconds_and_gradients(draws) - least)[0] < BUDGET:
        draws *= 4
    return 1e9 * extra[0] / extra[1] / ROWS


def per_row(function):
    """The mean of many calls, since the time of a thread that is still running is counted only now and then."""
    processor_seconds(function)
    seconds = []
    while sum(seconds) < BUDGET / 4:
        seconds.append(processor_seconds(function))
    return 1e9 * np.mean(seconds) / ROWS


def gradients(names):
    warnings.simplefilter("ignore")
    return [gradient(name) for name in names]


def draws(names):
    simulators = map(simulator, names)
    return [simulate and per_row(simulate) for simulate in simulators]


def numpy_draws(name):
    generator = np.random.default_rng(0)
    return per_row(lambda: NUMPY_DRAWS[name](generator, COLUMN)) if name in NUMPY_DRAWS else None


def calls(words):
    """By name, the seconds of a first and a second call on each size."""
    warnings.simplefilter("ignore")
    found = {}
    for rows in SIZES:
        for name, prepare in calls_on(rows).items():
            if is_chosen(name, words):
                call = prepare()
                found.setdefault(name, []).extend(processor_seconds(call) for _ in range(2))
    return found


def is_chosen(name, words):
    return not words or any(re.search(word, name, re.IGNORECASE) for word in words)


def shown(number):
    if number is None:
        return ""
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def compare_families(part, sources, words):
    names = [name for name in FAMILIES if is_chosen(name, words)]
    columns = {label: in_fresh_process(source, "costs", part, names) for label, source in sources.items()}
    if part == "draws":
        columns["NumPy or SciPy"] = [numpy_draws(name) for name in names]
    table([f"{part}, ns a row", *columns], zip(names, *(map(shown, each) for each in columns.values()), strict=True))


def compare_calls(sources, words):
    for label, source in sources.items():
        header = [f"{rows:,} rows, {which} call" for rows in SIZES for which in ("first", "second")]
        found = in_fresh_process(source, "costs", "calls", words)
        table([f"{label}, s", *header], ([name, *map(shown, seconds)] for name, seconds in found.items()))


def main():
    parts = ("gradients", "draws", "calls")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts, help="all three, unless one is named")
    parser.add_argument("--only", nargs="+", default=[], metavar="PATTERN")
    parser.add_argument("--against", metavar="COMMIT")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        sources = {arguments.against: stack.enter_context(checked_out(arguments.against))} if arguments.against else {}
        sources["now"] = ROOT
        for part in [arguments.part] if arguments.part else parts:
            if part == "calls":
                compare_calls(sources, arguments.only)
            else:
                compare_families(part, sources, arguments.only)


if __name__ == "__main__":
    main()
