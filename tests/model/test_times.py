"""Dates as data, and labels that are times."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT


@pytest.mark.parametrize("held", [pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).to_numpy()])
def test_dates_and_numbers_in_one_table_each_keep_their_units(held):
    table = held({"day": np.array(["2020-01-01", "2020-01-03"], "M8[ms]"), "km": np.array([0.0, 1.0])})
    assert_allclose(ppl.gp.ExpQuad(1, 1)(table)[0, 1], np.exp(-2.5))


@ppl.model
def walk(times):
    ppl.dim("time", times)
    ppl.observe("y", dist.RandomWalk(UNIT, len(times)), np.zeros(len(times)), dims="time")


@pytest.mark.parametrize("unit", ["s", "h", "D", "W", "MS", 1, 0.25])
def test_a_series_that_skips_times_is_refused(unit):
    is_dated = isinstance(unit, str)
    times = pd.date_range("2024-03-25", periods=12, freq=unit, tz="Europe/Paris") if is_dated else unit * np.arange(12)
    walk(times)._layout()
    with pytest.raises(ppl.ModelError, match="skip some times"):
        walk(times[np.arange(12) != 2])._layout()


def test_business_days_and_coded_months_skip_nothing():
    for times in (pd.bdate_range("2024-03-25", periods=12).delete([4, 5]), [202011, 202012, 202101]):
        assert np.isfinite(walk(times).logp({}))
