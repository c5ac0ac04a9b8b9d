"""The surrogate leaves the posterior exact, whatever its quality, and steps aside where it is poor."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit

import ppl
from ppl import distributions as dist
from ppl._api.engines.surrogate import SurrogateEngine
from ppl._rewrites.target import Form, model_target
from ppl.inference._adaptation.optimised_starts import where_starts_lead
from ppl.inference._compiled import CompiledTarget
from ppl.inference._placement import place
from ppl.inference._runtime.runner import Runner
from ppl.inference._surrogate import costs, quadratic, request
from tests.helpers import (
    UNIT,
    assert_lp_is_exact,
    assert_mean,
    assert_same_draws,
    assert_same_posterior,
    compilations,
    run_python,
    sample,
)

N = 6000
rng = np.random.default_rng(0)
X, GROUP, HOURS = rng.normal(size=(N, 2)), rng.integers(5, size=N), rng.gamma(4, 0.25, N)
ETA = X @ [0.5, -0.3] + 0.2 * GROUP - 0.4
YES, NOISY = 1.0 * (rng.random(N) < expit(ETA)), ETA + rng.standard_t(4, N)
COUNT, GAPS = rng.negative_binomial(2, 2 / (2 + HOURS * np.exp(ETA))), np.where(rng.random(N) < 0.1, np.nan, 0)


@pytest.fixture
def for_few_rows(monkeypatch):
    monkeypatch.setattr(costs, "MIN_WORK", 1000)


@pytest.fixture(params=[1, 2])
def transitions_in_a_proposal(request, monkeypatch):
    monkeypatch.setattr(quadratic.Remainder, "cost", {1: 0, 2: np.inf}[request.param])
    return request.param


def with_surrogate(model):
    """The model's target in its own coordinates, with a surrogate if one suits."""
    target = model_target(model._interpret, model._layout(), Form(centring=None, rewrite=False))
    placement = place(None, None, 4, False)
    wanted = request.Wanted(lambda: where_starts_lead(CompiledTarget(target, ppl.ad.Reverse(), placement), 4, None, 1))
    return model_target(model._interpret, model._layout(), Form(centring=None, surrogate=wanted))


def method(fit):
    return json.loads(fit.posterior.attrs["rewritten_rows"]).get("y", {}).get("method")


class Secant(dist.Distribution):
    support = dist.supports.real

    def __init__(self, loc, scale):
        self.loc, self.scale, self.batch_shape = loc, scale, loc.shape

    def logpdf(self, x):
        return -jnp.log(jnp.cosh((x - self.loc) / self.scale) * np.pi * self.scale)


def positive(name, **options):
    return ppl.param(name, dist.LogNormal(0, 1), **options)


FAMILIES = {
    "Bernoulli with gaps": lambda eta: (dist.Bernoulli(logit=eta), YES + GAPS, None),
    "weights": lambda eta: (dist.Bernoulli(logit=eta), YES, HOURS),
    "probit": lambda eta: (dist.Bernoulli(ppl.special.ndtr(eta)), YES, None),
    "Binomial": lambda eta: (dist.Binomial(COUNT + 2, logit=eta), COUNT, None),
    "Poisson with an exposure": lambda eta: (dist.Poisson(HOURS * jnp.exp(eta)), COUNT, None),
    "negative binomial": lambda eta: (dist.NegativeBinomial(mean=jnp.exp(eta), dispersion=positive("r")), COUNT, GROUP),
    "Student-t": lambda eta: (dist.StudentT(positive("nu"), eta + HOURS, positive("sigma")), 1e3 + NOISY + GAPS, None),
    "Laplace": lambda eta: (dist.Laplace(eta, positive("sigma")), NOISY, None),
    "a scale for each group": lambda eta: (dist.Normal(eta, positive("sigma", shape=5)[GROUP]), NOISY, None),
    "Gamma": lambda eta: (dist.Gamma(k := positive("k"), k / jnp.exp(eta)), HOURS * np.exp(ETA), None),
    "ordinal": lambda eta: (
        dist.OrderedLogistic(eta, ppl.param("cut", UNIT) + positive("gap") * np.arange(2)),
        COUNT.clip(0, 2),
        None,
    ),
    "a user's own": lambda eta: (Secant(eta, positive("sigma")), NOISY, None),
}


@ppl.model
def regression(family):
    effects = ppl.param("effects", dist.Normal(0, positive("spread")), shape=5)
    eta = ppl.param("level", dist.Normal(0, 1e3)) + X @ ppl.param("beta", UNIT, shape=2) + effects[GROUP]
    likelihood, y, weights = FAMILIES[family](eta)
    ppl.observe("y", likelihood, y, weights=weights)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("for_few_rows")
@pytest.mark.sweep
def test_the_surrogate_and_its_weight_make_the_exact_density(family):
    model = regression(family)
    target = with_surrogate(model)
    assert target.correction.stored["spread"] < 0.3
    x = np.random.default_rng(1).uniform(-1, 1, target.coordinates.dim)
    weight = target.correction.log_weights(np.asarray(target.record(x, target.data, ()).features))
    assert_allclose(target.log_density(x, target.data, ()) + weight, model.log_density()(x), 1e-9)


@pytest.mark.usefixtures("for_few_rows")
@pytest.mark.slow
def test_cutpoints_that_trade_with_the_effects_keep_their_surrogate():
    attrs = sample(regression("ordinal"), draws=100).posterior.attrs
    assert attrs["surrogate_acceptance"] > 0.9
    assert "surrogate_handed_over" not in attrs


@ppl.model
def slope(x, y, prior=UNIT):
    ppl.observe("y", dist.Bernoulli(logit=ppl.param("b", prior) * x), y)


def assert_by_quadrature(draws, grid, log_densities, levels=(0.1, 0.5, 0.9)):
    masses = np.exp(log_densities - log_densities.max())
    cdf = (np.cumsum(masses) - masses / 2) / masses.sum()
    for level in levels:
        assert_mean(draws < np.interp(level, cdf, grid), level)


def log_likelihoods(grid, x, y):
    return log_expit(grid[:, None] * x * (2 * y - 1)).sum(1)


@pytest.mark.usefixtures("for_few_rows")
def test_with_a_bad_surrogate_the_draws_still_match_quadrature(transitions_in_a_proposal, monkeypatch):
    def spoilt(passes, mode, is_recentred):
        good = quadratic.fitted(passes, mode, is_recentred).quadratic
        bad = good._replace(information=good.information / 2, slope=good.slope + np.diag(good.information) ** 0.5 / 2)
        return quadratic.Remainder(passes, bad._replace(spread=np.array(1.0)))

    monkeypatch.setattr(request, "fitted", spoilt)
    monkeypatch.setattr(SurrogateEngine, "_judge", lambda *_: None)
    model, grid = slope(X[:, 0], YES), np.linspace(0.2, 0.8, 600)
    fit = sample(model)
    assert 0.3 < fit.posterior.attrs["surrogate_acceptance"] < 0.75
    steps, depths = (fit.sample_stats[name].values for name in ("n_steps", "tree_depth"))
    assert (steps >= 2**depths).any() == (transitions_in_a_proposal == 2)
    assert_lp_is_exact(model, fit)
    assert_by_quadrature(fit.posterior["b"].values, grid, log_likelihoods(grid, X[:, 0], YES) - grid**2 / 2)


@pytest.mark.usefixtures("for_few_rows", "transitions_in_a_proposal")
@pytest.mark.slow
def test_its_draws_do_not_depend_on_the_look_ahead_on_pauses_or_on_workers(tmp_path, monkeypatch):
    model, options = slope(X[:, 0], YES), {"draws": 300, "save_warmup": True}
    whole, advance = sample(model, **options), Runner._advance
    assert (method(whole), "surrogate_handed_over" in whole.posterior.attrs) == ("surrogate", False)
    assert not whole.sample_stats["surrogate_accepted"].all()
    assert_lp_is_exact(model, whole)
    for pause in (100, whole.posterior.attrs["tuning_steps"] + 100):

        def one_at_a_time(run, stop, pause=pause):
            if run.now.transitions >= pause:
                raise KeyboardInterrupt
            advance(run, run.now.transitions + 1)

        with monkeypatch.context() as patch:
            patch.setattr(Runner, "_advance", one_at_a_time)
            assert sample(model, checkpoint=tmp_path / "run", **options).posterior.attrs["partial"]
    assert_same_draws(sample(model, checkpoint=tmp_path / "run", **options), whole)
    with ThreadPoolExecutor(2) as pool:
        assert_same_draws(sample(model, executor=pool, **options), whole)
    assert method(sample(model, draws=5, rewrite=False)) is None
    with monkeypatch.context() as patch:
        patch.setattr(costs, "MIN_WORK", np.inf)
        sample(model, draws=5, checkpoint=tmp_path / "plain")
    assert method(sample(model, draws=10, checkpoint=tmp_path / "plain")) is None


@pytest.mark.usefixtures("for_few_rows")
def test_a_prior_far_from_the_data_gets_a_surrogate_about_the_posterior():
    fit, grid = sample(slope(X[:, 0], YES, dist.Normal(2.5, 0.03))), np.linspace(1, 2.2, 1200)
    assert (method(fit), "surrogate_handed_over" in fit.posterior.attrs) == ("surrogate", True)
    log_densities = log_likelihoods(grid, X[:, 0], YES) - ((grid - 2.5) / 0.03) ** 2 / 2
    assert_by_quadrature(fit.posterior["b"].values, grid, log_densities)


@pytest.mark.usefixtures("for_few_rows")
def test_it_is_judged_on_dozens_of_the_last_draws_of_warm_up(monkeypatch):
    judged, counts = quadratic.Remainder.judged, []

    def counted(remainder, draws, centre):
        counts.append(len(np.unique(draws, axis=0)))
        return judged(remainder, draws, centre)

    monkeypatch.setattr(quadratic.Remainder, "judged", counted)
    sample(slope(X[:, 0], YES), draws=5)
    assert len(counts) > 1
    assert counts[-1] > 30


@ppl.model
def unsuited(kind):
    eta = ppl.param("level", dist.Normal(0, 10)) + ppl.param("b", UNIT) * X[:, 0]
    if kind == "two modes":
        ppl.observe("y", dist.Cauchy(eta, 0.1), np.sign(X[:, 1] - np.median(X[:, 1])) + X[:, 1] / 100)
    elif kind == "a light tail":
        ppl.observe("y", dist.Bernoulli(logit=eta), np.arange(N) < 3)
    else:
        ppl.observe("y", dist.Normal(eta, jnp.exp(ppl.param("c", UNIT, shape=N))), NOISY)


@pytest.mark.parametrize("kind", ["two modes", "a light tail", "unknowns by row"])
@pytest.mark.usefixtures("for_few_rows")
def test_what_no_quadratic_suits_gets_none(kind):
    model = unsuited(kind)
    assert with_surrogate(model).correction is None


@pytest.mark.slow
def test_by_default_a_dummy_with_a_dozen_rows_and_no_event_keeps_its_long_tail():
    generator = np.random.default_rng(2)
    x, is_rare = generator.normal(size=(100_000, 2)), np.arange(100_000) < 12
    y = (generator.random(len(x)) < expit(x @ [0.5, -0.3])) & ~is_rare

    @ppl.model
    def model():
        eta = x @ ppl.param("beta", UNIT, shape=2) + ppl.param("rare", dist.Normal(0, 10)) * is_rare
        ppl.observe("y", dist.Bernoulli(logit=eta), y)

    fit, grid = sample(model()), np.linspace(-60, 5, 3000)
    assert method(fit) == "surrogate"
    assert_lp_is_exact(model(), fit)
    others = x[:12] @ fit.posterior["beta"].values.mean((0, 1))  # which are known to within 0.01
    log_densities = log_expit(-grid[:, None] - others).sum(1) - grid**2 / 200
    assert_by_quadrature(fit.posterior["rare"].values, grid, log_densities, (0.02, 0.1, 0.5, 0.9))


@pytest.mark.parametrize("origin", [0, 1e7])
def test_the_series_is_taken_only_where_it_gives_the_plain_pass(origin):
    generator = np.random.default_rng(3)
    x = origin + generator.normal(size=(200_000, 1))
    y = generator.random(len(x)) < expit(x[:, 0] - origin)
    model = ppl.model(
        lambda: ppl.observe("y", dist.Bernoulli(logit=ppl.param("a", UNIT) + x @ ppl.param("b", UNIT, shape=1)), y)
    )()
    remainder = with_surrogate(model).correction
    assert origin or remainder._series is not None
    if remainder is not None:
        points = remainder.quadratic.centre + np.outer([0.1, 1, 10, 1000], remainder.quadratic.probes[0])
        assert_allclose(remainder._totals(points, 64), remainder._passes.totals(points, 16), 1e-12)


@ppl.model
def wide(x, y):
    eta = x @ ppl.param("b", UNIT, shape=x.shape[1])
    if y.max() == 1:
        ppl.observe("y", dist.Bernoulli(logit=eta), y)
    else:
        ppl.observe("y", dist.OrderedLogistic(eta, ppl.param("cuts", dist.Ordered(UNIT, y.max()))), y)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "columns", "cuts"), [(20_000, 610, 1), (80_000, 2, 14)])
def test_no_count_of_coefficients_or_of_shared_values_rules_a_surrogate_out(rows, columns, cuts):
    generator = np.random.default_rng(5)
    x = generator.standard_normal((rows, columns))
    model = wide(x, np.digitize(generator.logistic(x[:, 0] / 2), np.linspace(0, 2, cuts)))
    target = with_surrogate(model)
    point = generator.uniform(-0.1, 0.1, target.coordinates.dim)
    weight = target.correction.log_weights(np.asarray(target.record(point, target.data, ()).features))
    assert_allclose(target.log_density(point, target.data, ()) + weight, model.log_density()(point), 1e-9)


def hard_case(case):
    generator = np.random.default_rng(4)
    x = generator.normal(size=(30_000, 6))
    eta = x[:, :2] @ [0.5, -0.3] - 7 * (case == "rare events")
    y = generator.random(len(x)) < expit(eta)
    if case == "separation":
        x[:, -1] = np.maximum(x[:, -1] - 3, 0)
        y |= x[:, -1] > 0
    if case == "leverage":
        x[0, -1], y[0] = 1000, True
    scale = 5
    if case == "horseshoe":
        scale = ppl.param("global", dist.HalfStudentT(3, 0.1)) * ppl.param("local", dist.HalfCauchy(1), shape=6)
    beta = ppl.param("beta", dist.Normal(0, scale), shape=6)
    ppl.observe("y", dist.Bernoulli(logit=ppl.param("level", dist.Normal(0, 5)) + x @ beta), y)


@pytest.mark.parametrize("case", ["separation", "rare events", "leverage", "horseshoe"])
@pytest.mark.long
def test_hard_cases_agree_with_plain_nuts(case, monkeypatch):
    model = ppl.model(hard_case)(case)
    monkeypatch.setattr(costs, "MIN_WORK", 1000)
    fit = sample(model, draws=1500)
    assert method(fit) == "surrogate"
    monkeypatch.setattr(costs, "MIN_WORK", np.inf)
    assert_same_posterior(fit, sample(model, draws=1500))


SHARDED = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from tests.rewrites.test_surrogate import *
costs.MIN_WORK = 1000
model, grid = slope(X[:, 0], YES), np.linspace(0.2, 0.8, 600)
fit = sample(model, device=jax.devices(), shard="rows")
assert method(fit) == "surrogate"
assert_by_quadrature(fit.posterior["b"].values, grid, log_likelihoods(grid, X[:, 0], YES) - grid**2 / 2)
print(fit.posterior.attrs["device"])
"""


@pytest.mark.slow
def test_it_works_with_rows_split_over_devices():
    assert "2 × cpu" in run_python(SHARDED)


@pytest.mark.usefixtures("for_few_rows")
def test_other_data_of_the_same_shape_compiles_nothing():
    sample(slope(X[:, 0], YES), draws=5)
    with compilations() as compiled:
        assert method(sample(slope(X[:, 1], YES), draws=5)) == "surrogate"
    assert not compiled
