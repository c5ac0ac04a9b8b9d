"""Time from model to answer, beside NumPyro, nutpie, CmdStan and stanli.

Each library fits each model in a fresh process, on its defaults with 4 chains of 1,000 draws. The measure is the
smallest of bulk and tail ESS, over the wall time of the whole call. Imports are not timed. A first fit has empty
caches, a new process has the disk caches that the first left, and a second call follows the first in its process.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks import datasets, posteriordb
from benchmarks.report import geometric_mean, smallest_ess, table, timed

LIBRARIES = ("ppl", "numpyro", "nutpie", "stan", "stanli")
SUITES = {
    "small": list(posteriordb.SUITE),
    "large": ["election88", "flights_late", "flights_delay"],
    "smooth": ["structural", "hilbert", "bym2"],
}
MAX_ERROR, MAX_RHAT = 5.0, 1.05  # past either, an answer of ours counts for nothing
SLOW = 8.0  # seconds of sampling after which one seed is enough
FIGURES = ("first fit", "new process", "second call")


def measure(library, key, seeds, limit):
    """In the fresh process: print a line of JSON for each fit. With no seeds, it only compiles and fits once."""
    warnings.simplefilter("ignore")
    importlib.import_module("arviz")
    module, data = importlib.import_module(f"benchmarks.peers.{library}_suite"), datasets.data(key)
    truth = key in posteriordb.SUITE and posteriordb.reference(key)
    signal.alarm(limit)
    (samplers, preparing), setup = timed(module.samplers, key, data), None
    # The last is the quickest, and a run that passes the limit ends the process.
    for name, fit in reversed(samplers.items()):
        for seed in range(max(seeds, 1)):
            signal.alarm(limit)
            (arrays, sampling, gradients, divergences), wall = timed(fit, seed)
            signal.alarm(0)
            is_first, setup = setup is None, preparing + wall - sampling if setup is None else setup
            record = {"model": key, "sampler": name, "setup": setup, "sampling": sampling}
            if not seeds:
                return print("RESULT", json.dumps(record))
            arrays = {name: x for name, x in arrays.items() if not name.startswith("_")}
            means = truth and posteriordb.errors(posteriordb.scalars(arrays), posteriordb.estimates(truth, ["mean"]))
            # A peer's first call compiles nothing, so it serves as a later one.
            record["call"] = np.nan if is_first and library == "ppl" else wall
            record |= dict(zip(("ess", "rhat"), smallest_ess(arrays), strict=True))
            record |= {"gradients": int(gradients), "divergences": int(divergences)}
            print("RESULT", json.dumps(record | {"error": max(map(abs, (means or {0: 0}).values()))}), flush=True)
            if sampling > SLOW and not np.isnan(record["call"]):
                break


def in_fresh_process(library, key, seeds, limit, scratch):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "BENCHMARK_SCRATCH"), scratch)
    environment |= {"PYTENSOR_FLAGS": f"base_compiledir={scratch}"}
    environment |= {"JAX_COMPILATION_CACHE_DIR": scratch} if library == "numpyro" else {}
    code = f"from benchmarks.speed import measure; measure({library!r}, {key!r}, {seeds}, {limit})"
    log = Path(scratch, "log")
    with log.open("w") as file:
        command = [sys.executable, "-c", code]
        child = subprocess.Popen(command, env=environment, start_new_session=True, stdout=file, stderr=file)
    if child.wait() == -signal.SIGALRM:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # CmdStan's chains outlive their parent
        print(f"{key}, {library}: a fit took over {limit} s", file=sys.stderr)
    lines = log.read_text().strip().splitlines()
    if child.returncode > 0:
        print(f"{key}, {library} failed: {lines[-1:]}", file=sys.stderr)
    return [json.loads(line.removeprefix("RESULT")) for line in lines if line.startswith("RESULT")]


def measured(library, key, arguments):
    with tempfile.TemporaryDirectory() as scratch:
        records = in_fresh_process(library, key, arguments.seeds, arguments.limit, scratch)
        is_quick = records and records[0]["sampling"] < SLOW
        again = in_fresh_process(library, key, 0, arguments.limit, scratch) if is_quick else []
    # A slow fit is not run again: a peer is taken to need no set-up at all, and ppl all of it.
    unknown = records[0]["setup"] if records and library == "ppl" else 0
    return [record | {"warm setup": again[0]["setup"] if again else unknown} for record in records]


def medians(records):
    """By model and sampler, with the rate of each figure."""
    grouped, results = {}, {}
    for record in records:
        grouped.setdefault((record["model"], record["sampler"]), []).append(record)
    for pair, fits in grouped.items():
        r = {name: np.nanmedian([fit[name] for fit in fits]) for name in fits[0] if name not in ("model", "sampler")}
        counts = pair[1] != "ppl" or (r["error"] <= MAX_ERROR and r["rhat"] <= MAX_RHAT)
        seconds = r["setup"] + r["sampling"], r["warm setup"] + r["sampling"], r["call"]
        results[pair] = r | {name: counts * r["ess"] / time for name, time in zip(FIGURES, seconds, strict=True)}
    return results


def report(records, path):
    results, ratios, rows = medians(records), [], []
    columns = {"setup": ".1f", "warm setup": ".1f", "sampling": ".2f", "call": ".2f", "gradients": ",.0f"}
    columns |= {"ess": ",.0f", "divergences": ".0f", "rhat": ".3f", "error": ".1f"}
    lines = ([*pair, *(format(r[name], form) for name, form in columns.items())] for pair, r in results.items())
    table(["model", "sampler", *columns], lines)
    for key in (key for key, sampler in results if sampler == "ppl"):
        if peers := {sampler: r for (model, sampler), r in results.items() if model == key and sampler != "ppl"}:
            best = [max((r[figure], name) for name, r in peers.items()) for figure in FIGURES]
            ratios.append([results[key, "ppl"][figure] / rate for figure, (rate, _) in zip(FIGURES, best, strict=True)])
            rows.append([key, *(f"{ratio:.2f}× {name}" for ratio, (_, name) in zip(ratios[-1], best, strict=True))])
    if rows:
        table(
            ["model", *FIGURES],
            [*rows, ["geometric mean", *(f"{geometric_mean(c):.2f}×" for c in np.transpose(ratios))]],
        )
    chart(results, path)


def chart(results, path):
    from matplotlib.figure import Figure

    keys, samplers = (list(dict.fromkeys(names)) for names in zip(*results, strict=True))
    figure = Figure((10, 4.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3, sharey=True), FIGURES, strict=True):
        for sampler, marker in zip(samplers, "os^vDP", strict=False):
            rates = [results.get((key, sampler), {}).get(name) or np.nan for key in keys]
            axes.plot(rates, keys, marker, label=sampler, markersize=9 if sampler == "ppl" else 6)
        axes.set(xscale="log", title=name.capitalize(), xlabel="smallest ESS per second", ylim=(len(keys) - 0.5, -0.5))
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(samplers))
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="small")
    parser.add_argument("--models", nargs="+", help="some of the suite's")
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES[1:], default=LIBRARIES[1:])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=90, help="seconds allowed for compiling, and for each fit")
    parser.add_argument("--out", type=Path, default=Path("results"))
    arguments, records = parser.parse_args(), []
    posteriordb.data("schools")  # stop at once if the database is not there
    arguments.out.mkdir(parents=True, exist_ok=True)
    for key in arguments.models or SUITES[arguments.suite]:
        for library in ["ppl", *arguments.peers]:
            records += measured(library, key, arguments)
            (arguments.out / f"{arguments.suite}.json").write_text(json.dumps(records, indent=1))
    report(records, arguments.out / f"{arguments.suite}.png")


if __name__ == "__main__":
    main()
