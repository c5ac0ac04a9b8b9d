"""A hierarchy of 100 groups, written with arrays and as a Python loop: whole first fits, in fresh processes."""

import numpy as np

import ppl
from benchmarks.mixed import first_fit
from benchmarks.regression import ROOT, in_fresh_process
from benchmarks.report import table
from ppl import distributions as dist

GROUPS = 100


@ppl.model
def hierarchy(groups, is_looped):
    population = dist.Normal(ppl.param("mu", dist.Normal(0, 5)), ppl.param("tau", dist.HalfNormal(2)))
    sigma = ppl.param("sigma", dist.HalfNormal(2))
    if not is_looped:
        ppl.observe("y", dist.Normal(ppl.param("level", population, shape=(GROUPS, 1)), sigma), np.array(groups))
        return
    for number, y in enumerate(groups):
        ppl.observe(f"y{number}", dist.Normal(ppl.param(f"level{number}", population), sigma), y)


FORMS = {"arrays": (False, 8, 8), "a loop, groups of 8": (True, 8, 8), "a loop, groups of 2 to 40": (True, 2, 40)}


def measure(form):
    rng, (is_looped, least, most) = np.random.default_rng(0), FORMS[form]
    groups = [rng.normal(rng.normal(), 1, size) for size in rng.integers(least, most + 1, GROUPS)]
    seconds, _, _, peak, _ = first_fit(hierarchy(groups, is_looped))
    return f"{seconds:.1f}", f"{peak:.2f}"


if __name__ == "__main__":
    table(["written with", "s", "GB"], ([form, *in_fresh_process(ROOT, "loops", "measure", form)] for form in FORMS))
