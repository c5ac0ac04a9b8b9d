"""Tall regressions beside maximum likelihood and another commit: whole first fits, in fresh processes with no disk
cache.

The peers are timed on the million rows alone, and R's `glm` needs `Rscript` on the path. Imports and making the table
are not timed. ESS is the smallest of bulk and tail. Memory is the peak of the whole process, its data included.
"""

import argparse
import subprocess
import tempfile

import numpy as np

from benchmarks.mixed import first_fit
from benchmarks.regression import ROOT, checked_out, in_fresh_process
from benchmarks.report import table, timed


def measure(key):
    from benchmarks.tall_models import MODELS

    load, model = MODELS[key]
    return first_fit(model(*load()))


def in_statsmodels():
    import statsmodels.api as sm

    from benchmarks.tall_models import million

    x, y = million()
    x = sm.add_constant(x)
    return timed(lambda: sm.GLM(y, x, sm.families.Binomial()).fit())[1]


def in_r():
    from benchmarks.tall_models import million

    x, y = million()
    with tempfile.NamedTemporaryFile() as file:
        np.vstack([y, x.T]).tofile(file.name)
        read = f'm <- matrix(readBin("{file.name}", "double", {x.size + y.size}), {len(y)}); y <- m[, 1]; x <- m[, -1]'
        code = f'{read}; cat(system.time(glm(y ~ x, binomial))[["elapsed"]])'
        return float(subprocess.check_output(["Rscript", "-e", code]))


def main():
    from benchmarks.tall_models import MODELS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", help="to compare with")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=[key for key in MODELS if key != "700 predictors"]
    )
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()

    def row(key, other):
        seconds, ess, _, peak, sampler = in_fresh_process(ROOT, "tall", "measure", key)
        cells = [key, sampler, f"{seconds:.1f}", f"{ess:.0f}", f"{peak:.2f}"]
        if not arguments.commit:
            return cells
        old_seconds, old_ess, *_ = in_fresh_process(other, "tall", "measure", key)
        return [*cells, f"{old_seconds:.1f}", f"{old_ess:.0f}", f"{ess / seconds * old_seconds / old_ess:.1f}×"]

    if not arguments.no_peer:
        print(f"The million rows take {in_fresh_process(ROOT, 'tall', 'in_statsmodels'):.1f} s in statsmodels' GLM")
        print(f"and {in_fresh_process(ROOT, 'tall', 'in_r'):.1f} s in R's glm.\n")
    header = ["model", "sampler", "s", "ESS", "GB"]
    if arguments.commit:
        header += ["commit, s", "its ESS", "ESS a second"]
    with checked_out(arguments.commit or "HEAD") as other:
        table(header, (row(key, other) for key in arguments.models))


if __name__ == "__main__":
    main()
