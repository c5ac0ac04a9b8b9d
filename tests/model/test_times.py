"""Dates as data, and labels that are times."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from ppl._language.times import skips_times
from tests.helpers import UNIT, made_up_fit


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


@pytest.mark.parametrize(
    "times",
    [
        pd.bdate_range("2024-03-25", periods=7),
        [202010, 202011, 202012, 202101, 202102],
        [20193, 20194, 20201, 20202],
        [2019.3, 2019.4, 2020.1, 2020.2],
        [2019.11, 2019.12, 2020.01, 2020.02],
        [202052, 202053, 202101, 202102],
        [201951, 201952, 202001, 202002],
        [20240228, 20240229, 20240301, 20240302],
        [20241101, 20241201, 20250101, 20250201],
    ],
)
def test_business_days_and_coded_periods_may_skip_none(times):
    walk(times)._layout()
    with pytest.raises(ppl.ModelError, match="skip some times"):
        walk([*times[:2], *times[3:]])._layout()


@pytest.mark.parametrize(
    "days",
    [
        pl.date_range(date(2024, 1, 1), date(2024, 1, 3), eager=True),
        pl.datetime_range(date(2024, 1, 1), date(2024, 1, 3), time_zone="Asia/Tokyo", eager=True),
        pd.Series(pd.date_range("2024-01-01", periods=3, tz="Asia/Tokyo")),
    ],
)
def test_a_constant_time_can_be_subtracted_from_its_column(days):
    def since(days):
        elapsed = (days - ppl.constant("start", days.min())).to_numpy() / np.timedelta64(1, "D")
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", ppl.param("b", UNIT) * elapsed), 1), None)

    fit = made_up_fit(ppl.model(since)(days))
    assert_allclose(ppl.predict(ppl.model(since)(days[2:]), fit).predictions["mean"][..., 0], 2 * fit.posterior["b"])


def test_unsigned_times_that_run_backwards_can_skip_some():
    fitted = pd.Index([10, 8, 7], np.uint8)
    assert skips_times(fitted, pd.Index([10, 8, 7, 1], np.uint8))
    assert not skips_times(fitted, pd.Index([10, 8, 7, 6], np.uint8))
