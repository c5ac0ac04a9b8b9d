"""A fit meets other data, or another model. Each result is right, or is refused."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ppl
from ppl import distributions as dist
from tests.helpers import ARVIZ_1, UNIT, Y, conjugate, group_names, made_up_fit, sample, without_record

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


@pytest.mark.parametrize("way", WAYS)
def test_a_parameter_without_dims_follows_the_labels_that_it_carries(way):
    fit = made_up_fit(by_group(WAYS[way], "ABC", "ABCCA"))
    assert_allclose(*(predicted(by_group(WAYS[way], order, "CAB"), fit) for order in ("CAB", "ABC")))


def test_an_axis_of_the_same_length_is_not_taken_for_the_dimension():
    def slopes(code, u):
        return np.arange(15.0).reshape(5, 3) @ ppl.param("b", UNIT, shape=3) + ppl.param("a", UNIT, dims="g")[code]

    fit = made_up_fit(by_group(slopes, "ABC", "ABCCA"))
    assert_allclose(*(predicted(by_group(slopes, order, "ABCCA"), fit) for order in ("CAB", "ABC")))


def test_levels_that_no_argument_lists_are_refused_if_their_order_matters():
    model = ppl.model(lambda order: _by_group.__wrapped__(WAYS["its codes"], list(order), list("ABCCA")))
    with pytest.raises(ppl.ModelError, match=r'deterministic\("mean"\)|observe\("y"\)'):
        predicted(model("CAB"), made_up_fit(model("ABC")))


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


@pytest.mark.parametrize("kind", [pd.DataFrame, lambda frame: pl.DataFrame(frame.to_dict("list"))], ids=["pd", "pl"])
@pytest.mark.parametrize(
    "product",
    [
        lambda frame, columns: ppl.data("X", frame) @ ppl.param("b", UNIT, shape=3),
        lambda frame, columns: ppl.data("X", frame[columns]) @ ppl.param("b", UNIT, shape=3),
        lambda frame, columns: frame.to_numpy() @ ppl.param("b", UNIT, shape=3),
        lambda frame, columns: (ppl.dim("k", columns), frame.to_numpy() @ ppl.param("b", UNIT, dims="k"))[1],
        labelled,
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


def test_other_columns_are_refused():
    model = ppl.model(lambda X: ppl.observe("y", dist.Normal(X.values @ ppl.param("b", UNIT, shape=3), 1), None))
    with pytest.raises(ppl.ModelError, match="s was not fitted"):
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
        return predicted(levels(["z"], penalty), made_up_fit(levels(["p", "q"], penalty)), new_levels="sample")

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
