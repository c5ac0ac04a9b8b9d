"""Constants, fixed values and latent rows whose labels come in another order, or mean other rows."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._language.notices import notify
from tests.helpers import UNIT, assert_follows, assert_mean, made_up_fit

pytestmark = [pytest.mark.filterwarnings("error::ppl.SamplingWarning"), pytest.mark.usefixtures("unoptimised")]
TABLE = pd.DataFrame({"age": [1.0, 3, 2], "dose": [10.0, 50, 30]})
ROWS = pd.DataFrame({"g": list("aabbcc"), "x": [0.0, 2, 10, 12, 20, 22]})


def means(model, fit, **options):
    return ppl.predict(model, fit, seed=1, **options).predictions["mean"].values


@ppl.model
def centred(table, statistic):
    centre = ppl.constant("centre", statistic(table))
    ppl.dim("predictor", table.columns)
    x = ppl.data("x", table, dims=("row", "predictor")) - centre
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", x @ ppl.param("b", UNIT, dims="predictor")), 1), None)


@pytest.mark.parametrize(
    "statistic", [pd.DataFrame.mean, lambda t: t.mean().to_frame().T, lambda t: xr.DataArray(t).mean("dim_0")]
)
def test_a_labelled_constant_follows_its_columns(statistic):
    fit, new = made_up_fit(centred(TABLE, statistic)), pd.DataFrame({"dose": [31.0], "age": [4.0]})
    assert_allclose(means(centred(new, statistic), fit)[..., 0], fit.posterior["b"].values @ [2, 1])


@ppl.model
def within(rows, levels=None, wrap=lambda centres: centres):
    if levels:
        ppl.dim("g", levels)
    codes = ppl.index("g", rows["g"])
    centre = ppl.constant("centre", wrap(rows.groupby("g")["x"].mean()))
    mean = ppl.param("b", UNIT, dims="g")[codes] * (rows["x"].to_numpy() - centre[codes])
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", mean), 1), None)


def test_a_constant_for_each_group_is_matched_or_refused():
    fit, new = made_up_fit(within(ROWS)), pd.DataFrame({"g": ["c"], "x": [24.0]})
    for levels in None, list("abc"), ["c"], list("cab"):
        assert_allclose(means(within(new, levels), fit)[..., 0], 3 * fit.posterior["b"].sel(g="c"))
    with pytest.raises(ppl.ModelError, match=r'constant\("centre"\) has an entry for each fitted "g"'):
        means(within(pd.DataFrame({"g": ["d"], "x": [0.0]})), fit, new_levels="sample")


@pytest.mark.parametrize("has_fit", [False, True])
def test_a_constant_takes_the_order_of_its_dimension(has_fit):
    fit = made_up_fit(within(ROWS)) if has_fit else None
    prior = ppl.prior_predictive(within(ROWS, list("cab")), fit=fit, draws=2, seed=1).prior
    assert_allclose(prior["mean"][..., -1], prior["b"].sel(g="c"))


@pytest.mark.parametrize(("rows", "levels"), [(ROWS, "cab"), (ROWS[4:], "c")])
def test_a_constant_without_labels_stays_with_its_groups(rows, levels):
    fit = made_up_fit(within(ROWS, wrap=np.asarray))
    assert_allclose(means(within(rows, list(levels), np.asarray), fit)[..., -1], fit.posterior["b"].sel(g="c"))


@ppl.model
def levelled(groups, y=None):
    codes = ppl.index("g", groups)
    mean = ppl.param("a", UNIT, dims="g")[codes] + ppl.param("shift", UNIT)
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", mean), 1), y)


LEVELS = pd.Series({"c": 3.0, "b": 2.0, "a": 1.0})


@pytest.mark.parametrize(
    "a", [LEVELS, xr.DataArray(LEVELS, dims="g"), pd.Series([1.0, 2, 3]), pd.Series([1.0, 2, 3], ["A", "b", "c"])]
)
def test_values_for_a_parameter_follow_their_labels(a):
    model, values = levelled(list("abc"), [1, 2, 3]), {"a": a, "shift": 0}
    expected = stats.norm.logpdf([1, 2, 3, 0, 0, 0, 0]).sum()
    assert_allclose([model.logp(values), model.condition({"a": a}).logp({"shift": 0})], expected)
    assert_allclose(model.log_density().unconstrain(values), [1, 2, 3, 0])
    with pytest.raises(ppl.ModelError, match=r"""param\("a"\).* lacks 'c' of "g\""""):
        model.condition({"a": LEVELS.rename({"c": "d"})})


def test_a_table_of_values_follows_the_labels_of_both_axes():
    model = ppl.model(lambda: (ppl.dim("u", ["a", "b"]), ppl.dim("v", [7, 9]), ppl.param("w", UNIT, dims=("u", "v"))))()
    table = pd.DataFrame([[4.0, 3], [2, 1]], ["b", "a"], [9, 7])
    labelled = xr.DataArray(table, dims=("u", "v"))
    for w in table, labelled.T, table.rename_axis(index="u", columns="v").T:
        assert_allclose(model.log_density().unconstrain({"w": w}), [1, 2, 3, 4])
    assert_allclose(model.log_density().unconstrain({"w": labelled.sel(v=7)}), [1, 1, 3, 3])


def test_a_named_index_of_numbers_holds_labels():
    density = ppl.model(lambda: (ppl.dim("g", [2, 0, 1]), ppl.param("a", UNIT, dims="g")))().log_density()
    assert_allclose(density.unconstrain({"a": pd.Series([10, 11, 12]).rename_axis("clinic")}), [12, 10, 11])
    shifted = pd.Series([10, 11, 12], [1, 2, 3])
    assert_allclose(density.unconstrain({"a": shifted}), [10, 11, 12])
    for name in ("clinic", "g"):
        with pytest.raises(ppl.ModelError, match='lacks 0 of "g"'):
            density.unconstrain({"a": shifted.rename_axis(name)})


def test_values_that_were_fixed_do_not_pass_to_other_groups():
    fixed = {"a": [1.0, 2, 3]}
    fit = made_up_fit(levelled(list("abc")).condition(fixed))
    with pytest.raises(ppl.ModelError, match="""lacks 'd' of "g\""""):
        means(levelled(list("bcd")).condition(fixed), fit, new_levels="sample")


@pytest.mark.parametrize("a", [LEVELS, LEVELS[["c", "a"]], [1.0, 3]])
def test_a_fixed_parameter_predicts_for_some_of_its_groups(a):
    fit = made_up_fit(levelled(list("abc")).condition({"a": [1.0, 2, 3]}))
    assert_allclose(
        means(levelled(["c", "a"]).condition({"a": a}), fit), fit.posterior["shift"].values[..., None] + [3, 1]
    )


LATENT = {
    "effect": lambda frame: ppl.param("z", UNIT, dims="row"),
    "class": lambda frame: ppl.param("z", dist.Bernoulli(0.5), dims="row"),
    "imputed": lambda frame: ppl.observe("x", UNIT, frame["x"], dims="row", impute=True),
}


@pytest.mark.sweep
@pytest.mark.parametrize("latent", LATENT)
@pytest.mark.parametrize("rows", [2, 3, 4])
def test_new_rows_that_count_from_zero_are_not_taken_for_the_fitted_ones(latent, rows):
    @ppl.model
    def model(frame):
        ppl.dim("row", frame.index)
        mean = ppl.deterministic("mean", LATENT[latent](frame) + ppl.data("w", frame["w"], dims="row"))
        ppl.observe("y", dist.Normal(mean, 1), frame.get("y"), dims="row")

    frame = pd.DataFrame({"x": [np.nan, 1, 2, np.nan], "w": [1.0, 2, 3, 4], "y": 0.5})
    fit = made_up_fit(model(frame[:3]), draws=500, z=1 if latent == "class" else 50, x_imputed=50)
    new = frame[:rows].drop(columns="y").assign(w=9.0)
    first = means(model(new), fit, new_levels="sample")[..., 0] - 9
    assert_mean(first, 0.5 if latent == "class" else 0)


def test_a_forecast_of_summed_steps_is_not_taken_for_other_rows():
    @ppl.model
    def model(y):
        ppl.dim("time", np.arange(len(y)))
        path = ppl.deterministic("mean", ppl.param("steps", UNIT, dims="time").cumsum())
        ppl.observe("y", dist.Normal(path, 1), y, dims="time")

    fit = made_up_fit(model(np.ones(3)))
    assert_allclose(
        means(model(np.full(5, np.nan)), fit, new_levels="sample")[..., :3], fit.posterior["steps"].cumsum("time")
    )


def test_as_many_rows_as_columns_do_not_make_a_mean_a_rows_own():
    model = ppl.model(
        lambda y: ppl.observe("y", dist.MultivariateNormal(ppl.param("mu", UNIT, shape=2), cov=np.eye(2)), y)
    )
    fit = made_up_fit(model(np.ones((5, 2))))
    assert ppl.predict(model(np.array([[np.nan, 1], [np.nan, 2]])), fit).predictions["y"].shape == (1, 4, 2, 2)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_infinite_bounds_leave_their_fingerprint_quietly():
    model = ppl.model(
        lambda high: ppl.observe("t", dist.Censored(dist.Normal(ppl.param("m", UNIT), 1), high=high), [1, 2, 3])
    )
    fits = [made_up_fit(model(np.array([np.inf, np.inf, last]))) for last in (3, np.inf)]
    assert fits[0].posterior.attrs["ppl_model"] != fits[1].posterior.attrs["ppl_model"]


MATRICES = {
    "chol": lambda scale: {"chol": scale[:, None] * ppl.param("L", dist.LKJCholesky(3, 2))},
    "product": lambda scale: {"cov": (factor := scale[:, None] * ppl.param("L", dist.LKJCholesky(3, 2))) @ factor.T},
    "unnamed": lambda scale: {"cov": ppl.param("L", dist.Wishart(5, np.eye(3)))},
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", MATRICES)
def test_a_matrix_stays_with_the_columns_of_its_outcome(kind):
    @ppl.model
    def model(y):
        ppl.dim("v", y.columns)
        matrix = MATRICES[kind](ppl.param("scale", dist.HalfNormal(1), dims="v"))
        ppl.observe("y", dist.MultivariateNormal(0, **matrix), y, dims=("row", "v"))

    y, factor = TABLE.assign(mass=[0.0, 1, 2]) / 10, np.array([[1, 0, 0], [0.6, 0.8, 0], [0, -0.6, 0.8]])
    fit, moved = made_up_fit(model(y)), model(y[["mass", "age", "dose"]])
    fit.posterior["L"].values[:] = factor @ factor.T if kind == "unnamed" else factor
    expected = ppl.log_likelihood(model(y), fit).log_likelihood["y"]
    assert_allclose(ppl.log_likelihood(moved, fit).log_likelihood["y"], expected)


@pytest.mark.slow
def test_states_and_processes_never_take_columns_in_another_order():
    @ppl.model
    def smoothed(y):
        ppl.dim("v", ["age", "dose"])
        series = dist.StateSpace(1, 1, np.array([[1.0], [3]]), 1, 0, 4)
        ppl.draw("state", series.states(y))
        ppl.observe("y", series, y, dims=("time", "v"))

    tables = TABLE, TABLE[["dose", "age"]]
    assert_allclose(*(ppl.prior_predictive(smoothed(y), draws=2, seed=1).prior["state"] for y in tables))
    surface = ppl.model(lambda names: ppl.gp.latent("mean", ppl.gp.ExpQuad(1, 2), TABLE[names]))
    with pytest.raises(ppl.ModelError, match="not in the order that was fitted"):
        means(surface(["dose", "age"]), made_up_fit(surface(["age", "dose"])))


@ppl.model
def walk(times, y):
    ppl.dim("time", times)
    ppl.observe("y", dist.RandomWalk(dist.Normal(0, ppl.param("sd", dist.HalfNormal(1))), len(y)), y, dims="time")


@pytest.mark.parametrize("unit", ["Y", "Q", "M", "W", "D"])
def test_periods_are_times(unit):
    times = pd.period_range("2020-01-01", periods=20, freq=unit)
    with pytest.raises(ppl.ModelError, match="not in increasing order"):
        walk(times[::-1], np.ones(20)).logp({"sd": 1})
    fit, skipping = made_up_fit(walk(times[:5], np.ones(5))), walk(times[[0, 1, 2, 3, 4, 19]], [1] * 5 + [None])
    with pytest.raises(ppl.ModelError, match="skip some times"):
        ppl.predict(skipping, fit)
    with pytest.raises(ppl.ModelError, match="skip some times"):
        skipping.logp({"sd": 1})
    for regular in times, pd.bdate_range("2020-01-01", periods=20):
        notify(walk(regular, np.ones(20))._layout())
    notify(walk([202011, 202012, 202101, 202102], np.ones(4))._layout())


def test_the_prior_predictive_of_a_gap_ignores_the_data():
    model = ppl.model(lambda: ppl.deterministic("z", ppl.observe("y", dist.AR([0.9], 1, 3), [50, None, 50])))()
    assert_follows(ppl.prior_predictive(model, seed=1).prior["z"][..., 1], stats.norm(0, 1.81**0.5))


def test_an_argument_that_varies_with_time_is_named_as_the_cause():
    model = ppl.model(lambda: ppl.observe("y", dist.StateSpace.structural(noise=np.ones(4), level=1), np.ones(4)))()
    with pytest.raises(ppl.ModelError, match="cannot vary with time"):
        model.logp({})


def test_a_process_keeps_its_own_constants_whatever_else_moves():
    @ppl.model
    def model(levels):
        ppl.dim("side", levels)
        shift = ppl.param("shift", UNIT, dims="side")[ppl.index("side", list("lrl"))]
        ppl.deterministic("mean", shift + ppl.gp.latent("f", ppl.gp.ExpQuad(1, 2), TABLE[:2].iloc[[0, 1, 0]]))

    fit = made_up_fit(model(["l", "r"]))
    assert_allclose(means(model(["r", "l"]), fit), means(model(["l", "r"]), fit))


def test_labels_of_another_type_go_by_position():
    days = pd.date_range("2020-01-01", periods=2, name="day")
    density = ppl.model(lambda: (ppl.dim("day", days), ppl.param("a", UNIT, dims="day")))().log_density()
    assert_allclose(density.unconstrain({"a": pd.Series([1, 2], days.to_period())}), [1, 2])


def test_a_combination_is_matched_part_by_part():
    days = pd.date_range("2024-01-01", periods=2)
    fit = made_up_fit(levelled([("Ash", "01", days[0], 0.1), ("Ash", "02", days[1], 0.7)]))
    found = means(levelled([("Ash", "02", days[1].date(), np.float32(0.7))]), fit)
    assert_allclose(found[..., 0], fit.posterior["a"][..., 1] + fit.posterior["shift"])
    for label, reason in (
        (("Ash", 2, days[1], 0.7), "part 2 of the fit's dimension \"g\" has labels like '01'"),
        (("ash ", "02", days[1], 0.7), "only by case or outer spaces"),
        (("Ash", None, days[1], 0.7), "is missing"),
    ):
        with pytest.raises(ppl.ModelError, match=reason):
            means(levelled([label]), fit, new_levels={"g": "sample"})


@pytest.mark.parametrize("dims", [None, "patient"])
def test_columns_with_the_same_labels_in_two_orders_are_not_paired_by_position(dims):
    @ppl.model
    def response(dose, y):
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * ppl.data("dose", dose, dims=dims), 1), y, dims=dims)

    assert_allclose(response(LEVELS, LEVELS).logp({"b": 1}), stats.norm.logpdf([1, 0, 0, 0]).sum())
    with pytest.raises(ppl.ModelError, match=r'observe\("y"\) has the labels of data\("dose"\) in another order'):
        response(LEVELS, LEVELS.sort_values()).logp({"b": 1})


DAYS = pd.date_range("2024-01-01", periods=3, freq="MS")


@pytest.mark.parametrize(
    "labels", [DAYS.to_period("M"), pd.cut([1, 2, 3], [0, 1, 2, 3]), DAYS.tz_localize("Europe/Paris")]
)
def test_arviz_reads_periods_intervals_and_zones_before_and_after_saving(labels, tmp_path):
    ppl.save(fit := made_up_fit(levelled(labels), 20, a=[1, 2, 3], shift=0), tmp_path / "fit.nc")
    for each in fit, ppl.load(tmp_path / "fit.nc"):
        assert_allclose(az.summary(each, var_names="a", kind="stats")["mean"].astype(float), [1, 2, 3])
        assert_allclose(each.posterior["a"].sel(g=labels[1]), 2)
        assert_allclose(means(levelled(labels[2:]), each), 3)


UNSORTED = pd.DataFrame({"y": [1.0, 2, 5], "w": [1.0, 2, 3]}, pd.Index(list("cab"), name="g"))


@pytest.mark.parametrize("dims", [None, "g"])
def test_weights_without_labels_do_not_stay_behind_when_their_outcome_moves(dims):
    @ppl.model
    def weighted(weights):
        ppl.dim("g", list("abc"))
        ppl.observe("y", dist.Normal(ppl.param("mean", dist.Flat()), 1), UNSORTED.y, dims=dims, weights=weights())

    terms = stats.norm.logpdf(UNSORTED.y)
    for weights in lambda: UNSORTED.w, UNSORTED.w.sort_index, lambda: ppl.data("w", UNSORTED.w):
        assert_allclose(weighted(weights).logp({"mean": 0}), UNSORTED.w @ terms)
    assert_allclose(weighted(lambda: [2, 2, 2]).logp({"mean": 0}), 2 * terms.sum())
    for weights in UNSORTED.w.to_numpy, lambda: UNSORTED.w.reset_index(drop=True):
        with pytest.raises(ppl.ModelError, match="its weights have no labels"):
            weighted(weights).logp({"mean": 0})


def test_a_column_in_tiny_units_does_not_stay_behind_either():
    @ppl.model
    def tiny(table):
        ppl.dim("g", list("abc"))
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * table.w.to_numpy(), 1e-9), table.y, dims="g")

    with pytest.raises(ppl.ModelError, match="reads a column that has no labels"):
        tiny(1e-9 * UNSORTED).logp({"b": 1})
