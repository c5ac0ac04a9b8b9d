"""Distributions nested in each other: each nesting is right, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.families import SCALAR, NegatedExp, censored, hurdle, truncated
from tests.helpers import assert_mean

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("unoptimised")]
WITH_TAILS = [
    row for row in SCALAR if hasattr(row.reference(*row.parameters), "ppf") and row.make(*row.parameters)._has_cdf
]
NORMAL = dist.Normal(0, 1)
TOBIT = dist.Censored(NORMAL, low=0)
ZERO_ROWS = dist.ZeroInflated(dist.Independent(dist.Normal([0, 0], 1)), 0.5)
ZERO_ENTRIES = dist.Independent(dist.ZeroInflated(dist.Normal([0, 0], 1), 0.5))


class Scaled:
    def __init__(self, log_det_jacobian):
        self.log_det_jacobian = log_det_jacobian

    def forward(self, x):
        return x * np.array([1.0, 2.0, 5.0])

    def inverse(self, y):
        return y / np.array([1.0, 2.0, 5.0])


def censored_rows(low):
    return dist.Independent(dist.Censored(dist.Normal(np.zeros(2), 1), low=low))


def density_of(prior):
    return ppl.model(lambda: ppl.param("x", prior))().log_density()


@pytest.mark.slow
@pytest.mark.parametrize("row", WITH_TAILS, ids=lambda row: row.name)
def test_every_family_with_tails_can_be_cut(row):
    reference = row.reference(*row.parameters)
    x = reference.ppf([0.2, 0.5, 0.9])
    cuts = [(dist.Truncated, truncated, (x[0], x[2])), (dist.Censored, censored, (x[0], x[2]))]
    cuts += [(dist.Hurdle, hurdle, (0.3,))] * bool(reference.support()[0] >= 0)

    def ours(parameters):
        return jnp.stack([make(row.make(*parameters), *arguments).logpdf(x) for make, _, arguments in cuts])

    def truth(first):
        base = row.reference(first, *row.parameters[1:])
        return np.array([law(base, *arguments).logpdf(x) for _, law, arguments in cuts])

    values, slopes = jax.jit(lambda parameters: (ours(parameters), jax.jacrev(ours)(parameters)[0]))(row.parameters)
    first = row.parameters[0]
    assert_allclose(values, truth(first), atol=1e-9)
    differences = (truth(first * (1 + 1e-6)) - truth(first * (1 - 1e-6))) / 2e-6
    assert_allclose(np.dot(slopes, first), differences, rtol=1e-4, atol=1e-6)


def test_censoring_may_be_certain():
    @ppl.model
    def lifetimes():
        threshold = ppl.param("threshold", dist.HalfFlat())
        ppl.observe("t", dist.Censored(dist.Pareto(2, threshold), high=[1, np.inf]), [1, 5])

    assert_allclose(lifetimes().logp({"threshold": 1.5}), stats.pareto(2, 0, 1.5).logpdf(5))


def test_a_value_that_misses_its_bound_by_rounding_is_censored():
    on_bound = [0.1, float(np.float32(0.1)), np.nextafter(0.1, 1)]
    logs = dist.Censored(NORMAL, low=0.1).logpdf([*on_bound, 0.1 + 1e-9])
    assert_allclose(logs, [stats.norm.logcdf(0.1)] * 3 + [stats.norm.logpdf(0.1)], rtol=1e-8)


def test_a_mixture_of_vectors_covers_every_component():
    mixture = dist.Mixture([0.5, 0.5], [dist.Ordered(dist.HalfNormal(1), 2), dist.Ordered(NORMAL, 2)])
    assert_allclose(mixture.logpdf([[-1, 1], [1, -1]]), [2 * stats.norm.logpdf(1), -np.inf])
    with pytest.raises(ppl.ModelError, match="cannot be a prior"):
        density_of(mixture)


@pytest.mark.parametrize(
    "prior",
    [
        dist.Mixture([0.8, 0.2], [dist.VonMises(0, 2), dist.Uniform(-np.pi, np.pi)]),
        dist.Ordered(dist.VonMises(0, 2), 2),
        dist.RandomWalk(dist.VonMises(0, 2), 1),
        dist.RandomWalk(dist.Transformed(NORMAL, NegatedExp()), 2),
    ],
)
def test_nested_priors_have_total_probability_one(prior):
    density, line = density_of(prior), np.linspace(-12, 12, 600)
    grid = np.stack(np.meshgrid(*[line] * density.dim), -1).reshape(-1, density.dim)
    assert_allclose(np.exp(jax.jit(jax.vmap(density))(grid)).sum() * (line[1] - line[0]) ** density.dim, 1, atol=1e-3)


@pytest.mark.parametrize("form", [lambda x: 0 * x + np.log([1, 2, 5]), lambda x: 0 * x[..., 0] + np.log(10)])
def test_a_jacobian_counts_for_each_element_or_each_event(form):
    scaled = dist.Transformed(dist.MultivariateNormal(0, cov=np.eye(3)), Scaled(form))
    assert_allclose(scaled.logpdf(np.ones((3, 3))), [stats.norm(0, [1, 2, 5]).logpdf(1).sum()] * 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.ZeroInflated(TOBIT, 0.2), "mixes points and a density"),
        (lambda: dist.RandomWalk(TOBIT, 3), "mixes points and a density"),
        (lambda: dist.Mixture([0.5, 0.5], [TOBIT, dist.Censored(NORMAL, low=1)]), "same places"),
        (lambda: dist.Mixture([0.5, 0.5], dist.Censored(NORMAL, low=[0, 1])), "same places"),
        (lambda: dist.Mixture([0.5, 0.5], [censored_rows(0), censored_rows(1)]), "same places"),
        (lambda: dist.Mixture([0.5, 0.5], censored_rows([[0], [1]])), "same places"),
        (lambda: dist.Mixture([0.5, 0.5], dist.Mixture([1], dist.Censored(NORMAL, low=[[0], [1]]))), "same places"),
        (lambda: dist.Mixture([0.5, 0.5], [ZERO_ROWS, ZERO_ENTRIES]), "same places"),
        (lambda: dist.Mixture([0.5, 0.5], [dist.VonMises(0, 2), NORMAL]), "beside an angle"),
        (lambda: dist.RandomWalk(dist.VonMises(0, 2), 3).variance, "circular"),
        (lambda: dist.ZeroInflated(dist.VonMises(0, 2), 0.3).variance, "circular"),
        (lambda: dist.RandomWalk(dist.Poisson(2), 3, start=0.5), "start of whole-number steps"),
        (lambda: dist.Ordered(dist.Transformed(NORMAL, NegatedExp()), 2), r"Transformed\(Ordered"),
        (lambda: dist.Transformed(dist.Dirichlet([1, 1, 1]), Scaled(lambda x: np.log([1, 2, 5]))), "broadcast_to"),
    ],
)
def test_nestings_that_would_be_wrong_are_refused(make, message):
    with pytest.raises(ppl.ModelError, match=message):
        make()


@pytest.mark.parametrize(
    ("ours", "theirs", "low", "high"),
    [
        (dist.Hurdle(dist.NegativeBinomial(mean=0.2, dispersion=1.5), 0), stats.nbinom(1.5, 1.5 / 1.7), 1, np.inf),
        (dist.Hurdle(dist.NegativeBinomial(mean=50, dispersion=0.01), 0), stats.nbinom(0.01, 0.01 / 50.01), 1, np.inf),
        (dist.Truncated(dist.Poisson(1000), high=900), stats.poisson(1000), 0, 900),
        (dist.Truncated(dist.Poisson(0.7), low=1), stats.poisson(0.7), 1, np.inf),
        (dist.Hurdle(dist.Binomial(6, 0.2), 0), stats.binom(6, 0.2), 1, 6),
    ],
    ids=["small", "wide", "a lower tail", "no zeros", "successes"],
)
def test_counts_that_rejection_seldom_finds_follow_their_law(ours, theirs, low, high):
    draws = np.asarray(ours.sample(jax.random.key(0), (1, 4000)))
    assert low <= draws.min() <= draws.max() <= high
    for count in np.quantile(draws, [0.1, 0.5, 0.8], method="lower"):
        assert_mean(
            draws <= count, (theirs.cdf(count) - theirs.cdf(low - 1)) / (theirs.cdf(high) - theirs.cdf(low - 1))
        )


@pytest.mark.parametrize(
    "law", [dist.Gamma(1e-3, 1e-3), dist.InverseGamma(1e-3, 1e-3), dist.Beta(1e-3, 1e-3)], ids=repr
)
def test_a_draw_that_would_round_to_a_bound_stays_inside_its_support(law):
    assert np.isfinite(law.logpdf(law.sample(jax.random.key(0), 200))).all()


def test_a_zero_truncated_count_has_its_density():
    counts = np.arange(1, 5)
    assert_allclose(
        dist.Truncated(dist.Poisson(0.7), low=1).logpdf(counts), truncated(stats.poisson(0.7), 1, np.inf).logpdf(counts)
    )


def test_many_gamma_draws_have_the_slope_of_their_quantiles():
    draws, slopes = jax.jvp(lambda a: dist.Gamma(a, 1).sample(jax.random.key(0), 200), (2.5,), (1.0,))
    p = stats.gamma(2.5).cdf(draws)
    assert_allclose(slopes, (stats.gamma(2.5 + 1e-6).ppf(p) - stats.gamma(2.5 - 1e-6).ppf(p)) / 2e-6, rtol=1e-6)


def test_ordered_vectors_with_bounds_of_their_own_each_have_one_jacobian():
    together = density_of(dist.Ordered(dist.Uniform(0, [[2], [5]]), 2))
    apart = [density_of(dist.Ordered(dist.Uniform(0, high), 2)) for high in (2, 5)]
    assert_allclose(together([0.1, 0.2, 0.3, 0.4]), apart[0]([0.1, 0.2]) + apart[1]([0.3, 0.4]))


def test_rows_that_share_their_bounds_can_be_mixed():
    mixture = dist.Mixture([0.5, 0.5], dist.Independent(dist.Censored(dist.Normal([[0], [1]], 1), low=[0, 1])))
    assert_allclose(np.exp(mixture.logpdf([0, 1])), stats.norm([[0], [1]]).cdf([0, 1]).prod(1).mean())


@pytest.mark.slow
def test_a_censored_mixture_has_one_quantile_for_each_row():
    mixture = dist.Mixture([0.5, 0.5], dist.Censored(dist.Normal([-1, 1], 1), low=[[-3], [0.5], [2]]))
    assert_allclose(mixture.icdf(0.5), [0, 0.5, 2], atol=1e-9, strict=True)


def test_a_mixture_with_an_infinite_mean_has_an_infinite_variance():
    assert dist.Mixture([0.5, 0.5], [dist.HalfCauchy(1), dist.HalfNormal(1)]).variance == np.inf


def test_traced_parameters_that_are_not_allowed_give_no_variance():
    assert np.isnan(jax.jit(lambda scale: dist.Normal(0, scale).variance)(-1.0))


@pytest.mark.parametrize("law", [dist.Categorical([0.2, 0.8]), dist.OrderedLogistic(0, [-1, 1])], ids=repr)
def test_the_tails_of_a_missing_class_are_missing(law):
    assert np.isnan([law.logcdf(np.nan), law.logsf(np.nan)]).all()


def test_a_mixture_of_vectors_needs_as_many_free_entries_in_each():
    free = dist.MultivariateNormal(np.zeros(3), cov=np.eye(3))
    flat, peaked = dist.Dirichlet(np.ones(3)), dist.Dirichlet(np.full(3, 5.0))
    x = [0.2, 0.3, 0.5]
    expected = np.log((stats.dirichlet(np.ones(3)).pdf(x) + stats.dirichlet(np.full(3, 5)).pdf(x)) / 2)
    assert_allclose(dist.Mixture([0.5, 0.5], [flat, peaked]).logpdf(x), expected)
    with pytest.raises(ppl.ModelError, match="as many free entries"):
        dist.Mixture([0.5, 0.5], [flat, free])
