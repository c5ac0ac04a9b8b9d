"""What a gradient of many rows costs beside another commit, and how time and memory grow with the rows.

Each figure is from a fresh process. A gradient is timed within 4 chains of NUTS, on every core.
"""

import argparse
import resource
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import datasets
from benchmarks.regression import ROOT, checked_out, in_fresh_process
from benchmarks.report import table, timed
from benchmarks.speed import SUITES


def seconds_per_gradient(model, budget=3.0):
    """The step is too short for any tree to end early, and the time of a run of one draw is taken off."""
    import ppl

    def run(draws):
        sampler = ppl.NUTS(step_size=1e-9, max_depth=4, metric="diag")
        attrs = ppl.sample(model, sampler, warmup=0, draws=draws, seed=0, progress=False).posterior.attrs
        return np.array([attrs["sampling_time"], attrs["gradient_evaluations"]])

    warnings.simplefilter("ignore")
    least, draws = min((run(1) for _ in range(2)), key=min), 2
    while (extra := run(draws) - least)[0] < budget / 4:
        draws *= 4
    return np.divide(*extra)


def gradient(key):
    from benchmarks.large_models import SUITE

    return seconds_per_gradient(SUITE[key](datasets.data(key)))


def repeated(copies):
    """Seconds of sampling, and of all else but compiling."""
    import ppl
    from benchmarks.large_models import flights_late

    data = datasets.flights()
    model = flights_late(datasets.with_rows(data, np.tile(np.arange(data["N"]), copies)))
    fit, wall = timed(lambda: ppl.sample(model, seed=0, progress=False))
    attrs = fit.posterior.attrs
    return attrs["sampling_time"], wall - attrs["sampling_time"] - attrs["compile_time"]


def distinct(rows):
    """Milliseconds for a gradient, and the memory at the peak, data included, as a multiple of the data."""
    import psutil

    import ppl
    from benchmarks.large_models import logistic

    warnings.simplefilter("ignore")
    ppl.sample(logistic(datasets.logistic(10**4, 5)), draws=10, progress=False)
    before, data = psutil.Process().memory_info().rss, datasets.logistic(rows, 5)
    seconds = seconds_per_gradient(logistic(data))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1e3 * seconds, (peak - before) / (data["X"].nbytes + data["y"].nbytes)


def bandwidth():
    """GB a second that two threads read."""
    arrays = [np.ones((2**15, 2**10)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        return 2 * arrays[0].nbytes / 1e9 / min(timed(lambda: list(pool.map(np.max, arrays)))[1] for _ in range(9))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--models", nargs="*", choices=SUITES["large"], default=SUITES["large"])
    arguments = parser.parse_args()

    def compared(key, other):
        theirs, ours = (1e6 * in_fresh_process(source, "rows", "gradient", key) for source in (other, ROOT))
        return key, f"{theirs:,.1f}", f"{ours:,.1f}", f"{theirs / ours:.1f}×"

    def grown(function, *sizes):
        figures = np.array([in_fresh_process(ROOT, "rows", function, size) for size in sizes])
        return [[f"{small:.3g} → {large:.3g} ({large / small:.2f}×)" for small, large in figures.T]]

    with checked_out(arguments.commit) as other:
        table(["µs a gradient", arguments.commit, "now", "gain"], (compared(key, other) for key in arguments.models))
    table(["flights, 1 → 10 copies: sampling, s", "preparing and all else, s"], grown("repeated", 1, 10))
    table(["10⁶ → 10⁷ distinct rows by 5: ms a gradient", "peak memory ÷ data"], grown("distinct", 10**6, 10**7))
    print(f"Two threads read {bandwidth():.0f} GB a second.")


if __name__ == "__main__":
    main()
