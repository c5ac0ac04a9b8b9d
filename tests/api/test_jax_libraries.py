"""Whatever JAX can jit and differentiate can be fitted, predicted and scored. Each curve here is a · exp(−rate · t)."""

from functools import partial

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix as optx
import pytest
import xarray
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._fit.fit import groups_of
from tests.helpers import ARVIZ_1, UNIT, assert_mean, assert_same_posterior, sample, warnings_of

TIMES = np.linspace(0.25, 2, 8)
LEVELS = np.array([0.81, 0.72, 0.55, 0.52, 0.37, 0.36, 0.24, 0.25])
NOISE = 0.1


def by_ode(solver, **options):
    def curve(rate, times):
        term = diffrax.ODETerm(lambda t, level, rate: -rate * level)
        controller = diffrax.PIDController(1e-7, 1e-7)
        saved = diffrax.SaveAt(ts=times)
        span = 0.0, 3.0, 0.1
        return diffrax.diffeqsolve(
            term, solver, *span, 1.0, rate, saveat=saved, stepsize_controller=controller, **options
        ).ys

    return curve


def by_root(rate, times):
    def residual(level, rate):
        return level * jnp.exp(rate * times) - 1

    return optx.root_find(residual, optx.Newton(1e-10, 1e-10), jnp.ones(len(times)), rate).value


def by_minimum(rate, times):
    def cost(level, rate):
        return jnp.sum((level - jnp.exp(-rate * times)) ** 2)

    return optx.minimise(cost, optx.BFGS(1e-9, 1e-9), jnp.ones(len(times)), rate).value


def by_fixed_point(rate, times):
    def halfway(level, rate):
        return (level + jnp.exp(-rate * times)) / 2

    return optx.fixed_point(halfway, optx.FixedPointIteration(1e-10, 1e-10), jnp.ones(len(times)), rate).value


def by_linear_solve(solver):
    def curve(rate, times):
        matrix = lineax.MatrixLinearOperator(jnp.diag(jnp.exp(rate * times)), lineax.positive_semidefinite_tag)
        return lineax.linear_solve(matrix, jnp.ones(len(times)), solver).value

    return curve


def by_network(rate, times):
    layer = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    layer = eqx.tree_at(lambda each: each.weight, layer, -rate.reshape(1, 1))
    network = eqx.filter_jit(eqx.nn.Sequential([layer, eqx.nn.Lambda(jnp.exp)]))
    levels = jax.vmap(network)(jnp.asarray(times)[:, None])[:, 0]
    return eqx.error_if(levels, rate < 0, "the rate is negative")


def by_custom_root(rate, times):
    def newton(residual, level):
        return jax.lax.while_loop(
            lambda level: abs(residual(level)).max() > 1e-10,
            lambda level: level - residual(level) / jnp.exp(rate * times),
            level,
        )

    def divide(linear, by):
        return by / linear(jnp.ones_like(by))

    return jax.lax.custom_root(lambda level: level * jnp.exp(rate * times) - 1, jnp.ones(len(times)), newton, divide)


@jax.custom_vjp
def exponential(x):
    return jnp.exp(x)


exponential.defvjp(lambda x: (jnp.exp(x), jnp.exp(x)), lambda value, cotangent: (value * cotangent,))

slow = pytest.mark.slow
CURVES = [
    pytest.param(by_root, id="Optimistix root", marks=slow),
    pytest.param(by_minimum, id="Optimistix minimum", marks=slow),
    pytest.param(by_fixed_point, id="Optimistix fixed point", marks=slow),
    pytest.param(by_linear_solve(lineax.Cholesky()), id="Lineax direct", marks=slow),
    pytest.param(by_linear_solve(lineax.CG(1e-10, 1e-10)), id="Lineax iterative", marks=slow),
    pytest.param(by_ode(diffrax.Tsit5()), id="Diffrax explicit", marks=pytest.mark.long),
    pytest.param(by_ode(diffrax.Kvaerno5()), id="Diffrax implicit", marks=slow),
    pytest.param(by_network, id="Equinox", marks=slow),
    pytest.param(by_custom_root, id="custom_root", marks=slow),
    pytest.param(lambda rate, times: exponential(-rate * times), id="custom_vjp"),
    pytest.param(jax.checkpoint(lambda rate, times: jnp.exp(-rate * times)), id="checkpoint", marks=slow),
]


@ppl.model
def decay(curve, times, levels=None):
    rate = ppl.param("rate", dist.Uniform(0.1, 2))
    mean = ppl.deterministic("mean", curve(rate, times))
    ppl.observe("levels", dist.Normal(mean, NOISE), levels)


@pytest.mark.parametrize("curve", CURVES)
def test_a_model_that_uses_a_jax_library_fits_predicts_and_scores(curve):
    fit = sample(decay(curve, TIMES, LEVELS), chains=2, draws=400)
    rates = fit.posterior["rate"].values
    grid = np.linspace(0.1, 2, 2001)
    log_likelihoods = stats.norm.logpdf(LEVELS, np.exp(-np.outer(grid, TIMES)), NOISE)
    posterior = np.exp(log_likelihoods.sum(1))
    assert_mean(rates, np.average(grid, weights=posterior))

    later = np.array([0.1, 1.1, 2.9])
    predicted = ppl.predict(decay(curve, later), fit, seed=1).predictions["mean"]
    assert_allclose(predicted, np.exp(-rates[..., None] * later), atol=1e-5)

    scored = ppl.log_likelihood(decay(curve, TIMES, LEVELS), fit).log_likelihood["levels"]
    assert_allclose(scored, stats.norm.logpdf(LEVELS, np.exp(-rates[..., None] * TIMES), NOISE), atol=1e-3)

    without_each = posterior[:, None] / np.exp(log_likelihoods)
    exact = np.log(posterior.sum() / without_each.sum(0)).sum()
    loo = ppl.loo(decay(curve, TIMES, LEVELS), fit)
    assert (loo.elpd if ARVIZ_1 else loo.elpd_loo) == pytest.approx(exact, abs=0.15)


# A primitive of another package, which can be compiled and differentiated and nothing more.
foreign_exp = Primitive("foreign_exp")
foreign_exp.def_impl(lambda x: jnp.exp(x))
foreign_exp.def_abstract_eval(lambda kind: kind)
mlir.register_lowering(foreign_exp, mlir.lower_fun(jnp.exp, multiple_results=False))
ad.defjvp(foreign_exp, lambda tangent, x: tangent * foreign_exp.bind(x))


@jax.custom_jvp
def numpy_exp(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


numpy_exp.defjvps(lambda tangent, value, x: tangent * value)
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=40_000)
COUNTS = GENERATOR.poisson(np.exp(0.3 * X))
GROUP = np.arange(len(X)) % 120


@ppl.model
def many_rows(exp):
    ppl.observe("y", dist.Poisson(exp(ppl.param("b", UNIT) * X)), COUNTS)


@ppl.model
def long_loop(exp):
    log_rates = ppl.param("b", UNIT, shape=60)
    for n in range(60):
        ppl.observe(f"y{n}", dist.Poisson(exp(log_rates[n] + 0.1)), COUNTS[n])


@ppl.model
def classes(exp):
    is_high = ppl.param("is_high", dist.Bernoulli(0.4), shape=3)
    ppl.observe("y", dist.Poisson(exp(ppl.param("b", UNIT) + is_high)), COUNTS[:3])


@ppl.model
def mixed(exp):
    effects = ppl.param("effects", dist.Normal(0, exp(ppl.param("b", UNIT))), shape=120)
    ppl.observe("y", dist.Normal(effects[GROUP], 1), X + np.sin(GROUP))


@slow
@pytest.mark.parametrize(
    ("model", "sampler", "exp"),
    [
        (many_rows, None, numpy_exp),
        (long_loop, None, foreign_exp.bind),
        (classes, None, foreign_exp.bind),
        (classes, ppl.ChEES(), foreign_exp.bind),
        (mixed, None, numpy_exp),
    ],
)
def test_a_shortcut_gives_way_to_a_function_that_cannot_be_batched(model, sampler, exp):
    fit, warned = warnings_of(model(exp), sampler, draws=500)
    assert "differs" not in warned
    assert "rewritten" not in warned
    assert_same_posterior(sample(model(jnp.exp), sampler, draws=500, keep="b"), fit)
    few = fit.isel(draw=slice(5))
    for call in (ppl.log_likelihood, partial(ppl.posterior_predictive, seed=1)):
        found, expected = (groups_of(call(model(each), few), "test") for each in (exp, jnp.exp))
        for group in found.keys() & {"log_likelihood", "posterior_predictive"}:
            xarray.testing.assert_allclose(found[group], expected[group])


@slow
def test_a_solvers_own_error_reaches_the_user_whole():
    model = decay(by_ode(diffrax.Bosh3(), max_steps=8), TIMES, LEVELS)
    said = r"(?s)failed while it ran: \w+: The maximum number of solver steps was reached. Try increasing.*throw=False"
    with pytest.raises(ppl.SamplingError, match=said):
        sample(model)


@slow
def test_a_sparse_design_of_jax_gives_the_fit_of_a_dense_one():
    @ppl.model
    def regression(design, y):
        ppl.observe("y", dist.Normal(design @ ppl.param("b", UNIT, shape=3), 1), y)

    design = np.where(X[:9000] > 0.5, X[:9000], 0).reshape(-1, 3)
    fits = [sample(regression(kind(design), X[-3000:])) for kind in (sparse.BCOO.fromdense, np.asarray)]
    assert_same_posterior(*fits)
