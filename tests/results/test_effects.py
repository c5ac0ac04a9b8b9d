"""`effect` and `plot_effect`, against closed forms and quadrature. The fits have made-up draws."""

import tracemalloc

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT, made_up_fit, sample

pytestmark = pytest.mark.usefixtures("unoptimised")

rng = np.random.default_rng(0)
ROWS = 12
TABLE = pd.DataFrame({"x": rng.normal(size=ROWS), "arm": np.tile(["b", "a", "c"], 4), "g": np.repeat([7, 8, 9], 4)})
TABLE = TABLE.assign(flag=np.arange(ROWS) % 2 == 0, copies=rng.integers(1, 5, ROWS), y=rng.integers(2, size=ROWS))
X = TABLE["x"].to_numpy()


def draws(fit, name):
    """With a last axis, for the rows."""
    return fit.posterior[name].values[..., None]


@ppl.model
def logistic(df):
    x = ppl.data("x", df["x"])
    is_b = np.asarray(df["arm"] == "b")
    logit = ppl.param("b", UNIT) * x + ppl.param("c", UNIT) * is_b * (x - 1)
    ppl.observe("y", dist.Bernoulli(logit=logit), df["y"], weights=df["copies"])


@pytest.fixture(scope="module")
def fit():
    return made_up_fit(logistic(TABLE))


def chance(fit, x, is_b):
    return special.expit(draws(fit, "b") * x + draws(fit, "c") * is_b * (x - 1))


def by_flag(values):
    rows = [TABLE["flag"] == flag for flag in (False, True)]
    return np.stack([np.average(values[..., each], -1, TABLE["copies"][each]) for each in rows], -1)


@pytest.fixture(scope="module")
def of_arm(fit):
    return ppl.effect(logistic(TABLE), fit, "arm", by="flag")


@pytest.fixture(scope="module")
def of_x(fit):
    return ppl.effect(logistic(TABLE), fit, "x", at=[1, -1, 0.5], by="flag")


def test_the_weighted_average_contrast_of_a_logistic_model(fit, of_arm):
    assert of_arm["expected"].dims == ("chain", "draw", "arm", "flag")
    assert of_arm["arm"].values.tolist() == ["a", "b", "c"]
    assert "slope" not in of_arm
    assert_allclose(of_arm["expected"].sel(arm="a"), by_flag(chance(fit, X, 0)))
    assert_allclose(of_arm["contrast"].sel(arm="b"), by_flag(chance(fit, X, 1) - chance(fit, X, 0)))


def test_the_weighted_average_slope_of_a_logistic_model(fit, of_x):
    is_b = (TABLE["arm"] == "b").to_numpy()
    p = chance(fit, X, is_b)
    assert_allclose(of_x["slope"], by_flag(p * (1 - p) * (draws(fit, "b") + draws(fit, "c") * is_b)), rtol=1e-6)
    assert_allclose(of_x["expected"].sel(x=0.5), by_flag(chance(fit, 0.5, is_b)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_arviz_summarises_the_result(of_arm):
    assert "contrast[b, True]" in az.summary(of_arm, kind="stats").index


def test_a_curve_has_a_median_and_a_band_for_each_level(of_x):
    ax = ppl.plot_effect(of_x)
    ordered = of_x["expected"].sortby("x").sel(flag=True)
    assert_array_equal(ax.lines[1].get_xdata(), [-1, 0.5, 1])
    assert_allclose(ax.lines[1].get_ydata(), ordered.median(("chain", "draw")))
    assert_allclose(ax.collections[1].get_paths()[0].vertices[:, 1].max(), ordered.quantile(0.95, "draw").max())
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    plt.close()


def test_a_factor_has_points_and_its_labels_stay_text(of_arm):
    labels = [r"$\nonsense$", "_b", "c"]
    given = plt.subplots()[1]
    ax = ppl.plot_effect(of_arm.assign_coords(arm=labels, flag=labels[:2])["contrast"], ax=given)
    ax.figure.canvas.draw()
    assert ax is given
    assert [text.get_text() for text in ax.get_xticklabels()] == labels
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels[:2]
    assert_allclose(ax.lines[0].get_ydata(), of_arm["contrast"].sel(flag=False).median(("chain", "draw")))
    plt.close()
    with pytest.raises(ppl.ModelError, match="plot_effect takes the result"):
        ppl.plot_effect(of_arm.mean("draw"))


@pytest.mark.parametrize(
    ("of", "options", "message"),
    [
        ("dose", {}, r"effect: of='dose' names no argument.*df\['x'\]"),
        ("arm", {"at": ["a", "B"]}, "at has 'B', but the values of 'arm' are 'a', 'b', 'c'"),
        ("arm", {"at": [0, 1]}, "list values of the column's type"),
        ("x", {"at": [1, 1]}, "each once"),
        ("x", {"at": [0, np.inf]}, "finite"),
        ("x", {"var_name": "b"}, "var_name must name"),
        ("flag", {}, "the body does not read it"),
    ],
)
def test_a_wrong_request_is_refused(fit, of, options, message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.effect(logistic(TABLE), fit, of, **options)


@ppl.model
def linear(df, formula):
    ppl.observe("y", dist.Normal(ppl.terms("mu", formula, df, scale=1), 1), df["y"])


def fit_of(model):
    """A formula's fit holds other variables than its parameters, so it cannot be made up."""
    return sample(model, draws=5, warmup=20, chains=2)


def test_the_contrast_of_a_linear_model_is_its_coefficient_at_every_draw():
    @ppl.model
    def line(treated, x, y):
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * treated + ppl.param("c", UNIT) * x, 1), y)

    model = line(np.arange(ROWS) % 2, X, X)
    fit = made_up_fit(model)
    result = ppl.effect(model, fit, "treated")
    assert result["treated"].values.tolist() == [0, 1]
    assert_allclose(result["contrast"].sel(treated=1), fit.posterior["b"])
    assert_allclose(result["slope"], fit.posterior["b"])


def test_an_ordinal_model_gives_the_probability_of_each_class():
    @ppl.model
    def ratings(df):
        eta = ppl.param("b", UNIT) * ppl.data("flag", df["flag"]) + ppl.data("x", df["x"])
        ppl.observe("y", dist.OrderedProbit(eta, np.array([0, 1.5])), df["y"])

    model = ratings(TABLE.assign(y=pd.Categorical(np.tile([1, 3, 5], 4), ordered=True)))
    fit = made_up_fit(model)
    result = ppl.effect(model, fit, "flag")
    eta = (draws(fit, "b") + X)[..., None]
    assert result["y_class"].values.tolist() == [1, 3, 5]
    expected = np.diff(stats.norm.cdf(np.array([-np.inf, 0, 1.5, np.inf]) - eta)).mean(-2)
    assert_allclose(result["expected"].sel(flag=True), expected)


@pytest.mark.slow
def test_counts_with_an_offset_are_averaged_over_the_population_of_groups():
    @ppl.model
    def claims(df):
        g = ppl.index("g", df["g"])
        effects = ppl.param("a", dist.Normal(0, ppl.param("tau", dist.HalfNormal(1))), dims="g")
        log_rate = ppl.param("b", UNIT) * ppl.data("flag", df["flag"]) + effects[g] + np.log(df["copies"].to_numpy())
        ppl.observe("y", dist.Poisson(log_rate=ppl.param("level", UNIT) + log_rate), df["y"])

    count = 1000
    fit = made_up_fit(claims(TABLE), draws=count, tau=0.7)
    typical = np.exp(fit.posterior["level"].values) * TABLE["copies"].mean()
    population = typical * integrate.quad(lambda a: np.exp(a) * stats.norm.pdf(a, 0, 0.7), -9, 9)[0]
    assert_allclose(ppl.effect(claims(TABLE), fit, "flag", as_new={"g": "typical"})["expected"][..., 0], typical)
    result = ppl.effect(claims(TABLE), fit, "flag", as_new={"g": "sample"}, seed=1)
    errors = result["expected"].values[..., 0] / population - 1
    assert abs(errors.mean()) < 4.5 * errors.std() / count**0.5
    assert errors.std() < 0.33 * np.log(population).std()  # one set of new groups would be noisier than the posterior
    ratio = result["expected"][..., 1] / result["expected"][..., 0]
    assert_allclose(ratio, np.exp(fit.posterior["b"]))  # both sides have the same new groups

    no_doubt = made_up_fit(claims(TABLE), tau=0.7, level=0.0, b=1.0, draws=50)
    with pytest.warns(ppl.SamplingWarning, match="still noisy"):
        ppl.effect(claims(TABLE), no_doubt, "flag", as_new={"g": "sample"}, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_loaded_formula_with_interactions_transforms_and_groups(library, tmp_path):
    levels = ["c", "a", "b", "unused"]
    table = TABLE.assign(arm=pd.Categorical(TABLE["arm"], levels), size=np.exp(X))

    def model_of(rows):
        data = rows if library == "pandas" else pl.DataFrame(rows.to_dict("list")).cast({"arm": pl.Enum(levels)})
        return linear(data, "arm * log(size) + scale(copies) + flag + (1 | g)")

    model = model_of(table)
    ppl.save(fit_of(model), tmp_path / "fit.nc")
    fit = ppl.load(tmp_path / "fit.nc")

    def means(**changes):
        return ppl.predict(model_of(table.assign(**changes)), fit, expected=True).predictions["y"].values

    result = ppl.effect(model, fit, "arm")
    assert result["arm"].values.tolist() == ["c", "a", "b"]
    assert_allclose(result["expected"].sel(arm="b"), means(arm="b").mean(-1))
    own_slopes = (means(size=table["size"] * np.e) - means()) / table["size"].values
    assert_allclose(ppl.effect(model, fit, "size", at=[1])["slope"], own_slopes.mean(-1), rtol=1e-5)
    b = fit.posterior["mu.b"]
    assert_allclose(ppl.effect(model, fit, "flag")["contrast"].sel(flag=True), b.sel({"mu.term": "flag[T.True]"}))
    of_group = ppl.effect(model, fit, "g")
    assert "slope" not in of_group
    assert_allclose(of_group["contrast"], fit.posterior["mu.g.effect"] - fit.posterior["mu.g.effect"].sel(g=7))
    with pytest.raises(ppl.ModelError, match=r"with 'g' set to 10 in every row"):
        ppl.effect(model, fit, "g", at=[7, 10], new_levels="sample")


@pytest.mark.slow
def test_the_curve_of_a_spline_is_on_a_grid_over_the_range():
    table = pd.DataFrame({"x": np.linspace(0, 3, 30) ** 2, "y": np.sin(np.arange(30))})
    fit = fit_of(linear(table, "s(x)"))
    result = ppl.effect(linear(table, "s(x)"), fit, "x")

    def curve(x):
        return ppl.predict(linear({"x": x, "y": None}, "s(x)"), fit, expected=True).predictions["y"].values

    assert_allclose(result["x"], np.linspace(0, 9, 25))
    assert_allclose(result["expected"], curve(result["x"].values))
    assert_allclose(result["slope"], (curve(table["x"] + 1e-6) - curve(table["x"] - 1e-6)).mean(-1) / 2e-6, rtol=1e-4)


def curve_model(function, x):
    @ppl.model
    def curve(x, y):
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * function(x), 1), y)

    return curve(x, np.zeros(len(x)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "derivative", "x"),
    [
        (lambda x: np.exp(1e12 * x), lambda x: 1e12 * np.exp(1e12 * x), 1e-12 * X),
        (lambda x: np.tanh(x - 1.7e9), lambda x: np.cosh(x - 1.7e9) ** -2, 1.7e9 + X),
        (lambda x: 1e9 + x, np.ones_like, X),
        (np.log, np.reciprocal, np.geomspace(1e-4, 1e4, ROWS)),
        (lambda x: x + np.sin(2 * np.pi * x), lambda x: 1 + 2 * np.pi * np.cos(2 * np.pi * x), 100 * np.arange(ROWS)),
        (lambda x: x * np.sqrt(x) ** 2, lambda x: 2 * x, np.arange(ROWS)),
        (lambda x: np.exp(x.astype("f")), np.exp, X.astype("f")),
    ],
    ids=["tiny", "far from 0", "large mean", "many magnitudes", "periodic", "bounded", "single precision"],
)
def test_the_slope_is_accurate_in_any_units(function, derivative, x):
    model = curve_model(function, x)
    fit = made_up_fit(model)
    slope = ppl.effect(model, fit, "x", at=[x[1]])["slope"]
    assert_allclose(slope, fit.posterior["b"] * derivative(x).mean(), rtol=1e-3 if x.dtype == "f" else 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: x == 1, lambda x: x > 1, lambda x: x.astype(int), np.sqrt])
def test_there_is_no_slope_where_there_is_no_derivative(function):
    model = curve_model(function, np.arange(ROWS) % 3)
    result = ppl.effect(model, made_up_fit(model), "x")
    assert result["x"].values.tolist() == [0, 1, 2]
    assert "slope" not in result


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: x + (x - x.mean()) ** 2, lambda x: x / x.max(), stats.rankdata])
def test_a_statistic_of_the_column_is_refused(function):
    model = curve_model(function, X)
    with pytest.raises(ppl.ModelError, match="works out from all the rows"):
        ppl.effect(model, made_up_fit(model), "x", at=[X.max()])


@pytest.mark.slow
def test_a_frozen_statistic_and_one_of_another_column_stay_as_they_were():
    @ppl.model
    def centred(x, z, y):
        mean = ppl.param("b", UNIT) * (x - ppl.constant("centre", x.mean())) ** 2 * (z / z.max())
        ppl.observe("y", dist.Normal(mean, 1), y)

    z = np.arange(ROWS)
    fit = made_up_fit(centred(X, z, X))
    found = ppl.effect(centred(X, z, X), fit, "x", at=[2])["expected"]
    assert_allclose(found, draws(fit, "b") * (2 - X.mean()) ** 2 * 0.5)
    with pytest.raises(ppl.ModelError, match="may not be in the order of by"):
        ppl.effect(centred(X, z, X), fit, "x", by="z")


@pytest.mark.slow
def test_a_predictor_of_groups_in_their_prior_or_in_a_statistic():
    @ppl.model
    def radon(g, uranium, y, is_centred):
        g = ppl.index("g", g)
        uranium = ppl.data("uranium", uranium, dims="g")
        gain = ppl.param("gain", UNIT)
        level = ppl.param("level", dist.Normal(gain * uranium * is_centred, 1), dims="g")
        extra = uranium if is_centred else uranium + uranium.mean() ** 2
        ppl.observe("y", dist.Normal((level + extra)[g], 1), y)

    uranium = pd.Series([0.1, 0.5, 2.0], [7, 8, 9])
    model = radon(TABLE["g"], uranium, X, True)
    fit = made_up_fit(model, draws=200)
    with pytest.raises(ppl.ModelError, match=r"""prior of param\("level"\) changes.*as_new={"g": "sample"}"""):
        ppl.effect(model, fit, "uranium")
    result = ppl.effect(model, fit, "uranium", at=[1, 2], as_new={"g": "sample"}, seed=1)
    assert_allclose(result["contrast"].sel(uranium=2), fit.posterior["gain"] + 1)
    assert_allclose(result["slope"], fit.posterior["gain"] + 1)
    model = radon(TABLE["g"], uranium, X, False)
    with pytest.raises(ppl.ModelError, match="works out from all the rows"):
        ppl.effect(model, made_up_fit(model), "uranium")


@pytest.mark.slow
def test_a_row_keeps_its_own_parameter_unless_its_prior_reads_the_column():
    @ppl.model
    def latent(x, z, y):
        own = ppl.param("own", dist.Normal(ppl.param("b", UNIT) * x, 1), shape=len(x))
        ppl.observe("y", dist.Normal(own * z, 1), y)

    model = latent(X, np.ones(ROWS), X)
    fit = made_up_fit(model, draws=200)
    assert_allclose(ppl.effect(model, fit, "z", at=[2])["expected"][..., 0], 2 * fit.posterior["own"].values.mean(-1))
    assert_allclose(ppl.effect(model, fit, "x", at=[1, 2], seed=1)["contrast"].sel(x=2), fit.posterior["b"])


@pytest.mark.slow
def test_imputed_values_stay_and_have_no_slope_of_their_own():
    @ppl.model
    def imputing(df):
        x = ppl.observe("x", UNIT, df["x"], impute=True)
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * x**2 * ppl.data("flag", df["flag"]), 1), df["y"])

    model = imputing(TABLE.assign(x=TABLE["x"].mask(TABLE.index < 2)))
    fit = made_up_fit(model)
    squares = (fit.posterior["x_imputed"].values ** 2).sum(-1) + (X[2:] ** 2).sum()
    assert_allclose(ppl.effect(model, fit, "flag")["contrast"].sel(flag=True), fit.posterior["b"] * squares / ROWS)
    result = ppl.effect(model, fit, "x", at=[0, 3])
    assert_allclose(result["contrast"].sel(x=3), fit.posterior["b"] * 4.5)
    assert_allclose(result["slope"], fit.posterior["b"] * 2 * (X * TABLE["flag"])[2:].mean())


@pytest.mark.slow
def test_a_gap_in_a_new_row_is_filled_once_for_every_value():
    @ppl.model
    def imputing(df):
        flag = ppl.data("flag", df["flag"])
        x = ppl.observe("x", dist.Normal(ppl.param("a", UNIT) * flag, 1), df["x"], impute=True)
        ppl.observe("y", dist.Normal(ppl.param("level", UNIT) + ppl.param("b", UNIT) * flag + x, 1), df["y"])

    table = TABLE.assign(x=TABLE["x"].mask(TABLE.index < 2))
    fit = made_up_fit(imputing(table), draws=200)
    assert_allclose(ppl.effect(imputing(table[:5]), fit, "flag")["contrast"].sel(flag=True), fit.posterior["b"])


@pytest.mark.slow
def test_a_mediator_is_drawn_unless_it_is_the_column():
    @ppl.model
    def chain(x, m, y):
        mediator = ppl.observe("m", dist.Bernoulli(logit=ppl.param("a", UNIT) * x), m)
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * mediator + x, 1), y)

    count = 500
    model = chain(X, TABLE["y"].to_numpy(), X**2)
    fit = made_up_fit(model, draws=count)
    with pytest.raises(ppl.ModelError, match=r"var_name must name.*'m', 'y'"):
        ppl.effect(model, fit, "x")
    assert_allclose(ppl.effect(model, fit, "m", var_name="y")["contrast"].sel(m=1), fit.posterior["b"])
    assert "slope" in ppl.effect(model, fit, "x", at=[0], var_name="m")
    total = ppl.effect(model, fit, "x", at=[0, 1], var_name="y", seed=1)
    errors = total["contrast"].sel(x=1) - 1 - fit.posterior["b"] * (special.expit(fit.posterior["a"]) - 0.5)
    assert abs(errors.mean()) < 4.5 * errors.std() / count**0.5
    assert "slope" not in total  # a small step would flip no draw of the mediator


@pytest.mark.slow
def test_rows_in_order_take_the_value_all_along():
    @ppl.model
    def carrying(spend, y):
        decay = ppl.param("decay", dist.Beta(2, 2))
        stock = jax.lax.scan(lambda stock, spent: (decay * stock + spent,) * 2, 0.0, spend)[1]
        ppl.observe("y", dist.Normal(stock, 1), y)

    model = carrying(X, X**2)
    result = ppl.effect(model, made_up_fit(model, decay=0.5), "spend", at=[0, 1])
    gain = np.cumsum(0.5 ** np.arange(ROWS)).mean()
    assert_allclose(result["contrast"].sel(spend=1), gain)
    assert_allclose(result["slope"], gain)


@pytest.mark.slow
def test_a_lag_of_the_outcome_and_censoring_at_the_outcome_are_refused():
    @ppl.model
    def lagged(x, y):
        mean = ppl.deterministic("mean", ppl.param("b", UNIT) * y[:-1] + ppl.deterministic("own", 2 * x)[1:])
        ppl.observe("y", dist.Normal(mean, 1), y[1:])

    @ppl.model
    def survival(x, y, has_ended):
        scale = ppl.deterministic("scale", jnp.exp(ppl.param("b", UNIT) * x))
        ppl.observe("y", dist.Censored(dist.Weibull(2, scale), high=np.where(has_ended, np.inf, y)), y)

    model = lagged(X, X**2)
    fit = made_up_fit(model)
    for name in ("y", "mean"):
        with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
            ppl.effect(model, fit, "x", var_name=name)
    assert_allclose(ppl.effect(model, fit, "x", at=[3], var_name="own")["expected"], 6)
    model = survival(X, X**2, X > 0)
    fit = made_up_fit(model)
    with pytest.raises(ppl.ModelError, match="censored at bounds"):
        ppl.effect(model, fit, "x")
    assert_allclose(ppl.effect(model, fit, "x", at=[1], var_name="scale")["expected"], np.exp(draws(fit, "b")))


TIMES = {
    "a difference": lambda df: (df, df["end"] - df["start"]),
    "filtered": lambda df: (df[df["arm"] != "c"], df["end"][df["arm"] != "c"]),
    "sorted": lambda df: (df.sort_values("x"), df.sort_values("x")["end"]),
    "sorted by time": lambda df: (df.sort_values("end"), df["end"].sort_values()),
    "merged": lambda df: (df, df["end"].where(df["flag"]).fillna(df["start"] + 1)),
    "dates": lambda df: (df, (df["left"] - pd.Timestamp("2020-01-01")).dt.days),
}


@pytest.mark.slow
@pytest.mark.parametrize("prepare", TIMES.values(), ids=TIMES)
def test_censoring_at_the_outcome_is_told_from_a_known_limit_however_the_body_makes_the_times(prepare):
    @ppl.model
    def survival(df, is_limit_known):
        df, times = prepare(df)
        limit = df["limit"] if is_limit_known else np.where(df["flag"], np.inf, times)
        law = dist.Exponential(jnp.exp(ppl.param("b", UNIT) * df["w"].to_numpy()))
        ppl.observe("y", dist.Censored(law, high=np.asarray(limit)), times.to_numpy())

    days = np.array([9, 4, 12, 7, 3, 11, 5, 14, 8, 6, 13, 10])
    left = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    table = TABLE.assign(start=np.linspace(0, 2.9, ROWS), end=1.0 * days, left=left, limit=15.0, w=X[::-1])
    model = survival(table, False)
    with pytest.raises(ppl.ModelError, match="censored at bounds"):
        ppl.effect(model, made_up_fit(model), "w", at=[1])
    model = survival(table, True)
    fit = made_up_fit(model)
    rate = np.exp(draws(fit, "b"))
    assert_allclose(ppl.effect(model, fit, "w", at=[1])["expected"], -np.expm1(-15 * rate) / rate, rtol=1e-6)


@ppl.model
def tobit(df, low, keep=lambda y: y < np.inf):
    is_kept = keep(df["y"].to_numpy())
    law = dist.Normal(ppl.param("b", UNIT) * df["x"].to_numpy()[is_kept], 1)
    ppl.observe("y", dist.Censored(law, low=low), df["y"].to_numpy()[is_kept])


@pytest.mark.slow
@pytest.mark.parametrize(
    "stand_in", [lambda y: -np.inf, lambda y: -1e9, lambda y: y - 1, lambda y: np.floor(9 * y) / 9]
)
def test_bounds_that_were_made_from_the_outcome_outside_the_model_are_refused(stand_in):
    y = X[::-1]
    model = tobit(TABLE.assign(y=y), np.where(TABLE["flag"], y, stand_in(y)))
    with pytest.raises(ppl.ModelError, match="censored at bounds"):
        ppl.effect(model, made_up_fit(model), "x", at=[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "keep"),
    [(0, lambda y: y < 1), (np.tile([0, -0.5], 6), np.isfinite), (np.repeat([3, 0], [2, 10]), np.isfinite)],
    ids=["filtered", "by lab", "a lab that detects nothing"],
)
def test_known_limits_give_the_mean_of_the_recorded_value(low, keep):
    model = tobit(TABLE.assign(y=np.maximum(X[::-1], low)), low, keep)
    fit = made_up_fit(model)
    margin = draws(fit, "b") - low
    expected = low + margin * stats.norm.cdf(margin) + stats.norm.pdf(margin)
    assert_allclose(ppl.effect(model, fit, "x", at=[1])["expected"], expected.mean(-1, keepdims=True))


@pytest.mark.slow
def test_a_setting_a_later_axis_and_names_that_are_taken():
    @ppl.model
    def two(slope, y, dose=1.0):
        ppl.dim("side", ["left", "right"])
        mean = dose**2 * slope[:, None] * ppl.param("b", UNIT, dims="side")
        ppl.observe("y", dist.Normal(mean, 1), y, dims=("row", "side"))

    model = two(np.arange(ROWS) % 2, np.zeros((ROWS, 2)), 3.0)
    fit = made_up_fit(model)
    with pytest.raises(ppl.ModelError, match="single value"):
        ppl.effect(model, fit, "dose")
    result = ppl.effect(model, fit, "dose", at=[0, 2])
    assert result["side"].values.tolist() == ["left", "right"]
    assert_allclose(result["contrast"].sel(dose=2), 2 * fit.posterior["b"])
    assert_allclose(result["slope"], 3 * fit.posterior["b"])
    assert ppl.effect(model, fit, "slope", by="slope")["expected"].dims[2:] == ("slope_", "slope__", "side")


DAYS = pd.date_range("2020-01-01", periods=ROWS, tz="Europe/Oslo")
COUNTS = [None, *range(1, ROWS)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "as_number", "at", "contrast"),
    [
        (pd.Series(DAYS), lambda x: x.dt.day.to_numpy(), DAYS[[0, 3]], 3),
        (pl.Series(DAYS.to_pydatetime().tolist()), lambda x: x.dt.day().to_numpy(), DAYS[[0, 3]], 3),
        (pd.Series(COUNTS, dtype="Int64"), lambda x: x.fillna(0).to_numpy(float), [1, 2.5], 1.5),
        (pl.Series(COUNTS), lambda x: x.fill_null(0).to_numpy(), [1, 2.5], 1.5),
        (np.arange(ROWS, dtype="int8"), lambda x: x, [0, 300], 300),
        (TABLE["flag"], lambda x: 1 - (~x).to_numpy(), [0, 1], 1),
        (pd.Series(pd.Categorical(TABLE["arm"], ["c", "b", "a"])), lambda x: x.cat.codes.to_numpy(), ["c", "a"], 2),
        (X.tolist(), np.array, [0, 2], 2),
    ],
    ids=["times", "polars times", "nullable", "polars nulls", "narrow", "flags", "codes", "list"],
)
def test_a_column_keeps_its_type(column, as_number, at, contrast):
    model = curve_model(as_number, column)
    fit = made_up_fit(model)
    result = ppl.effect(model, fit, "x", at=at)
    assert_allclose(result["contrast"][..., 1], contrast * fit.posterior["b"])
    assert_allclose(result.get("slope", fit.posterior["b"]), fit.posterior["b"])


def test_a_derived_value_takes_no_weights_that_its_outcomes_disagree_on():
    @ppl.model
    def two_outcomes(df):
        mu = ppl.deterministic("mu", ppl.param("b", UNIT) * df["x"].to_numpy())
        ppl.observe("y", dist.Normal(mu, 1), df["y"], weights=df["copies"])
        ppl.observe("z", dist.Normal(mu, 1), df["g"])

    with pytest.raises(ppl.ModelError, match="no one weight for each of its entries"):
        ppl.effect(two_outcomes(TABLE), made_up_fit(two_outcomes(TABLE)), "x", var_name="mu")


@pytest.mark.slow
def test_a_value_at_which_there_is_no_mean_is_named():
    model = curve_model(np.log, np.exp(X))
    with pytest.raises(ppl.ModelError, match=r"with 'x' set to -1 in every row.*no finite mean"):
        ppl.effect(model, made_up_fit(model), "x", at=[1, -1, 2])


@pytest.mark.slow
def test_what_cannot_be_told_from_the_call_is_refused():
    @ppl.model
    def winds(df, other):
        g = ppl.index("g", df["g"])
        angle = ppl.deterministic("angle", ppl.param("a", UNIT, dims="g")[g] * df["x"].to_numpy())
        ppl.observe("y", dist.VonMises(angle, 1), df["y"], weights=df["copies"])

    table = TABLE.assign(g=pd.Categorical(TABLE["g"], [7, 8, 9, 10]), arm=TABLE["arm"].mask(TABLE.index == 1))
    other = {"flag": np.zeros(2), "matrix": np.ones((2, 2))}
    fit = made_up_fit(winds(table, other))
    found = ppl.effect(winds(table, other), fit, "g", var_name="angle")["expected"]
    assert_allclose(found, fit.posterior["a"][..., :3] * np.average(X, weights=TABLE["copies"]))
    for of, options, message in [
        ("x", {"var_name": None}, "angles have no plain average"),
        ("flag", {}, r"could be any of df\['flag'\], other\['flag'\]"),
        ("matrix", {}, "may hold several predictors"),
        ("x", {"by": "arm"}, "by='arm' is missing at row 1"),
        ("x", {"by": "other['flag']"}, "needs one value for each row"),
        ("g", {"at": [7, 10]}, "no fitted row had that level"),
    ]:
        with pytest.raises(ppl.ModelError, match=message):
            ppl.effect(winds(table[:5], other), fit, of, **{"var_name": "angle"} | options)


@pytest.mark.slow
def test_a_body_that_sorts_by_the_column_is_refused():
    @ppl.model
    def sorting(df):
        df = df.sort_values(["x", "arm"])
        ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * df["x"].to_numpy(), 1), df["y"].to_numpy())

    model = sorting(TABLE.sort_values("x", ignore_index=True))
    with pytest.raises(ppl.ModelError, match="works out from all the rows"):
        ppl.effect(model, made_up_fit(model), "x")


@pytest.mark.slow
def test_an_exact_process_keeps_to_its_fitted_inputs():
    @ppl.model
    def process(x, y):
        ppl.observe("y", dist.Normal(ppl.gp.latent("f", ppl.gp.Matern(1, 1), x), 1), y)

    fit = made_up_fit(process(X, X))
    result = ppl.effect(process(X, X), fit, "x")
    assert_array_equal(result["x"], np.sort(X))
    assert_allclose(result["expected"], fit.posterior["f.values"])
    with pytest.raises(ppl.ModelError, match="basis="):
        ppl.effect(process(X, X), fit, "x", at=[0, 1])


@pytest.mark.slow
def test_memory_does_not_grow_with_rows_times_draws():
    rows, count = 100_000, 400
    table = TABLE.iloc[np.arange(rows) % ROWS].reset_index(drop=True)
    fit = made_up_fit(logistic(TABLE), draws=count)
    tracemalloc.start()
    result = ppl.effect(logistic(table), fit, "arm", at=["b"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(result["expected"][..., 0], np.average(chance(fit, X, 1), -1, TABLE["copies"]), rtol=1e-3)
    assert peak < 8 * rows * count / 3
