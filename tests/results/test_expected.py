"""`predict(expected=True)` and `as_new=`, against closed forms. The fits have made-up draws."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT, assert_normal, made_up_fit

pytestmark = pytest.mark.usefixtures("unoptimised")

X = np.array([-1.0, 0.0, 0.5, 2.0])
GRADES = ["poor", "fair", "good"]


@ppl.model
def ratings(x, answers=None):
    cuts = ppl.param("cuts", dist.Ordered(UNIT, 2))
    ppl.observe("answer", dist.OrderedLogistic(ppl.param("b", UNIT) * x, cuts), answers, dims="row")


@ppl.model
def farms(df):
    g = ppl.index("g", df["g"])
    effects = ppl.param("a", dist.Normal(ppl.param("mu", UNIT), ppl.param("tau", dist.HalfNormal(1))), dims="g")
    ppl.observe("y", dist.Poisson(log_rate=effects[g]), df.get("y"))


FARMS = pd.DataFrame({"g": ["u", "v", "u", "w"], "y": [1, 0, 4, 2]})


@pytest.fixture(scope="module")
def farm_fit():
    return made_up_fit(farms(FARMS), draws=2000, mu=0.3, tau=0.5)


def test_an_ordinal_outcome_gives_its_probabilities_under_its_labels():
    model = ratings(X, pd.Categorical(["good", "poor", "fair", "good"], GRADES, ordered=True))
    fit = made_up_fit(model, cuts=[-0.5, 1.0])
    found = ppl.predict(ratings(X[:3]), fit, expected=True).predictions["answer"]
    eta = fit.posterior["b"].values[..., None, None] * X[:3, None]
    assert found.dims == ("chain", "draw", "row", "answer_class")
    assert found["answer_class"].values.tolist() == GRADES
    assert_allclose(found, np.diff(special.expit(np.array([-np.inf, -0.5, 1, np.inf]) - eta)))

    checked = ppl.posterior_predictive(model, fit, seed=1)
    for group in (checked.observed_data, checked.posterior_predictive):
        assert group["answer"].attrs["categories"] == group["answer_class"].values.tolist() == GRADES
    assert "categories" not in fit.observed_data["answer"].attrs


def test_each_row_gets_the_mean_of_its_own_group_or_of_a_typical_one(farm_fit):
    own = ppl.predict(farms(FARMS), farm_fit, expected=True).predictions["y"]
    assert_allclose(own, np.exp(farm_fit.posterior["a"].values[..., [0, 1, 0, 2]]))
    with_a_stranger = farms(pd.DataFrame({"g": ["v", "new"]}))
    typical = ppl.predict(with_a_stranger, farm_fit, expected=True, as_new={"g": "typical"}).predictions["y"]
    assert_allclose(typical, np.exp(0.3))


def test_sampled_groups_come_from_the_population_and_are_shared_by_their_rows(farm_fit):
    means = ppl.predict(farms(FARMS), farm_fit, expected=True, as_new={"g": "sample"}, seed=1).predictions["y"].values
    assert_array_equal(means[..., 0], means[..., 2])
    assert_normal(np.log(means[..., [0, 1, 3]]), np.full(3, 0.3), 0.25 * np.eye(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"as_new": {"farm": "sample"}}, "predict: as_new names 'farm'.* they have 'g'"),
        ({"as_new": {"g": "error"}}, "as_new must be a dict"),
        ({"as_new": "typical"}, "as_new must be a dict"),
        ({"expected": "yes"}, "expected must be True or False"),
    ],
)
def test_wrong_options_are_refused(farm_fit, options, message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.predict(farms(FARMS), farm_fit, **options)


def one_site(family, y):
    return ppl.model(lambda y: ppl.observe("y", family(ppl.param("m", UNIT)), y))(np.array(y))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [
        (lambda m: dist.Cauchy(m, 1), "Cauchy"),
        (lambda m: dist.HalfCauchy(m), "HalfCauchy"),
        (lambda m: dist.StudentT(m / 2, 0, 1), "StudentT"),
    ],
)
def test_a_family_with_no_mean_is_refused_by_name(family, name):
    model = one_site(family, [1.0, 2.0])
    with pytest.raises(ppl.ModelError, match=rf'predict: observe\("y"\): {name}.* mean'):
        ppl.predict(model, made_up_fit(model), expected=True)


@pytest.mark.slow
def test_a_censored_outcome_gives_the_mean_of_what_would_be_recorded():
    model = one_site(lambda m: dist.Censored(dist.Normal(m, 2), low=0), [0.0, 2.0])
    fit = made_up_fit(model)
    m = fit.posterior["m"].values
    found = ppl.predict(model, fit, expected=True).predictions["y"]
    assert_allclose(found[..., 0], m * stats.norm.cdf(m / 2) + 2 * stats.norm.pdf(m / 2), rtol=1e-6)


@pytest.mark.slow
def test_a_forecast_has_no_mean_that_ignores_its_past():
    model = one_site(lambda m: dist.AR([0.8], m, 3), [1.0, 2.0, np.nan])
    with pytest.raises(ppl.ModelError, match="given some of its own values"):
        ppl.predict(model, made_up_fit(model), expected=True)


@pytest.mark.slow
def test_the_mean_of_a_new_group_learns_from_what_was_seen_of_it():
    @ppl.model
    def normal(df):
        g = ppl.index("g", df["g"])
        effects = ppl.param("a", dist.Normal(0, ppl.param("tau", dist.HalfNormal(1))), dims="g")
        ppl.observe("y", dist.Normal(effects[g], 1), df["y"])

    fit = made_up_fit(normal(FARMS), draws=2000, tau=1.0)
    seen = normal(pd.DataFrame({"g": "u", "y": [3.0, np.nan]}))
    means = ppl.predict(seen, fit, expected=True, as_new={"g": "sample"}, seed=1).predictions["y"].values
    assert_normal(means[..., :1], np.zeros(1), np.eye(1))  # no outcome informs its own prediction
    assert_normal(means[..., 1:], np.array([1.5]), np.eye(1) / 2)


@pytest.mark.slow
def test_as_new_is_refused_where_something_else_would_hold_the_fitted_levels():
    @ppl.model
    def nested(g, h, y, form):
        g, h = ppl.index("g", g), ppl.index("h", h)
        scale = ppl.param("scale", dist.HalfNormal(1))
        outer = ppl.param("outer", dist.Normal(0, scale), dims="g")
        centre = outer[np.array([0, 0, 1, 1])] if form == "centred" else 0
        mean = outer[g] + ppl.param("inner", dist.Normal(centre, 1), dims="h")[h]
        if form == "factor":
            ppl.factor("sum", -(jnp.sum(outer) ** 2))
        if form == "no dims":
            mean += ppl.param("more", dist.Normal(0, scale), shape=outer.shape)[g]
        ppl.observe("y", dist.Normal(mean, 1), y)

    for form, message in {"centred": "keep its fitted draws", "factor": "part of the prior", "no dims": "miss"}.items():
        model = nested(list("aabb"), list("pqrs"), X, form)
        with pytest.raises(ppl.ModelError, match=message):
            ppl.predict(model, made_up_fit(model), as_new={"g": "typical"})
