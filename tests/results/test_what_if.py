"""Models whose rows depend on each other: other inputs, series of their own, and outcomes that the body reads."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import signal, sparse, special, stats

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT, assert_follows, assert_normal, made_up_fit, without_record

pytestmark = [pytest.mark.filterwarnings("error::ppl.SamplingWarning"), pytest.mark.usefixtures("unoptimised")]
rng = np.random.default_rng(0)
SPEND = rng.gamma(2, 1, 20)
WEEKS = pd.date_range("2024-01-01", periods=20, freq="W")


def means(model, fit, **options):
    return ppl.predict(model, fit, seed=1, **options).predictions["mean"].values[0]


@ppl.model
def advertising(spend, sales=None):
    decay = ppl.param("decay", dist.Beta(2, 2))
    stock = jax.lax.scan(lambda stock, spent: (decay * stock + spent,) * 2, 0.0, ppl.data("spend", spend))[1]
    ppl.observe("sales", dist.Normal(ppl.deterministic("mean", stock), 0.3), sales)


def test_an_index_of_dates_labels_a_what_if_and_bare_rows_need_alone():
    fit = made_up_fit(advertising(pd.Series(SPEND, WEEKS), SPEND), decay=0.5)
    stopped = np.where(np.arange(20) < 10, SPEND, 0)
    expected = signal.lfilter([1], [1, -0.5], stopped)
    assert_allclose(means(advertising(pd.Series(stopped, WEEKS)), fit)[0], expected)
    for spend in stopped, pd.Series(SPEND, WEEKS.shift(20)):
        with pytest.raises(ppl.ModelError, match=r"^log_likelihood: .*pass alone=True"):
            ppl.log_likelihood(advertising(spend, SPEND), fit)
    scores = ppl.log_likelihood(advertising(stopped, SPEND), fit, alone=True).log_likelihood["sales"]
    assert_allclose(scores[0, 0], stats.norm.logpdf(SPEND, expected, 0.3))
    with pytest.raises(ppl.ModelError, match="alone must be True or False"):
        means(advertising(stopped), fit, alone="yes")


def by_segments(df, utility):
    case = ppl.index("case", df["case"])
    return jnp.exp(utility) / jax.ops.segment_sum(jnp.exp(utility), case, case.max() + 1)[case]


def by_folding(df, utility):
    ppl.dim("case", df["case"].unique())
    return jax.nn.softmax(utility.reshape(-1, 3)).ravel()


@pytest.mark.parametrize("is_by_case", [False, True])
@pytest.mark.parametrize("shares", [by_segments, by_folding])
@pytest.mark.slow
def test_choices_are_predicted_at_another_price(shares, is_by_case):
    @ppl.model
    def model(df):
        share = ppl.deterministic("mean", shares(df, ppl.param("b", UNIT) * ppl.data("price", df["price"])))
        if is_by_case:
            ppl.observe(
                "choice", dist.Categorical(share.reshape(-1, 3)), df["chosen"].to_numpy().reshape(-1, 3).argmax(1)
            )
        else:
            ppl.observe("chosen", dist.Bernoulli(share), df["chosen"])

    df = pd.DataFrame({"case": np.repeat(np.arange(7), 3), "price": rng.uniform(1, 3, 21), "chosen": [0, 1, 0] * 7})
    fit = made_up_fit(model(df), b=-1)
    dearer = df.assign(price=df["price"] + [1, 0, 0] * 7)
    expected = special.softmax(-dearer["price"].to_numpy().reshape(-1, 3), 1).ravel()
    assert_allclose(means(model(dearer), fit)[0], expected)
    assert_allclose(means(model(dearer[6:12]), fit, alone=True)[0], expected[6:12])


@pytest.mark.slow
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_an_ode_is_predicted_on_a_finer_grid_and_its_test_prints_nothing(is_adaptive, capfd, caplog):
    @ppl.model
    def decay(times, y=None):
        term = diffrax.ODETerm(lambda t, level, rate: -rate * level)
        steps = diffrax.PIDController(1e-4, 1e-6) if is_adaptive else diffrax.ConstantStepSize()
        span = 0.0, times[-1] if is_adaptive else 5.0, 0.05
        saved = diffrax.SaveAt(ts=times)
        solved = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), *span, 1.0, ppl.param("rate", UNIT), saveat=saved, stepsize_controller=steps
        )
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", solved.ys), 0.05), y)

    times = np.linspace(0.5, 5, 10)
    fit = made_up_fit(decay(times, np.exp(-times)), rate=0.4)
    grid = np.linspace(0.1, 5, 50)
    assert_allclose(means(decay(grid), fit)[0], np.exp(-0.4 * grid), atol=1e-3)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


@ppl.model
def latent(weeks, y=None):
    ppl.dim("week", weeks)
    level = ppl.param("level", dist.RandomWalk(UNIT, len(weeks)), dims="week")
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", level, dims="week"), 1), y, dims="week")


@pytest.mark.parametrize("stored", [lambda fit: fit, without_record], ids=["format 4", "format 1"])
def test_a_series_of_its_own_shares_no_latent_value_with_the_fitted_one(stored):
    fit = stored(made_up_fit(latent([1, 2, 3], np.ones(3)), 2000, level=50))
    assert_allclose(means(latent([1, 2]), fit), 50)
    assert_normal(means(latent([1, 2]), fit, alone=True), np.zeros(2), np.array([[1, 1], [1, 2]]))


def test_later_times_that_keep_their_outcomes_are_forecast_from_the_fitted_ones():
    walk = ppl.model(lambda y: ppl.observe("y", dist.RandomWalk(dist.Normal(0, ppl.param("step", UNIT)), len(y)), y))
    fit = made_up_fit(walk(np.array([10.0, 20])), 2000, step=1)
    found = ppl.predict(walk(np.array([10.0, 20, 30, 40, np.nan])), fit, seed=1).predictions["y"].values
    assert_normal(found[..., 2:4], np.array([20, 20]), np.array([[1, 1], [1, 2]]))
    assert_follows(found[..., 4], stats.norm(40))


@ppl.model
def lagged(weeks, x, y, transform=lambda y: y):
    ppl.dim("week", weeks[1:])
    mean = ppl.param("a", UNIT) * transform(y)[:-1] + x[1:]
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", mean, dims="week"), 1), transform(y)[1:], dims="week")


@ppl.model
def garch(returns):
    floor = ppl.param("floor", dist.Uniform(0.09, 0.11))
    variance = jax.lax.scan(lambda v, r: (floor + 0.2 * r**2 + 0.7 * v, v), 1.0, returns)[1]
    ppl.observe("returns", dist.Normal(0, jnp.sqrt(variance)), returns)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model",
    [garch(10.0 * (np.arange(30) == 9)), lagged(WEEKS, SPEND, SPEND[::-1]), lagged(WEEKS, SPEND, SPEND, np.log)],
)
def test_a_model_that_reads_its_own_outcomes_is_not_simulated_from_them(model):
    with pytest.raises(ppl.ModelError, match=r"^prior_predictive: .*outcomes of other rows"):
        ppl.prior_predictive(model)
    with pytest.raises(ppl.ModelError, match=r"^posterior_predictive: .*use ppl\.predict"):
        ppl.posterior_predictive(model, made_up_fit(model))


def test_such_a_model_predicts_one_step_and_no_what_if():
    y = SPEND[::-1]
    fit = made_up_fit(lagged(WEEKS, SPEND, y), a=0.5)
    assert_allclose(means(lagged(WEEKS, SPEND, y), fit)[0], 0.5 * y[:-1] + SPEND[1:])
    assert_allclose(means(lagged(WEEKS[5:8], np.zeros(3), np.array([1, 4, np.nan])), fit, alone=True)[0], [0.5, 2])
    for alone in False, True:
        with pytest.raises(ppl.ModelError, match="outcomes of other rows"):
            means(lagged(WEEKS, 0 * SPEND, y), fit, alone=alone)


def test_a_body_may_read_a_rows_own_outcome_and_the_spread_of_all():
    @ppl.model
    def lifetimes(time, is_dead):
        scale = time.std() * ppl.param("scale", dist.LogNormal(0, 1))
        ppl.observe("time", dist.Censored(dist.Weibull(1, scale), high=np.where(is_dead, np.inf, time)), time)

    assert ppl.prior_predictive(lifetimes(SPEND, SPEND < 2), draws=2, seed=1).prior_predictive["time"].shape == (
        1,
        2,
        20,
    )


def test_odeint_from_a_fixed_start_is_predicted_at_other_times():
    @ppl.model
    def decay(times, y=None):
        curve = odeint(lambda size, time, rate: -rate * size, 1.0, np.append(0, times), ppl.param("rate", UNIT))[1:]
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", curve), 1), y)

    fit = made_up_fit(decay(np.linspace(0.2, 2, 8), np.ones(8)), rate=1.5)
    grid = np.linspace(0.01, 3, 20)
    assert_allclose(ppl.predict(decay(grid), fit).predictions["mean"][0, 0], np.exp(-1.5 * grid), rtol=1e-5)


DESIGN = np.random.default_rng(2).normal(size=(9, 2))


def linear(x, y):
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", x @ ppl.param("b", UNIT, shape=2)), 1), y)


@pytest.mark.parametrize(
    ("hide", "show", "other"),
    [
        (np.asarray, np.asarray, DESIGN + 1),
        (lambda x: np.c_[x, np.full(9, np.nan)], lambda x: x[:, :2], DESIGN + 1),
        (sparse.csr_array, lambda x: x.toarray(), DESIGN + 1),
        (lambda x: lambda: x, lambda x: x(), 2 * DESIGN),
        (lambda x: [[*x[0], 0], *x[1:].tolist()], lambda x: [row[:2] for row in x], 2 * DESIGN),
    ],
    ids=["matrix", "gaps", "sparse", "function", "ragged"],
)
def test_as_many_other_rows_are_not_taken_for_the_fitted_ones_however_they_are_held(hide, show, other):
    centred = ppl.model(lambda x, y=None: linear(show(x) - np.mean(show(x), 0), y))
    fit = made_up_fit(centred(hide(DESIGN), np.ones(9)), b=[1, 2])
    found = ppl.predict(centred(hide(DESIGN)), fit).predictions["mean"]
    assert_allclose(found[0, 0], (DESIGN - DESIGN.mean(0)) @ [1, 2])
    with pytest.raises(ppl.ModelError, match=r"when other rows are left out|not passed as arguments"):
        ppl.predict(centred(hide(other)), fit)


@pytest.mark.parametrize(
    ("body", "held"),
    [
        (lambda data: linear(*data), lambda x, y: [(x, y)]),
        (lambda x, y: linear(x.toarray(), y), lambda x, y: [sparse.coo_matrix(x), y]),
        (lambda x, y, n, k: linear(x.reshape(n, k), y), lambda x, y: [x, y, *x.shape]),
    ],
    ids=["tuple", "coo", "as many rows as columns"],
)
def test_new_rows_are_predicted_however_they_are_held(body, held):
    model = ppl.model(body)
    fit = made_up_fit(model(*held(DESIGN, np.ones(9))), b=[1, 2])
    new = DESIGN[:2] + 1
    assert_allclose(ppl.predict(model(*held(new, None)), fit).predictions["mean"][0, 0], new @ [1, 2])
