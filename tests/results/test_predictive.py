import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._fit import replaying
from tests.helpers import ARVIZ_1, assert_follows, group_names, made_up_fit, sample

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"site": np.repeat(["b", "c", "a", "d"], 10), "x": rng.normal(size=40)})
FRAME["y"] = FRAME["site"].map({"a": -3, "b": 0, "c": 2, "d": 5}) + FRAME["x"] + rng.normal(size=40)


@ppl.model
def grouped(df, declared=None):
    if declared is not None:
        ppl.dim("site", declared)
    site = ppl.index("site", df["site"])
    mu, tau = ppl.param("mu", dist.Normal(0, 3)), ppl.param("tau", dist.HalfNormal(3))
    a = ppl.param("a", dist.Normal(mu, tau), dims="site")
    ppl.deterministic("overall", a.mean())
    level = ppl.deterministic("level", a[site], dims="row")
    mean = level + ppl.param("b", dist.Normal(0, 1)) * ppl.data("x", df["x"], dims="row")
    ppl.observe("y", dist.Normal(mean, 1), df.get("y"), dims="row")


@pytest.fixture(scope="module")
def fit():
    return sample(grouped(FRAME))


def means(fit):
    return (fit.posterior["level"] + fit.posterior["b"] * fit.constant_data["x"]).values


def test_labels_reach_the_result(fit):
    assert fit.posterior["a"].dims == ("chain", "draw", "site")
    assert fit.posterior["a"].mean(("chain", "draw")).idxmax() == "d"
    assert_array_equal(fit.constant_data["x"], FRAME["x"])


def test_prior_predictive():
    prior = ppl.prior_predictive(grouped(FRAME.drop(columns="y")), draws=3000, seed=1)
    assert_follows(prior.prior["tau"], stats.halfnorm(0, 3))
    assert_follows(((prior.prior["a"] - prior.prior["mu"]) / prior.prior["tau"])[..., 2], stats.norm())
    assert prior.prior_predictive["y"].shape == (1, 3000, 40)


def test_what_cannot_be_simulated_says_so():
    with pytest.raises(ppl.ModelError, match=r'param\("x"\).*improper'):
        ppl.prior_predictive(ppl.model(lambda: ppl.param("x", dist.Flat()))())
    with pytest.raises(ppl.ModelError, match=r'factor\("f"\) may be part of the prior'):
        ppl.prior_predictive(ppl.model(lambda: ppl.factor("f", ppl.param("x", dist.Normal(0, 1))))())
    with pytest.warns(ppl.SamplingWarning, match=r'observe\("k"\): \d+ simulated values are NaN'):
        ppl.prior_predictive(
            ppl.model(lambda: ppl.observe("k", dist.Bernoulli(ppl.param("x", dist.Normal(0, 1))), 1))()
        )


def test_posterior_predictive_draws_afresh_whatever_the_batch(fit, monkeypatch):
    before = group_names(fit)
    result = ppl.posterior_predictive(grouped(FRAME), fit, seed=1)
    assert group_names(fit) == before == group_names(result) - {"posterior_predictive"}
    residuals = result.posterior_predictive["y"].values - means(fit)
    assert_follows(residuals[..., 7], stats.norm())
    assert_follows(residuals.sum(-1), stats.norm(0, 40**0.5))
    monkeypatch.setattr(replaying, "_MAX_BATCH", 333)
    again = ppl.posterior_predictive(grouped(FRAME), fit, seed=1)
    assert_allclose(again.posterior_predictive["y"], result.posterior_predictive["y"], atol=1e-12)
    assert (az.plot_ppc_dist(result, num_samples=5) if ARVIZ_1 else az.plot_ppc(result, num_pp_samples=5)) is not None


def test_scores_feed_loo_compare_and_psense(fit):
    scored = ppl.log_prior(grouped(FRAME), ppl.log_likelihood(grouped(FRAME), fit))
    assert_allclose(scored.log_likelihood["y"], stats.norm(means(fit)).logpdf(FRAME["y"].values))
    assert_allclose(scored.log_prior["tau"], stats.halfnorm(0, 3).logpdf(fit.posterior["tau"]))
    flat = grouped(FRAME).condition({"b": 0})
    assert az.compare({"flat": ppl.log_likelihood(flat, sample(flat)), "sloped": scored}).index[0] == "sloped"
    if ARVIZ_1:
        assert np.isfinite(az.psense(scored, var_names=["b"])["b"])
    with pytest.raises(ppl.ModelError, match="the value is None"):
        ppl.log_likelihood(grouped(FRAME.drop(columns="y")), fit)


@pytest.mark.parametrize("declared", [None, ["d", "b"]])
def test_predict_matches_groups_by_label(fit, declared):
    new = pd.DataFrame({"site": pd.Categorical(["d", "b", "d"], ["d", "b"]), "x": 0.0})
    predictions = ppl.predict(grouped(new, declared), fit).predictions
    assert_array_equal(predictions["level"], fit.posterior["a"].sel(site=["d", "b", "d"]))
    if declared is None:
        assert_allclose(predictions["overall"], fit.posterior["overall"])


def test_an_unseen_label_is_an_error_or_a_draw_from_its_population(fit):
    new = grouped(pd.DataFrame({"site": ["aa", "c", "aa", "zz"], "x": 0.0}))
    with pytest.raises(ppl.ModelError, match="has not seen 'aa', 'zz'"):
        ppl.predict(new, fit)
    level = ppl.predict(new, fit, new_levels="sample", seed=1).predictions["level"]
    assert_array_equal(level[..., 1], fit.posterior["a"].sel(site="c"))
    assert_array_equal(level[..., 0], level[..., 2])
    assert_follows((level[..., 0] - fit.posterior["mu"]) / fit.posterior["tau"], stats.norm())
    assert_follows((level[..., 0] - level[..., 3]) / fit.posterior["tau"], stats.norm(0, 2**0.5))


def test_a_parameter_absent_from_the_fit_is_an_error():
    with pytest.raises(ppl.ModelError, match="no draws of 'tau', 'a', 'b'"):
        ppl.predict(grouped(FRAME), sample(grouped(FRAME), keep="mu", draws=10))


def test_a_parameter_without_dims_keeps_its_fitted_codes():
    @ppl.model
    def bare(labels):
        ppl.deterministic("level", ppl.param("a", dist.Normal([0, 10, 20], 1))[ppl.index("g", labels)])
        ppl.observe("y", dist.Normal(0, 1), 0.0)

    fit = sample(bare(["p", "q", "r"]), draws=10)
    assert_array_equal(ppl.predict(bare(["r"]), fit).predictions["level"][..., 0], fit.posterior["a"][..., 2])
    with pytest.raises(ppl.ModelError, match=r'param\("a"\)'):
        ppl.predict(bare(["s"]), fit, new_levels="sample")


@pytest.mark.slow
def test_series_and_counts_are_simulated_in_the_shape_of_their_data():
    @ppl.model
    def model():
        rate = ppl.param("rate", dist.Gamma(4, 1))
        emission = dist.Poisson([rate, 50])
        ppl.observe("y", dist.HMM([1, 0], [[0, 1], [1, 0]], emission), np.ones((3, 4), int))

    y = ppl.prior_predictive(model(), seed=1).prior_predictive["y"]
    assert (y.shape, y.dtype) == ((1, 1000, 3, 4), np.int64)
    assert y[..., 1::2].mean() > 45 > 5 > y[..., ::2].mean()


def test_a_series_is_not_restarted_at_new_times():
    @ppl.model
    def walk(years):
        ppl.dim("year", years)
        level = ppl.param("level", dist.RandomWalk(dist.Normal(0, 1), len(years)), dims="year")
        ppl.observe("y", dist.Normal(level, 1), np.ones(len(years)))

    with pytest.raises(ppl.ModelError, match="pass the fitted rows too"):
        ppl.predict(walk([2022, 2023]), sample(walk([2020, 2021]), draws=10), new_levels="sample")


def test_data_that_lines_up_only_by_its_length_is_not_trusted():
    @ppl.model
    def model(labels, by_group, x):
        effect = ppl.data("u", by_group)[ppl.index("g", labels)] + ppl.param("e", dist.Normal([0, 0, 0], 1), dims="row")
        ppl.observe("y", dist.Normal(effect + ppl.data("x", x, dims="row"), 1), [1, 2, 3], dims="row")

    labels = pd.Categorical(["low", "high", "low"], ["low", "high"])
    fit = sample(model(labels, [1, 2], [0, 0, 0]), draws=10)
    for other in (model(list(labels), [2, 1], [0, 0, 0]), model(labels, [1, 2], [1, 1, 1])):
        with pytest.raises(
            ppl.ModelError, match=r'observe\("y"\) (cannot be worked out from some|changes with which levels)'
        ):
            ppl.predict(other, fit)


@pytest.mark.parametrize("is_centred", [True, False])
def test_the_variables_of_log_prior_are_the_top_level_priors(is_centred):
    @ppl.model
    def model():
        mu, tau = ppl.param("mu", dist.Normal(0, 5)), ppl.param("tau", dist.HalfNormal(1))
        beta = ppl.param("beta", dist.Normal(0, 1), shape=2)
        z = ppl.param("z", dist.Normal(0, tau if is_centred else 1), shape=3)
        ppl.observe("y", dist.Normal(mu + np.ones((3, 2)) @ beta + (z if is_centred else tau * z), 1), [1, 2, 3])

    group = ppl.log_prior(model(), made_up_fit(model())).log_prior
    assert list(group.data_vars) == ["mu", "tau", "beta"]
    assert group["z"].shape[2:] == (3,)
