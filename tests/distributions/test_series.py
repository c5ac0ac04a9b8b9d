"""Gaps, forecasts and states, against dense normal algebra, enumeration and statsmodels."""

import itertools

import arviz as az
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl._fit.fit import as_fit, dataset, with_data
from ppl._utils.errors import InvalidArgumentError
from tests.families import EDGES, ar_covariance, dense
from tests.helpers import assert_follows, assert_normal, empty_fit, given, sample, warnings_of

pytestmark = pytest.mark.filterwarnings("error::ppl.SamplingWarning")

rng = np.random.default_rng(0)

DRAWS, TIMES = 4000, np.arange(1, 8)

SERIES = np.array([np.nan, 1.0, 2.5, np.nan, 0.5, np.nan, np.nan])

COV = np.exp(-np.abs(np.subtract.outer(TIMES, TIMES)) / 3)

MOVES, SHOCKS, NOISE = np.array([[0.9, 1], [0, 0.7]]), np.diag([0, 0.3]), np.array([[1, 0.5], [0.5, 0.8]])

LOADING, PHI = np.array([[1, 0], [0.5, 2]]), np.array([0.6, -0.3])

PAIRS = np.array([[1, np.nan], [np.nan, np.nan], [0.5, 2], [np.nan, -1]])

GAUSSIAN = {
    "normal": (dist.MultivariateNormal(TIMES, precision=np.linalg.inv(COV)), SERIES, TIMES, COV),
    "AR": (dist.AR(PHI, 2, 7, start="stationary", mean=TIMES), SERIES, TIMES, ar_covariance(PHI, 2, 200)[-7:, -7:]),
    "walk": (
        dist.RandomWalk(dist.Normal(1, 2), 7, 3, drift=TIMES),
        SERIES,
        3 + np.cumsum(1 + TIMES),
        4 * np.minimum.outer(TIMES, TIMES),
    ),
    "states": (
        dist.StateSpace(MOVES, SHOCKS, LOADING, NOISE, [1, 2], np.diag([500, 0.1])),
        PAIRS,
        *dense(MOVES, SHOCKS, LOADING, NOISE, [1, 2], np.diag([500, 0.1]), 4)[:2],
    ),
}


@ppl.model
def observed(family, y, **options):
    ppl.observe("y", family, y, **options)


def marginal(mean, cov, y, df=None):
    seen = ~np.isnan(y)
    parts = mean[seen], cov[np.ix_(seen, seen)]
    return (stats.multivariate_t(*parts, df) if df else stats.multivariate_normal(*parts)).logpdf(y[seen])


def by_entry(model):
    return ppl.log_likelihood(model, empty_fit(1), by_entry=True).log_likelihood["y"].values.ravel()


def one_left_out(score, y):
    return [score(y) - score(np.where(np.arange(len(y)) == k, np.nan, y)) for k in np.flatnonzero(~np.isnan(y))]


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("case", GAUSSIAN)
def test_gaps_are_scored_and_drawn_as_by_dense_algebra(case):
    family, y, mean, cov = GAUSSIAN[case]
    model, flat = observed(family, y), y.ravel()
    assert_allclose(model.logp({}), marginal(mean, cov, flat))
    assert_allclose(by_entry(model), one_left_out(lambda y: marginal(mean, cov, y), flat))
    drawn = ppl.predict(model, empty_fit(), seed=1).predictions["y"].values.reshape(DRAWS, -1)
    assert_normal(drawn[:, np.isnan(flat)], *given(mean, cov, flat))
    assert_normal(drawn[:, ~np.isnan(flat)], mean[~np.isnan(flat)], cov[np.ix_(*[~np.isnan(flat)] * 2)])


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_rows_of_a_t_distribution_with_their_own_gaps():
    rows, mean = np.array([SERIES, SERIES[::-1] + 4]), np.zeros(7)
    model = observed(dist.MultivariateStudentT(3, 0, cov=COV), rows)
    assert_allclose(model.logp({}), sum(marginal(mean, COV, y, 3) for y in rows))
    assert_allclose(by_entry(model), np.ravel([one_left_out(lambda y: marginal(mean, COV, y, 3), y) for y in rows]))
    drawn = ppl.predict(model, empty_fit(), seed=1).predictions["y"].values[..., 1, 0]
    (centre, cov), seen = given(mean, COV, rows[1]), ~np.isnan(rows[1])
    distance = rows[1, seen] @ np.linalg.solve(COV[np.ix_(seen, seen)], rows[1, seen])
    assert_follows(drawn, stats.t(6, centre[0], (cov[0, 0] * (3 + distance) / 6) ** 0.5))


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_gaps_in_hidden_markov_models_and_mixtures_match_enumeration():
    initial, moves, rates = np.array([0.3, 0.7]), np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([1.0, 6.0])
    y, paths = np.array([0, np.nan, 7, 5, np.nan]), np.array(list(itertools.product([0, 1], repeat=5)))
    prior = initial[paths[:, 0]] * moves[paths[:, :-1], paths[:, 1:]].prod(1)

    def weights(y):
        return prior * np.where(np.isnan(y), 1, stats.poisson.pmf(y, rates[paths])).prod(1)

    by_path = dist.Mixture(prior, dist.Independent(dist.Poisson(rates[paths])))
    for model in (observed(dist.HMM(initial, moves, dist.Poisson(rates)), y), observed(by_path, y)):
        assert_allclose(model.logp({}), np.log(weights(y).sum()))
        drawn = ppl.predict(model, empty_fit(), seed=1).predictions["y"].values[0][:, [1, 4]]
        expected = weights(y) @ rates[paths][:, [1, 4]] / weights(y).sum()
        assert (np.abs(drawn.mean(0) - expected) < 4.5 * drawn.std(0) / DRAWS**0.5).all()
    hmm = observed(dist.HMM(initial, moves, dist.Poisson(rates)), y)
    assert_allclose(by_entry(hmm), one_left_out(lambda y: np.log(weights(y).sum()), y))


@pytest.mark.usefixtures("unoptimised")
def test_other_steps_can_be_forecast_and_are_refused_across_a_gap():
    walk = dist.RandomWalk(dist.Laplace(0, 1), 3)
    model = observed(walk, [1, 5, np.nan])
    assert_allclose(model.logp({}), stats.laplace.logpdf([1, 4]).sum())
    assert_follows(ppl.predict(model, empty_fit(), seed=1).predictions["y"][..., 2], stats.laplace(5))
    with pytest.raises(ppl.ModelError, match=r'observe\("y"\).*row 1.*no closed form.*impute=True'):
        observed(walk, [1, np.nan, 5]).logp({})


def statsmodels_fit(y):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    return UnobservedComponents(y, "lltrend", seasonal=4, use_exact_diffuse=True).smooth([0.25, 0.09, 0.0, 0.04])


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_structural_series_matches_statsmodels_in_any_units():
    y = rng.normal(size=40).cumsum() + np.tile([1, -2, 0, 1], 10)
    y[[2, 17, 18, 38, 39]] = np.nan
    truth = statsmodels_fit(y)
    for unit, origin in (1, 0), (1e9, 1e12), (1e-9, 0):
        series = dist.StateSpace.structural(noise=0.5 * unit, level=0.3 * unit, slope=0, seasons={4: 0.2 * unit})
        assert_allclose(series.logpdf(unit * y + origin) + (35 - 5) * np.log(unit), truth.llf_obs.sum(), rtol=1e-9)
    states = dist.StateSpace.structural(noise=0.5, level=0.3, slope=0, seasons={4: 0.2}).states(y)
    assert_allclose(states.mean, truth.smoothed_state.T, atol=1e-8)
    assert_normal(
        states.sample(jax.random.key(0), (DRAWS,))[:, 18],
        truth.smoothed_state[:, 18],
        truth.smoothed_state_cov[..., 18],
    )


@pytest.mark.slow
def test_the_filter_is_stable_for_a_wide_start_and_a_long_series():
    y = rng.normal(size=100_000).cumsum() + rng.normal(size=100_000)
    diffuse = dist.StateSpace.structural(noise=1, level=1, slope=0)
    wide = dist.StateSpace.structural(noise=1, level=1, slope=0, initial_cov=1e20)
    assert_allclose(wide.logpdf(y) + np.log(1e20), diffuse.logpdf(y), rtol=1e-12)
    assert_allclose(diffuse.logpdf(y + 3 * np.arange(100_000)), diffuse.logpdf(y), rtol=1e-10)
    assert_allclose(
        diffuse.logpdf(y) / len(y), -0.5 * np.log(2 * np.pi * np.e * (3 + 5**0.5) / 2), atol=4.5 / (2 * len(y)) ** 0.5
    )


@pytest.mark.usefixtures("unoptimised")
def test_seasons_that_overlap_are_fitted_and_ones_never_seen_are_refused():
    y = rng.normal(size=12)
    both, one = (dist.StateSpace.structural(noise=1, level=1, seasons=s) for s in ({2: 0, 4: 0}, {4: 0}))
    assert_allclose(both.logpdf(y) - both.logpdf(2 * y), one.logpdf(y) - one.logpdf(2 * y))
    with pytest.raises(ppl.ModelError, match=r'observe\("y"\).*cannot settle a diffuse'):
        observed(one, np.where(np.arange(12) % 4, y, np.nan)).logp({})
    with pytest.raises(ppl.ModelError, match="cannot settle a diffuse"):
        one.logpdf(np.where(np.arange(12) % 4, y, np.nan))


@pytest.mark.usefixtures("unoptimised")
def test_rounding_gives_no_density_to_a_diffuse_state_that_is_not_settled():
    """A traced transition cannot be examined beforehand."""
    seasonal = dist.StateSpace.structural(noise=1, level=1, seasons={3: 1})

    @jax.jit
    def logpdf(transition, y):
        return dist.StateSpace(transition, seasonal.state_cov, [1, 1, 0], 1, 0, None).logpdf(y)

    y = np.array([1, 0, 2, 3, 4, 1, 2, 2, 5.0])
    assert_allclose(logpdf(seasonal.transition, y), seasonal.logpdf(y))
    for unseen in range(3):
        assert logpdf(seasonal.transition, np.where(np.arange(9) % 3 == unseen, np.nan, y)) == -np.inf


@ppl.model
def latent(times, y=None, dims="time"):
    ppl.dim("time", times)
    prior = dist.AR([0.8], ppl.param("scale", dist.LogNormal(0, 0.1)), len(times), start="stationary", mean=5)
    ppl.observe("y", dist.Normal(ppl.param("x", prior, dims=dims), 0.1), y, dims=dims)


@pytest.mark.slow
def test_a_latent_series_is_forecast_from_its_fitted_labels():
    days, y = pd.date_range("2020-01-01", periods=7), [5, 6, 7, 8, 9]
    for dims in ("time", None):
        fit, said = warnings_of(latent(days[:5], y, dims))
        forecast = (
            ppl.predict(latent(days, dims=dims), fit, new_levels="sample", seed=1).predictions["y"].values[..., 6]
        )
        spread = np.sqrt(1.64 * fit.posterior["scale"].values ** 2 + 0.01)
        assert said == ""
        assert_follows((forecast - 5 - 0.64 * (fit.posterior["x"].values[..., 4] - 5)) / spread, stats.norm())
    fit = sample(latent(days[:5], y))
    for times, problem in (days[5:], "pass the fitted rows too"), (days.delete(5), "skip some times"):
        with pytest.raises(ppl.ModelError, match=rf'param\("x"\).*{problem}'):
            ppl.predict(latent(times), fit, new_levels="sample")
    with pytest.raises(ppl.ModelError, match="has not seen '2020-01-06'"):
        ppl.predict(latent(days), fit)


@ppl.model
def level(y):
    series = dist.StateSpace.structural(noise=1, level=ppl.param("step", dist.LogNormal(0, 0.1)))
    ppl.observe("y", series, y)
    ppl.deterministic("last", ppl.draw("states", series.states(y))[-1, 0])


@pytest.mark.slow
def test_an_observed_series_has_states_forecasts_replicates_and_loo():
    y = 1e6 + rng.normal(size=30).cumsum()
    fit, said = warnings_of(level(y))
    last, step = fit.posterior["last"].values, fit.posterior["step"].values
    assert (said, fit.posterior["states"].shape) == ("", (4, 1000, 30, 1))
    drawn = ppl.predict(level(np.r_[y, np.nan, np.nan]), fit, keep="y", seed=1).predictions["y"].values
    assert_follows((drawn[..., -1] - last) / np.sqrt(1 + 2 * step**2 + 2 * last.var()), stats.norm())
    assert abs(drawn[..., 0].mean() - fit.posterior["states"][..., 0, 0].mean()) < 0.15
    assert az.loo(ppl.log_likelihood(level(y), fit, by_entry=True), pointwise=True).pareto_k.shape == (30,)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda: ppl.observe("y", dist.StateSpace(np.eye(2), [[1, 2], [2, 1]], [1, 0], 1, 0, 1), [1.0]),
            "semidefinite",
        ),
        (lambda: ppl.observe("y", dist.StateSpace(np.eye(3), 1, [1, 0], 1, 0, 1), [1.0]), "makes it 2 × 2"),
        (lambda: ppl.observe("y", dist.AR([1.1], 1, 2, start="stationary"), [1, 2]), "do not explode"),
        (lambda: ppl.observe("y", dist.AR([0.5], 1, 2, mean=[1, 2, 3]), [1, 2]), r"does not end in \(2,\)"),
        (lambda: ppl.observe("y", dist.ICAR(EDGES + 1, 7), np.zeros(7)), "numbered from 0 to 6"),
        (
            lambda: (ppl.dim("t", [1, 3, 2]), ppl.observe("y", dist.AR([0.5], 1, 3), [1, 2, 3], dims="t")),
            "sort the rows",
        ),
        (lambda: ppl.observe("y", dist.Normal(ppl.draw("d", dist.Normal(0, 1)), 1), 1), r'reads draw\("d"\)'),
    ],
)
def test_errors_name_the_site(body, message):
    with pytest.raises(ppl.ModelError, match=rf'observe\("y"\).*{message}'):
        ppl.model(body)().logp({})


@pytest.mark.usefixtures("unoptimised")
def test_intervals_are_right_in_the_far_tails():
    pairs = np.array([[40, 41], [-np.inf, -50], [-1, 2], [-np.inf, np.inf]])
    first = stats.norm.logsf(40) + np.log1p(-np.exp(stats.norm.logsf(41) - stats.norm.logsf(40)))
    expected = [first, special.log_ndtr(-50), np.log(stats.norm.cdf(2) - stats.norm.cdf(-1)), 0]
    assert_allclose(observed(dist.IntervalCensored(dist.Normal(0, 1)), pairs).logp({}), np.sum(expected), rtol=1e-12)
    assert np.isfinite(jax.grad(lambda m: dist.IntervalCensored(dist.Normal(m, 1)).logpdf(pairs).sum())(0.0))
    counts = dist.IntervalCensored(dist.Poisson(3)).logpdf([[2, 4], [90, np.inf], [0, 0]])
    assert_allclose(counts, [np.log(stats.poisson.pmf([2, 3, 4], 3).sum()), stats.poisson.logsf(89, 3), -3])
    assert_allclose(dist.ZeroInflated(dist.Poisson(3), logit=800).logpdf(1), -800 + stats.poisson.logpmf(1, 3))
    assert_allclose(dist.DiscreteUniform(1, 1e15).logsf(1e15 - 1), -np.log(1e15))


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_diffuse_start_holds_in_any_units_and_beside_an_empty_series():
    y, structural = np.random.default_rng(0).normal(size=40).cumsum(), dist.StateSpace.structural
    shared = [structural(noise=c, level=c, seasons={4: c, 12: c}).logpdf(y * c) + 28 * np.log(c) for c in (1, 1e10)]
    assert_allclose(*shared, rtol=1e-10)
    units, level, y[3] = np.array([1, 1e9]), structural(noise=1, level=1), np.nan
    pair = dist.StateSpace(1, np.diag(units**2), np.eye(2), np.diag(units**2), 0, None)
    assert_allclose(pair.logpdf(y[:, None] * units), 2 * level.logpdf(y) - 38 * np.log(1e9), rtol=1e-10)
    assert_allclose(level.logpdf([y, np.nan * y]), [level.logpdf(y), 0])
    assert_allclose(structural(noise=1, level=1, slope=1, initial_mean=9, initial_cov=1, length=3).mean, 9)
    with pytest.raises(InvalidArgumentError, match=r"^the values .* pass the fitted values first"):
        level.states(np.nan * y)
    with pytest.raises(ppl.ModelError, match="one value each"):
        level.logpdf(y[:, None])


def test_a_forecast_that_skips_times_is_refused():
    @ppl.model
    def series(times):
        ppl.dim("time", times)
        ppl.observe("y", dist.AR([0.5], 1, len(times)), np.ones(len(times)), dims="time")

    fit = as_fit(with_data({"posterior": dataset({"unused": np.zeros((1, 1))}, None)}, series([0, 1, 2])._layout()))
    with pytest.raises(ppl.ModelError, match="skip some times"):
        ppl.predict(series([0, 1, 2, 9]), fit)


@pytest.mark.slow
def test_an_impossible_series_has_no_state_probabilities():
    stuck = dist.HMM([1, 0], np.eye(2), dist.Uniform([0, 1], [1, 2]))
    assert_allclose(stuck.state_probabilities([[0.5, 0.5], [0.5, 1.5]]), [[[1, 0], [1, 0]], np.full((2, 2), np.nan)])


def test_two_autoregressions_share_their_compiled_methods():
    assert jax.tree.structure(dist.AR([0.5], 1, 4)) == jax.tree.structure(dist.AR([0.2], 2, 4))


@pytest.mark.slow
def test_a_season_that_is_seen_once_cannot_be_predicted_from_the_rest():
    series = dist.StateSpace.structural(noise=1, level=0.5, seasons={4: 0.1}, length=6)
    y = np.random.default_rng(0).normal(size=6)
    terms = series._logpdf_by_entry(y, np.zeros(6, bool))
    assert (terms[2:4] == -np.inf).all()
    for time in (0, 1, 4, 5):
        assert_allclose(terms[time], series.logpdf(y) - series.logpdf(np.where(np.arange(6) == time, np.nan, y)))


def test_a_series_of_no_length_takes_that_of_its_value_inside_a_hurdle():
    series = dist.HMM([1.0], [[1.0]], dist.Poisson([2.0]))
    nonzero = stats.poisson(2).logpmf([1, 4, 0]).sum() - np.log1p(-np.exp(-6))
    assert_allclose(dist.Hurdle(series, 0.3).logpdf([[0, 0, 0], [1, 4, 0]]), [np.log(0.3), np.log(0.7) + nonzero])
    with pytest.raises(ppl.ModelError, match="length of the series is unknown"):
        _ = dist.Hurdle(series, 0.3).mean
