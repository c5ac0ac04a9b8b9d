"""Mixed models beside lme4 and another commit: whole first fits, in fresh processes with no disk cache.

lme4 needs `Rscript` on the path. Imports and reading the table are not timed. ESS is the smallest of bulk and tail.
"""

import argparse
import resource
import subprocess
import tempfile
import warnings

from benchmarks.regression import ROOT, checked_out, in_fresh_process
from benchmarks.report import sampled_ess, table, timed


def first_fit(model, **options):
    """The seconds, the ESS, the seconds of sampling for each gradient, the peak memory in GB, and the method."""
    import arviz  # noqa: F401, as imports are not timed

    import ppl

    warnings.simplefilter("ignore")
    fit, seconds = timed(lambda: ppl.sample(model, seed=1, progress=False, **options))
    peak, notes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, fit.posterior.attrs
    ess = sampled_ess({name: variable.values for name, variable in fit.posterior.data_vars.items()})
    return seconds, ess, notes["sampling_time"] / max(1, notes["gradient_evaluations"]), peak, notes["sampler"]


def measure(key):
    from benchmarks.mixed_models import MODELS

    load, model, _ = MODELS[key]
    return first_fit(model(load()))


def seconds_in_r(df, call, package="lme4"):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        df.to_csv(file.name, index=False)
        code = f'library({package}); df <- read.csv("{file.name}"); cat(system.time({call})[["elapsed"]])'
        return float(subprocess.check_output(["Rscript", "-e", code], stderr=subprocess.DEVNULL))


def main():
    from benchmarks.mixed_models import GENERALISED, LINEAR, MODELS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", help="to compare with")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*LINEAR, *GENERALISED])
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()

    def row(key, other):
        seconds, ess, gradient, peak, sampler = in_fresh_process(ROOT, "mixed", "measure", key)
        peer = "" if arguments.no_peer else f"{seconds_in_r(MODELS[key][0](), MODELS[key][2]):.1f}"
        cells = [key, sampler, f"{seconds:.1f}", f"{ess:.0f}", f"{peak:.2f}", peer]
        if not arguments.commit:
            return cells
        old_seconds, old_ess, old_gradient, *_ = in_fresh_process(other, "mixed", "measure", key)
        quicker = f"{old_gradient / gradient:.1f}×" if sampler == "NUTS" else ""
        return [
            *cells,
            f"{old_seconds:.1f}",
            f"{old_ess:.0f}",
            f"{ess / seconds * old_seconds / old_ess:.1f}×",
            quicker,
        ]

    header = ["model", "sampler", "s", "ESS", "GB", "lme4, s"]
    header += ["commit, s", "its ESS", "ESS a second", "gradient"] if arguments.commit else []
    with checked_out(arguments.commit or "HEAD") as other:
        table(header, (row(key, other) for key in arguments.models))


if __name__ == "__main__":
    main()
