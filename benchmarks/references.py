"""Long CmdStan runs of the posteriors that posteriordb has no draws of, kept as estimates with their errors.

A few elements of each parameter are kept, spread over it. The programs are in `peers/stan/`.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks import datasets, posteriordb
from benchmarks.report import table

FOLDER = Path(__file__).parent / "reference_runs"
KEYS = [key for key in (*posteriordb.WIDE, *datasets.OTHERS) if key != "one_comp"]
_ELEMENTS = 4
_HELPERS = ("z", "z_sigma", "first", "shape", "level")  # of the Stan programs alone
_DENSE = {"metric": "dense_e"}
_SHORTER = {"iter_warmup": 500, "iter_sampling": 1000, "adapt_delta": 0.8}
_OPTIONS = {
    "pilots": {"adapt_delta": 0.99},
    "glmm_poisson": {"inits": 0.1},
    "accel_splines": _DENSE | {"adapt_delta": 0.99, "inits": 0.1},
    "accel_gp": {"adapt_delta": 0.99},
    "prophet": _DENSE | {"adapt_delta": 0.8},
    "uk_drivers": {"adapt_delta": 0.8},
    "hmm_gaussian": {"inits": {"mu": [8, 18, 30], "sigma": [2, 2, 2]}},
    "hier_2pl": _SHORTER,
    "election88": _SHORTER | _DENSE,
    "bym2": _SHORTER | {"iter_sampling": 2500},
    "horseshoe": _SHORTER | {"adapt_delta": 0.95},
    "insteval": _SHORTER,
}


def estimates(key):
    """From posteriordb's draws, or else from a stored run; None if there is neither."""
    if (path := FOLDER / f"{key}.json").exists():
        return json.loads(path.read_text())
    return (draws := key in posteriordb.POSTERIORS and posteriordb.reference(key)) and posteriordb.estimates(draws)


def run(key, cores):
    import arviz as az

    from benchmarks.peers.stan_suite import program

    model, data = program(key, datasets.data(key))
    options = {"iter_sampling": 2500, "adapt_delta": 0.9} | _OPTIONS.get(key, {})
    fit, draws = model.sample(data, chains=4, parallel_chains=cores, seed=1, show_progress=False, **options), {}
    for name, x in fit.stan_variables().items():
        each = posteriordb.scalars({name: x.reshape(4, -1, *x.shape[1:])} if name not in _HELPERS else {})
        varying = [element for element in each if each[element].std() > 1e-12]
        draws |= {part[0]: each[part[0]] for part in np.array_split(varying, _ELEMENTS) if len(part)}
    lines = (
        f"{json.dumps(name)}: {json.dumps({s: [float(f'{v:.6g}') for v in pair] for s, pair in each.items()})}"
        for name, each in posteriordb.estimates(draws).items()
    )
    (FOLDER / f"{key}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    rhat, ess = max(float(az.rhat(x)) for x in draws.values()), min(float(az.ess(x)) for x in draws.values())
    return key, 4 * options["iter_sampling"], f"{rhat:.3f}", f"{ess:.0f}", int(np.sum(fit.divergences))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=KEYS, default=KEYS)
    parser.add_argument("--cores", type=int, default=4)
    arguments = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    rows = (run(key, arguments.cores) for key in arguments.models)
    table(["posterior", "draws", "largest R-hat", "smallest ESS", "divergences"], rows)
