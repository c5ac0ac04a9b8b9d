"""Time from model to answer on ten posteriordb models, beside NumPyro, nutpie and CmdStan.

Each library fits each model in a fresh process with empty caches, once for each seed, on its defaults with
4 chains of 1,000 draws. Set-up is all of the first fit but its warm-up and sampling; imports are not timed.
"""

import argparse
import contextlib
import importlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks import posteriordb
from benchmarks.report import geometric_mean, table, timed

LIBRARIES = {
    "ppl": "benchmarks.models",
    "numpyro": "benchmarks.peers.numpyro_suite",
    "nutpie": "benchmarks.peers.nutpie_suite",
    "stan": "benchmarks.peers.stan_suite",
}
MAX_ERROR, MAX_RHAT = 5.0, 1.05  # past either, an answer is wrong however fast it came
SLOW = 8.0  # seconds of sampling after which one seed is enough
FIGURES = {"first fit": lambda r: r["setup"] + r["sampling"], "refit": lambda r: r["sampling"]}


def measure(library, key, seeds, limit):
    """In the fresh process: print a line of JSON for each fit."""
    import arviz as az

    warnings.simplefilter("ignore")
    module, data, truth = (
        importlib.import_module(LIBRARIES[library]),
        posteriordb.data(key),
        posteriordb.reference(key),
    )
    signal.alarm(limit)
    samplers, preparing = timed(module.samplers, key, data)
    setup = None
    for name, fit in samplers.items():
        for seed in range(seeds):
            signal.alarm(limit)
            (arrays, sampling, gradients, divergences), wall = timed(fit, seed)
            signal.alarm(0)
            setup = preparing + wall - sampling if setup is None else setup
            draws = posteriordb.scalars({name: x for name, x in arrays.items() if not name.startswith("_")})
            record = {
                "model": key,
                "sampler": name,
                "setup": setup,
                "sampling": sampling,
                "call": wall,
                "gradients": int(gradients),
                "divergences": int(divergences),
                "bulk": min(float(az.ess(x)) for x in draws.values()),
                "tail": min(float(az.ess(x, method="tail", prob=(0.05, 0.95))) for x in draws.values()),
                "rhat": max(float(az.rhat(x)) for x in draws.values()),
                "error": max(map(abs, posteriordb.errors(draws, posteriordb.estimates(truth, ["mean"])).values()))
                if truth
                else 0.0,
                "memory": max(
                    resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
                )
                / 1024,
            }
            print("RESULT", json.dumps(record), flush=True)
            if sampling > SLOW:
                break


def in_fresh_process(library, key, arguments):
    with tempfile.TemporaryDirectory() as scratch:
        caches = {"PPL_CACHE": "0", "NUMBA_CACHE_DIR": scratch, "PYTENSOR_FLAGS": f"base_compiledir={scratch}"}
        command = [sys.executable, "-m", "benchmarks.speed", "--measure", library, key]
        command += ["--seeds", str(arguments.seeds), "--limit", str(arguments.limit)]
        environment = os.environ | caches | {"BENCHMARK_SCRATCH": scratch}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        child = subprocess.Popen(command, env=environment, start_new_session=True, **pipes)
        output, errors = child.communicate()
    if child.returncode == -signal.SIGALRM:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # CmdStan's chains outlive their parent
        print(f"{key}, {library}: a fit took over {arguments.limit} s", file=sys.stderr)
    elif child.returncode:
        print(f"{key}, {library} failed: {errors.strip().splitlines()[-1:]}", file=sys.stderr)
    return [json.loads(line.removeprefix("RESULT")) for line in output.splitlines() if line.startswith("RESULT")]


def medians(records):
    """By model and sampler. A wrong answer has a rate of 0."""
    grouped = {}
    for record in records:
        is_right = record["error"] <= MAX_ERROR and record["rhat"] <= MAX_RHAT
        rates = {figure: is_right * record["bulk"] / seconds(record) for figure, seconds in FIGURES.items()}
        grouped.setdefault((record["model"], record["sampler"]), []).append(record | rates)
    return {
        pair: {name: np.median([fit[name] for fit in fits]) for name in fits[0] if name not in ("model", "sampler")}
        for pair, fits in grouped.items()
    }


def report(records, folder):
    results = medians(records)
    columns = {"setup": ".1f", "sampling": ".2f", "gradients": ",.0f", "bulk": ",.0f", "tail": ",.0f"}
    columns |= {"divergences": ".0f", "rhat": ".3f", "error": ".1f", "memory": ".0f"}
    table(
        ["model", "sampler", *columns],
        ([*pair, *(format(r[c], f) for c, f in columns.items())] for pair, r in results.items()),
    )
    ratios, rows = {figure: {} for figure in FIGURES}, []
    for key in dict.fromkeys(key for key, sampler in results if sampler == "ppl"):
        peers = {
            sampler: r for (model, sampler), r in results.items() if model == key and sampler != "ppl" and r["refit"]
        }
        for figure in FIGURES if peers else ():
            best = max(peers, key=lambda sampler: peers[sampler][figure])
            ratios[figure][key] = results[key, "ppl"][figure] / peers[best][figure]
            rows.append([key, figure, f"{ratios[figure][key]:.1f}×", best])
    if rows:
        table(["model", "figure", "ppl ÷ best peer", "best peer"], rows)
        for figure, by_model in ratios.items():
            mean, worst = geometric_mean(by_model.values()), min(by_model.values())
            print(f"{figure}: geometric mean {mean:.1f}×, worst {worst:.1f}×")
    chart(results, folder / "speed.png")


def chart(results, path):
    from matplotlib.figure import Figure

    keys, samplers = (list(dict.fromkeys(names)) for names in zip(*results, strict=True))
    figure = Figure((10, 4.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), FIGURES, strict=True):
        for sampler, marker in zip(samplers, "os^vD", strict=False):
            rates = [results.get((key, sampler), {}).get(name) or np.nan for key in keys]
            axes.plot(rates, keys, marker, label=sampler, markersize=9 if sampler == "ppl" else 6)
        axes.set(
            xscale="log", title=name.capitalize(), xlabel="smallest bulk ESS per second", ylim=(len(keys) - 0.5, -0.5)
        )
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(samplers))
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=posteriordb.SUITE, default=list(posteriordb.SUITE))
    parser.add_argument("--peers", nargs="*", choices=list(LIBRARIES)[1:], default=list(LIBRARIES)[1:])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=60, help="seconds allowed for compiling, and for each fit")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure, arguments.seeds, arguments.limit)
    arguments.out.mkdir(parents=True, exist_ok=True)
    records = []
    for key in arguments.models:
        posteriordb.data(key)  # stop at once if the database is not there
        for library in ["ppl", *arguments.peers]:
            records += in_fresh_process(library, key, arguments)
            (arguments.out / "speed.json").write_text(json.dumps(records, indent=1))
    report(records, arguments.out)


if __name__ == "__main__":
    main()
