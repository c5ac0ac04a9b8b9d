"""A row's prediction and score are those that it has among all the fitted rows, or the call is refused."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import signal, sparse, stats

import ppl
from ppl import distributions as dist
from tests.helpers import ROOT, UNIT, made_up_fit, without_record

pytestmark = [pytest.mark.filterwarnings("error::ppl.SamplingWarning"), pytest.mark.usefixtures("unoptimised")]

rng = np.random.default_rng(0)
ROOMS = rng.permutation(np.repeat(np.arange(6), 4))
TABLE = pd.DataFrame(
    {
        "x": rng.normal(3, 2, 24),
        "w": rng.gamma(2, size=24),
        "school": np.array(["m", "k", "q"])[ROOMS // 2],
        "code": ROOMS,
        "room": np.array(list("fbdcea"))[ROOMS],
        "arm": pd.Categorical(rng.permutation(np.tile(["low", "high", "none"], 8)), ["none", "low", "high"]),
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(24), "D"),
        "y": rng.normal(size=24),
        "area": np.array([19.0, 11, 13, 5, 17, 7])[ROOMS],
    }
)
AREAS = pd.Series([5.0, 7, 11, 13, 17, 19, 23, 29], list("0abcdefz"))


def column(df, name):
    return df[name].to_numpy()


def slope(x):
    x = np.asarray(x, float)
    return x @ ppl.param("b", UNIT, shape=x.shape[1]) if x.ndim == 2 else x * ppl.param("b", UNIT)


def by_room(use):
    def body(df):
        room = ppl.index("room", df["room"])
        return use(ppl.param("a", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), dims="room"))[room]

    return body


def nested(df):
    school, room = ppl.index("school", df["school"]), ppl.index("room", df["room"])
    parent = pd.Series(school).groupby(room).first().to_numpy()
    means = ppl.param("means", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), dims="school")
    return ppl.param("a", dist.Normal(means[parent], 1), dims="room")[room]


def group_data(df):
    room = ppl.index("room", df["room"])
    area = ppl.data("area", AREAS[sorted(set(df["room"]))], dims="room")
    return ppl.param("a", dist.Normal(slope(area), 1), dims="room")[room] + area[room]


def from_the_table(summary):
    def body(df):
        room = ppl.index("room", df["room"])
        area = ppl.data("area", df.groupby("room")["area"].agg(summary), dims="room")
        return ppl.param("a", dist.Normal(slope(area), 1), dims="room")[room] + area[room]

    return body


def carried_over(x):
    decay = ppl.param("decay", UNIT) / 3
    return jax.lax.scan(lambda stock, spent: (decay * stock + spent,) * 2, 0.0, x)[1]


def correlated(df):
    room, factor = ppl.index("room", df["room"]), ppl.param("factor", dist.LKJCholesky(2, 2))
    ppl.dim("effect", ["level", "slope"])
    effects = ppl.param("z", UNIT, dims=("room", "effect")) @ factor.T * ppl.param("spread", dist.HalfNormal(1))
    return effects[room, 0] + effects[room, 1] * column(df, "x")


APART = {
    "a line": lambda df: slope(df["x"]),
    "constants": lambda df: slope(
        (column(df, "x") - ppl.constant("centre", df["x"].mean())) / ppl.constant("range", np.ptp(column(df, "x")))
    ),
    "a constant date": lambda df: slope(
        (column(df, "day") - ppl.constant("start", column(df, "day").min())) / np.timedelta64(1, "D")
    ),
    "a table": lambda df: slope(ppl.data("X", df[["x", "w"]])),
    "dummies of categories": lambda df: slope(pd.get_dummies(df["arm"])),
    "groups": by_room(lambda a: a),
    "a reference level": by_room(lambda a: a - a[0]),
    "ordered steps": by_room(jnp.cumsum),
    "centred effects": by_room(lambda a: a - a.mean()),
    "the last as reference": by_room(lambda a: a - a[-1]),
    "group data": group_data,
    "group data from the table": from_the_table("first"),
    "group data by a mean": from_the_table("mean"),
    "group data by position": lambda df: slope(
        AREAS[sorted(set(df["room"]))].to_numpy()[ppl.index("room", df["room"])]
    ),
    "a filled gap": lambda df: slope(np.nan_to_num(column(df, "x"), nan=3)),
    "nested groups": nested,
    "correlated slopes": correlated,
    "no dims": lambda df: ppl.param("a", UNIT, shape=6)[ppl.index("room", df["room"])],
    "counted codes": lambda df: ppl.param("a", UNIT, shape=column(df, "code").max() + 1)[column(df, "code")],
    "codes as numbers": lambda df: slope(ppl.index("room", df["room"])),
    "a spline": lambda df: ppl.spline("f", df["x"], 1, size=5),
    "a process": lambda df: ppl.gp.latent("f", ppl.gp.ExpQuad(1, 2), df["x"]),
    "a basis": lambda df: ppl.gp.latent("f", ppl.gp.ExpQuad(1, 3), df["x"], basis=30, boundary=4),
}
IN_ORDER = {
    "row numbers": lambda df: slope(np.arange(len(df))),
    "a lag": lambda df: slope(np.append(0, column(df, "x")[:-1])),
    "a running sum": lambda df: slope(column(df, "w").cumsum()),
    "carry-over": lambda df: carried_over(column(df, "w")),
    "carry-over by group": lambda df: carried_over(column(df, "w")) * by_room(lambda a: a - a[0])(df),
    "a frozen scale": lambda df: carried_over(column(df, "w") / ppl.constant("most", df["w"].max())),
}
NEITHER = {
    "a mean": lambda df: slope(column(df, "x") - df["x"].mean()),
    "a spread": lambda df: slope(column(df, "x") / (1 + column(df, "x").std())),
    "a maximum": lambda df: slope(column(df, "w") / df["w"].max()),
    "a first date": lambda df: slope((column(df, "day") - column(df, "day").min()) / np.timedelta64(1, "D")),
    "a median split": lambda df: slope(column(df, "x") > df["x"].median()),
    "ranks": lambda df: slope(df["x"].rank()),
    "codes by appearance": lambda df: ppl.param("a", UNIT, shape=6)[pd.factorize(column(df, "room"))[0]],
    "sorted codes": lambda df: ppl.param("a", UNIT, shape=6)[np.unique(column(df, "room"), return_inverse=True)[1]],
    "dummies of text": lambda df: slope(pd.get_dummies(column(df, "school"))),
    "dummies by polars": lambda df: slope(df["arm"].to_dummies()),
    "group means": lambda df: slope(pd.Series(column(df, "x")).groupby(column(df, "room")).transform("mean")),
    "group sizes": lambda df: slope(np.bincount(room := ppl.index("room", df["room"]))[room]),
    "a mean of the predictor": lambda df: (mean := slope(df["x"])) - mean.mean(),
    "a lead": lambda df: slope(np.append(column(df, "x")[1:], 0)),
    "a scaled carry-over": lambda df: carried_over(column(df, "w") / df["w"].max()),
    "a carry-over by codes": lambda df: (
        carried_over(column(df, "w")) * ppl.param("a", UNIT, shape=6)[pd.factorize(column(df, "room"))[0]]
    ),
}
BODIES = APART | IN_ORDER | NEITHER


@ppl.model
def regression(predictor, df):
    mean = ppl.deterministic("mean", predictor(df))
    ppl.observe("y", dist.Normal(mean, 1), df["y"])


def as_polars(table):
    texts = {
        name: [each if isinstance(each, str) else None for each in table[name]] for name in ("school", "room", "arm")
    }
    frame = pl.DataFrame({name: texts.get(name, np.asarray(table[name])) for name in table})
    return frame.cast({"arm": pl.Enum(list(TABLE["arm"].cat.categories))})


def selections(seed):
    """One row, some in another order and with repeats, and those of two rooms."""
    rng = np.random.default_rng(seed)
    rooms = np.flatnonzero(np.isin(ROOMS, rng.choice(6, 2, replace=False)))
    return [rng.integers(24, size=1), rng.integers(24, size=rng.choice([7, 24])), rooms]


def means(predictor, table, fit, **options):
    return ppl.predict(regression(predictor, table), fit, seed=1, keep="mean", **options).predictions["mean"].values


def as_pandas(table):
    return table.reset_index(drop=True)


def cases(names):
    for number, name in enumerate(names):
        needs_pandas = name == "dummies of categories" or name.startswith(("group data from", "group data by a"))
        is_polars = name == "dummies by polars" or (number % 2 and not needs_pandas)
        yield pytest.param(name, number, as_polars if is_polars else as_pandas, id=name)


@pytest.mark.parametrize(("name", "seed", "held"), list(cases(APART)))
@pytest.mark.sweep
def test_rows_that_are_apart_come_out_as_among_all_the_rows(name, seed, held):
    predictor = APART[name]
    fit = made_up_fit(regression(predictor, held(TABLE)))
    expected = means(predictor, held(TABLE), fit)
    for rows, alone in zip(selections(seed), [False, True, False], strict=True):
        assert_allclose(means(predictor, held(TABLE.iloc[rows]), fit, alone=alone), expected[..., rows], atol=1e-9)

    # Rows with labels and values that the fitted ones lacked leave the others as they were.
    grown = held(pd.concat([TABLE[:2].assign(room=["0", "z"], x=[-0.9, 8.1]), TABLE[5:11]]))
    has_rooms = "room" in regression(predictor, held(TABLE))._layout().dimensions
    options = {"new_levels": {"room": "sample"}} if has_rooms else {}
    if name in ("ordered steps", "centred effects", "the last as reference", "no dims", "codes as numbers"):
        with pytest.raises(ppl.ModelError, match=r"^predict: "):
            means(predictor, grown, fit, **options)
    else:
        assert_allclose(means(predictor, grown, fit, **options)[..., 2:], expected[..., 5:11], atol=1e-9)


@ppl.model
def weekly(predictor, df):
    ppl.dim("week", df["week"])
    mean = ppl.deterministic("mean", predictor(df), dims="week")
    ppl.observe("y", dist.Normal(mean, 1), df["y"], dims="week")


def by_hand(name, table, fit):
    """What a body of `IN_ORDER` makes of a series, by NumPy and SciPy."""
    draws = {key: values.values[0] for key, values in fit.posterior.items()}
    plain = {
        "row numbers": np.arange(len(table)),
        "a lag": table["x"].shift(fill_value=0),
        "a running sum": table["w"].cumsum(),
    }
    if name in plain:
        return np.outer(draws["b"], plain[name])
    stocks = np.array([signal.lfilter([1], [1, -decay / 3], table["w"]) for decay in draws["decay"]])
    if name == "carry-over by group":
        return stocks * (fit.posterior["a"].sel(room=list(table["room"])).values[0] - draws["a"][:, :1])
    return stocks / (TABLE["w"].max() if name == "a frozen scale" else 1)


@pytest.mark.parametrize(("name", "seed", "held"), list(cases(IN_ORDER)))
@pytest.mark.slow
def test_rows_in_order_take_any_inputs_from_the_fitted_start_or_alone(name, seed, held):
    weeks = TABLE.assign(week=np.arange(24) + 10)
    fit = made_up_fit(weekly(IN_ORDER[name], held(weeks)))
    other = weeks.sample(30, replace=True, random_state=seed).assign(week=np.arange(30) + 10, w=lambda t: 9 * t["w"])

    def found(table, **options):
        return ppl.predict(weekly(IN_ORDER[name], held(table)), fit, keep="mean", **options).predictions["mean"][0]

    assert_allclose(found(other), by_hand(name, other, fit))
    assert_allclose(found(other[7:12], alone=True), by_hand(name, other[7:12], fit))
    with pytest.raises(ppl.ModelError, match=r"^predict: .*pass alone=True"):
        found(other[7:12])
    with pytest.raises(ppl.ModelError, match="skip some times"):
        found(other.iloc[[*range(24), 29]])


@pytest.mark.parametrize(
    "order", ["rising", *(pytest.param(each, marks=pytest.mark.slow) for each in ("falling", "shuffled"))]
)
@pytest.mark.parametrize(("name", "seed", "held"), list(cases(NEITHER)))
def test_a_statistic_that_was_not_frozen_is_refused_alone_too(name, seed, held, order):
    """Sorted rows have their extremes and their first codes in the first row, so that no first rows show them."""
    columns = {key: TABLE[key].sort_values(ascending=order == "rising").array for key in TABLE}
    table = TABLE if order == "shuffled" else pd.DataFrame(columns)
    fit = made_up_fit(regression(NEITHER[name], held(table)))
    for rows in [20], np.arange(9, 22):
        with pytest.raises(ppl.ModelError, match=r"^predict: ") as refusal:
            means(NEITHER[name], held(table.iloc[rows]), fit, alone=True)
        assert "alone=True" not in str(refusal.value)


@pytest.mark.parametrize("held", [as_pandas, as_polars])
@pytest.mark.parametrize(
    ("gap", "predictor"),
    [
        ("x", lambda df: slope(column(df, "x") > 3)),
        ("x", lambda df: slope(np.nan_to_num(column(df, "x"), nan=np.nanmedian(column(df, "x"))))),
        ("x", lambda df: slope(np.nan_to_num(column(df, "x"), nan=np.nanmax(column(df, "x"))))),
        ("school", lambda df: slope(column(df, "school") == "k")),
        ("arm", lambda df: slope(np.asarray(df["arm"]) == "low")),
        ("day", lambda df: slope(column(df, "day") > np.datetime64("2020-01-09"))),
    ],
)
def test_a_gap_that_the_fitted_rows_lacked_is_refused(gap, predictor, held):
    fit = made_up_fit(regression(predictor, held(TABLE)))
    table = TABLE[:5].assign(**{gap: TABLE[gap][:5].mask(np.arange(5) == 3)})
    with pytest.raises(ppl.ModelError, match=r"^predict: observe"):
        means(predictor, held(table), fit, alone=True)


@pytest.mark.parametrize("gap", [0, 5])
def test_a_gap_is_not_filled_from_the_other_new_rows(gap):
    def filled(df):
        return slope(ppl.data("x", df["x"].fillna(df["x"].median())))

    table = TABLE[:6].assign(x=np.where(np.arange(6) == gap, np.nan, np.arange(6)))
    with pytest.raises(ppl.ModelError, match="comes out otherwise"):
        means(filled, table, made_up_fit(regression(filled, TABLE)), alone=True)


def test_a_gap_is_allowed_if_the_body_fills_it_or_does_not_read_it():
    fit = made_up_fit(regression(APART["a filled gap"], TABLE))
    found = means(APART["a filled gap"], TABLE[:2].assign(x=[np.nan, 1], school=None, y=np.nan), fit)
    assert_allclose(found, fit.posterior["b"].values[..., None] * [3, 1])


@pytest.mark.parametrize("name", ["constants", "nested groups", "ordered steps", "a mean", "sorted codes"])
def test_scores_follow_the_same_rule_after_saving(name, tmp_path):
    predictor, rows = BODIES[name], [17, 3]
    ppl.save(made_up_fit(regression(predictor, TABLE)), tmp_path / "fit.nc")
    fit, other = ppl.load(tmp_path / "fit.nc"), regression(predictor, TABLE.iloc[rows])
    if name in NEITHER:
        for call in (ppl.log_likelihood, ppl.posterior_predictive):
            with pytest.raises(ppl.ModelError, match=r'observe\("y"\).*ppl\.constant'):
                call(other, fit)
    else:
        expected = stats.norm.logpdf(TABLE["y"], means(predictor, TABLE, fit))[..., rows]
        assert_allclose(ppl.log_likelihood(other, fit).log_likelihood["y"], expected)


@pytest.mark.parametrize("keep_record", [True, False])
@pytest.mark.parametrize("rows", [1, 5])
def test_one_row_or_a_flat_grid_cannot_hide_a_mean(rows, keep_record):
    fit = made_up_fit(regression(NEITHER["a mean"], TABLE))
    with pytest.raises(ppl.ModelError, match="comes out otherwise for a row"):
        means(NEITHER["a mean"], TABLE[:rows].assign(x=1.0), fit if keep_record else without_record(fit))


def test_a_derived_value_is_refused_only_if_it_is_wanted():
    @ppl.model
    def model(x, y=None):
        ppl.deterministic("z", (x - x.mean()) * (b := ppl.param("b", UNIT)))
        ppl.deterministic("average", (b * x).mean())
        ppl.observe("y", dist.Normal(b * x, 1), y)

    fit, x = made_up_fit(model(column(TABLE, "x"), TABLE["y"])), np.array([1.0, 3])
    with pytest.raises(ppl.ModelError, match=r'deterministic\("z"\).*keep='):
        ppl.predict(model(x), fit)
    assert_allclose(ppl.predict(model(x), fit, keep=["y", "average"]).predictions["average"], 2 * fit.posterior["b"])


def test_a_body_that_did_not_pass_predicts_after_the_fitted_rows():
    fit, longer = made_up_fit(regression(IN_ORDER["a lag"], TABLE)), pd.concat([TABLE, TABLE[:2]], ignore_index=True)
    lags = np.append(0, longer["x"][:-1])
    assert_allclose(means(IN_ORDER["a lag"], longer, fit), fit.posterior["b"].values[..., None] * lags)
    with pytest.raises(ppl.ModelError, match="comes out otherwise"):
        means(NEITHER["a mean"], longer, made_up_fit(regression(NEITHER["a mean"], TABLE)))


def test_later_rows_of_a_trend_are_not_taken_for_the_first():
    trend = ppl.model(lambda df: ppl.observe("y", dist.Normal(slope(np.arange(len(df))), 1), df.get("y")))
    fit, later = made_up_fit(trend(TABLE[:10])), TABLE.drop(columns="y")
    assert ppl.predict(trend(later), fit).predictions["y"].shape[-1] == 24
    with pytest.raises(ppl.ModelError, match="pass the fitted rows too"):
        ppl.predict(trend(later[10:]), fit)


def test_dates_in_an_index_tell_later_rows_from_the_fitted_ones():
    series = ppl.model(lambda y: ppl.observe("y", dist.AR(ppl.param("b", UNIT, shape=1), 1, len(y)), y))
    y = pd.Series(np.arange(8.0), pd.date_range("2020-01-01", periods=8))
    with pytest.raises(ppl.ModelError, match="pass the fitted rows too"):
        ppl.predict(series(y[4:] * np.nan), made_up_fit(series(y[:4])))


def test_a_lagged_outcome_forecasts_one_step_only():
    lagged = ppl.model(lambda y: ppl.observe("y", dist.Normal(slope(y.shift(1).fillna(0)), 1e-9), y))
    fit = made_up_fit(lagged(TABLE["w"]))
    found = ppl.predict(lagged(TABLE["w"].reindex(range(25))), fit).predictions["y"][..., -1]
    assert_allclose(found, fit.posterior["b"] * TABLE["w"][23])
    with pytest.raises(ppl.ModelError, match="an outcome that is missing"):
        ppl.predict(lagged(TABLE["w"].reindex(range(26))), fit)


DERIVED = {
    "a difference": lambda df: df["w"].diff()[1:],
    "a ratio": lambda df: df["w"] / df["area"],
    "single precision": lambda df: np.log(df["w"].astype("float32") / df["area"].astype("float32")),
}


@pytest.mark.slow
@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_lag_of_a_derived_outcome_forecasts_one_step_only(derive):
    @ppl.model
    def lagged(df):
        y = derive(df)
        ppl.observe("y", dist.Normal(slope(y.shift(1).fillna(0).to_numpy()), 1e-9), y.to_numpy())

    table = TABLE[["w", "area"]]
    fit = made_up_fit(lagged(table))
    ahead = table.reindex(range(26)).fillna({"area": 1})
    found = ppl.predict(lagged(ahead[:25]), fit).predictions["y"][..., -1]
    assert_allclose(found, fit.posterior["b"] * derive(table)[23], atol=1e-7)
    with pytest.raises(ppl.ModelError, match="an outcome that is missing"):
        ppl.predict(lagged(ahead), fit)


def lagged_with_zero(y):
    return y, y.shift(1).fillna(0)


LAGS = {
    "below a threshold": (TABLE[["w"]], lambda df: (df["w"], df["w"].shift(1) < 2)),
    "carried forward from the top": (TABLE[["w"]].cumsum(), lambda df: (df["w"], df["w"].ffill().shift(1).fillna(0))),
    "two columns with gaps": (TABLE[["w", "area"]], lambda df: lagged_with_zero(df["w"] / df["area"])),
    "flags": (TABLE[["w"]] > 2, lambda df: lagged_with_zero(df["w"].astype(float))),
    "text": (TABLE[["school"]], lambda df: lagged_with_zero(df["school"].map({"k": 1.0, "m": 2.0, "q": 3.0}))),
    "dates": (TABLE[["day"]], lambda df: lagged_with_zero(df["day"].diff().dt.days[1:])),
}


@pytest.mark.slow
@pytest.mark.parametrize(("table", "prepare"), LAGS.values(), ids=LAGS)
def test_a_missing_lag_is_found_whatever_its_type_and_its_stand_in(table, prepare):
    @ppl.model
    def lagged(df):
        y, lag = prepare(df)
        ppl.observe("y", dist.Normal(slope(lag.to_numpy(float)), 1e-9), y.to_numpy(float))

    fit = made_up_fit(lagged(table))
    one_ahead = table.reindex(range(25))
    _, lag = prepare(one_ahead)
    found = ppl.predict(lagged(one_ahead), fit).predictions["y"][..., -1]
    assert_allclose(found, fit.posterior["b"] * lag[24], atol=1e-7)
    with pytest.raises(ppl.ModelError, match="an outcome that is missing"):
        ppl.predict(lagged(table.reindex(range(26))), fit)


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], [5.0]])
def test_a_missing_lag_is_found_in_another_series_that_has_hardly_any_values(start):
    lagged = ppl.model(lambda y: ppl.observe("y", dist.Normal(slope(y.shift(1).fillna(0)), 1), y))
    with pytest.raises(ppl.ModelError, match="an outcome that is missing"):
        ppl.predict(lagged(pd.Series([*start, np.nan, np.nan])), made_up_fit(lagged(TABLE["w"])), alone=True)


@pytest.mark.slow
@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_lag_of_another_outcome_reaches_one_step_as_a_column_and_any_number_as_what_observe_returns(fill):
    @ppl.model
    def leading(df, is_column):
        returned = ppl.observe("x", dist.Normal(7, 1e-9), df["x"])
        x = df["x"].fillna(fill).to_numpy() if is_column else returned
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * x[:-1], 1e-9), df["y"][1:].to_numpy())

    table = TABLE[["x", "y"]]
    for is_column, rows, lag in ((True, 25, table["x"][23]), (False, 27, 7)):
        fit = made_up_fit(leading(table, is_column))
        found = ppl.predict(leading(table.reindex(range(rows)), is_column), fit, given=()).predictions["y"][..., -1]
        assert_allclose(found, fit.posterior["b"] * lag, atol=1e-7)
    with pytest.raises(ppl.ModelError, match=r'an outcome that is missing, of observe\("x"\)'):
        ppl.predict(leading(table.reindex(range(26)), True), made_up_fit(leading(table, True)))


@pytest.mark.slow
def test_a_missing_lag_is_found_in_any_group_of_a_loop():
    @ppl.model
    def looping(df):
        b = ppl.param("b", UNIT)
        for group, y in df.groupby("school")["w"]:
            ppl.observe(group, dist.Normal(b * y.shift(1).fillna(0).to_numpy(), 1), y.to_numpy())

    table = TABLE[["school", "w"]].sort_values("school", ignore_index=True)
    others = table.assign(w=table["w"].mask(table.index.isin([6, 7])))
    with pytest.raises(ppl.ModelError, match=r'an outcome that is missing, of observe\("k"\)'):
        ppl.predict(looping(others), made_up_fit(looping(table)), alone=True)


@pytest.mark.slow
def test_gaps_in_unread_arguments_do_not_stop_a_forecast():
    @ppl.model
    def carrying_over(df, unread):
        ppl.observe("y", dist.Normal(slope(df["x"].cumsum()), 1e-9), df["y"])

    unread = {"matrix": sparse.eye(3, format="csr"), "flags": pl.Series([True, None, None])}
    table = TABLE.assign(notes=None, tags=[["a"], None] * 12, when=TABLE["day"].dt.tz_localize("UTC"), never=pd.NaT)
    ahead = table.reindex(range(27)).fillna({"x": 1})
    fit = made_up_fit(carrying_over(table, unread))
    found = ppl.predict(carrying_over(ahead, unread), fit).predictions["y"][..., -1]
    assert_allclose(found, fit.posterior["b"] * ahead["x"].sum())


def test_a_missing_predictor_is_refused_by_row():
    fit = made_up_fit(regression(APART["a line"], TABLE))
    with pytest.raises(ppl.ModelError, match=r"row 1 reads a missing value, as of df\['x'\]"):
        ppl.log_likelihood(regression(APART["a line"], TABLE[:2].assign(x=[1, np.nan])), fit)


def test_weights_that_read_other_rows_matter_to_scores_alone():
    model = ppl.model(
        lambda df: ppl.observe("y", dist.Normal(slope(df["x"]), 1), df["y"], weights=df["w"] / df["w"].mean())
    )
    fit = made_up_fit(model(TABLE))
    ppl.predict(model(TABLE[:3]), fit)
    with pytest.raises(ppl.ModelError, match="comes out otherwise"):
        ppl.log_likelihood(model(TABLE[:3]), fit)


def test_a_clip_that_no_fitted_row_reaches_is_found():
    def clipped(df):
        x = column(df, "x")
        return slope(np.minimum(x, x.mean() + 3 * x.std()))

    with pytest.raises(ppl.ModelError, match="comes out otherwise"):
        means(clipped, TABLE[:1].assign(x=50.0), made_up_fit(regression(clipped, TABLE)))


@pytest.mark.parametrize("start", [0, 1])
def test_codes_of_the_users_own_need_the_fitted_labels_first(start):
    @ppl.model
    def model(rooms, labels):
        ppl.dim("room", labels)
        mean = ppl.deterministic("mean", ppl.param("a", UNIT, dims="room")[rooms - start])
        ppl.observe("y", dist.Normal(mean, 1), None)

    codes, labels = pd.factorize(TABLE["room"])
    fit = made_up_fit(model(codes + start, labels))
    found = ppl.predict(model(np.array([4, 6]) + start, [*labels, "z"]), fit, new_levels={"room": "typical"})
    assert_allclose(found.predictions["mean"], fit.posterior["a"][..., [4, 4]] * [1, 0])
    for rooms in "c", "fbdcea":
        with pytest.raises(ppl.ModelError, match="list the fitted labels first"):
            ppl.predict(model(np.arange(len(rooms)) + start, list(rooms)), fit)


def test_a_table_of_groups_that_is_read_by_position_must_be_in_order():
    @ppl.model
    def model(df, rooms):
        ppl.observe("y", dist.Normal(slope(column(rooms, "area")[ppl.index("room", df["room"])]), 1), df["y"])

    rooms = AREAS[1:-1].rename_axis("room").reset_index(name="area")
    with pytest.raises(ppl.ModelError, match=r'observe\("y"\)'):
        ppl.predict(
            model(TABLE.drop_duplicates("room").sort_values("room"), rooms[::-1]), made_up_fit(model(TABLE, rooms))
        )


def test_data_may_be_held_in_a_dict_of_any_order_or_in_an_object():
    class Held:
        def __init__(self, names, rows):
            self.columns_by_name = {name: column(TABLE, name)[:rows] for name in names}
            self.y = column(TABLE, "y")[:rows]

    @ppl.model
    def model(held):
        mean = ppl.deterministic("mean", slope(np.column_stack(list(held.columns_by_name.values()))))
        ppl.observe("y", dist.Normal(mean, 1), held.y)

    fit = made_up_fit(model(Held("xw", 24)))
    found = ppl.predict(model(Held("wx", 3)), fit).predictions["mean"]
    assert_allclose(found, fit.posterior["b"].values @ TABLE[["x", "w"]][:3].to_numpy().T)


def test_new_levels_go_by_dimension():
    def predictor(df):
        arm = ppl.index("arm", np.asarray(df["arm"]))
        return APART["groups"](df) + ppl.param("effect", UNIT, dims="arm")[arm]

    fit, new_room = made_up_fit(regression(predictor, TABLE)), TABLE[:1].assign(room="z", arm="low")
    for new_levels in ("typical", {"room": "typical"}):
        assert_allclose(
            means(predictor, new_room, fit, new_levels=new_levels)[..., 0], fit.posterior["effect"].sel(arm="low")
        )
        with pytest.raises(ppl.ModelError, match="""has not seen 'lwo' in "arm\""""):
            means(predictor, new_room.assign(arm="lwo"), fit, new_levels=new_levels)
    both = {"room": "typical", "arm": "typical"}
    assert_allclose(means(predictor, new_room.assign(arm="medium"), fit, new_levels=both), 0)
    with pytest.raises(ppl.ModelError, match="new_levels names 'rom'"):
        means(predictor, new_room, fit, new_levels={"rom": "sample", "room": "sample"})


def test_cross_validation_refuses_a_predictor_that_holds_the_outcomes_of_other_rows():
    encoded = regression(lambda df: slope(df.groupby("room")["y"].transform("mean")), TABLE)
    with pytest.raises(ppl.ModelError, match=r'observe\("y"\).*outcomes of other rows'):
        ppl.cross_validate(encoded)


@ppl.model
def stored(df):
    """The fits of this model in `fixtures` were made by the releases that their formats belong to."""
    room = ppl.index("room", df["room"])
    a = ppl.param("a", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), dims="room")
    mean = ppl.deterministic("mean", (a - a[0])[room] + ppl.param("b", UNIT) * ppl.data("x", df["x"]))
    ppl.observe("y", dist.Normal(mean, 1), df.get("y"))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_fits_of_every_format_predict(version):
    fit, rows = ppl.load(ROOT / "tests" / "fixtures" / f"fit-{version}-rooms.nc"), [9, 2]
    found = ppl.predict(stored(TABLE.iloc[rows].drop(columns="y")), fit).predictions["mean"]
    assert_allclose(found, fit.posterior["mean"][..., rows])
    scores = ppl.log_likelihood(stored(TABLE), fit).log_likelihood["y"]
    assert_allclose(scores, stats.norm.logpdf(TABLE["y"], fit.posterior["mean"]))


@ppl.model
def by_levels(levels, rooms):
    ppl.dim("room", levels)
    effects = ppl.param("a", UNIT, dims="room")
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", (effects - effects[0])[ppl.index("room", rooms)]), 1), None)


@ppl.model
def panel(table):
    ppl.dim("year", table.columns)
    steps = dist.Normal(0, ppl.param("step", dist.HalfNormal(1)))
    ppl.observe("y", dist.RandomWalk(steps, table.shape[1]), table, dims=("firm", "year"))


FIRMS = pd.DataFrame(np.arange(12.0).reshape(3, 4), columns=[2000, 2001, 2002, 2003])
OF_FORMAT_3 = {
    "carry-over": weekly(IN_ORDER["carry-over"], TABLE.assign(week=range(10, 34))),
    "a mean": regression(NEITHER["a mean"], TABLE),
    "nested groups": regression(nested, TABLE),
    "declared levels": by_levels(list("abc"), list("abcab")),
    "a panel": panel(FIRMS),
}


def of_format_3(name):
    """A fit with the record that the release of that format made for the same model and draws."""
    fit = made_up_fit(OF_FORMAT_3[name])
    fit.posterior.attrs["ppl_model"] = json.loads((ROOT / "tests" / "fixtures" / "records-3.json").read_text())[name]
    return fit


def test_a_verdict_of_format_3_tells_rows_in_order_from_a_statistic():
    fit, other = of_format_3("carry-over"), TABLE[::-1].assign(week=range(10, 34))
    for table, alone in (other, False), (other[5:9], True):
        found = ppl.predict(weekly(IN_ORDER["carry-over"], table), fit, alone=alone).predictions["mean"][0]
        assert_allclose(found, by_hand("carry-over", table, fit))
    with pytest.raises(ppl.ModelError, match="pass alone=True"):
        ppl.predict(weekly(IN_ORDER["carry-over"], other[5:9]), fit)
    for rows in 1, 5:
        with pytest.raises(ppl.ModelError, match="comes out otherwise"):
            means(NEITHER["a mean"], TABLE[:rows], of_format_3("a mean"), alone=True)


@pytest.mark.slow
def test_a_verdict_of_format_3_keeps_its_levels_and_its_times():
    fit = of_format_3("nested groups")
    assert_allclose(means(nested, TABLE[3:5], fit), fit.posterior["a"].sel(room=list(TABLE["room"][3:5])))
    fit = of_format_3("declared levels")
    found = ppl.predict(by_levels(list("cb"), ["b"]), fit).predictions["mean"][..., 0]
    assert_allclose(found, fit.posterior["a"][..., 1] - fit.posterior["a"][..., 0])
    fit = of_format_3("a panel")
    assert ppl.predict(panel(FIRMS[:2].reindex(columns=range(2000, 2006))), fit).predictions["y"].shape[2:] == (2, 6)
    with pytest.raises(ppl.ModelError, match="pass alone=True"):
        ppl.predict(panel(FIRMS.set_axis(range(2004, 2008), axis=1)), fit)
