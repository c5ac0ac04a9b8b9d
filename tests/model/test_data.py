import datetime
import io
from decimal import Decimal

import jax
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
from ppl._language.notices import notify
from tests.helpers import (
    Y,
    assert_conjugate,
    conjugate,
    warnings_of,
)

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
    "list of masked": list(np.ma.array([3, -99, 2], mask=[0, 1, 0])),
}


@ppl.model
def regression(x, y, scale=1):
    ppl.observe("y", dist.Normal(ppl.param("b", dist.Flat()) * (ppl.data("x", x) - 2), scale), y)


@pytest.mark.parametrize("kind", COLUMNS)
def test_any_kind_of_column_gives_the_same_density(kind):
    column, plain = COLUMNS[kind], np.array([3, 1, 2])
    expected = stats.norm(0.5 * (plain - 2), plain).logpdf(plain).sum()
    for x, y, scale in (column, plain, plain), (plain, column, plain), (plain, plain, column):
        assert_allclose(regression(x, y, scale).logp({"b": 0.5}), expected)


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


def test_only_a_whole_vector_of_shares_can_be_missing():
    def model(y):
        return ppl.model(lambda: ppl.observe("y", dist.Dirichlet([2, 3]), y))()

    assert_allclose(model([[0.4, 0.6], [np.nan, np.nan]]).logp({}), stats.beta.logpdf(0.4, 2, 3))
    with pytest.raises(ppl.ModelError, match=r"at index \(1, 0\) is missing.*cannot be left out"):
        model([[0.4, 0.6], [np.nan, 0.5]]).logp({})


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
    assert levels_and_codes(pd.PeriodIndex(days, freq="M")) == (list(pd.PeriodIndex(days[::-1], freq="M")), [1, 0])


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


def test_labels_that_look_alike_are_refused_unless_listed():
    @ppl.model
    def people(listed):
        if listed:
            ppl.dim("g", listed)
        ppl.index("g", ["Ada", "ada ", "Bo"])
        ppl.param("a", dist.Normal(0, 1), dims="g")

    with pytest.raises(ppl.ModelError, match=r"\['Ada', 'ada '\]"):
        ppl.prior_predictive(people(None), draws=2)
    prior = ppl.prior_predictive(people(["Ada", "Bo", "ada "]), draws=2)
    assert_array_equal(prior.prior["g"], ["Ada", "Bo", "ada "])


@pytest.mark.parametrize("labelled", [lambda series: series, lambda series: series.rename_axis("g").to_xarray()])
def test_group_data_labelled_in_another_order_follows_its_labels(labelled):
    by_group = labelled(pd.Series({"c": 3.0, "a": 1.0, "b": 2.0}))
    model = ppl.model(lambda: (ppl.index("g", list("abc")), ppl.factor("f", ppl.data("u", by_group, dims="g")[0])))
    assert model().logp({}) == 1


def test_an_outcome_with_no_rows_draws_a_warning():
    with pytest.warns(ppl.SamplingWarning, match=r'observe\("y"\) has no rows'):
        notify(regression([], [])._layout())


def observing(law, y):
    return float(ppl.model(lambda: ppl.observe("y", law, y))().logp({}))


@pytest.mark.parametrize("y", [np.array([10**19], np.uint64), [10**19], pl.Series([10**19], dtype=pl.UInt64)])
def test_huge_integers_keep_their_value(y):
    assert_allclose(observing(dist.Normal(1e19, 1e18), y), stats.norm(0, 1e18).logpdf(0))
    assert_allclose(regression(y, [1.0]).logp({"b": 1e-19}), stats.norm.logpdf(0))
    with jax.enable_x64(False):
        assert_allclose(regression([3 * 10**9], [3.0]).logp({"b": 1e-9}), stats.norm.logpdf(0), rtol=1e-5)


def test_rows_in_a_list_keep_their_masks():
    rows = [np.ma.array([1, -99], mask=[0, 1]), np.ma.array([2, 0])]
    assert_allclose(observing(dist.Normal(0, 1), rows), stats.norm.logpdf([1, 2, 0]).sum())


def test_an_array_that_the_body_reuses_is_read_as_it_was():
    @ppl.model
    def model():
        y, mean = np.zeros(2), np.zeros(2)
        for step in (1, 2):
            y[:], mean[:] = 3 * step, step
            ppl.observe(f"y{step}", dist.Normal(mean, 1), y)

    assert_allclose(model().logp({}), 2 * stats.norm.logpdf([2, 4]).sum())


def test_numbered_categories_are_classes_in_their_order():
    p = [0.1, 0.2, 0.7]
    for law in (dist.Categorical(p), dist.Mixture([0.5, 0.5], [dist.Categorical(p)] * 2)):
        assert_allclose(observing(law, pd.Series(pd.Categorical([1, 2, None], [1, 2, 3]))), np.log(0.1 * 0.2))
        assert_allclose(observing(law, pd.Categorical([0, 2])), np.log(0.1 * 0.7))
        with pytest.raises(ppl.ModelError, match=r"categories 1, 2, but .* 3 classes"):
            observing(law, pd.Categorical([1, 2]))


def test_tuples_and_huge_integers_are_labels():
    frame = pd.DataFrame({"site": ["b", "a", "b"], "year": [1, 2, 1]})
    index = pd.MultiIndex.from_frame(frame)
    for cells in (frame.apply(tuple, axis=1), index, index.to_flat_index(), [("b", 1), ("a", 2.0), ("b", np.int64(1))]):
        assert levels_and_codes(cells)[1] == [1, 0, 1]
        assert levels_and_codes(cells, declared=[("b", 1), ("a", 2)])[1] == [0, 1, 0]
    for ids in ([-1, 2**63, 2**63 + 1], [10**20, 10**20 + 1, 10**20 + 2]):
        assert levels_and_codes(ids[::-1]) == (ids, [2, 1, 0])
    with pytest.raises(ppl.ModelError, match="too large"):
        levels_and_codes([float(2**60 + 1)], declared=[2**60, 2**60 + 1])


@pytest.mark.parametrize(
    ("mean", "is_blind"),
    [
        (lambda k, a: jnp.where(k == 1, a[1], a[0]), True),
        (lambda k, a: a[0] * (k == 0) + a[1] * (k == 1), True),
        (lambda k, a: a[(k > 0.5).astype(int)], True),
        (lambda k, a: a[0] * k, True),
        (lambda k, a: jnp.where(np.isnan(k), a.mean(), jnp.where(k == 1, a[1], a[0])), False),
        (lambda k, a: a[0] * np.nanmean(k), False),
    ],
)
def test_a_later_term_may_not_take_a_gap_for_a_number(mean, is_blind):
    @ppl.model
    def model(t):
        k = ppl.observe("k", dist.Bernoulli(0.5), [0, 1, np.nan])
        ppl.observe("t", dist.Normal(mean(k, ppl.param("a", dist.Flat(), shape=2)), 1), t)

    a, k = np.array([1.0, 3.0]), np.array([0, 1, np.nan])
    terms = stats.norm(np.asarray(mean(k, a))).logpdf([0.0, 1.0, 2.0])
    assert_allclose(model([0, 1, np.nan]).logp({"a": a}), terms[:2].sum() + 2 * np.log(0.5))
    if is_blind:
        with pytest.raises(ppl.ModelError, match=r'observe\("t"\) at row 2 reads a missing value of observe\("k"\)'):
            model([0, 1, 2]).logp({"a": a})
    else:
        assert_allclose(model([0, 1, 2]).logp({"a": a}), terms.sum() + 2 * np.log(0.5))


RATINGS = ["low", "high", "middle"]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (RATINGS, r"pd\.Categorical\(.*ordered=True\)"),
        (pd.Series(RATINGS, dtype="category"), "ordered=True"),
        (pl.Series(RATINGS, dtype=pl.Categorical), "ordered=True"),
        ([1, 2, 3], "subtract 1"),
    ],
)
def test_ratings_that_cannot_be_read_get_their_remedy(y, message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.model(lambda: ppl.observe("y", dist.OrderedLogistic(0, [-1, 1]), y))().logp({})


@pytest.mark.parametrize(("first", "second"), [(1, 1), (0, 1), (1, 0), (0, 0)])
def test_a_later_term_may_not_take_the_gaps_of_two_outcomes_in_one_row_for_numbers(first, second):
    @ppl.model
    def model(knows_gaps):
        u = ppl.observe("u", dist.Bernoulli(0.5), [0, 1, np.nan])
        v = ppl.observe("v", dist.Bernoulli(0.5), [1, 1, np.nan])
        both = np.where(knows_gaps & np.isnan(u), 0.25, (u == first) & (v == second))
        ppl.observe("t", dist.Normal(ppl.param("a", dist.Flat()) * both, 1), np.zeros(3))

    assert_allclose(model(True).logp({"a": 0}), 4 * np.log(0.5) + 3 * stats.norm.logpdf(0))
    with pytest.raises(ppl.ModelError, match=r'at row 2 reads a missing value of observe\("u"\), observe\("v"\)'):
        model(False).logp({"a": 0})


def test_a_discrete_parameter_of_no_rows_is_refused_by_name():
    with pytest.raises(ppl.ModelError, match=r'param\("z"\) is discrete and has no entries'):
        ppl.model(lambda: ppl.observe("y", dist.Normal(ppl.param("z", dist.Bernoulli(0.5), shape=0), 1), []))().logp({})
