"""Means and classes' probabilities against SciPy's quadrature and closed forms, and what is refused."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import ppl
from ppl import distributions as dist
from tests.families import CUTS, SCALAR, NegatedExp
from tests.helpers import assert_mean, sample

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("unoptimised")]
INF = np.inf
QUICK = ("Normal", "Poisson")
CLOSED = "StudentT Cauchy LogNormal Exponential Gamma Weibull Beta"
COUNTED = "Binomial-logit NegativeBinomial Geometric OrderedProbit"
BY_QUADRATURE = "Laplace Pareto"  # one has a kink, and the other a heavy tail and a bound that moves
CUT = [
    pytest.param(row, id=row.name, marks=[] if row.name in QUICK else [pytest.mark.slow])
    for row in SCALAR
    if row.name in (*QUICK, *CLOSED.split(), *COUNTED.split(), *BY_QUADRATURE.split())
]
EXP = SimpleNamespace(forward=jnp.exp, inverse=jnp.log, log_det_jacobian=lambda x: x)


def truncated_and_censored(law, low, high):
    """The two means of a SciPy distribution within these bounds."""
    if hasattr(law, "pmf"):
        x = np.arange(max(low, 0), min(high, 3000) + 1)
        moment, below = x @ law.pmf(x), law.cdf(low - 1)
    else:
        start, stop = np.clip([low, high], *law.support())
        middle = np.clip(law.median(), start, stop)
        pieces = [(start, middle), (middle, stop)]
        moment = sum(integrate.quad(lambda x: x * law.pdf(x), *ends, epsabs=0, epsrel=1e-13)[0] for ends in pieces)
        below = law.cdf(low)
    above = law.sf(high)
    return moment / (1 - below - above), moment + np.nan_to_num(low) * below + np.nan_to_num(high) * above


@pytest.mark.sweep
@pytest.mark.parametrize("row", CUT)
def test_cut_families_have_their_means_and_slopes(row):
    first, *others = row.parameters
    low, middle, high = row.reference(*row.parameters).ppf([0.2, 0.6, 0.9])
    bounds = [(low, high), (middle, INF), (-INF, high)][: 1 if row.name == "Cauchy" else 3]

    def ours(factor):
        base = row.make(factor * np.asarray(first), *others)
        return jnp.stack([cut(base, *np.transpose(bounds)).mean for cut in (dist.Truncated, dist.Censored)], -1)

    def truth(factor):
        return np.array([truncated_and_censored(row.reference(factor * first, *others), *pair) for pair in bounds])

    means, slopes = jax.jit(lambda factor: (ours(factor), jax.jacrev(ours)(factor)))(1.0)
    assert_allclose(means, truth(1.0), rtol=1e-11)
    assert_allclose(slopes, (truth(1 + 1e-5) - truth(1 - 1e-5)) / 2e-5, rtol=1e-5, atol=1e-7)


def test_a_censored_mean_moves_with_its_bound_by_the_censored_share():
    slope = jax.grad(lambda high: dist.Censored(dist.Normal(1, 2), high=high).mean)(2.5)
    assert_allclose(slope, stats.norm(1, 2).sf(2.5), rtol=1e-12)


class Ramp(dist.Distribution):
    support = dist.supports.interval(0, 1)

    def logpdf(self, x):
        return jnp.log(2 * x)


class RampWithCdf(Ramp):
    def logcdf(self, x):
        return 2 * jnp.log(jnp.clip(x, 0, 1))


class HalvedNormal(dist.Normal):
    def logpdf(self, x):
        return super().logpdf(x) / 2


def poisson_above(rate, low):
    counts = np.arange(low, low + 5000)
    return counts @ special.softmax(stats.poisson(rate).logpmf(counts))


KNOWN = {
    "a far window": (lambda: dist.Truncated(dist.Normal(0, 1), 50), 2**0.5 / np.pi**0.5 / special.erfcx(50 / 2**0.5)),
    "a narrow window": (lambda: dist.Truncated(dist.Normal(0, 1e4), 0, 1), 0.5 - 1e-8 / 24),
    "far counts": (lambda: dist.Truncated(dist.Poisson(100), 600), poisson_above(100, 600)),
    "no bounds": (lambda: dist.Censored(dist.StudentT(1.5, 3, 1)), 3),
    "all censored": (lambda: dist.Censored(dist.Pareto(2, 5), high=1), 1),
    "one heavy tail": (lambda: dist.Truncated(dist.Cauchy(0, 1), 0), INF),
    "a slow tail": (lambda: dist.Truncated(dist.Pareto(1.3, 1), 2), 2 * 1.3 / 0.3),
    "a wide range": (lambda: dist.Truncated(dist.DiscreteUniform(0, 1e9), 10.5), (11 + 1e9) / 2),
    "a hurdle": (lambda: dist.Hurdle(dist.Poisson(1e-9), 0.25), 0.75 * 1e-9 / -np.expm1(-1e-9)),
    "cut zeros": (lambda: dist.Truncated(dist.ZeroInflated(dist.Poisson(4), 0.3), 2), poisson_above(4, 2)),
    "counts cut twice": (lambda: dist.Truncated(dist.Truncated(dist.Poisson(1e4), 5), 9900), poisson_above(1e4, 9900)),
    "a cut mixture": (
        lambda: dist.Censored(dist.Mixture([0.9, 0.1], dist.Normal([0, 1e4], 1)), low=0),
        0.9 * stats.norm.pdf(0) + 1e3,
    ),
    "a mixture of cuts": (
        lambda: dist.Mixture([0.5, 0.5], dist.Truncated(dist.Exponential([1, 2]), 3)),
        3.75,
    ),
    "an interval": (lambda: dist.IntervalCensored(dist.Gamma(3, 2)), [1.5, 1.5]),
    "a transform": (
        lambda: dist.Transformed(dist.Normal([0, 300], [5, 0.001]), NegatedExp()),
        -np.exp([12.5, 300 + 5e-7]),
    ),
    "a transform of a kink": (lambda: dist.Transformed(dist.Laplace(0, 0.5), EXP), 4 / 3),
    "a transform of a pole": (lambda: dist.Transformed(dist.Beta(0.05, 0.1), EXP), special.hyp1f1(0.05, 0.15, 1)),
    "a transform of two modes": (
        lambda: dist.Transformed(dist.Mixture([0.7, 0.3], dist.Normal([-4, 3], 0.5)), EXP),
        np.exp([-3.875, 3.125]) @ [0.7, 0.3],
    ),
    "order statistics": (lambda: dist.Ordered(dist.Exponential(2), 5), np.cumsum(1 / np.arange(5, 0, -1)) / 2),
    "a user's own": (RampWithCdf, 2 / 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN)
def test_means_of_nestings_and_extremes(name):
    make, truth = KNOWN[name]
    assert_allclose(make().mean, truth, rtol=1e-10)


@pytest.mark.slow
def test_a_mean_by_quadrature_has_derivatives_in_both_modes():
    def mean(scale):
        return dist.Transformed(dist.Normal(0.3, scale), EXP).mean

    found = jax.jit(lambda scale: (mean(scale), jax.grad(mean)(scale), jax.jacfwd(mean)(scale)))(1.5)
    assert_allclose(found, np.exp(0.3 + 1.5**2 / 2) * np.array([1, 1.5, 1.5]), rtol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.Cauchy(0, 1),
        lambda: dist.StudentT([3, 1], 0, 1),
        lambda: dist.Flat(),
        lambda: dist.Mixture([0.5, 0.5], dist.VonMises([3, -3], 1)),
        lambda: dist.Ordered(dist.Normal([0, 1], 1), 2),
        Ramp,
        pytest.param(lambda: dist.Censored(dist.Cauchy(0, 1)), marks=pytest.mark.slow),
        pytest.param(lambda: dist.Transformed(dist.StudentT(5, 0, 1), EXP), marks=pytest.mark.slow),
        pytest.param(lambda: dist.Truncated(dist.HalfCauchy(1), 1), marks=pytest.mark.slow),
        pytest.param(lambda: HalvedNormal(0, 1), marks=pytest.mark.slow),
    ],
)
def test_a_mean_that_does_not_exist_or_cannot_be_found_is_refused(make):
    with pytest.raises(ppl.ModelError, match=r"mean.*draws"):
        _ = make().mean


def test_a_mean_is_nan_where_traced_parameters_allow_none():
    means = jax.jit(lambda df: dist.StudentT(df, 2, 1).mean)(np.array([3.0, 1.0, -1.0]))
    assert_allclose(means, [2, np.nan, np.nan])


def test_classes_have_probabilities_inside_combinators():
    eta = np.array([0.3, -1.0])
    p = np.diff(special.expit(CUTS - eta[:, None]), prepend=0, append=1)
    ordinal = dist.OrderedLogistic(eta, CUTS)
    assert_allclose(ordinal.probabilities, p)
    assert_allclose(dist.Independent(ordinal).probabilities, p)
    assert_allclose(dist.Mixture([0.2, 0.8], ordinal).probabilities, [0.2, 0.8] @ p)
    assert_allclose(dist.ZeroInflated(ordinal, 0.1).probabilities, 0.9 * p + [0.1, 0, 0, 0])
    assert_allclose(dist.HMM([1, 0], [[0, 1], [1, 0]], ordinal, length=3).probabilities, p[[0, 1, 0]])
    for classless in (dist.Poisson(1), dist.Mixture([0.5, 0.5], [dist.Categorical([0.5, 0.5]), dist.Poisson(1)])):
        with pytest.raises(ppl.ModelError, match="no classes"):
            _ = classless.probabilities


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.Gamma(2, 1, mean=2), "exactly one of rate=, mean="),
        (lambda: dist.Beta(2, mean=0.5), "either a and b, or mean= and precision="),
        (lambda: dist.Beta(mean=1, precision=2), "mean must be above 0 and below 1"),
        (lambda: dist.ZeroOneInflated(dist.Gamma(2, 1), 0.1, 0.5), "not within 0 and 1"),
    ],
)
def test_forms_that_do_not_fit_together_are_refused(make, message):
    with pytest.raises(ppl.ModelError, match=message):
        make()


def test_a_proportion_may_have_only_one_of_its_two_masses():
    only_ones = dist.ZeroOneInflated(dist.Beta(0.5, 0.5), 0.2, 1)
    assert_allclose(np.exp(only_ones.logpdf([0, 0.5, 1])), [0, 0.8 * 2 / np.pi, 0.2])


@pytest.mark.slow
def test_a_proportion_with_zeros_and_ones_is_fitted_scored_and_predicted():
    y = np.concatenate([np.zeros(7), np.ones(3), np.random.default_rng(0).beta(2, 3, 30)])

    @ppl.model
    def proportions(y):
        inside = dist.Beta(mean=ppl.param("mean", dist.Uniform(0, 1)), precision=5)
        p_edge = ppl.param("p_edge", dist.Uniform(0, 1))
        ppl.observe("y", dist.ZeroOneInflated(inside, p_edge, ppl.param("share", dist.Uniform(0, 1))), y)

    model = proportions(y)
    fit = sample(model)
    assert_mean(fit.posterior["p_edge"].values, 11 / 42)
    assert_mean(fit.posterior["share"].values, 4 / 12)
    replicates = ppl.predict(model, fit, seed=1).predictions["y"].values
    assert_mean((replicates == 1).mean(-1), 11 / 42 * 4 / 12)
    scores = ppl.log_likelihood(model, fit).log_likelihood["y"].values
    assert_mean(np.exp(scores[..., 0]), 11 / 42 * 8 / 12)
