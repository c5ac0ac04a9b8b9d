"""A fit runs under the user's settings, and leaves the process as it found it."""

import warnings

import jax
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.distributions import _generators
from tests.helpers import assert_mean, conjugate, run_python, sample


def test_a_fit_leaves_the_process_as_it_found_it():
    traces, user = [], jax.jit(lambda x: traces.append(1) or x)
    user(1.0), sample(conjugate(), draws=10)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        ppl.optimize(ppl.model(lambda: ppl.param("x", dist.Gumbel(0, 1), shape=7))(), dtype="float32", seed=1)
        assert not [each for each in warnings.filters if "persistent" in str(each)]
    user(1.0)
    assert traces == [1]


@pytest.mark.slow
def test_fits_run_under_strict_settings_of_jax():
    code = """
        import numpy as np, ppl
        from ppl import distributions as dist
        penalty = ppl.ad.external(lambda x: (-np.sum((x - 1e-9) ** 2), -2 * (x - 1e-9)))

        @ppl.model
        def model(g, y):
            code, scale = ppl.index("g", g), ppl.param("scale", dist.HalfNormal(1))
            a = ppl.param("a", dist.MultivariateNormal(np.zeros(2), chol=scale * np.eye(2)), dims=("g", "k"))
            ppl.factor("penalty", penalty(scale))
            ppl.draw("count", dist.Poisson(scale))
            ppl.observe("y", dist.Normal(a[code, 0], 1), y)

        fitted = model(list("aabb"), np.arange(4.0))
        fit = ppl.log_likelihood(fitted, ppl.sample(fitted, draws=50, dtype="float64", progress=False))
        ppl.predict(model(list("zz"), np.array([1, np.nan])), fit, new_levels="sample")
        ppl.approximate(fitted)
        print(fit.posterior["scale"].dtype)
    """
    assert run_python(code, env={"JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_ENABLE_X64": "0"}).strip() == "float64"


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
def test_counts_are_drawn_without_a_cpu(monkeypatch):
    monkeypatch.setattr(_generators, "has_cpu", lambda: False)
    monkeypatch.setattr(_generators, "call_numpy", None)
    key, ones = jax.random.key(0), np.ones((1, 4000, 1))
    rates, n, p = np.array([0.5, 300, 1e12]), np.array([9, 1e6, 1e12]), np.array([0.7, 0.4, 1e-11])
    pairs = (
        (_generators.poisson(key, ones * rates), stats.poisson(rates)),
        (_generators.binomial(key, ones * n, p, 1 - p), stats.binom(n, p)),
    )
    for draws, law in pairs:
        for z in np.moveaxis((np.asarray(draws) - law.mean()) / law.std(), -1, 0):
            assert_mean(z, 0)
            assert_mean(z**2, 1)
