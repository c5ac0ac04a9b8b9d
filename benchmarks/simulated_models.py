"""Large simulated models. Each function gives a model, and `size` is a share of its full size."""

import jax.numpy as jnp
import numpy as np
from jax import lax

import ppl
from ppl import distributions as dist


def _effects(name, count):
    spread = ppl.param(f"sd_{name}", dist.HalfNormal(1))
    return ppl.param(name, dist.Normal(0, spread), shape=count)


@ppl.model
def _logistic(x, y):
    ppl.observe("y", dist.Bernoulli(logit=x @ ppl.param("b", dist.Normal(0, 1), shape=x.shape[1])), y)


def logistic(size=1, rows=10**6, columns=50):
    """A tall logistic regression."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((int(rows * size), columns))
    noise = rng.logistic(size=len(x))
    return _logistic(x, noise < x @ rng.normal(size=columns) / columns**0.5)


def credit(size=1):
    """A small one, for thousands of chains."""
    return logistic(size, rows=1000, columns=25)


@ppl.model
def _matches(first, second, won, players):
    skill = _effects("skill", players)
    ppl.observe("won", dist.Bernoulli(logit=skill[first] - skill[second]), won)


def matches(size=1):
    """160,000 matches among 4,700 players, some of whom play far more than others."""
    rng = np.random.default_rng(1)
    rows = int(160_000 * size)
    players = int(4700 * size)
    keenness = np.minimum(rng.pareto(1.2, players) + 0.05, 40)
    first, second = rng.choice(players, (2, rows), p=keenness / keenness.sum())
    skill = rng.normal(size=players)
    return _matches(first, second, rng.logistic(size=rows) < skill[first] - skill[second], players)


@ppl.model
def _clicks(user, item, x, y, users, items):
    fixed = ppl.param("a", dist.Normal(0, 2)) + x @ ppl.param("b", dist.Normal(0, 1), shape=3)
    ppl.observe("y", dist.Bernoulli(logit=fixed + _effects("user", users)[user] + _effects("item", items)[item]), y)


def _crossed_design(rng, size):
    rows, users, items = (int(count * size) for count in (1e6, 20_000, 2000))
    return rng.integers(0, users, rows), rng.integers(0, items, rows), users, items


def crossed(size=1):
    """A million clicks by 20,000 users on 2,000 items, with three predictors."""
    rng = np.random.default_rng(2)
    user, item, users, items = _crossed_design(rng, size)
    x = rng.normal(size=(len(user), 3))
    noise = rng.logistic(size=len(user))
    logit = 0.3 + x @ [0.2, -0.3, 0.1] + rng.normal(0, 0.8, users)[user] + rng.normal(0, 0.6, items)[item]
    return _clicks(user, item, x, noise < logit, users, items)


@ppl.model
def _ratings(user, item, y, users, items):
    mean = ppl.param("a", dist.Normal(0, 2)) + _effects("user", users)[user] + _effects("item", items)[item]
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), y)


def linear_mixed(size=1):
    """A million ratings by 20,000 users of 2,000 items."""
    rng = np.random.default_rng(5)
    user, item, users, items = _crossed_design(rng, size)
    y = rng.normal(size=len(user)) + rng.normal(0, 0.4, users)[user] + rng.normal(0, 0.5, items)[item]
    return _ratings(user, item, y, users, items)


@ppl.model
def _answers(right):
    people, items = right.shape
    ability = ppl.param("ability", dist.Normal(0, 1), shape=people)
    slope = jnp.exp(ppl.param("log_slope", dist.Normal(0, 0.5), shape=items))
    difficulty = ppl.param("difficulty", dist.Normal(0, 2), shape=items)
    ppl.observe("right", dist.Bernoulli(logit=slope * (ability[:, None] - difficulty)), right)


def answers(size=1):
    """10,000 people answer 60 items that differ in difficulty and discrimination."""
    rng = np.random.default_rng(3)
    people = int(10_000 * size)
    noise = rng.logistic(size=(people, 60))
    return _answers(noise < rng.lognormal(0, 0.3, 60) * (rng.normal(size=(people, 1)) - rng.normal(size=60)))


@ppl.model
def _process(x, y):
    scaled = x / ppl.param("length", dist.LogNormal(0, 1), shape=3)
    sd = ppl.param("sd", dist.LogNormal(0, 1))
    noise = ppl.param("noise", dist.LogNormal(0, 1))
    squared_distances = ((scaled[:, None] - scaled) ** 2).sum(-1)
    cov = sd**2 * jnp.exp(-0.5 * squared_distances) + noise**2 * jnp.eye(len(x))
    ppl.observe("y", dist.MultivariateNormal(jnp.zeros(len(x)), cov=cov), y)


def process(size=1):
    """An exact Gaussian process on 1,500 points."""
    rng = np.random.default_rng(4)
    x = rng.uniform(0, 10, (int(1500 * size**0.5), 3))
    return _process(x, np.sin(x).sum(1) + rng.normal(0, 0.3, len(x)))


@ppl.model
def _regimes(y):
    moves = ppl.param("moves", dist.Dirichlet(np.ones(3)), shape=(3, 3))
    seen = dist.Normal(ppl.param("mean", dist.Ordered(dist.Normal(3, 5), 3)), ppl.param("sd", dist.HalfNormal(2)))
    ppl.observe("y", dist.HMM(np.ones(3) / 3, moves, seen, length=len(y)), y)


def regimes(size=1):
    """A hidden Markov model of 20,000 steps: much arithmetic, but none of it side by side."""
    rng = np.random.default_rng(6)
    states = np.cumsum(rng.random(int(20_000 * size)) < 0.03) % 3
    return _regimes(rng.normal(3.0 * states, 1))


def _response(spend, keep, half, beta):
    def faded(stock, now):
        stock = keep * stock + (1 - keep) * now
        return stock, stock

    _, stock = lax.scan(faded, spend[0], spend)
    return (stock / (stock + half) * beta).sum(-1)


@ppl.model
def _carryover(spend, sales):
    keep = ppl.param("keep", dist.Beta(2, 2), shape=12)
    half = ppl.param("half", dist.LogNormal(0, 0.3), shape=12)
    mean = _response(spend, keep, half, ppl.param("beta", dist.LogNormal(0.5, 0.5), shape=12))
    ppl.observe("sales", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), sales)


def carryover(size=1):
    """Sales in 50 regions over 200 weeks, from 12 channels whose effect fades."""
    rng = np.random.default_rng(7)
    spend = rng.gamma(2, 0.5, (200, max(2, int(50 * size)), 12))
    mean = np.asarray(_response(spend, rng.uniform(0.2, 0.7, 12), 1.0, rng.uniform(1, 3, 12)))
    return _carryover(spend, mean + rng.normal(0, 0.3, mean.shape))


def _matern(noise, sd, length):
    """White noise on a square grid, smoothed by a Fourier transform."""
    side = len(noise)
    squares = (2 * np.pi) ** 2 * (np.fft.fftfreq(side, 1 / side)[:, None] ** 2 + np.fft.rfftfreq(side, 1 / side) ** 2)
    power = (3 / length**2 + squares) ** -2.5
    return sd * side * jnp.fft.irfft2(jnp.sqrt(power / power.sum() / 2) * jnp.fft.rfft2(noise), (side, side))


@ppl.model
def _field(counts):
    noise = ppl.param("noise", dist.Normal(0, 1), shape=counts.shape)
    surface = _matern(noise, ppl.param("sd", dist.HalfNormal(1.5)), ppl.param("length", dist.LogNormal(-2, 0.4)))
    ppl.observe("counts", dist.Poisson(log_rate=ppl.param("level", dist.Normal(0, 2)) + surface), counts)


def field(size=1):
    """Counts on a grid of 48 by 48, under a Matérn field."""
    rng = np.random.default_rng(0)
    side = 2 * round(24 * size**0.5)
    surface = np.asarray(_matern(rng.normal(size=(side, side)), 1.0, 0.15))
    return _field(rng.poisson(np.exp(surface - 1)))
