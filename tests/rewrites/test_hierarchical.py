"""Batches of effects whose means are moved into an intercept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._rewrites.centring.hierarchical import Hierarchical
from ppl._rewrites.centring.nesting import find_nesting
from ppl._rewrites.centring.partial import PseudoObservation
from ppl._rewrites.interfaces import RunState
from tests.helpers import assert_follows, sample

rng = np.random.default_rng(0)
ROWS, COLUMNS, X = rng.choice(3, 300, p=[0.8, 0.19, 0.01]), rng.integers(0, 7, 300), rng.normal(size=300)
Y = 2 + rng.normal(size=3)[ROWS] + rng.normal(size=7)[COLUMNS] + 0.05 * rng.normal(size=300)


@pytest.mark.usefixtures("unoptimised")
def test_a_batch_beside_an_intercept_is_standardised_exactly():
    precision, (y, w, loc), scale = np.array([9, 0.1, 400, 0]), rng.normal(size=(3, 4)), np.array([1, 2, 0.5, 3])
    prior, share = dist.Normal(loc, scale), precision / (precision.sum() + 0.25)
    state = RunState({"z": PseudoObservation(precision, 0, y - share @ y)._asdict() | {"share": share}}, {})
    centring = Hierarchical("z", (4,), {})
    found = centring.forward(prior, jnp.asarray(w), state)
    root = jax.jacfwd(lambda w: centring.forward(prior, w, state).unconstrained)(w)
    assert_allclose(centring.inverse(prior, found.unconstrained, state), w)
    assert_allclose(found.log_jacobian.sum(), np.linalg.slogdet(root)[1])
    assert_allclose(found.log_prior - found.log_jacobian.sum(), prior.logpdf(found.unconstrained).sum())
    # The intercept, of precision 0.25, is the fifth unknown.
    design = np.c_[np.eye(4), np.ones(4)]
    posterior = np.linalg.inv(np.diag([*scale**-2, 0.25]) + design.T * precision @ design)
    assert_allclose(root @ root.T, posterior[:4, :4], atol=1e-12)
    mean = posterior @ ([*(loc / scale**2), 0] + design.T @ (precision * y))
    assert_allclose(found.unconstrained - root @ w, mean[:4])


@pytest.mark.parametrize(
    ("fixed", "elements"),
    [
        (lambda b: b[1] + b[0] * X, [0, 1, 0]),
        (lambda b: [*b][2] - X, [0, 0, 1]),
        (lambda b: np.c_[X, X**0, X**2] @ b, [0, 1, 0]),
        (lambda b: b[COLUMNS % 2], [1, 1, 0]),
        (lambda b: np.c_[X, X**2, X**3] @ b, None),
        (lambda b: X - b[0], None),
    ],
)
def test_an_intercept_is_found_however_it_is_written(fixed, elements):
    @ppl.model
    def model():
        effects = ppl.param("effects", dist.Normal(0, ppl.param("sd", dist.HalfNormal(1))), shape=3)
        ppl.observe("y", dist.Normal(fixed(ppl.param("b", dist.Normal(0, 1), shape=3)) + effects[ROWS], 1), Y)

    found = find_nesting(model()._fitted_layout()).intercepts.get("effects")
    assert (found and found.elements.tolist()) == elements


@ppl.model
def crossed(width):
    level, scale = ppl.param("level", dist.Normal(0, width)), ppl.param("scale", dist.LogNormal(0, 1))
    rows, columns = (ppl.param(name, dist.Normal(0, scale), shape=n) for name, n in (("rows", 3), ("columns", 7)))
    ppl.observe("y", dist.Normal(level + rows[ROWS] + columns[COLUMNS], 0.05), Y)


@pytest.mark.parametrize("width", [10.0, 0.01])
@pytest.mark.slow
def test_crossed_effects_with_much_data_are_right_and_a_free_intercept_leaves_no_ridge(width):
    fit = sample(crossed(np.array(width)), ppl.NUTS(metric="diag"))
    assert width < 1 or fit.sample_stats["n_steps"].mean() < 20
    assert fit.sample_stats["diverging"].mean() <= 0.001
    # Given the scale all is normal, so a grid of scales gives the posterior.
    design, logs = np.c_[np.ones(300), np.eye(3)[ROWS], np.eye(7)[COLUMNS]] / 0.05, np.linspace(-3, 3, 600)
    priors = np.c_[np.full(600, width), np.exp(logs)[:, None] * np.ones(10)]
    posteriors = np.linalg.inv(design.T @ design + np.eye(11) / priors[:, None] ** 2)
    means = posteriors @ (pull := design.T @ Y / 0.05)
    weights = jax.nn.softmax((means @ pull + np.linalg.slogdet(posteriors)[1] - logs**2) / 2 - np.log(priors).sum(1))
    level = stats.norm(means[:, 0], posteriors[:, 0, 0] ** 0.5).cdf(fit.posterior["level"].values[..., None]) @ weights
    scale = np.interp(np.log(fit.posterior["scale"]), logs, jnp.cumsum(weights) - weights / 2)
    for ranks in level, scale:
        assert_follows(np.asarray(ranks), stats.uniform())


@pytest.mark.slow
def test_init_places_an_intercept_and_its_batches():
    init = {"level": 3.0, "rows": np.arange(3.0)}
    fit = sample(crossed(np.array(10.0)), ppl.NUTS(step_size=1e-12), init=init, warmup=0, draws=1)
    for name, value in init.items():
        assert_allclose(fit.posterior[name][:, 0] - value, 0, atol=1e-6)


def test_a_batch_whose_prior_reads_the_intercept_is_left_alone():
    @ppl.model
    def model():
        level = ppl.param("level", dist.Normal(0, 1))
        ppl.observe("y", dist.Normal(level + ppl.param("effects", dist.Normal(0, jnp.exp(level)), shape=3), 1), Y[:3])

    layout = model()._fitted_layout()
    assert find_nesting(layout).intercepts
    assert not Hierarchical.find(layout)
