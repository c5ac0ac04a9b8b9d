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
WIDE = {
    "pilots": "pilots-pilots",
    "glmm_poisson": "GLMM_Poisson_data-GLMM_Poisson_model",
    "mh": "Mh_data-Mh_model",
    "mth": "Mth_data-Mth_model",
    "multi_occupancy": "butterfly-multi_occupancy",
    "accel_splines": "mcycle_splines-accel_splines",
    "accel_gp": "mcycle_gp-accel_gp",
    "prophet": "rstan_downloads-prophet",
    "uk_drivers": "uk_drivers-state_space_stochastic_level_stochastic_seasonal",
    "hmm_gaussian": "hmm_gaussian_simulated-hmm_gaussian",
    "one_comp": "one_comp_mm_elim_abs-one_comp_mm_elim_abs",
    "hier_2pl": "sat-hier_2pl",
    "election88": "election88-election88_full",
    "bym2": "traffic_accident_nyc-bym2_offset_only",
    "horseshoe": "ovarian-logistic_regression_rhs",
}
POSTERIORS = SUITE | WIDE
POSTERIORS |= {
    "arma": "arma-arma11",
    "kilpisjarvi": "kilpisjarvi_mod-kilpisjarvi",
    "earnings": "earnings-logearn_interaction",
    "blr": "sblrc-blr",
    "gp_regr": "gp_pois_regr-gp_regr",
    "lotka_volterra": "hudson_lynx_hare-lotka_volterra",
}
_BAND = 0.02  # of probability, on each side of a quantile, over which its density is averaged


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


def estimates(draws, statistics=("mean", "sd", "0.05", "0.95")):
    """By scalar and statistic, the estimate and its Monte Carlo error."""
    import arviz as az

    def estimate(x, statistic):
        if statistic in ("mean", "sd"):
            return float(x.mean() if statistic == "mean" else x.std()), float(az.mcse(x, method=statistic))
        return float(np.quantile(x, float(statistic))), float(az.mcse(x, method="quantile", prob=float(statistic)))

    return {name: {statistic: estimate(x, statistic) for statistic in statistics} for name, x in draws.items()}


def errors(draws, truth):
    """How far the draws are from each of the reference's `estimates`, in their joint Monte Carlo error."""
    return {
        (name, statistic): _error(draws[name], statistic, *reference)
        for name in truth
        for statistic, reference in truth[name].items()
    }


def _error(x, statistic, value, its_error):
    if statistic not in ("mean", "sd"):
        return _quantile_error(x, float(statistic), value, its_error)
    ours, error = estimates({"x": x}, [statistic])["x"][statistic]
    return (ours - value) / np.hypot(error, its_error)


def _quantile_error(x, level, quantile, its_error):
    """By the share of the draws that lie below the reference's quantile, whose variance is known if they are right.

    The error of our own quantile is estimated from a few draws of the tail. That is so noisy that exact draws lie
    beyond 4.6 such errors about 70 times as often as they should.
    """
    import arviz as az

    error = np.sqrt(level * (1 - level) / float(az.ess(x, method="quantile", prob=level)))
    density = 2 * _BAND / np.ptp(np.quantile(x, [level - _BAND, level + _BAND]))
    return (level - np.mean(x <= quantile)) / np.hypot(error, density * its_error)
