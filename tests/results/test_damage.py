"""A stored fit comes back whole, or is refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ppl
from ppl._fit.fit import as_fit, dataset


def fit_of(draws, lp=None):
    statistics = {"diverging": np.zeros(draws.shape[:2], bool)} | ({} if lp is None else {"lp": lp})
    return as_fit({"posterior": dataset({"x": draws}, None), "sample_stats": dataset(statistics, None)})


@pytest.mark.parametrize("damage", [b"\x01", bytes(4096), bytes(16100)], ids=len)
def test_a_damaged_fit_is_refused(damage, tmp_path):
    x, path = np.random.default_rng(0).normal(size=(1, 2000)), tmp_path / "fit.nc"
    ppl.save(fit_of(x), path)
    content = path.read_bytes()
    start = content.index(x.tobytes()[:64]) - 20 * (len(damage) > 16000)
    path.write_bytes(content[:start] + damage + content[start + len(damage) :])
    with pytest.raises(ppl.ModelError, match="is damaged"):
        ppl.load(path)


def test_a_multi_index_comes_back(tmp_path):
    cells = pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "plot"])
    posterior = xr.Dataset({"x": (("chain", "draw", "cell"), np.arange(4.0)[None, None])})
    posterior = posterior.assign_coords(xr.Coordinates.from_pandas_multiindex(cells, "cell"))
    ppl.save(as_fit({"posterior": posterior}), tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").posterior["x"].sel(site="b", plot=1).item() == 2
