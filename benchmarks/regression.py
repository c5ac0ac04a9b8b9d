"""This code against another commit of it, on the ten-model suite, in fresh processes that take turns.

Times are of the whole call of `sample`, with no disk cache. ESS is the smallest of bulk and tail.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks import posteriordb
from benchmarks.report import geometric_mean, smallest_ess, table, timed

ROOT = Path(__file__).parents[1]
FIGURES = ("first fit, s", "later fits, s", "ESS per 1,000 gradients")


def measure(key, seeds):
    import arviz  # noqa: F401, as imports are not timed

    import ppl
    from benchmarks import models

    warnings.simplefilter("ignore")
    model, seconds, rates = getattr(models, key)(posteriordb.data(key)), [], []
    for seed in seeds:
        fit, wall = timed(lambda seed=seed: ppl.sample(model, seed=seed, progress=False))
        ess = smallest_ess({name: v.values for name, v in fit.posterior.data_vars.items()})[0]
        seconds.append(wall)
        rates.append(1000 * ess / fit.posterior.attrs["gradient_evaluations"])
    return seconds[0], np.median(seconds[1:]), np.median(rates)


@contextmanager
def checked_out(commit):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "ppl"], cwd=ROOT)
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        yield folder


def in_fresh_process(source, module, function, *arguments):
    """What a function of one of these modules returns, with the `ppl` of that folder."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"PPL_CACHE": "0", "PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
    code = f"import json, benchmarks.{module} as module; print(json.dumps(module.{function}(*{arguments})))"
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", code], env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--models", nargs="+", choices=posteriordb.SUITE, default=list(posteriordb.SUITE))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3, help="in each round")
    arguments, ratios = parser.parse_args(), []

    def row(key, other):
        rounds = [range(n * arguments.seeds, (n + 1) * arguments.seeds) for n in range(arguments.rounds)]
        theirs, ours = np.mean(
            [
                [in_fresh_process(each, "regression", "measure", key, seeds) for each in (other, ROOT)]
                for seeds in rounds
            ],
            0,
        )
        ratios.append(ours / theirs)
        return [key, *(f"{a:.3g} → {b:.3g} ({b / a:.2f}×)" for a, b in zip(theirs, ours, strict=True))]

    with checked_out(arguments.commit) as other:
        table(["model", *FIGURES], (row(key, other) for key in arguments.models))
    print(
        *(f"{name}: {geometric_mean(each):.2f}×" for name, each in zip(FIGURES, np.transpose(ratios), strict=True)),
        sep="\n",
    )


if __name__ == "__main__":
    main()
