"""Warm-up on models that it was not tuned on: starts, settling, centring of vectors, ridges, refinement, advice."""

import json
import re
import signal
import threading

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._modeling.uncentring import Weights, from_sampler, to_sampler
from ppl._results.fit import as_fit, dataset
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.floor import Floor
from ppl.inference._adaptation.windows import is_drifting
from ppl.inference._runtime import run
from tests.helpers import assert_follows, assert_same_draws, conjugate, sample, series, start_python, warnings_of

STILL = ppl.NUTS(step_size=1e-12)


def test_a_start_is_found_near_a_prior_that_is_far_from_zero():
    model = ppl.model(lambda: ppl.observe("y", dist.Poisson(ppl.param("x", dist.Normal(1e5, 1e4)) - 7e4), 30_000))()
    assert_follows(sample(model).posterior["x"], stats.gamma(30_001, 7e4))


def test_starts_reach_the_bulk_of_their_own_modes_and_a_given_one_is_obeyed():
    modes = ppl.LogDensity(lambda x: -0.5 * jnp.sum(((jnp.abs(x) - 300) / 0.01) ** 2), 2)
    init = [{}] * 7 + [{"x": [5.0, 5.0]}]
    first = sample(modes, STILL, warmup=1, draws=1, chains=8, init=init).posterior["x"].values[:, 0]
    assert_allclose(np.abs(first[:7]), 300, atol=0.1)
    assert len(np.unique(np.sign(first[:7]), axis=0)) > 1
    assert_allclose(first[7], 5)


def funnel(x):
    return -(x[0] ** 2) / 18 - 0.5 * jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) - (len(x) - 1) / 2 * x[0]


def test_starts_do_not_dive_into_a_funnel():
    first = sample(ppl.LogDensity(funnel, 10), STILL, warmup=1, draws=1, chains=8).posterior["x"][..., 0]
    assert first.min() > -9  # its mode is at −40


@pytest.mark.slow
def test_a_large_correlation_matrix_starts_away_from_singular_ones():
    y = np.random.default_rng(0).normal(size=(200, 20))
    model = ppl.model(lambda: ppl.observe("y", dist.MultivariateNormal(0, cov=ppl.param("R", dist.LKJ(20, 1))), y))()
    first = sample(model, ppl.HMC(num_steps=1, step_size=1e-12), warmup=0, draws=1).posterior["R"]
    assert np.linalg.eigvalsh(first).min() > 1e-5


def test_drift_is_told_from_slow_mixing():
    x, ones = np.random.default_rng(0).normal(size=(4, 40, 100)), np.ones((4, 100))
    trend = np.linspace(0, 10, 40)[:, None] * (np.arange(100) == 3)
    assert not is_drifting(x, x[..., 0], ones, ones)
    assert not is_drifting(x + trend * np.array([1, -1, 1, -1])[:, None, None], x[..., 0], ones, ones)
    assert is_drifting(x + trend, x[..., 0], ones, ones)
    assert is_drifting(x, x[..., 0] + 3 * trend[:, 3], ones, ones)
    assert is_drifting(x, x[..., 0], ones, 5 * ones)


def test_warm_up_goes_on_within_its_bound_and_an_explicit_one_is_exact(monkeypatch, tmp_path):
    assert sample(conjugate()).posterior.attrs["tuning_steps"] <= 350
    monkeypatch.setattr("ppl.inference._adaptation.adaptor.is_drifting", lambda *_: True)
    fit = sample(conjugate(), save_warmup=True, draws=20, checkpoint=tmp_path / "run")
    assert 900 < fit.posterior.attrs["tuning_steps"] == fit.warmup_posterior.sizes["draw"] <= 1000
    assert not fit.posterior.attrs["warmup_settled"]
    assert_same_draws(sample(conjugate(), save_warmup=True, checkpoint=tmp_path / "run"), sample(conjugate()))
    assert sample(conjugate(), warmup=350).posterior.attrs["tuning_steps"] == 350


def covariance_of(prior, size):
    if prior.is_matrix:
        return prior.scale @ prior.scale.T
    root = np.linalg.inv(np.eye(size) - sum(a * np.eye(size, k=-1 - k) for k, a in enumerate(prior.coefficients[0])))
    return root @ root.T * prior.scale**2


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(
    "prior",
    [
        dist.AR([0.9], 0.5, 6),
        dist.AR([0.5, -0.3, 0.2], 2, 6),
        *(dist.MultivariateNormal(0, cov=np.eye(n) + 0.7) for n in (3, 14)),
    ],
    ids=["AR(1)", "AR(3)", "unrolled", "LAPACK"],
)
def test_a_gaussian_vector_with_normal_data_is_standardised_exactly(prior):
    (size,), standardised, rng = prior.event_shape, prior._standardised(), np.random.default_rng(0)
    precision, y, w = rng.exponential(size=(2, size)) ** 3, rng.normal(size=(2, size)), rng.normal(size=(2, size))
    weights = Weights(precision, 0 * y, y)

    @jax.jit
    def parts(w):
        found, jacobian = (
            from_sampler(standardised, w, weights),
            jax.jacfwd(lambda w: from_sampler(standardised, w, weights)[0])(w),
        )
        return found, jacobian, to_sampler(standardised, found.coordinates, weights)

    found, jacobian, back = parts(w)
    assert_allclose(back, w, atol=1e-9)
    assert_allclose(found.log_density - found.log_jacobian.sum(), prior.logpdf(found.coordinates).sum())
    assert_allclose(found.log_jacobian.sum(), np.linalg.slogdet(jacobian.reshape(w.size, -1))[1])
    for row in range(2):
        posterior = np.linalg.inv(np.linalg.inv(covariance_of(standardised, size)) + np.diag(precision[row]))
        root = jacobian[row, :, row]
        assert_allclose(root @ root.T, posterior, atol=1e-9)
        assert_allclose(found.coordinates[row] - root @ w[row], posterior @ (precision * y)[row], atol=1e-9)


@pytest.mark.slow
def test_gaussian_vectors_keep_their_priors():
    fit = sample(series())
    assert set(json.loads(fit.posterior.attrs["centring"])) == {"walk", "ar", "pair", "contrasts"}
    assert_follows(np.log(fit.posterior["scale"]), stats.norm(0, 0.2))
    assert_follows(fit.posterior["ar"][..., 1] / fit.posterior["scale"], stats.norm(0, 1.25**0.5))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AR", "process"])
def test_a_latent_series_suits_strong_and_weak_data(kind):
    unit = covariance_of(dist.AR([0.9], 1, 40)._standardised(), 40)

    @ppl.model
    def model(y, noise):
        scale = ppl.param("scale", dist.HalfNormal(1))
        prior = dist.AR([0.9], scale, 40) if kind == "AR" else dist.MultivariateNormal(0, cov=scale**2 * unit)
        ppl.observe("y", dist.Normal(ppl.param("f", prior), noise), y)

    grid = np.linspace(0.001, 5, 1000)
    for noise in (0.05, 30.0):
        y = stats.multivariate_normal(cov=unit + noise**2 * np.eye(40)).rvs(random_state=0)
        logs = [stats.multivariate_normal(cov=s**2 * unit + noise**2 * np.eye(40)).logpdf(y) - s**2 / 2 for s in grid]
        weights, fit = np.exp(logs - np.max(logs)), sample(model(y, noise), ppl.NUTS(refine=False))
        assert fit.sample_stats["n_steps"].mean() < 16  # by the centring alone: refined steps would count too
        assert az.ess(fit.posterior["scale"].values) > 1000  # with no funnel at all it ranges from 1,400 to 3,400
        assert_follows(
            fit.posterior["scale"], stats.rv_histogram((weights, np.append(grid - 0.0025, 5.0025)), density=False)
        )


def test_scales_that_underflow_are_still_sampled():
    @ppl.model
    def spectrum():
        length = ppl.param("length", dist.LogNormal(0, 0.3))
        w = ppl.param("w", dist.Normal(0, jnp.exp(-((length * np.arange(0, 60, 3)) ** 2))))
        ppl.observe("y", dist.Normal(w.sum(), 1e3), 0.0)

    fit, said = warnings_of(spectrum())
    assert said == ""
    assert_follows(np.log(fit.posterior["length"]), stats.norm(0, 0.3))


def test_effects_whose_mean_another_parameter_can_make_up_for():
    rng = np.random.default_rng(0)
    y = 0.1 * rng.normal(size=(5, 1)) + 0.4 * rng.normal(size=8) + 0.2 * rng.normal(size=(5, 8))

    @ppl.model
    def crossed():
        a, b = (
            ppl.param(
                name,
                dist.Normal(ppl.param(f"mu_{name}", dist.Normal(0, 10)), ppl.param(f"sd_{name}", dist.HalfNormal(5))),
                shape=size,
            )
            for name, size in (("a", 5), ("b", 8))
        )
        ppl.observe("y", dist.Normal(a[:, None] + b, 0.2), y)

    fit, said = warnings_of(crossed())
    assert fit.sample_stats["n_steps"].mean() < 16
    assert min(az.ess(fit.posterior[name].values) for name in ("sd_a", "sd_b", "mu_a", "mu_b")) > 400
    assert ("diverge" in said) == bool(fit.sample_stats["diverging"].any())


@pytest.mark.slow
def test_ridges_among_many_coordinates_go_to_the_mass_matrix():
    parent = np.arange(1200) % 6

    @ppl.model
    def nested():
        effects = ppl.param("parent", dist.Normal(0, 1), shape=6)[parent] + ppl.param(
            "child", dist.Normal(0, 1), shape=1200
        )
        ppl.observe("y", dist.Normal(effects, 0.2), np.zeros(1200))

    fit = sample(nested(), keep="parent")
    assert (fit.posterior.attrs["metric"], fit.sample_stats["n_steps"].mean() < 32) == ("low_rank", True)
    assert az.ess(fit.posterior["parent"].values[..., 0]) > 2000
    assert_follows(fit.posterior["parent"][..., 0], stats.norm(0, (1 + 200 / 1.04) ** -0.5))


@pytest.mark.slow
def test_an_intercept_and_nested_effects_are_centred_on_their_sums():
    rng, school, group = np.random.default_rng(0), np.arange(400) % 8, np.arange(400)
    y = 3 + rng.normal(0, 0.3, 8)[school] + rng.normal(0, 0.5, 400)

    @ppl.model
    def classes():
        # The scales are parameters, so that the effects are centred, but all but known, so that the posterior is too.
        between, within = ppl.param("sd", dist.LogNormal(np.log([0.3, 0.5]), 1e-3))
        mean = ppl.param("level", dist.Normal(0, 5)) + ppl.param("school", dist.Normal(0, between), shape=8)[school]
        ppl.observe("y", dist.Normal(mean + ppl.param("class", dist.Normal(0, within), shape=400)[group], 0.01), y)

    fit = sample(classes(), ppl.NUTS(metric="diag"), keep="level")
    precision = 8 / (0.3**2 + (0.5**2 + 0.01**2) / 50)
    assert fit.posterior.attrs["gradient_evaluations"] < 150_000
    assert_follows(fit.posterior["level"], stats.norm(y.mean() / (1 + 0.04 / precision), (precision + 0.04) ** -0.5))


def test_energy_errors_short_of_a_divergence_count_in_late_warm_up():
    ledge = ppl.LogDensity(lambda x: -0.5 * x @ x - 50 * (x[0] > 1.5), 2)
    fit = sample(ledge)
    assert (fit.posterior.attrs["refined"], fit.sample_stats["diverging"].sum()) == (1, 0)


def test_the_floor_stays_only_where_it_pays():
    fresh, floor = 2 * np.random.default_rng(0).normal(size=(4, 35, 1)), Floor(2.0, 0, speed=0.15 / 15, usual_steps=15)
    assert floor.if_it_pays(fresh, 47).width == 2
    assert floor.if_it_pays(fresh, 127).width == 0
    assert floor.if_it_pays(0.1 * fresh, 47).width == 0


def test_refinement_reaches_the_neck_of_a_funnel_and_easy_models_go_without():
    fit = sample(ppl.LogDensity(funnel, 2), draws=20_000, thin=4)
    assert fit.posterior.attrs["refined"]
    assert fit.sample_stats["diverging"].sum() + fit.posterior.attrs["unstored_divergences"] <= 8
    assert_follows(fit.posterior["x"][..., 0], stats.norm(0, 3))
    assert sample(ppl.LogDensity(funnel, 2), ppl.NUTS(refine=False)).sample_stats["diverging"].sum() > 4
    assert not sample(conjugate()).posterior.attrs["refined"]


def test_an_adaptive_solver_is_spared_wild_positions():
    times, largest = np.linspace(0, 10, 6), []

    @ppl.model
    def decay():
        rate = ppl.param("rate", dist.LogNormal(0, 1))
        jax.debug.callback(lambda k: largest.append(float(k)), rate)
        level = odeint(lambda u, t, k: -k * u, 5.0, times, rate, rtol=1e-6, atol=1e-6, mxstep=300)
        ppl.observe("y", dist.Normal(level, 0.05), 5 * np.exp(-0.4 * times))

    assert_allclose(sample(decay(), draws=50, warmup=60, chains=2).posterior["rate"].mean(), 0.4, atol=0.01)
    assert np.max(largest) < 1e4


STALLING = """
import jax, ppl
from ppl.inference._runtime import run
run._STALL_SECONDS = 0.5

def crawl(x):  # for ever, beyond 2.5
    endless = jax.lax.while_loop(lambda n: (n < 1) | (x[0] > 2.5), lambda n: n + 1.0, 0.0)
    return -0.5 * x @ x + 1e-300 * endless

try:
    ppl.sample(ppl.LogDensity(crawl, 1), init={"x": [0.0]}, warmup=1000, seed=1, progress=False)
except KeyboardInterrupt:
    print("back")
"""


@pytest.mark.slow
def test_a_stall_is_reported_and_ctrl_c_gives_control_back():
    with start_python(STALLING) as process:
        try:
            assert re.search("stalled.*adaptive ODE solver", process.stderr.readline())
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0].strip() == "back"
        finally:
            process.kill()


def test_a_stall_is_reported_while_a_model_waits_in_python(monkeypatch):
    reported, blocks = threading.Event(), []

    def patience(self, control):
        blocks.append(control.first)
        return 0.01

    def crawl(x):
        assert not blocks or reported.wait(10)
        return -0.5 * x @ x

    monkeypatch.setattr(run.Run, "_patience", patience)
    monkeypatch.setattr(run, "warn", lambda message: "stalled" in message and reported.set())
    sample(ppl.LogDensity(crawl, 1), ppl.NUTS(ad=ppl.ad.Reverse(compiled=False)), warmup=0, draws=1, chains=1)
    assert reported.is_set()


def advice_on(attrs=None, **draws):
    return str(ppl.diagnose(as_fit({"posterior": dataset(draws, None).assign_attrs(attrs or {})})))


def test_advice_names_the_cause():
    noise = np.random.default_rng(0).normal(size=(4, 500, 2))
    swapped, walk = np.array([[0, 9], [9, 0], [0, 9], [0, 9]])[:, None], noise[..., 0].cumsum(1)
    assert re.search("values of mu in different orders.*Ordered", advice_on(mu=noise + swapped))
    assert re.search(
        r"chains \[0, 2, 3\] and \[1\] sit in separate modes, with a near", advice_on(a=(noise + swapped)[..., 0])
    )
    assert re.search(
        "(a and b|b and a) lie on a ridge", advice_on(a=walk, b=0.1 * noise[..., 1] - walk, c=noise[..., 1])
    )
    assert "warmup=3000" in advice_on({"warmup_settled": 0, "tuning_steps": 1000}, a=walk)


@pytest.mark.parametrize(
    ("counts", "is_refined"),
    [((3, 1, 0), False), ((1, 0, 3), False), ((3, 2, 0), True), ((3, 1, 1), True), ((9, 0, 0), True)],
)
def test_a_stray_near_divergence_does_not_cost_a_second_program(counts, is_refined, monkeypatch):
    end_window, late = Adaptor.end_window, iter(counts)

    def with_counts(adaptor, point, state, window):
        found = next(late, 0) if window.heeds_divergences else 0
        return end_window(adaptor, point, state._replace(window=state.window._replace(divergences=found)), window)

    monkeypatch.setattr(Adaptor, "end_window", with_counts)
    monkeypatch.setattr("ppl.inference._adaptation.adaptor._NORMAL", 0)  # so that warm-up reaches those windows
    assert sample(conjugate(), draws=1).posterior.attrs["refined"] == is_refined
