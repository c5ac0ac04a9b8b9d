"""The Gibbs sampler: against closed forms, against NUTS on each way to write a mixed model, and as a run."""

from concurrent.futures import ThreadPoolExecutor

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import ppl
from ppl import distributions as dist
from ppl._rewrites.mixed import mixed_model
from ppl.inference._gibbs import design
from ppl.inference._gibbs.tree import Elimination
from ppl.inference._runtime.runner import Runner
from tests.helpers import (
    UNIT,
    assert_follows,
    assert_lp_is_exact,
    assert_same_draws,
    assert_same_posterior,
    sample,
    schools,
)

N = 120
rng = np.random.default_rng(0)
A, B, X, W = rng.integers(11, size=N), rng.integers(6, size=N), rng.normal(size=N), rng.normal(size=12)
Y = 1 + rng.normal(size=12)[A] + 0.5 * rng.normal(size=6)[B] + (0.5 + 0.4 * rng.normal(size=12)[A]) * X
Y += rng.normal(size=N)
ERROR, Z = rng.uniform(0.5, 2, N), np.c_[np.ones(N), X]


@pytest.fixture(autouse=True)
def small_trees(monkeypatch):
    """So that factors of a test's size are trees, but for those of three levels."""
    monkeypatch.setattr(design, "_SMALL", 3)


def scale(name, **options):
    return ppl.param(name, dist.HalfNormal(1), **options)


def effects(name, size, loc=0):
    return ppl.param(name, dist.Normal(loc, scale(f"sd_{name}")), shape=size)


def outcome(mean, y=Y, **options):
    ppl.observe("y", dist.Normal(mean, scale("sigma")), y, **options)


def root():
    return scale("sd", shape=2)[:, None] * ppl.param("root", dist.LKJCholesky(2, 2))


def nested():
    top = effects("top", 2, ppl.param("mu", UNIT))
    middle = effects("middle", 4, top[np.arange(4) // 2])
    outcome(effects("a", 12, middle[np.arange(12) // 3] + ppl.param("gamma", UNIT) * W)[A])


def shared_scales():
    sigma, shares = scale("sigma"), ppl.param("shares", dist.Dirichlet([2, 2]))
    a, b = (
        ppl.param(n, dist.Normal(0, sigma * jnp.sqrt(s)), shape=k)
        for n, k, s in zip("ab", (12, 6), shares, strict=True)
    )
    ppl.observe("y", dist.Normal(ppl.param("mu", dist.Normal(0, 3 * sigma)) + a[A] + b[B], sigma), Y)


def non_centred():
    u = (root() @ ppl.param("z", UNIT, shape=(2, 12))).T
    outcome(
        (Z * (ppl.param("beta", UNIT, shape=2) + u)[A]).sum(1)
        + jnp.exp(ppl.param("log_sd", UNIT)) * ppl.param("b", UNIT, shape=6)[B]
    )


def coefficients():
    fixed = ppl.param("mu", dist.Flat()) + ppl.param("t", dist.StudentT(3, 0, 0.1)) * X
    others = ppl.param("c", dist.Cauchy(0, 0.05)) * ERROR + ppl.param("positive", dist.Exponential(1)) * W[A]
    outcome(fixed + others + effects("a", 12)[A] + ppl.param("arm", dist.ZeroSumNormal(1, 3))[B % 3])


FEATURES = {
    "three crossed, with weights and gaps": lambda: outcome(
        Z @ ppl.param("beta", UNIT, shape=2)
        + effects("a", 12)[A]
        + effects("b", 6)[B]
        + effects("c", 5)[np.arange(N) % 5],
        np.where(ERROR > 1.8, np.nan, Y),
        weights=1 + B % 3 / 2,
    ),
    "nested and centred, with a group's predictor": nested,
    "a small factor beside two trees": lambda: outcome(
        ppl.param("mu", UNIT) + effects("a", 12)[A] + effects("b", 6)[B] + effects("c", 3)[A // 4]
    ),
    "correlated slopes in nested groups": lambda: outcome(
        (
            Z * ppl.param("u", dist.MultivariateNormal(ppl.param("beta", UNIT, shape=2), chol=root()), shape=(12, 2))[A]
        ).sum(1)
        + effects("c", 4)[A // 3] * X
    ),
    "non-centred": non_centred,
    "independent slopes, known errors and an offset": lambda: ppl.observe(
        "y", dist.LogNormal(effects("a", 12)[A] + X * effects("slope", 12, 0.5)[A] + W[B] / 9, ERROR), np.exp(Y)
    ),
    "shared scales": shared_scales,
    "scales by group": lambda: outcome(ppl.param("a", dist.Normal(1, scale("sd", shape=2)[np.arange(12) % 2]))[A]),
    "any prior on coefficients": coefficients,
    "no factor": lambda: outcome(Z @ ppl.param("beta", dist.Normal(0, scale("sd")), shape=2)),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.long
def test_it_agrees_with_a_long_run_of_nuts(feature):
    model = ppl.model(FEATURES[feature])()
    fits = sample(model, ppl.Gibbs(), draws=4000), sample(model, ppl.NUTS(target_accept=0.95), draws=4000)
    assert fits[0].posterior.attrs["sampler"] == "Gibbs"
    assert_lp_is_exact(model, fits[0])
    assert_same_posterior(*fits)


@ppl.model
def crossed(y, a=A, b=B, centre=0.0, width=1.0):
    level = ppl.param("level", dist.Normal(centre, width))
    by_a = ppl.param("a", dist.Normal(0, ppl.param("spread", dist.LogNormal(-1, 2))), shape=12)
    mean = ppl.deterministic("mean", level + by_a[a] + ppl.param("b", dist.Normal(0, 0.5), shape=6)[b])
    ppl.observe("y", dist.Normal(mean, 1), y)


@pytest.mark.parametrize(
    ("y", "origin"), [(Y, 0), (rng.normal(size=N), 0), (Y, 1e9)], ids=["plain", "a scale near 0", "an outcome near 1e9"]
)
def test_it_gives_the_closed_form(y, origin):
    model = crossed(y + origin, centre=origin + 0.1)
    fit = sample(model, ppl.Gibbs(), draws=2000)
    assert fit.posterior.attrs["sampler"] == "Gibbs"
    assert not fit.sample_stats["diverging"].any()
    assert_lp_is_exact(model, fit)
    # Given the spread all is normal, so a grid of spreads gives the posterior.
    columns, logs = np.c_[np.ones(N), np.eye(12)[A], np.eye(6)[B]], np.linspace(-12, 4, 800)
    priors = np.c_[np.ones(800), np.exp(logs)[:, None] * np.ones(12), np.full((800, 6), 0.5)]
    covariances = np.linalg.inv(columns.T @ columns + np.eye(19) / priors[:, None] ** 2)
    means = covariances @ (pull := columns.T @ (y - 0.1))
    evidence = (means @ pull + np.linalg.slogdet(covariances)[1]) / 2 - np.log(priors).sum(1)
    weights = softmax(evidence + stats.norm(-1, 2).logpdf(logs))
    draws = fit.posterior
    assert_follows(np.interp(np.log(draws["spread"]), logs, weights.cumsum() - weights / 2), stats.uniform())
    for place, values in (0, draws["level"] - origin - 0.1), (1, draws["a"][..., 0]), (12, draws["a"][..., 11]):
        law = stats.norm(means[:, place], covariances[:, place, place] ** 0.5)
        assert_follows(law.cdf(values.values[..., None]) @ weights, stats.uniform())


def halves(error):
    """Two halves of the levels, which one row joins."""
    a = np.r_[np.repeat(np.arange(12), 6), 0]
    b = np.r_[np.tile(np.arange(3), 24) + 3 * (a[:-1] >= 6), 5]
    columns, y = np.c_[np.eye(12)[a], np.eye(6)[b]] / error, np.cos(a) + np.sin(b)

    @ppl.model
    def model():
        ppl.observe("y", dist.Normal(ppl.param("a", UNIT, shape=12)[a] + ppl.param("b", UNIT, shape=6)[b], error), y)

    covariance = np.linalg.inv(columns.T @ columns + np.eye(18))
    return model(), stats.norm((covariance @ columns.T @ y / error)[0], covariance[0, 0] ** 0.5)


@pytest.mark.parametrize(("error", "sampler"), [(0.5, "Gibbs"), (0.01, "NUTS")])
@pytest.mark.slow
def test_barely_connected_halves_get_more_sweeps_or_nuts(error, sampler, tmp_path):
    model, truth = halves(error)
    fit = sample(model, ppl.Gibbs(), checkpoint=tmp_path / "run")
    notes = fit.posterior.attrs
    assert notes["sampler"] == sampler
    assert notes["sweeps"] > 1 if sampler == "Gibbs" else "slowly" in notes["gibbs_handed_over"]
    assert_follows(fit.posterior["a"][..., 0], truth)
    assert_same_draws(sample(model, ppl.Gibbs(), checkpoint=tmp_path / "run"), fit)


@pytest.mark.slow
def test_its_draws_do_not_depend_on_pauses_cores_or_workers(tmp_path, monkeypatch):
    model, options = crossed(Y), {"draws": 300, "thin": 3, "save_warmup": True, "keep": ["spread", "mean"]}
    whole, advance = sample(model, ppl.Gibbs(), **options), Runner._advance
    assert dict(whole.posterior.sizes) == {"chain": 4, "draw": 100, "mean_dim_0": N}

    def interrupted(run, stop):
        if run.now.transitions >= 200:
            raise KeyboardInterrupt
        advance(run, min(stop, 200))

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_advance", interrupted)
        patch.setattr("ppl.inference._runtime.program.cores", lambda: 1)
        assert sample(model, ppl.Gibbs(), checkpoint=tmp_path / "run", **options).posterior.attrs["partial"]
    assert_same_draws(sample(model, checkpoint=tmp_path / "run", **options), whole)
    with pytest.raises(ppl.ModelError, match="differs in data"):
        sample(crossed(Y + 1), ppl.Gibbs(), checkpoint=tmp_path / "run", **options)
    with ThreadPoolExecutor(2) as pool:
        assert_same_draws(sample(model, ppl.Gibbs(), executor=pool, **options), whole)
    assert az.ess(sample(model, ppl.Gibbs(), draws=50, min_ess=500).posterior["spread"].values) >= 500


@pytest.mark.slow
def test_only_a_large_mixed_model_gets_it_unasked(monkeypatch, tmp_path):
    def sampler_of(*arguments, **options):
        return sample(crossed(Y), *arguments, draws=5, **options).posterior.attrs["sampler"]

    assert sampler_of(checkpoint=tmp_path / "run") == "NUTS"
    monkeypatch.setattr("ppl._api.engines.gibbs._EXTRA_SECONDS", 0)
    assert [sampler_of(), sampler_of(ppl.NUTS()), sampler_of(checkpoint=tmp_path / "run")] == ["Gibbs", "NUTS", "NUTS"]


OTHERS = {
    r'observe\("y"\) is not Normal': lambda: ppl.observe("y", dist.StudentT(3, effects("a", 12)[A], 1), Y),
    r'param\("a"\) has no normal prior, or is read other': lambda: outcome(jnp.exp(effects("a", 99)[A])),
    r'mean of observe\("y"\) is not linear': lambda: outcome(effects("a", 12)[A] + jnp.tanh(scale("b") * X)),
    r'scale of observe\("y"\) differs by row': lambda: ppl.observe(
        "y", dist.Normal(effects("a", 12)[A], scale("s", shape=6)[B]), Y
    ),
    r'param\("k"\) is discrete': lambda: outcome(effects("a", 12)[A] * ppl.param("k", dist.Bernoulli(0.5))),
}


@pytest.mark.parametrize("message", OTHERS)
def test_any_other_model_is_refused_with_the_site(message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.sample(ppl.model(OTHERS[message])(), ppl.Gibbs())


def test_a_dense_block_is_limited_by_memory_and_not_by_its_size(monkeypatch):
    x = np.random.default_rng(1).normal(size=(N, 610)) / 25
    model = ppl.model(lambda: ppl.observe("y", dist.Normal(x @ ppl.param("b", UNIT, shape=610), 1), Y))()
    covariance = np.linalg.inv(x.T @ x + np.eye(610))
    draws = sample(model, ppl.Gibbs(), chains=1, warmup=0, draws=4).posterior["b"].values[0]
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (draws - covariance @ x.T @ Y).T)
    assert stats.kstest(whitened.ravel(), "norm").pvalue > 1e-4
    monkeypatch.setattr("ppl._utils.memory.free_memory", lambda: 2**24)
    with pytest.raises(ppl.ModelError, match=r'param\("b"\) has too many effects .* memory'):
        sample(model, ppl.Gibbs())


@pytest.mark.parametrize("spread", [1e-9, 1e-3, 0.037, 1, 1e6])
def test_levels_taken_by_class_explain_what_they_do_one_by_one(spread):
    counts = np.tile(np.geomspace(1, 300, 60).astype(int), 4)
    group = np.repeat(np.arange(len(counts)), counts)
    x = np.c_[np.ones(len(group)), np.cos(np.arange(len(group)))]
    model = ppl.model(lambda: outcome(x @ ppl.param("b", UNIT, shape=2) + effects("a", len(counts))[group], x[:, 1]))()
    regression = mixed_model(model._interpret, model._layout())
    (tree,) = design.design_of(regression).trees
    assert len(tree.basis) < len(set(counts))
    totals = np.stack([np.bincount(group, column) for column in x.T])
    found = Elimination(tree, regression.prior.hyper(jnp.log(jnp.array([spread, 1.0])))).explained_gram()
    expected = totals / (counts + spread**-2) @ totals.T
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13 * expected.max())


def test_float32_is_refused():
    with pytest.raises(ppl.ModelError, match="float64"):
        ppl.sample(schools(), ppl.Gibbs(), dtype="float32")


def sampler_for(extra, **options):
    """That a mixed model of 600 groups gets by default, with a further term."""
    rows = np.arange(1800)

    @ppl.model
    def model():
        mean = effects("a", 600)[rows % 600] + extra(rows)
        ppl.observe("y", dist.Normal(mean, scale("sigma")), np.sin(rows))

    return sample(model(), warmup=0, draws=1, chains=1, **options).posterior.attrs["sampler"]


@pytest.mark.slow
def test_it_is_not_taken_unasked_if_its_dense_block_costs_more_than_nuts():
    assert sampler_for(lambda rows: ppl.param("b", dist.ZeroSumNormal(scale("sd_b"), 300))[rows // 6]) == "NUTS"


@pytest.mark.slow
def test_it_is_not_taken_unasked_if_it_cannot_begin_where_init_says():
    def level(rows):
        return ppl.param("level", UNIT)

    assert sampler_for(level, init={"sigma": 1}) == "Gibbs"
    assert sampler_for(level, init={"level": 1}) == "NUTS"


@pytest.mark.slow
def test_a_predictor_that_is_not_finite_is_blamed_on_its_site():
    with pytest.raises(ppl.SamplingError, match=r'observe\("y"\) at row 7'):
        sampler_for(lambda rows: ppl.param("b", UNIT) * np.where(rows == 7, np.inf, rows % 2))


@ppl.model
def precise(y):
    ppl.observe("y", dist.Normal(ppl.param("a", UNIT, shape=12)[A], 1e-8), y)


@pytest.mark.slow
def test_a_fit_too_near_perfect_is_handed_over_and_resumes_before_that_or_after(tmp_path, monkeypatch):
    model, advance = precise(W[A]), Runner._advance
    whole = sample(model, ppl.Gibbs(), draws=6)

    def interrupted(run, stop):
        if run.now.transitions:
            raise KeyboardInterrupt
        advance(run, stop)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "_advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sample(model, ppl.Gibbs(), draws=5, checkpoint=tmp_path / "run")
    for draws in (5, 6):
        resumed = sample(model, ppl.Gibbs(), draws=draws, checkpoint=tmp_path / "run")
        assert "digits" in resumed.posterior.attrs["gibbs_handed_over"]
    assert_same_draws(resumed, whole)


@pytest.mark.slow
def test_where_it_ends_far_outside_a_prior_the_default_is_what_nuts_gives():
    group = np.arange(2000) // 4

    @ppl.model
    def misplaced():
        by_group = ppl.param("a", dist.Normal(0, ppl.param("tau", dist.HalfCauchy(5))), shape=500)
        mean = ppl.param("mu", dist.Normal(0, 10)) + by_group[group]
        ppl.observe("y", dist.Normal(mean, 10), 1000 + 10 * np.sin(group) + 10 * np.cos(np.arange(2000)))

    fit = sample(misplaced(), draws=50)
    assert "mu far outside its prior" in fit.posterior.attrs["gibbs_handed_over"]
    assert_same_draws(fit, sample(misplaced(), ppl.NUTS(), draws=50))
