"""Large models that no rewrite makes small, beside another commit and glmmTMB: whole first fits in fresh processes.

glmmTMB needs `Rscript` on the path. Gradients include warm-up, and ESS is the smallest of bulk and tail.
"""

import argparse
import warnings

import numpy as np

from benchmarks.mixed import seconds_in_r
from benchmarks.regression import ROOT, checked_out, in_fresh_process
from benchmarks.report import sampled_ess, table, timed

SIZES = {"answers": 0.2, "crossed": 0.1, "matches": 0.3, "field": 1, "regimes": 0.25, "carryover": 0.25}
GLMM_TMB = "glmmTMB(good ~ x + (1 | s) + (1 | d) + (1 | dept), df, binomial)"


def measure(key, seed):
    """The seconds, the ESS, the gradients and the sampler of one fit."""
    import arviz  # noqa: F401, as imports are not timed

    import ppl
    from benchmarks import mixed_models, simulated_models

    warnings.simplefilter("ignore")
    if key == "InstEval":
        model = mixed_models.binary(mixed_models.insteval(), ["x"])
    else:
        model = getattr(simulated_models, key)(SIZES[key])
    fit, seconds = timed(lambda: ppl.sample(model, seed=seed, progress=False))
    notes = fit.posterior.attrs
    ess = sampled_ess({name: variable.values for name, variable in fit.posterior.data_vars.items()})
    return seconds, ess, int(notes["gradient_evaluations"]), notes["sampler"]


def row(key, other, seeds):
    """Medians over the seeds, with the two commits taking turns."""
    runs = [[in_fresh_process(each, "rotation", "measure", key, seed) for each in (ROOT, other)] for seed in seeds]
    figures = [[(seconds, ess, gradients / ess) for seconds, ess, gradients, _ in pair] for pair in runs]
    (seconds, ess, cost), (old_seconds, old_ess, old_cost) = np.median(figures, 0)
    return [
        key,
        runs[0][0][3],
        f"{seconds:.1f} ({old_seconds:.1f})",
        f"{ess:,.0f} ({old_ess:,.0f})",
        f"{cost:.0f} ({old_cost:.0f})",
        f"{old_cost / cost:.1f}×",
        f"{ess / seconds / (old_ess / old_seconds):.1f}×",
    ]


def main():
    from benchmarks.mixed_models import insteval

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="whose figures are in brackets")
    parser.add_argument("--models", nargs="*", choices=["InstEval", *SIZES], default=["InstEval", *SIZES])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    header = ["model", "sampler", "s", "ESS", "gradients for an effective draw", "fewer by", "ESS a second"]
    with checked_out(arguments.commit) as other:
        table(header, (row(key, other, range(1, arguments.seeds + 1)) for key in arguments.models))
    if not arguments.no_peer:
        print(f"glmmTMB takes {seconds_in_r(insteval(), GLMM_TMB, 'glmmTMB'):.1f} s on InstEval.")


if __name__ == "__main__":
    main()
