"""Prediction given new outcomes, and LOO. Each case runs in a new process, so first calls include compiling.

With `--release FOLDER`, a plain prediction is also timed on the code in that folder.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings

import numpy as np

import ppl
from ppl import distributions as dist


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


@ppl.model
def items(people, answers):
    ppl.dim("person", people)
    ability = ppl.param("ability", dist.Normal(0, ppl.param("spread", dist.HalfNormal(2))), dims="person")
    ppl.deterministic("score", ability, dims="person")
    logit = ability[:, None] - ppl.param("difficulty", dist.Normal(0, 2), shape=20)
    ppl.observe("answer", dist.Bernoulli(logit=logit), answers, dims=("person", "item"))


@ppl.model
def studies(effect, error):
    population = dist.Normal(ppl.param("mu", dist.Normal(0, 1)), ppl.param("tau", dist.HalfNormal(1)))
    ppl.observe("effect", dist.Normal(ppl.param("theta", population, shape=len(error)), error), effect)


def predicting(is_given):
    rng = np.random.default_rng(0)
    answers = rng.logistic(size=(1200, 20)) < rng.normal(size=(1200, 1)) - np.linspace(-2, 2, 20)
    fit = ppl.sample(items(np.arange(200), answers[:200]), seed=1, progress=False)
    new = items(np.arange(200, 1200), answers[200:] if is_given else None)
    options = {"given": "answer"} if is_given else {}
    return [seconds(lambda: ppl.predict(new, fit, new_levels="sample", seed=1, **options)) for _ in range(2)]


def meta_analysis(is_loo):
    import arviz  # noqa: F401  # both calls need it

    rng = np.random.default_rng(0)
    error = rng.uniform(0.03, 0.4, 18)
    model = studies(rng.normal(rng.normal(0.3, 0.5, 18), error), error)
    if not is_loo:
        return [seconds(lambda: ppl.sample(model, seed=1, progress=False)) for _ in range(2)]
    fit = ppl.sample(model, seed=1, progress=False)
    return [seconds(lambda: ppl.loo(model, fit, seed=1, progress=False)) for _ in range(2)]


CASES = {
    "1,000 new people by 20 items, given their answers": lambda: predicting(True),
    "The same, with no answers": lambda: predicting(False),
    "LOO of 18 studies": lambda: meta_analysis(True),
    "One fit of them": lambda: meta_analysis(False),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release")
    parser.add_argument("--case", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    if options.case:
        print(" | ".join(f"{each:.2f}" for each in CASES[options.case]()))
        sys.exit()
    runs = [(name, name, os.getcwd()) for name in CASES]
    runs[2:2] = [("The same, in the release", runs[1][1], options.release)] if options.release else []
    print("| call | first, s | second, s |\n|---|---|---|")
    for title, name, folder in runs:
        environment = os.environ | {"PYTHONPATH": folder, "PPL_CACHE": "0"}
        found = subprocess.check_output([sys.executable, __file__, "--case", name], env=environment, text=True)
        print(f"| {title} | {found.strip()} |", flush=True)
