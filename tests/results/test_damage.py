"""A stored fit comes back whole, or is refused."""

import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ppl
from ppl._fit.fit import as_fit, dataset
from tests.helpers import ROOT, sample, schools


def fit_of(draws, lp=None):
    statistics = {"diverging": np.zeros(draws.shape[:2], bool)} | ({} if lp is None else {"lp": lp})
    return as_fit({"posterior": dataset({"x": draws}, None), "sample_stats": dataset(statistics, None)})


def test_any_flipped_bit_zeroed_sector_or_cut_in_a_fit_is_refused(tmp_path):
    path = tmp_path / "fit.nc"
    ppl.save(fit_of(np.random.default_rng(0).normal(size=(1, 500))), path)
    whole = path.read_bytes()
    places = [*range(0, len(whole), 97), *range(64), *range(len(whole) - 64, len(whole))]
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in places]
    zeroed = [(whole[:place] + bytes(512) + whole[place + 512 :])[: len(whole)] for place in range(0, len(whole), 512)]
    for damaged in {*flipped, *zeroed, whole[:-100], whole[:20]} - {whole}:
        path.write_bytes(damaged)
        with pytest.raises(ppl.ModelError, match="is damaged"):
            ppl.load(path)


def test_a_fit_that_xarray_has_added_to_still_loads(tmp_path):
    ppl.save(fit_of(np.ones((1, 5))), tmp_path / "fit.nc")
    xr.Dataset({"note": 2.5}).to_netcdf(tmp_path / "fit.nc", mode="a", group="extra", engine="h5netcdf")
    assert ppl.load(tmp_path / "fit.nc")["extra"]["note"] == 2.5


@pytest.mark.parametrize("name", [None, "checkpoint-1.db"])
def test_a_checkpoint_with_a_flipped_bit_gives_its_own_draws_or_is_refused(name, tmp_path):
    def resumed():
        return sample(schools(), warmup=60, draws=10, chains=2, checkpoint=path).posterior["theta"].values

    path = tmp_path / "run"
    if name:
        shutil.copy(ROOT / "tests" / "fixtures" / name, path)
    draws = resumed()
    whole = path.read_bytes()
    directories = [match.start() for match in re.finditer(b"PK\1\2", whole)]
    places = [whole.index(b'"versions"') + 2, *(directories[n] + field for n in (0, -1) for field in (8, 10))]
    if not name:
        places += [whole.index(b'"seed": 1') + 8, whole.index(draws.tobytes()[:16]), 63]
    for place in places:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ppl.ModelError, match="It is left as it is"):
            resumed()


@pytest.mark.skipif(os.name != "posix", reason="its permissions are those of POSIX")
def test_a_file_that_is_written_again_keeps_its_permissions(tmp_path):
    for name, mode in (("fit.nc", 0o600), ("shared.nc", 0o664), ("run", 0o600)):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
        if name == "run":
            sample(schools(), warmup=60, draws=10, chains=2, checkpoint=tmp_path / name)
        else:
            ppl.save(fit_of(np.ones((1, 5))), tmp_path / name)
        assert (tmp_path / name).stat().st_size
        assert (tmp_path / name).stat().st_mode & 0o777 == mode


def test_a_file_that_cannot_be_read_is_not_called_damaged(tmp_path):
    with pytest.raises(OSError, match=re.escape(tmp_path.name)):
        ppl.load(tmp_path)
    with pytest.raises(ppl.ModelError, match="cannot be read"):
        sample(schools(), checkpoint=tmp_path)


def test_a_fit_is_not_saved_over_a_checkpoint(tmp_path):
    fit = sample(schools(), warmup=60, draws=10, chains=2, checkpoint=tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ppl.ModelError, match="is the checkpoint of a run"):
        ppl.save(fit, tmp_path / "run")
    with pytest.raises(ppl.ModelError, match="is a checkpoint"):
        ppl.load(tmp_path / "run")
    assert (tmp_path / "run").read_bytes() == before


def test_a_multi_index_comes_back(tmp_path):
    cells = pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "plot"])
    posterior = xr.Dataset({"x": (("chain", "draw", "cell"), np.arange(4.0)[None, None])})
    posterior = posterior.assign_coords(xr.Coordinates.from_pandas_multiindex(cells, "cell"))
    ppl.save(as_fit({"posterior": posterior}), tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").posterior["x"].sel(site="b", plot=1).item() == 2
