"""Boundaries, huge parameters and far tails, against the textbook formulas in 80-digit arithmetic."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpmath import log, loggamma
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.families import hmm_by_enumeration

INF = np.inf


def log_beta(a, b):
    return loggamma(a) + loggamma(b) - loggamma(a + b)


def log_choose(n, k):
    return loggamma(n + 1) - loggamma(k + 1) - loggamma(n - k + 1)


def xlogy(x, y):
    return x * log(y) if x else 0


def beta_cdf(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def t_logpdf(x, n, m, s):
    return -log_beta(n / 2, 0.5) - log(n * s * s) / 2 - (n + 1) / 2 * mp.log1p(((x - m) / s) ** 2 / n)


def t_cdf(x, n, m, s):
    z = (x - m) / s
    return 0.5 + mp.sign(z) * beta_cdf(0.5, n / 2, z * z / (n + z * z)) / 2


def nb(mean, dispersion):
    return dist.NegativeBinomial(mean=mean, dispersion=dispersion)


def nb_logpdf(k, m, r):
    return log_choose(k + r - 1, k) + r * log(r / (r + m)) + xlogy(k, m / (r + m))


def window(low, high):
    def exact(x, m, s):
        return log(mp.npdf(x, m, s) / (mp.ncdf((m - low) / s) - (mp.ncdf((m - high) / s) if high < INF else 0)))

    return lambda m, s: dist.Truncated(dist.Normal(m, s), low, high), "logpdf", exact


def binomial(n):
    return (lambda p: dist.Binomial(n, p), "logpdf", lambda k, p: log_choose(n, k) + xlogy(k, p) + xlogy(n - k, 1 - p))


def dirichlet(x, *alpha):
    return loggamma(sum(alpha)) + sum(xlogy(a - 1, v) - loggamma(a) for a, v in zip(alpha, x, strict=True))


def logistic(z):
    return 1 / (1 + mp.exp(-z))


# A maker, a method, its formula, and the points (x, parameters…) to try.
KINDS = {
    "binomial at the ends": (*binomial(7), [(0, 0.0), (7, 1.0), (3, 0.0), (3, 0.4)]),
    "binomial, millions": (*binomial(8_000_000), [(4100, 5e-4)]),
    "binomial, 1e15": (*binomial(10**15), [(3, 2e-15), (5e14 + 1e7, 0.5)]),
    "binomial cdf at 0": (
        lambda p: dist.Binomial(7, p),
        "logcdf",
        lambda k, p: log(sum(mp.binomial(7, j) * p**j * (1 - p) ** (7 - j) for j in range(int(k) + 1))),
        [(0, 0.0), (2, 0.0), (1, 1 - 1e-9)],
    ),
    "bernoulli": (dist.Bernoulli, "logpdf", lambda k, p: log(p if k else 1 - p), [(1, 1.0), (0, 1.0), (0, 0.0)]),
    "logit": (
        lambda v: dist.Bernoulli(logit=v),
        "logpdf",
        lambda k, v: log(logistic(v if k else -v)),
        [(1, 0.0), (0, 900.0), (1, -900.0)],
    ),
    "binomial logit": (
        lambda v: dist.Binomial(9, logit=v),
        "logpdf",
        lambda k, v: log_choose(9, k) + k * v - 9 * mp.log1p(mp.exp(v)),
        [(4, 0.0), (4, 900.0), (9, 900.0)],
    ),
    "poisson": (
        dist.Poisson,
        "logpdf",
        lambda k, r: xlogy(k, r) - r - loggamma(k + 1),
        [(0, 0.0), (2, 0.0), (2, 1e-200), (1e9 + 2e4, 1e9), (1e15 + 2e7, 1e15)],
    ),
    "poisson by log": (
        lambda v: dist.Poisson(log_rate=v),
        "logpdf",
        lambda k, v: k * v - mp.exp(v) - loggamma(k + 1),
        [(2, -900.0), (1e13, np.log(1e13) + 1e-6)],
    ),
    "poisson cdf": (
        dist.Poisson,
        "logcdf",
        lambda k, r: log(mp.exp(-r) * sum(r**j / mp.factorial(j) for j in range(int(k) + 1))),
        [(0, 0.0), (3, 0.0), (3, 2000.0)],
    ),
    "negative binomial": (
        nb,
        "logpdf",
        nb_logpdf,
        [(0, 0.0, 3.0), (6, 4.0, 8.0), (150, 11.0, 100001.0), (12, 7.0, 1e16), (1e14, 3e14, 2.0), (3, 2.0, 1e-12)],
    ),
    "negative binomial by p": (
        dist.NegativeBinomial,
        "logpdf",
        lambda k, r, p: log_choose(k + r - 1, k) + r * log(p) + xlogy(k, 1 - p),
        [(0, 2.5, 1.0), (0, 2.5, 0.3), (4, 2.5, 0.3), (1, 2.5, 1.0)],
    ),
    "negative binomial sf": (
        nb,
        "logsf",
        lambda k, m, r: log(beta_cdf(k + 1, r, m / (r + m))),
        [(0, 1e-19, 2.0), (900, 3.0, 2.0)],
    ),
    "negative binomial cdf": (
        nb,
        "logcdf",
        lambda k, m, r: log(sum(mp.exp(nb_logpdf(j, m, r)) for j in range(int(k) + 1))),
        [(5, 9.0, 2.5), (5, 9.0, 1e15)],
    ),
    "geometric": (dist.Geometric, "logpdf", lambda k, p: log(p) + xlogy(k, 1 - p), [(0, 1.0), (1e15, 1e-16)]),
    "beta-binomial": (
        lambda a, b: dist.BetaBinomial(80, a, b),
        "logpdf",
        lambda k, a, b: log_choose(80, k) + log_beta(a + k, b + 80 - k) - log_beta(a, b),
        [(30, 2e18, 3e18), (0, 1e-9, 2.0), (80, 1e15, 0.5)],
    ),
    "beta at 0": (lambda b: dist.Beta(1, b), "logpdf", lambda x, b: log(b) + xlogy(b - 1, 1 - x), [(0.0, 5.0)]),
    "beta": (
        dist.Beta,
        "logpdf",
        lambda x, a, b: xlogy(a - 1, x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
        [(0.25 + 2**-27, 1e15, 3e15), (1e-16, 2.0, 1e16), (0.0, 2.0, 2.0)],
    ),
    "beta cdf": (dist.Beta, "logcdf", lambda x, a, b: log(beta_cdf(a, b, x)), [(0.3, 2.5, 4.0), (0.01, 400.0, 30.0)]),
    "student": (
        dist.StudentT,
        "logpdf",
        t_logpdf,
        [(1.5, 16.5, 0.0, 1.0), (1.5, 1e9, 0.0, 1.0), (1.5, 1e16, 0.0, 1.0), (1e200, 3.0, 0.0, 1.0)],
    ),
    "student cdf": (
        dist.StudentT,
        "logcdf",
        lambda *a: log(t_cdf(*a)),
        [(-2.0, 4.0, 0.0, 1.0), (0.0, 4.0, 0.0, 1.0), (-1.5, 1e16, 0.0, 1.0), (-1e8, 3.0, 0.0, 1.0)],
    ),
    "truncated student": (
        lambda n, m, s: dist.Truncated(dist.StudentT(n, m, s), 0),
        "logpdf",
        lambda x, *p: t_logpdf(x, *p) - log(1 - t_cdf(0, *p)),
        [(2.0, 4.0, 1.0, 1.0), (2.0, 4.0, 0.0, 1.0)],
    ),
    "normal cdf": (
        dist.Normal,
        "logcdf",
        lambda x, m, s: log(mp.ncdf(x, m, s)),
        [(-45.0, 0.0, 1.0), (-20.1, 0.0, 1.0), (-1e6, 0.0, 1.0), (INF, 0.5, 2.0)],
    ),
    "normal sf": (dist.Normal, "logsf", lambda x, m, s: log(mp.ncdf(-x, -m, s)), [(12.0, 0.0, 1.0), (-INF, 0.5, 2.0)]),
    "far window": (*window(50, 52), [(50.5, 0.0, 1.0), (50.5, 51.0, 1.0)]),
    "open window": (*window(45, INF), [(45.1, 0.0, 1.0), (45.1, 36.0, 1.0), (46.0, 45.3, 2.0)]),
    "gamma": (
        dist.Gamma,
        "logpdf",
        lambda x, a, r: a * log(r) + xlogy(a - 1, x) - r * x - loggamma(a),
        [(1e15 + 3e7, 1e15, 1.0), (1e-300, 1e-3, 1e-3), (0.0, 2.0, 1.0)],
    ),
    "gamma at 0": (lambda r: dist.Gamma(1, r), "logpdf", lambda x, r: log(r), [(0.0, 3.0)]),
    "weibull at 0": (lambda s: dist.Weibull(1, s), "logpdf", lambda x, s: -log(s), [(0.0, 3.0)]),
    "inverse gamma": (
        dist.InverseGamma,
        "logpdf",
        lambda x, a, s: a * log(s) - (a + 1) * log(x) - s / x - loggamma(a),
        [(1.0, 1e14, 1e14 + 1e7)],
    ),
    "gamma sf": (
        dist.Gamma,
        "logsf",
        lambda x, a, r: log(mp.gammainc(a, r * x, regularized=True)),
        [(300.0, 250.0, 1.0), (450.0, 4.0, 2.0), (1e-30, 1e-3, 1.0)],
    ),
    "gamma cdf": (
        dist.Gamma,
        "logcdf",
        lambda x, a, r: log(mp.gammainc(a, 0, r * x, regularized=True)),
        [(2.0, 300.0, 1.0)],
    ),
    "weibull cdf": (
        dist.Weibull,
        "logcdf",
        lambda x, k, s: log(-mp.expm1(-((x / s) ** k))),
        [(1e-4, 5.0, 2.0), (1e-100, 5.0, 2.0)],
    ),
    "gumbel sf": (
        dist.Gumbel,
        "logsf",
        lambda x, m, s: log(-mp.expm1(-mp.exp((m - x) / s))),
        [(900.0, 0.0, 1.0), (-800.0, 0.0, 1.0)],
    ),
    "cauchy sf": (
        dist.Cauchy,
        "logsf",
        lambda x, m, s: log(mp.atan2(s, x - m) / mp.pi),
        [(1e30, 0.0, 1.0), (0.0, 0.0, 1.0)],
    ),
    "laplace cdf": (
        dist.Laplace,
        "logcdf",
        lambda x, m, s: (x - m) / s - log(2),
        [(-900.0, 0.0, 1.0), (0.0, 0.0, 1.0)],
    ),
    "skew-normal cdf": (
        lambda m: dist.SkewNormal(m, 1, 1),
        "logcdf",
        lambda x, m: 2 * log(mp.ncdf(x - m)),
        [(-50.0, 0.0), (0.0, 0.0), (3.0, 0.0)],
    ),
    "von Mises": (
        dist.VonMises,
        "logpdf",
        lambda x, m, k: k * mp.cos(x - m) - log(2 * mp.pi * mp.besseli(0, k)),
        [(0.02, 0.0, 2000.0), (1.0, 0.0, 0.0), (1e-7, 0.0, 1e14)],
    ),
    "lkj": (
        lambda eta: dist.LKJ(2, eta),
        "logpdf",
        lambda x, eta: (eta - 1) * log(1 - x[0][1] ** 2) - log_beta(eta, 0.5),
        [([[1, 0.4], [0.4, 1]], 1.0)],
    ),
    "dirichlet": (
        lambda *a: dist.Dirichlet(a),
        "logpdf",
        dirichlet,
        [([1e-200, 0.25, 0.75], 0.01, 0.5, 2.0), ([0.25, 0.25, 0.5], 1e15, 1e15 + 1e7, 2e15)],
    ),
    "dirichlet face": (
        lambda b: dist.Dirichlet([1, b, 3]),
        "logpdf",
        lambda x, b: dirichlet(x, 1, b, 3),
        [([0, 0.25, 0.75], 2.0)],
    ),
    "multinomial": (
        lambda p: dist.Multinomial(10**15, [p, 1 - p]),
        "logpdf",
        lambda x, p: binomial(10**15)[2](x[0], p),
        [([0, 1e15], 0.0), ([5e14 + 1e7, 5e14 - 1e7], 0.5)],
    ),
    "ordered logit": (
        lambda e, a, b: dist.OrderedLogistic(e, [a, b, 2]),
        "logpdf",
        lambda k, e, a, b: log(logistic(b - e) - logistic(a - e)),
        [(1, -45.0, -1.0, 0.5), (1, 900.0, -1.0, 0.5)],
    ),
    "ordered probit": (
        lambda e, a: dist.OrderedProbit(e, [a, 0.5]),
        "logpdf",
        lambda k, e, a: log(mp.ncdf(e - a) - mp.ncdf(e - 0.5)),
        [(1, -45.0, -1.0), (1, 0.1, -1.0), (1, 12.0, -1.0), (1, -0.25, -1.0), (1, 0.0, 0.5 - 1e-6)],
    ),
    "zero weight": (
        lambda w, a, b: dist.Mixture([w, 0.4 - w, 0.6], dist.Normal([a, b, 3], 1)),
        "logpdf",
        lambda x, w, a, b: log(w * mp.npdf(x, a) + (0.4 - w) * mp.npdf(x, b) + 0.6 * mp.npdf(x, 3)),
        [(0.7, 0.0, -1.0, 0.0)],
    ),
    "zero-inflated": (
        lambda r, p: dist.ZeroInflated(dist.Poisson(r), p),
        "logpdf",
        lambda k, r, p: log((k == 0) * p + (1 - p) * r**k * mp.exp(-r) / mp.factorial(k)),
        [(0, 2.0, 0.0), (0, 2.0, 1.0), (0, 900.0, 0.3), (3, 900.0, 0.3), (0, 0.0, 0.3), (3, 2.0, 0.0)],
    ),
    "hurdle": (
        lambda v: dist.Hurdle(dist.Poisson(log_rate=v), 0.5),
        "logpdf",
        lambda k, v: k * v + log(0.5 / mp.expm1(mp.exp(v)) / mp.factorial(k)),
        [(1, -46.0), (3, 1.0)],
    ),
    "impossible category": (
        lambda a, b: dist.Categorical(logit=[-INF, a, b]),
        "logpdf",
        lambda k, a, b: [-mp.inf, a, b][int(k)] - log(mp.exp(a) + mp.exp(b)),
        [(2, 0.5, 1.0), (0, 0.5, 1.0)],
    ),
    "hmm with a zero": (
        lambda p: dist.HMM([1, 0], [[1 - p, p], [0, 1]], dist.Normal([0, 2], 1)),
        "logpdf",
        lambda x, p: log(mp.npdf(x[0]) * ((1 - p) * mp.npdf(x[1]) + p * mp.npdf(x[1], 2))),
        [([0.1, 1.5], 0.0), ([60.0, -60.0], 0.5)],
    ),
    "uniform": (
        dist.Uniform,
        "logpdf",
        lambda x, a, b: -log(b - a) if x <= 3 else -mp.inf,
        [(4.0, 1.0, 3.0), (3.0, 1.0, 3.0)],
    ),
}


def assert_near(ours, truth):
    assert abs(float(ours) - truth) <= 1e-6 * max(1, abs(truth)), (float(ours), float(truth))


@pytest.mark.parametrize("kind", KINDS)
@mp.workdps(80)
@pytest.mark.sweep
def test_values_and_one_sided_gradients(kind):
    make, method, formula, points = KINDS[kind]

    def function(parameters, x):
        return getattr(make(*parameters), method)(x)

    program = jax.jit(lambda p, x: (*jax.value_and_grad(function)(p, x), jax.jacfwd(function)(p, x)))
    for x, *parameters in points:
        value, reverse, forward = jax.device_get(program(parameters, np.asarray(x, float)))
        exact_x, exact = np.vectorize(mp.mpf)(np.asarray(x, float)).tolist(), list(map(mp.mpf, parameters))
        truth = formula(exact_x, *exact)
        if truth == -mp.inf:
            assert value == -INF
            continue
        assert_near(value, truth)
        for i, parameter in enumerate(exact):
            step = (abs(parameter) or 1) * mp.mpf(10) ** -30 * (-1 if parameter == 1 else 1)
            slope = (formula(exact_x, *exact[:i], parameter + step, *exact[i + 1 :]) - truth) / step
            for gradient in (reverse, forward):
                assert_near(gradient[i] * max(1, parameter), slope * max(1, parameter))


@pytest.mark.parametrize(
    ("prior", "u", "formula"),
    [
        (dist.Gamma(0.001, 0.001), [-5000.0], lambda u: 0.001 * (log(0.001) + u - mp.exp(u)) - loggamma(0.001)),
        (dist.InverseGamma(0.001, 0.001), [5000.0], lambda u: 0.001 * (log(0.001) - u - mp.exp(-u)) - loggamma(0.001)),
        (dist.Weibull(0.001, 1), [-5000.0], lambda u: log(0.001) + 0.001 * u - mp.exp(0.001 * u)),
        (dist.Beta(0.01, 0.01), [3000.0], lambda u: 0.01 * log(logistic(u) * logistic(-u)) - log_beta(0.01, 0.01)),
        (dist.Beta(0.01, 0.01), [-3000.0], lambda u: 0.01 * log(logistic(u) * logistic(-u)) - log_beta(0.01, 0.01)),
    ],
)
def test_priors_stay_right_where_their_values_underflow(prior, u, formula):
    value, gradient = ppl.ad.gradient(ppl.model(lambda: ppl.param("x", prior))().log_density(), u)
    assert_near(value, formula(mp.mpf(u[0])))
    assert_near(gradient[0], mp.diff(formula, u[0]))


def test_a_sparse_dirichlet_stays_right_far_from_the_origin():
    def formula(*u):
        logits = [v - sum(u) / (3 + mp.sqrt(3)) for v in u] + [-sum(u) / mp.sqrt(3)]
        total = log(sum(map(mp.exp, logits)))
        return sum(0.01 * (v - total) for v in logits) + log(3) / 2 + loggamma(0.03) - 3 * loggamma(0.01)

    u = [2000.0, -1500.0]
    value, gradient = ppl.ad.gradient(ppl.model(lambda: ppl.param("x", dist.Dirichlet([0.01] * 3)))().log_density(), u)
    assert_near(value, formula(*map(mp.mpf, u)))
    assert_allclose(gradient, [float(mp.diff(formula, u, order)) for order in ((1, 0), (0, 1))], atol=1e-9)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, bool])
def test_integer_types_agree(dtype):
    x = np.array([0, 1, 200 if dtype is not bool else 1])
    for d in (dist.Binomial(np.uint8(250), 0.7), dist.Poisson(90), nb(50, 3), dist.Normal(np.uint8(3), np.uint8(20))):
        assert_array_equal(d.logpdf(x.astype(dtype)), d.logpdf(x))
    assert_allclose(dist.Binomial(np.int32(8e6), 5e-4).logpdf(np.int32(4100)), -6.318410604859189, rtol=1e-12)


@pytest.mark.parametrize(
    "d",
    [dist.Poisson(1e7), dist.Poisson(1e15), dist.Binomial(1e15, 0.3), dist.Binomial(1e15, 2e-15), nb(1e9, 1e12)],
    ids=repr,
)
def test_large_counts_have_the_right_spread(d):
    z = np.asarray((d.sample(jax.random.key(1), (20_000,)) - d.mean) / np.sqrt(d.variance))
    for values, truth in ((z, 0), (z * z, 1)):
        assert abs(values.mean() - truth) < 4.5 * values.std() / np.sqrt(len(z))


@pytest.mark.parametrize(("low", "high"), [(50, 52), (-INF, -50)])
def test_draws_from_a_far_window(low, high):
    x = dist.Truncated(dist.Normal(0, 1), low, high).sample(jax.random.key(2), (2000,))
    assert stats.kstest(x, stats.truncnorm(low, high).cdf).pvalue > 1e-5


def test_counts_from_a_far_window():
    x = np.asarray(dist.Truncated(dist.Poisson(100), low=600).sample(jax.random.key(2), (1000,)))
    weights = np.exp(stats.poisson(100).logpmf(np.arange(600, 700)) - stats.poisson(100).logpmf(600))
    assert x.min() == 600
    assert stats.binomtest(int(np.sum(x == 600)), 1000, 1 / weights.sum()).pvalue > 1e-5


INVALID = [
    (lambda v: dist.Normal(0, v), -1.0, 0.5, "Normal: scale must be positive"),
    (lambda v: dist.Gamma(v, 1), -0.5, 0.5, "concentration"),
    (lambda v: dist.Uniform(v, 0), 1.0, 0.5, "low must be below high"),
    (dist.Bernoulli, 1.5, 1, "p must be from 0 to 1"),
    (lambda v: dist.Binomial(v, 0.5), 2.5, 1, "n must be a whole number"),
    (lambda v: dist.Categorical([v, 0.5]), 0.4, 1, "sum to 1"),
    (lambda v: dist.OrderedLogistic(0, [v, 0]), 1.0, 0, "cutpoints must be increasing"),
    (lambda v: dist.Mixture([v, 0.5], dist.Normal([0, 1], 1)), 0.4, 0.5, "weights"),
    (lambda v: dist.Mixture([0.5, 0.5], dist.Normal(0, [1, v])), -1.0, 0.5, "scale .* at row 1"),
    (lambda v: dist.ZeroInflated(dist.Poisson(v), 0.5), -1.0, 0, "rate"),
    (lambda v: dist.Truncated(dist.Normal(0, 1), v, 0), 1.0, 0.5, "low must be below high"),
    (lambda v: dist.Censored(dist.Normal(0, v), high=1), -1.0, 1.0, "scale"),
    (lambda v: dist.MultivariateNormal(0, cov=[[1, v], [v, 1]]), 2.0, [0, 0], "positive definite"),
    (lambda v: dist.MultivariateNormal(0, cov=[[1, v], [0, 1]]), 0.5, [0, 0], "symmetric"),
    (lambda v: dist.MultivariateNormal(0, chol=[[1, v], [0, 1]]), 0.5, [0, 0], "lower triangular"),
    (lambda v: dist.Wishart(v, np.eye(3)), 1.5, np.eye(3), "df must be above 2"),
    (lambda v: dist.HMM([0.5, 0.5], [[v, 0.5], [0.5, 0.5]], dist.Normal([0, 1], 1)), 0.4, [0, 1], "transition"),
]


@pytest.mark.parametrize(("make", "bad", "x", "message"), INVALID)
def test_invalid_parameters_raise_if_known_and_are_impossible_if_traced(make, bad, x, message):
    with pytest.raises(ppl.ModelError, match=message):
        make(bad)
    assert jax.jit(lambda v: make(v).logpdf(x))(bad) == -INF


@pytest.mark.parametrize("combinator", [dist.Truncated, dist.Censored])
def test_a_family_without_tails_says_so(combinator):
    with pytest.raises(ppl.ModelError, match=r"needs a logcdf, and VonMises.* has none"):
        combinator(dist.VonMises(0, 1), 0, 1)


def test_values_outside_the_support_are_impossible_and_nan_stays_nan():
    assert_array_equal(dist.Poisson(2).logpdf([-1, 1.5, INF, np.nan]), [-INF, -INF, -INF, np.nan])
    assert_array_equal(dist.HalfFlat().logpdf([-1, 1, np.nan]), [-INF, 0, np.nan])
    assert dist.Ordered(dist.Normal(0, 1), 2).logpdf([1, 0]) == dist.Dirichlet([1, 1]).logpdf([0.5, 0.6]) == -INF


def test_state_probabilities_match_enumeration():
    initial, moves, means, x = (
        np.array([0.3, 0.7]),
        np.array([[0.8, 0.2], [0.4, 0.6]]),
        np.array([-1.0, 2.0]),
        np.array([0.3, 1.9, -2, 0.4]),
    )
    paths, joint = hmm_by_enumeration(initial, moves, means, x)
    for emission in (dist.Normal(means, 1), [dist.Normal(m, 1) for m in means]):
        assert_allclose(dist.HMM(initial, moves, emission).state_probabilities(x)[:, 1], joint @ paths / joint.sum())
        shares = initial * stats.norm(means).pdf(x[:, None])
        assert_allclose(dist.Mixture(initial, emission).state_probabilities(x), shares / shares.sum(1, keepdims=True))


WIDE = {
    "Normal": lambda a, b, p: dist.Normal(a, b),
    "StudentT": lambda a, b, p: dist.StudentT(a, 0, b),
    "SkewNormal": lambda a, b, p: dist.SkewNormal(0, a, jnp.log(b)),
    "Gumbel": lambda a, b, p: dist.Gumbel(a, b),
    "HalfNormal": lambda a, b, p: dist.HalfNormal(a),
    "HalfStudentT": lambda a, b, p: dist.HalfStudentT(a, b),
    "LogNormal": lambda a, b, p: dist.LogNormal(jnp.log(a), b),
    "Gamma": lambda a, b, p: dist.Gamma(a, b),
    "InverseGamma": lambda a, b, p: dist.InverseGamma(a, b),
    "Weibull": lambda a, b, p: dist.Weibull(a, b),
    "Pareto": lambda a, b, p: dist.Pareto(a, b),
    "Beta": lambda a, b, p: dist.Beta(a, b),
    "Binomial": lambda a, b, p: dist.Binomial(jnp.floor(a), p),
    "Poisson": lambda a, b, p: dist.Poisson(a),
    "NegativeBinomial": lambda a, b, p: nb(a, b),
    "Geometric": lambda a, b, p: dist.Geometric(jnp.maximum(p, 1e-12)),
}
GRID = np.unique(np.concatenate([sign * np.geomspace(1e-12, 1e12, 49) for sign in (-1, 1)] + [[0, 0.9, 1 - 1e-9]]))
magnitudes = st.floats(-6, 10).map(lambda power: 10.0**power)


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE)
def test_tails_are_coherent_over_wide_ranges(name):
    @jax.jit
    def evaluate(*parameters):
        d = WIDE[name](*parameters)
        return d.logpdf(GRID), d.logcdf(GRID), d.logsf(GRID)

    @given(magnitudes, magnitudes, st.floats(0, 1))
    def check(a, b, p):
        density, cdf, sf = map(np.asarray, evaluate(a, b, p))
        assert not np.isnan([density, cdf, sf]).any()
        assert (cdf[1:] >= cdf[:-1] * (1 + 1e-9) - 1e-12).all()
        assert_allclose(np.logaddexp(cdf, sf), 0, atol=1e-9)

    check()


def test_a_subclass_of_a_built_in_family_is_taken_at_its_word():
    class Tempered:
        def logpdf(self, x):
            return super().logpdf(x) / 2

    class TemperedNormal(Tempered, dist.Normal):
        pass

    density = ppl.model(lambda: ppl.param("x", TemperedNormal(0, 1)))().log_density()
    assert_allclose(density([1.0]), stats.norm.logpdf(1) / 2)


@pytest.mark.parametrize(
    ("make", "k", "parameters"),
    [
        (lambda p: dist.Binomial([7, 7, 7, 0], p), [0, 7, 3, 0], [0.0, 1.0, 0.4, 0.0]),
        (lambda v: dist.Binomial(9, logit=v), [4, 4, 9, 0], [0.0, 900.0, INF, -INF]),
        (dist.Poisson, [0, 2, 99_999], [0.0, 1e-200, 1e5]),
        (lambda v: dist.Poisson(log_rate=v), [0, 2, 5], [-INF, -900.0, 1.0]),
    ],
)
def test_the_quick_sum_of_a_likelihood_is_the_sum_of_its_terms(make, k, parameters):
    model = ppl.model(lambda: ppl.observe("k", make(ppl.param("x", dist.Flat(), shape=len(k))), k))()
    quick = ppl.ad.gradient(model.log_density(), parameters)
    exact = ppl.ad.gradient(lambda x: make(x).logpdf(k).sum(), np.array(parameters))
    assert_allclose(np.append(*quick), np.append(*exact), rtol=1e-9, atol=1e-9, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "noise"), [(dist.OrderedLogistic, logistic), (dist.OrderedProbit, mp.ncdf)])
def test_ordinal_rows_have_their_second_derivatives(family, noise):
    def exact(eta, low, high):
        return log(noise(low - eta)) + log(noise(high - eta) - noise(low - eta)) + log(noise(eta - high))

    point = np.array([0.0, -0.7, 0.7])
    hessian = jax.jit(jax.hessian(lambda p: family(p[0], p[1:]).logpdf(np.arange(3)).sum()))(point)
    orders = np.eye(3, dtype=int)
    truth = [[float(mp.diff(exact, point.tolist(), (i + j).tolist())) for j in orders] for i in orders]
    assert_allclose(hessian, truth, rtol=1e-9)
