import datetime
import io
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.helpers import Y, assert_conjugate, conjugate, warnings_of

COLUMNS = {
    "list": [3, 1, 2],
    "tuple": (3.0, 1.0, 2.0),
    "uint8": np.array([3, 1, 2], np.uint8),
    "float32": np.array([3, 1, 2], np.float32),
    "shuffled index": pd.Series([3, 1, 2], index=[9, 0, 4]),
    "nullable": pd.Series([3, 1, 2], dtype="Int64"),
    "categorical": pd.Series([3, 1, 2], dtype="category"),
    "objects": pd.Series([Decimal(3), 1, 2.0]),
    "polars": pl.Series([3, 1, 2]),
    "xarray": xr.DataArray([3, 1, 2], dims="row"),
    "masked": np.ma.array([3, 1, 2]),
}
GAPS = {
    "NaN": [3, np.nan, 2],
    "None": [3, None, 2],
    "NA": pd.Series([3, pd.NA, 2], dtype="Int64"),
    "NA object": pd.Series([3, pd.NA, 2], dtype=object),
    "categorical": pd.Series([3, None, 2], dtype="category"),
    "polars": pl.Series([3, None, 2]),
    "masked": np.ma.array([3, -99, 2], mask=[0, 1, 0]),
}


@ppl.model
def regression(x, y, scale=1):
    ppl.observe("y", dist.Normal(ppl.param("b", dist.Flat()) * (ppl.data("x", x) - 2), scale), y)


@pytest.mark.parametrize("kind", COLUMNS)
def test_any_kind_of_column_gives_the_same_density(kind):
    column, plain = COLUMNS[kind], np.array([3, 1, 2])
    assert_allclose(
        regression(column, column, column).logp({"b": 0.5}), stats.norm(0.5 * (plain - 2), plain).logpdf(plain).sum()
    )


@pytest.mark.parametrize("kind", list(COLUMNS)[2:])
@pytest.mark.parametrize("multiply", [lambda b, x: b * x, lambda b, x: x * b], ids=["left", "right"])
def test_a_bare_column_in_arithmetic_works_or_names_data(kind, multiply):
    model = ppl.model(lambda: ppl.factor("f", multiply(ppl.param("b", dist.Flat()), COLUMNS[kind])))()
    try:
        result = float(model.logp({"b": 0.5}))
    except ppl.ModelError as error:
        result = str(error)
    assert result == 3 or "ppl.data" in result


@pytest.mark.parametrize("kind", GAPS)
def test_missing_outcomes_are_left_out_and_missing_predictors_refused(kind):
    assert_allclose(regression([3, 1, 2], GAPS[kind]).logp({"b": 0.5}), stats.norm([0.5, 0]).logpdf([3, 2]).sum())
    with pytest.raises(ppl.ModelError, match=r'data\("x"\): the value at row 1 is missing'):
        regression(GAPS[kind], [3, 1, 2]).logp({"b": 0.5})


def test_a_fit_with_missing_outcomes_counts_them_fills_them_and_drops_them():
    model = conjugate(np.insert(Y, [1, 3], np.nan))
    fit, said = warnings_of(model)
    assert 'observe("y"): 2 of 8 values are missing' in said
    assert_conjugate(fit)
    assert np.isfinite(ppl.posterior_predictive(model, fit).posterior_predictive["y"]).all()
    terms = ppl.log_likelihood(model, fit).log_likelihood["y"]
    assert_allclose(terms, stats.norm(fit.posterior["mu"].values[..., None]).logpdf(Y))
    assert terms["y_dim_0"].values.tolist() == [0, 2, 3, 5, 6, 7]


def test_only_a_whole_vector_can_be_missing():
    def model(y):
        return ppl.model(lambda: ppl.observe("y", dist.MultivariateNormal(0, cov=np.eye(2)), y))()

    assert_allclose(model([[0, 1], [np.nan, np.nan]]).logp({}), stats.norm.logpdf([0, 1]).sum())
    with pytest.raises(ppl.ModelError, match=r"at index \(1, 0\) is missing.*cannot be left out"):
        model([[0, 1], [np.nan, 2]]).logp({})


def levels_and_codes(labels, declared=None):
    found = []

    @ppl.model
    def model():
        if declared is not None:
            ppl.dim("g", declared)
        found.append(ppl.index("g", labels))

    return model()._layout().dimensions["g"].labels.tolist(), found[0].tolist()


def test_the_order_of_labels():
    rows = ["b", "c", "a", "b"]
    for column in (
        rows,
        np.array(rows),
        pd.Series(rows, dtype="string"),
        pl.Series(rows),
        pl.Series(rows, dtype=pl.Categorical),
    ):
        assert levels_and_codes(column) == (["a", "b", "c"], [1, 2, 0, 1])
    order = ["c", "z", "b", "a"]
    for column in (
        pd.Categorical(rows, order),
        pd.Series(pd.Categorical(rows, order)),
        pl.Series(rows, dtype=pl.Enum(order)),
    ):
        assert levels_and_codes(column) == (order, [2, 0, 3, 2])
    assert levels_and_codes(pd.Categorical(rows, order), declared=["a", "c", "b"])[1] == [2, 1, 0, 2]
    assert levels_and_codes([10.0, 9.0], declared=[9, 10]) == ([9, 10], [1, 0])


def test_dates_of_any_kind_are_the_same_labels():
    days = [datetime.date(2024, 3, 1), datetime.date(2024, 1, 1)]
    zoned = pd.Series(pd.to_datetime(days, utc=True)).dt.tz_convert("Asia/Tokyo")
    for column in (days, pl.Series(days), pd.to_datetime(days), zoned):
        assert levels_and_codes(column, declared=np.array(["2024-01-01", "2024-03-01"], "M8[D]"))[1] == [1, 0]
    assert levels_and_codes(pd.PeriodIndex(days, freq="M")) == (["2024-01", "2024-03"], [1, 0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: ppl.data("x", [1, np.inf]), "at row 1 is infinite"),
        (
            lambda: ppl.data("x", pd.read_csv(io.StringIO("a;b\n1,5;2"), sep=";")["a"]),
            r"""data\("x"\) holds the text '1,5' at row 0""",
        ),
        (lambda: ppl.observe("y", dist.Normal(0, 1), pl.Series(["1", "2"])), "holds the text"),
        (lambda: ppl.data("x", pd.to_datetime(["2024-01-01"])), "holds dates"),
        (lambda: ppl.data("x", [[1], [1, 2]]), "differ in length"),
        (lambda: ppl.index("g", ["a", None]), r'index\("g"\): the label at row 1 is missing'),
        (lambda: ppl.index("g", pd.Series(["a", np.nan], dtype="category")), "at row 1 is missing"),
        (lambda: ppl.index("g", pl.Series(["a", None])), "at row 1 is missing"),
        (lambda: ppl.observe("y", dist.Bernoulli(0.5), pd.Series(["no"], dtype="category")), r"\.cat\.codes"),
        (lambda: ppl.param("a", dist.Normal(0, 1), shape=2)[pd.Series([0, 1], name="g")], "ppl.index for group"),
        (lambda: jnp.zeros(2).at[np.array([1, 2])].add(ppl.param("a", dist.Flat())), "indexed by 2 at row 1"),
        (lambda: ppl.index("g", [1, "1"]), "mix numbers and text"),
        (lambda: (ppl.index("g", ["a"]), ppl.index("g", ["a", "b"])), "'b' at row 1 is not in that dimension"),
        (lambda: ppl.dim("g", ["a", "a"]), "'a' is repeated"),
        (
            lambda: (ppl.dim("g", 2), ppl.data("x", [1, 2, 3], dims="g")),
            'has 3 entries along "g", but that dimension has 2',
        ),
    ],
)
def test_ambiguous_data_is_refused_with_its_place(body, message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.model(body)().logp({})


def test_labels_that_look_alike_draw_a_warning():
    model = ppl.model(lambda: (ppl.index("g", ["Ada", "ada ", "Bo"]), ppl.param("a", dist.Normal(0, 1), dims="g")))()
    with pytest.warns(ppl.SamplingWarning, match=r"\['Ada', 'ada '\]"):
        prior = ppl.prior_predictive(model, draws=2)
    assert_array_equal(prior.prior["g"], ["Ada", "Bo", "ada "])


@pytest.mark.parametrize("labelled", [lambda series: series, lambda series: series.rename_axis("g").to_xarray()])
def test_group_data_labelled_in_another_order_draws_a_warning(labelled):
    by_group = labelled(pd.Series({"c": 3.0, "a": 1.0, "b": 2.0}))
    with pytest.warns(ppl.SamplingWarning, match=r'data\("u"\).*another order'):
        ppl.model(lambda: (ppl.index("g", list("abc")), ppl.data("u", by_group, dims="g")))().logp({})


def test_an_outcome_with_no_rows_draws_a_warning():
    with pytest.warns(ppl.SamplingWarning, match=r'observe\("y"\) has no rows'):
        regression([], [])._layout().notify()
