"""Read data and reference draws from a clone of posteriordb, and compare draws with them.

posteriordb is by Magnusson, Torgander, Bürkner, Zhang, Carpenter and Vehtari: github.com/stan-dev/posteriordb.
"""

import json
import os
import zipfile
from pathlib import Path

import numpy as np

SUITE = {
    "schools": "eight_schools-eight_schools_noncentered",
    "kidiq": "kidiq-kidscore_interaction",
    "arK": "arK-arK",
    "garch": "garch-garch11",
    "mix": "low_dim_gauss_mix-low_dim_gauss_mix",
    "gp": "gp_pois_regr-gp_pois_regr",
    "hmm": "hmm_example-hmm_example",
    "radon": "radon_all-radon_variable_intercept_noncentered",
    "irt": "irt_2pl-irt_2pl",
    "diamonds": "diamonds-diamonds",
}
POSTERIORS = SUITE | {
    "arma": "arma-arma11",
    "kilpisjarvi": "kilpisjarvi_mod-kilpisjarvi",
    "earnings": "earnings-logearn_interaction",
    "blr": "sblrc-blr",
    "gp_regr": "gp_pois_regr-gp_regr",
    "lotka_volterra": "hudson_lynx_hare-lotka_volterra",
}


def _root():
    if "POSTERIORDB" not in os.environ:
        raise SystemExit("Set POSTERIORDB to the posterior_database folder of a clone of posteriordb.")
    return Path(os.environ["POSTERIORDB"])


def _unzip(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def data(key):
    name = json.loads((_root() / "posteriors" / f"{POSTERIORS[key]}.json").read_text())["data_name"]
    values = _unzip(_root() / "data" / "data" / f"{name}.json.zip")
    return {name: np.array(value) if isinstance(value, list) else value for name, value in values.items()}


def reference(key):
    """Draws by chain for each scalar, named like `beta[2]`, or None if the posterior has none."""
    path = _root() / "reference_posteriors" / "draws" / "draws" / f"{POSTERIORS[key]}.json.zip"
    if not path.exists():
        return None
    chains = _unzip(path)
    return {name: np.array([chain[name] for chain in chains]) for name in chains[0]}


def scalars(arrays):
    """Arrays indexed by chain and draw first, as scalars named in posteriordb's way."""
    return {
        name + (f"[{','.join(str(i + 1) for i in index)}]" if index else ""): np.asarray(array)[:, :, *index]
        for name, array in arrays.items()
        for index in np.ndindex(np.shape(array)[2:])
    }


def errors(draws, truth, statistics=("mean",)):
    """How far each statistic of each scalar is from the reference's, in their joint Monte Carlo error."""
    import arviz as az

    def estimate(x, statistic):
        if statistic in ("mean", "sd"):
            return (x.mean() if statistic == "mean" else x.std()), float(az.mcse(x, method=statistic))
        return np.quantile(x, statistic), float(az.mcse(x, method="quantile", prob=statistic))

    found = {}
    for name in truth:
        for statistic in statistics:
            (ours, our_error), (theirs, their_error) = (estimate(x[name], statistic) for x in (draws, truth))
            found[name, statistic] = (ours - theirs) / np.hypot(our_error, their_error)
    return found
