"""A fit meets other data, or another model. Each result is right, or is refused."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.helpers import (
    ARVIZ_1,
    UNIT,
    Y,
    assert_follows,
    assert_normal,
    conjugate,
    group_names,
    made_up_fit,
    sample,
    without_record,
)

pytestmark = [pytest.mark.filterwarnings("error::ppl.SamplingWarning"), pytest.mark.usefixtures("unoptimised")]


def predicted(model, fit, **options):
    return ppl.predict(model, fit, seed=1, **options).predictions["mean"].values


WAYS = {
    "its prior": lambda code, u: ppl.param("a", dist.Normal(ppl.param("m", UNIT, dims="g"), 1))[code],
    "a sum": lambda code, u: (ppl.param("m", UNIT, dims="g") + ppl.param("a", UNIT, shape=3))[code],
    "its codes": lambda code, u: ppl.param("a", UNIT, shape=3)[code],
    "a second axis": lambda code, u: ppl.param("a", UNIT, shape=(2, 3))[1, code],
    "a design matrix": lambda code, u: np.eye(3)[code] @ ppl.param("a", UNIT, shape=3),
    "its data": lambda code, u: (u - u.mean()) @ ppl.param("a", UNIT, shape=3),
}


def by_group(way, order, rows):
    return _by_group(way, list(order), list(rows))


@ppl.model
def _by_group(way, order, rows):
    ppl.dim("g", list(order))
    u = ppl.data("u", [ord(label) ** 2 for label in order], dims="g")
    mean = ppl.deterministic("mean", way(ppl.index("g", list(rows)), u))
    ppl.observe("y", dist.Normal(mean, 1), None)


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
def test_a_parameter_without_dims_follows_the_labels_that_it_carries(way):
    fit = made_up_fit(by_group(WAYS[way], "ABC", "ABCCA"))
    assert_allclose(*(predicted(by_group(WAYS[way], order, "CAB"), fit) for order in ("CAB", "ABC")))


def test_an_axis_of_the_same_length_is_not_taken_for_the_dimension():
    def slopes(code, u):
        return np.arange(15.0).reshape(5, 3) @ ppl.param("b", UNIT, shape=3) + ppl.param("a", UNIT, dims="g")[code]

    fit = made_up_fit(by_group(slopes, "ABC", "ABCCA"))
    assert_allclose(*(predicted(by_group(slopes, order, "ABCCA"), fit) for order in ("CAB", "ABC")))


def test_levels_that_no_argument_lists_keep_their_fitted_order():
    model = ppl.model(lambda order: _by_group.__wrapped__(WAYS["its codes"], list(order), list("ABCCA")))
    fit = made_up_fit(model("ABC"))
    assert_allclose(predicted(model("CAB"), fit), fit.posterior["a"][..., [0, 1, 2, 2, 0]])


def test_a_fit_that_records_nothing_predicts_as_it_did():
    fit = made_up_fit(by_group(WAYS["a sum"], "ABC", "ABC"))
    before = predicted(by_group(WAYS["a sum"], "ABC", "CA"), fit)
    assert_array_equal(predicted(by_group(WAYS["a sum"], "ABC", "CA"), without_record(fit)), before)


@pytest.mark.parametrize("order", ["CAB", "CA"])
@pytest.mark.parametrize("use", [jnp.cumsum, lambda a: a - a.mean()])
def test_a_declared_dimension_that_is_used_whole_keeps_its_fitted_levels(use, order):
    def way(code, u):
        return use(ppl.param("a", UNIT, dims="g"))[code]

    fit = made_up_fit(by_group(way, "ABC", "ABCCA"))
    expected = np.apply_along_axis(use, -1, fit.posterior["a"].values)[..., [2, 0]]
    assert_allclose(predicted(by_group(way, order, "CA"), fit), expected)


TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 3)), columns=["p", "q", "r"])


def labelled(frame, columns):
    ppl.dim("k", columns)
    return ppl.data("X", frame, dims=("row", "k")) @ ppl.param("b", UNIT, dims="k")


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [pd.DataFrame, lambda frame: pl.DataFrame(frame.to_dict("list"))], ids=["pd", "pl"])
@pytest.mark.parametrize(
    "product",
    [
        lambda frame, columns: ppl.data("X", frame) @ ppl.param("b", UNIT, shape=3),
        lambda frame, columns: ppl.data("X", frame[columns]) @ ppl.param("b", UNIT, shape=3),
        lambda frame, columns: frame.to_numpy() @ ppl.param("b", UNIT, shape=3),
        lambda frame, columns: labelled(frame, frame.columns),
        lambda frame, columns: labelled(frame, ["p", "q", "r"]),
    ],
)
def test_columns_follow_their_names(product, kind):
    model = ppl.model(
        lambda frame, columns: ppl.observe(
            "y", dist.Normal(ppl.deterministic("mean", product(frame, columns)), 1), None
        )
    )
    fit, moved = made_up_fit(model(kind(TABLE), ["p", "q", "r"])), ["r", "p", "q"]
    assert_allclose(predicted(model(kind(TABLE[moved]), moved), fit), fit.posterior["b"].values @ TABLE.to_numpy().T)


@pytest.mark.parametrize(
    "product",
    [
        lambda frame, columns: frame[columns].to_numpy() @ ppl.param("b", UNIT, shape=3),
        lambda frame, columns: (ppl.dim("k", columns), frame.to_numpy() @ ppl.param("b", UNIT, dims="k"))[1],
        labelled,
    ],
)
def test_a_list_of_columns_in_another_order_is_refused(product):
    model = ppl.model(lambda frame, columns: ppl.observe("y", dist.Normal(product(frame, columns), 1), None))
    with pytest.raises(ppl.ModelError, match="in their order"):
        ppl.predict(model(TABLE, ["r", "p", "q"]), made_up_fit(model(TABLE, ["p", "q", "r"])))


def test_other_columns_are_refused():
    model = ppl.model(lambda X: ppl.observe("y", dist.Normal(X.values @ ppl.param("b", UNIT, shape=3), 1), None))
    with pytest.raises(ppl.ModelError, match="goes by the order of X"):
        ppl.predict(model(TABLE.rename(columns={"r": "s"})), made_up_fit(model(TABLE)))


@ppl.model
def levels(labels, penalty=None):
    code, a = ppl.index("g", labels), ppl.param("a", UNIT, dims="g")
    if penalty is not None:
        ppl.factor("penalty", penalty(a))
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", a[code]), 1), None)


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        ([2**62, 2**62 + 1], np.array([2**62 + 1], np.uint64)),
        ([10**20, 10**20 + 1], [10**20 + 1]),
        ([5, 10**20], [10**20]),
        ([("a", 1), ("a", 2)], pd.Series([("a", np.float64(2))])),
        (["p", "q"], pd.Series(["q", "r", "p"], dtype="category")[:1]),
    ],
)
def test_labels_of_any_kind_find_their_own_draws(fitted, new):
    fit = made_up_fit(levels(fitted))
    assert_array_equal(predicted(levels(new), fit)[..., 0], fit.posterior["a"][..., 1])


def test_a_new_level_is_not_drawn_from_part_of_its_prior():
    def new_level(penalty):
        return predicted(levels(["z"], penalty), made_up_fit(levels(["p", "q"], penalty)), new_levels={"g": "sample"})

    for penalty in (lambda a: -(a**2), lambda a: -jnp.sum(a**2)):
        with pytest.raises(ppl.ModelError, match=r'factor\("penalty"\) may be part of the prior of param\("a"\)'):
            new_level(penalty)
    assert_array_equal(new_level(lambda a: -(a[0] ** 2)), new_level(None))


def own_noise(x):
    return x + ppl.param("f", UNIT, shape=len(x))


def kernel(x):
    return jnp.exp(-np.abs(np.subtract.outer(x, x)) * ppl.param("rate", dist.Exponential(1)))


@pytest.mark.parametrize(
    "latent",
    [
        own_noise,
        lambda x: ppl.param("f", dist.MultivariateNormal(0, cov=kernel(x))),
        lambda x: jnp.linalg.cholesky(kernel(x)) @ ppl.param("f", UNIT, shape=len(x)),
    ],
)
def test_latent_values_belong_to_the_fitted_rows(latent):
    model = ppl.model(lambda x, y=None: ppl.observe("y", dist.Normal(ppl.deterministic("mean", latent(x)), 1), y))
    x = np.linspace(0, 1, 6)
    fit = made_up_fit(fitted := model(x, np.where(x < 0.5, Y, np.nan)))
    assert_array_equal(predicted(fitted, fit), ppl.predict(fitted, fit, seed=2).predictions["mean"])
    try:
        other = predicted(model(x[::-1] + 0.01), fit)
    except ppl.ModelError:
        assert latent is not own_noise
    else:
        assert latent is own_noise
        assert not np.isclose(other - (x[::-1] + 0.01), fit.posterior["f"]).any()


def test_one_new_row_for_each_group_is_not_mistaken_for_that():
    @ppl.model
    def model(code, x):
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", ppl.param("a", UNIT, shape=3)[code] + x), 1), None)

    fit = made_up_fit(model(np.array([0, 1, 1, 2]), np.zeros(4)))
    assert_allclose(predicted(model(np.arange(3), np.ones(3)), fit), fit.posterior["a"] + 1)


def test_a_process_at_new_inputs_is_not_passed_off_as_a_forecast():
    process = ppl.model(lambda x, y=None: ppl.observe("y", dist.MultivariateNormal(0, cov=kernel(x)), y))
    fit = made_up_fit(process(np.arange(6.0), Y))
    ppl.predict(process(np.arange(6.0)), fit)
    for x in (np.arange(2.0), np.arange(6.0) / 2):
        with pytest.raises(ppl.ModelError, match="pass the fitted rows too"):
            ppl.predict(process(x), fit)


@ppl.model
def line(x, y):
    ppl.observe("y", dist.Poisson(log_rate=ppl.param("b", UNIT) * ppl.data("x", x, dims="row")), y, dims="row")


def test_other_rows_come_with_their_own_data():
    fitted, other = line([1, 2, 3], [1.0, 4.0, 9.0]), line([3, 2, 0], [9, 4, 1])
    fit = made_up_fit(fitted)
    assert fit.observed_data["y"].dtype == np.int64
    checked = ppl.log_likelihood(other, ppl.posterior_predictive(other, fit))
    assert (checked.observed_data["y"].values.tolist(), checked.constant_data["x"].values.tolist()) == (
        [9, 4, 1],
        [3, 2, 0],
    )
    assert_array_equal(fit.observed_data["y"], [1, 4, 9])
    back = ppl.log_likelihood(fitted, ppl.log_likelihood(other, fit))
    assert (group_names(back) - group_names(fit), back.observed_data["y"][0]) == ({"log_likelihood"}, 1)
    aside = ppl.posterior_predictive(other, back)
    assert group_names(aside) >= {"fitted_log_likelihood", "fitted_observed_data", "posterior_predictive"}
    assert "log_likelihood" not in group_names(aside)
    assert "observed_data" not in group_names(ppl.posterior_predictive(line([3, 2, 0], None), fit))
    assert_array_equal(ppl.predict(line([7], None), fit).predictions_constant_data["x"], [7])


def test_a_fit_of_another_model_is_refused():
    fit = sample(conjugate(), draws=20)
    ppl.log_likelihood(conjugate(), fit.isel(draw=slice(3, None, 2)))
    only_mu = ppl.model(lambda: ppl.observe("y", dist.Normal(ppl.param("mu", dist.Normal(0, 2)), 1), Y))()
    for other, reason in (
        (only_mu, "parameter 'rate', which this one lacks"),
        (conjugate().condition({"rate": 1.0}), "parameter 'rate', which this one lacks or fixes"),
        (conjugate(prior_scale=0.5), "log density at its own draws"),
    ):
        with pytest.raises(ppl.ModelError, match=reason):
            ppl.log_likelihood(other, fit)
    ppl.predict(only_mu, fit)
    ppl.predict(conjugate().condition({"rate": 1.0}), fit)
    heavy = ppl.model(lambda: ppl.observe("y", dist.StudentT(3, ppl.param("mu", dist.Normal(0, 2)), 1), Y))()
    for call in (ppl.predict, ppl.posterior_predictive):
        with pytest.raises(ppl.ModelError, match=r'another model: observe\("y"\) is StudentT here but was Normal'):
            call(heavy, fit)


def test_outcomes_with_different_gaps_keep_their_labels():
    @ppl.model
    def model():
        ppl.dim("row", list("pqrs"))
        ppl.observe("a", dist.Normal(ppl.param("m", UNIT), 1), [1, np.nan, 2, 3], dims="row")
        ppl.observe("b", dist.Normal(0, ppl.param("s", dist.HalfNormal(1))), [np.nan, 1, np.nan, 3], dims="row")

    fit = ppl.log_likelihood(model(), ppl.posterior_predictive(model(), sample(model())))
    for name, rows in (("a", "prs"), ("b", "qs")):
        terms = fit.log_likelihood[name]
        assert "".join(terms[terms.dims[2]].values) == rows
        pit = az.loo_pit(fit, **({"var_names": name} if ARVIZ_1 else {"y": name}))
        assert np.isfinite(pit[name] if ARVIZ_1 else pit).all()


def test_a_dimension_that_arviz_needs_draws_a_warning():
    with pytest.warns(ppl.SamplingWarning, match='ArviZ.*"sample"'):
        ppl.prior_predictive(ppl.model(lambda: ppl.param("x", UNIT, shape=2, dims="sample"))(), draws=1)


@ppl.model
def farms(df):
    farm = ppl.index("farm", df["farm"])
    level = ppl.param("level", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), dims="farm")
    ppl.observe("crop", dist.Normal(ppl.deterministic("mean", level[farm]), 1), df.get("crop"))


def test_a_category_that_no_fitted_row_had_is_a_new_level():
    df = pd.DataFrame({"farm": pd.Categorical(list("aazzcc"), list("azc")), "crop": 6.0})
    fit = made_up_fit(farms(df[df["farm"] != "z"]), 2000, spread=1, level=50)
    held_out = farms(df[df["farm"] == "z"])
    with pytest.raises(ppl.ModelError, match="has not seen 'z'"):
        predicted(held_out, fit)
    assert_follows(predicted(held_out, fit, new_levels="sample", given="crop")[..., 0], stats.norm(4, 3**-0.5))
    assert_allclose(predicted(farms(df), fit, new_levels="typical")[0, 0], [50, 50, 0, 0, 50, 50])


def test_an_unused_category_is_new_beside_an_unused_reference_level():
    @ppl.model
    def against_the_first(arm):
        code = ppl.index("arm", arm)
        level = ppl.param("level", UNIT, dims="arm")
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", level[code] - level[0]), 1), np.zeros(len(arm)))

    def arms(names):
        return against_the_first(pd.Categorical(list(names), list("rabz")))

    fit = made_up_fit(arms("aabb"))
    assert predicted(arms("r"), fit).shape[-1] == 1
    with pytest.raises(ppl.ModelError, match="has not seen 'z'"):
        predicted(arms("z"), fit)


def test_complete_units_beside_partly_seen_ones_need_given():
    fit = made_up_fit(farms(pd.DataFrame({"farm": list("aab"), "crop": 1.0})), 2000, spread=1)
    new = farms(pd.DataFrame({"farm": list("yyzz"), "crop": [6, 6, 6, np.nan]}))
    with pytest.raises(ppl.ModelError, match=r"^predict: some new units .*given=\['crop'\]"):
        predicted(new, fit, new_levels="sample")
    found = predicted(new, fit, new_levels="sample", given=["crop"])
    assert_normal(found[..., [0, 2]], np.array([4, 3]), np.diag([1 / 3, 1 / 2]))


def test_a_mistyped_level_is_refused_if_no_prior_is_learnt():
    with pytest.raises(ppl.ModelError, match=r"has not seen 'qq'.*new_levels=\{\"g\": \"sample\"\}"):
        predicted(levels(["qq"]), made_up_fit(levels(["p", "q"])), new_levels="sample")


def test_an_array_by_group_holds_when_categories_come_back_as_text():
    @ppl.model
    def doses(df):
        amount = df.groupby("dose", observed=True)["amount"].first().to_numpy()
        code = ppl.index("dose", df["dose"])
        level = ppl.param("b", UNIT) * amount + ppl.param("own", UNIT, dims="dose")
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", level[code]), 1), None)

    names = ["low", "mid", "high"]
    fit = made_up_fit(doses(pd.DataFrame({"dose": pd.Categorical(names, names), "amount": [1.0, 2, 3]})))
    expected = fit.posterior["b"].values[..., None] * [1, 2, 3] + fit.posterior["own"].values
    assert_allclose(predicted(doses(pd.DataFrame({"dose": names, "amount": [1.0, 2, 3]})), fit), expected)


def test_a_groups_predictor_may_come_from_a_categorical_column_of_the_table():
    @ppl.model
    def radon(df):
        county = ppl.index("county", df["county"])
        uranium = ppl.data("uranium", df.groupby("county", observed=False)["uranium"].first(), dims="county")
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", ppl.param("b", UNIT) * uranium[county]), 1), None)

    df = pd.DataFrame({"county": pd.Categorical(list("aabbcc")), "uranium": np.repeat([0.3, -0.5, 1.1], 2)})
    assert_allclose(predicted(radon(df[4:5]), made_up_fit(radon(df), b=2)), 2.2)


def test_the_codes_of_a_column_do_not_take_a_new_category():
    model = ppl.model(
        lambda arm: ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * arm.cat.codes.to_numpy(), 1), None)
    )
    fit = made_up_fit(model(pd.Series(list("abab"), dtype="category")))
    with pytest.raises(ppl.ModelError, match="goes by the order of arm"):
        ppl.predict(model(pd.Series(["c"], dtype="category")), fit)


def test_an_argument_keeps_its_role_when_the_new_rows_are_as_many_as_its_entries():
    @ppl.model
    def model(df, columns):
        mean = ppl.deterministic("mean", df[columns].to_numpy() @ ppl.param("b", UNIT, shape=len(columns)))
        ppl.observe("y", dist.Normal(mean, 1), None)

    fit = made_up_fit(model(TABLE, ["p", "q", "r"]))
    assert_allclose(predicted(model(TABLE[:3], ["p", "q", "r"]), fit), fit.posterior["b"].values @ TABLE[:3].T.values)


def test_times_take_the_unit_that_was_fitted():
    @ppl.model
    def trend(day):
        x = ppl.data("x", day.astype("int64") / 1e15)
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", ppl.param("b", UNIT) * x), 1), None)

    days = pd.Series(pd.date_range("2024-01-01", periods=5, unit="ms"))
    fit = made_up_fit(trend(days), b=1)
    assert_allclose(predicted(trend(days[:2].dt.as_unit("s")), fit)[0, 0], days[:2].astype("int64") / 1e15)
    with pytest.raises(ppl.ModelError, match="the fitted unit"):
        predicted(trend(days + pd.Timedelta(1, "us")), fit)


def test_each_fit_has_a_verdict_of_its_own():
    model = ppl.model(lambda dose: ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * (dose - dose.mean()), 1), None))
    made_up_fit(model(np.zeros(8, int)))
    with pytest.raises(ppl.ModelError, match=r"ppl\.constant"):
        ppl.predict(model(np.array([3])), made_up_fit(model(np.arange(8) % 4)))


def test_a_vector_of_each_row_is_new_with_new_rows():
    @ppl.model
    def model(counts):
        shares = ppl.param("shares", dist.Dirichlet([1, 2, 3]), shape=counts.shape)
        ppl.observe("y", dist.Multinomial(counts.sum(1), ppl.deterministic("mean", shares)), counts)

    fit = made_up_fit(model(np.ones((5, 3))), 2000, shares=1 / 3)
    assert_follows(predicted(model(np.ones((2, 3))), fit)[..., 0, 0], stats.beta(1, 5))
