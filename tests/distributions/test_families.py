"""What every row of the table must satisfy."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._graph import host
from ppl._graph.graph import trace
from ppl.distributions._family import log_density_at
from tests.families import EVERY, MULTIVARIATE, UNBATCHED, UNIVARIATE

DRAWS, POINTS = 8000, 12
ROWS = {row.name: row for row in EVERY}
every = pytest.mark.parametrize("name", ROWS)
univariate = pytest.mark.parametrize("name", [row.name for row in UNIVARIATE])
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("unoptimised")]


def made(name):
    return ROWS[name].make(*ROWS[name].parameters)


@cache
def draws(name):
    return np.asarray(made(name).sample(jax.random.key(0), (DRAWS,)))


def methods(name):
    reference = ROWS[name].reference(*ROWS[name].parameters)
    return (
        ["logpdf", "logcdf", "logsf"]
        if name in [r.name for r in UNIVARIATE] and hasattr(reference, "logsf")
        else ["logpdf"]
    )


def expected(name, parameters, x):
    reference = ROWS[name].reference(*parameters)
    renamed = {"logpdf": "logpmf"} if hasattr(reference, "logpmf") else {}
    return np.array([getattr(reference, renamed.get(method, method))(x) for method in methods(name)])


def values(name, parameters):
    d = ROWS[name].make(*parameters)
    return jnp.stack([getattr(d, method)(draws(name)[:POINTS]) for method in methods(name)])


def test_the_table_covers_the_catalogue():
    assert {type(made(name)).__name__ for name in ROWS} | {"Flat", "HalfFlat", "Distribution", "supports"} == set(
        dist.__all__
    )


@every
@pytest.mark.sweep
def test_values(name):
    truth = expected(name, ROWS[name].parameters, draws(name)[:POINTS])
    possible = truth > -30  # references that subtract from 1 have only rounding error beyond this
    assert possible[0].all()
    found = np.asarray(jax.jit(partial(values, name))(ROWS[name].parameters))
    assert_allclose(found[possible], truth[possible], rtol=1e-9, atol=1e-10)
    assert (found[~possible] < -30).all()


@pytest.mark.slow
@every
def test_gradients_in_every_parameter_under_both_modes(name):
    parameters, x = ROWS[name].parameters, draws(name)[:POINTS]
    function = partial(values, name)
    reverse, forward = jax.jit(lambda p: (jax.jacrev(function)(p), jax.jacfwd(function)(p)))(parameters)
    possible = expected(name, parameters, x) > -30
    for position, parameter in enumerate(parameters):
        assert_allclose(reverse[position], forward[position], rtol=1e-9, atol=1e-12, equal_nan=False)
        for index in np.ndindex(np.shape(parameter)):
            step = np.zeros(np.shape(parameter))
            step[index] = 1e-6
            up, down = (
                expected(name, [*parameters[:position], parameter + s, *parameters[position + 1 :]], x)
                for s in (step, -step)
            )
            assert_allclose(
                np.asarray(reverse[position])[(..., *index)][possible],
                ((up - down) / 2e-6)[possible],
                rtol=2e-5,
                atol=2e-6,
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", [row.name for row in UNIVARIATE if made(row.name)._has_cdf])
def test_a_quantile_is_the_least_value_whose_cdf_reaches_p(name):
    d, p = made(name), np.array([0.001, 0.31, 0.5, 0.77, 0.999])
    x = d.icdf(p)
    below, reached = np.exp(d.logcdf(np.array([x - 1e-7 * abs(x) - 1e-12, x])))
    assert (below < p).all()
    assert (reached > p - 1e-12).all()


@univariate
def test_normalisation_and_fit_of_draws(name):
    d, x = made(name), draws(name)
    low, high = (-np.pi, np.pi) if name == "VonMises" else (d.support.low, d.support.high)
    if d.support.is_discrete:
        assert x.dtype.kind == "i"
        mass = np.exp(d.logpdf(np.arange(200)))
        counts = np.bincount(x, minlength=200)
    else:
        # The midpoint rule on the line, after a map onto the support.
        t = np.sinh(np.linspace(-20, 20, 40001) * (1 if low is None and high is None else 0.2))
        low, high = (None if end is None or np.isinf(end) else float(end) for end in (low, high))
        if low is not None and high is not None:
            edges = low + (high - low) * stats.logistic.cdf(t)
        else:
            edges = low + np.exp(t) if low is not None else t if high is None else high - np.exp(-t)
        atoms = [end for end in (low, high) if d._has_atoms and end is not None]
        logs = d.logpdf(np.append((edges[1:] + edges[:-1]) / 2, atoms))
        mass = np.exp(logs) * np.append(np.diff(edges), np.ones(len(atoms)))
        counts = np.append(np.histogram(x[~np.isin(x, atoms)], edges)[0], [np.sum(x == atom) for atom in atoms])
    assert_allclose(mass.sum(), 1, atol=2e-6)
    assert counts.sum() == DRAWS
    bins = np.unique(np.floor(25 * (np.cumsum(mass) - mass / 2)).clip(0, 24), return_inverse=True)[1]
    seen, due = np.bincount(bins, counts), np.bincount(bins, mass) * DRAWS
    assert stats.chi2.sf(np.sum((seen - due)[due > 1] ** 2 / due[due > 1]), np.sum(due > 1) - 1) > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", [row.name for row in MULTIVARIATE + UNBATCHED])
def test_draws_have_mean_score_zero(name):
    """If draws follow the density, and its constant is right, its slope in each parameter averages 0."""
    row, x = ROWS[name], draws(name)
    scores = jax.jit(jax.jacfwd(lambda p: row.make(*p).logpdf(x)))(row.parameters)
    for score in map(np.asarray, scores):
        assert (np.abs(score.mean(0)) <= 4.5 * score.std(0) / np.sqrt(DRAWS)).all()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [row.name for row in EVERY if row.moments])
def test_moments(name):
    d, x = made(name), draws(name)
    assert x.shape == (DRAWS, *d.event_shape)
    for sample, claimed in ((x, d.mean), ((x - np.asarray(d.mean)) ** 2, d.variance)):
        assert np.shape(claimed) == d.event_shape
        assert (np.abs(sample.mean(0) - claimed) <= 4.5 * sample.std(0) / np.sqrt(DRAWS) + 1e-12).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [row.name for row in UNIVARIATE + MULTIVARIATE])
def test_batches_broadcast_and_agree_with_vmap(name):
    row, x = ROWS[name], draws(name)[:3]
    stacked = [np.stack([p, np.multiply(p, 0.99)]) for p in row.parameters]
    d = row.make(*stacked)
    assert d.batch_shape == (2,)
    assert jax.eval_shape(lambda: d.sample(jax.random.key(0), (5,))).shape == (5, 2, *d.event_shape)
    if row.moments:
        assert [m.shape for m in jax.eval_shape(lambda: (d.mean, d.variance))] == [(2, *d.event_shape)] * 2
    both = jax.jit(
        lambda p: (row.make(*p).logpdf(x[:, None]), jax.vmap(lambda q: row.make(*q).logpdf(x), out_axes=1)(p))
    )
    batched, mapped = both(stacked)
    assert_allclose(batched, mapped, rtol=1e-10)
    assert_allclose(batched[:, 0], expected(name, row.parameters, x)[0], rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in ROWS if not made(name)._has_atoms])
def test_transforms_round_trip_and_hand_over_the_right_logs(name):
    d, x = made(name), draws(name)[:POINTS]

    def round_trip(x):
        value = d.support.constrain(d.support.unconstrain(x))[0]
        return value.x, *log_density_at(d, value)

    back, terms, total = jax.jit(round_trip)(x)
    assert_allclose(back, x, atol=1e-10)
    assert_allclose(terms, expected(name, ROWS[name].parameters, x)[0], rtol=1e-8)
    assert_allclose(total, terms.sum(), rtol=1e-12)


BOUNDED = {
    "Truncated": lambda a: dist.Truncated(dist.Exponential(1), low=a),
    "Truncated above": lambda a: dist.Truncated(dist.Beta(2, 2), high=a),
    "Mixture": lambda a: dist.Mixture([0.5, 0.5], [dist.Uniform(0, a), dist.Uniform(0, 2 * a)]),
    "HMM": lambda a: dist.HMM([0.5, 0.5], np.full((2, 2), 0.5), [dist.Uniform(0, a), dist.Uniform(-a, a)], length=3),
    "RandomWalk": lambda a: dist.RandomWalk(dist.Uniform(-a, a), 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(name for name in ROWS if not made(name)._has_atoms), *BOUNDED])
def test_a_prior_may_take_each_argument_from_another_parameter(name):
    make, parameters = (BOUNDED[name], (0.7,)) if name in BOUNDED else (ROWS[name].make, ROWS[name].parameters)

    @ppl.model
    def model():
        one = ppl.param("one", dist.Flat())
        ppl.param("x", make(*(one * np.asarray(each) for each in parameters)))

    layout, fixed = model()._layout(), make(*parameters)
    point = [
        np.full(layout.graph.types[variable].shape, 1.0 if place == 0 else 0.3)
        for place, variable in enumerate(layout.graph.inputs)
    ]
    variables = layout.graph.outputs["x"]
    x, term = host.evaluate(layout.graph.only((variables.value, variables.terms)), point)
    assert_allclose(term, host.evaluate(trace(fixed.logpdf, x), x), rtol=1e-8)
