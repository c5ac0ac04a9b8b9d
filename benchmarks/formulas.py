"""The formulas in the help pages of R's packages, on their own data, beside `model.matrix` and lme4.

Each is the same model as R's, is refused, or differs in silence, which fails the run. It needs `Rscript` on the path,
with lme4 and jsonlite.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import ppl


@ppl.model
def predictor(table, formula):
    ppl.deterministic("mean", ppl.terms("mu", formula, table, scale=1))


def column_of(described):
    if "levels" in described:
        return pd.Categorical(described["values"], described["levels"], described["ordered"])
    return described["values"]


def basis_of(columns):
    sizes = np.linalg.norm(columns, axis=0)
    vectors, lengths, _ = np.linalg.svd(columns[:, sizes > 0] / sizes[sizes > 0], full_matrices=False)
    return vectors[:, lengths > 1e-9]


def have_one_span(one, other):
    one = basis_of(one)
    other = basis_of(other)
    return one.shape == other.shape and np.allclose(one @ (one.T @ other), other, atol=1e-6)


def count_variances(prior):
    """As lme4 counts them: each standard deviation, and each correlation once."""
    sds = sum(prior[name][0].size for name in prior if name.endswith(".sd"))
    sizes = [prior[name].shape[-1] for name in prior if name.endswith(".corr")]
    return sds + sum(size * (size - 1) // 2 for size in sizes)


def verdict_on(case):
    """The prior's draws span the design, and the part that the coefficients explain is the fixed design itself."""
    table = pd.DataFrame({name: column_of(described) for name, described in case["table"].items()})
    x = np.reshape(case["x"], (len(table), -1))
    z = np.reshape(case["z"] or [], (len(table), -1))
    try:
        draws = 2 * (x.shape[1] + z.shape[1]) + 50
        prior = ppl.prior_predictive(predictor(table, case["formula"]), draws=draws, seed=1).prior.isel(chain=0)
    except ppl.ModelError as error:
        return "refused", str(error)
    means = prior["mean"].values - case["offset"]
    names = [name for name in prior if name == "mu.b" or name.endswith(".effect")]
    coefficients = np.hstack([prior[name].values.reshape(draws, -1) for name in names])
    spreads = coefficients.std(0)
    design = (np.linalg.lstsq(coefficients / spreads, means)[0] / spreads[:, None]).T
    design[:, abs(design).max(0) * spreads < 1e-7] = 0  # the rounding in a column that no row has
    fixed, random = np.hsplit(design, [prior.sizes.get("mu.term", 0)])
    is_same = (
        np.allclose(coefficients @ design.T, means, atol=1e-6)
        and have_one_span(fixed, x)
        and have_one_span(random, z)
        and count_variances(prior) == case["variances"]
    )
    if not is_same:
        return "DIFFERENT", ""
    has_columns = x.shape == fixed.shape and all(np.isclose(fixed.T, each, atol=1e-6).all(1).any() for each in x.T)
    return "the same columns" if has_columns else "the same span", ""


def main():
    jax.config.update("jax_disable_most_optimizations", True)
    cases = json.loads(subprocess.check_output(["Rscript", Path(__file__).with_suffix(".R")]))
    verdicts = Counter()
    for case in cases:
        verdict, message = verdict_on(case)
        verdicts[verdict] += 1
        print(f"{verdict:17} {case['name']:16} {case['formula']}  {message}", flush=True)
    print(f"{len(cases)} formulas: {dict(verdicts)}")
    sys.exit("DIFFERENT" in verdicts)


if __name__ == "__main__":
    main()
