"""Modes at a kink, and evidence from draws on a boundary."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import ppl
from ppl import distributions as dist
from ppl._target import Point
from ppl.inference._approximate.mode import find_mode
from tests.helpers import sample


def test_a_mode_at_a_kink_is_found_without_a_warning(recwarn):
    rng = np.random.default_rng(0)
    design, y = np.linalg.qr(rng.normal(size=(20, 8)))[0], 2 * rng.normal(size=20)
    model = ppl.model(lambda: ppl.observe("y", dist.Normal(design @ ppl.param("b", dist.Laplace(0, 1), shape=8), 1), y))
    plain = design.T @ y
    assert_allclose(ppl.optimize(model(), seed=1)["b"], np.sign(plain) * np.maximum(abs(plain) - 1, 0), atol=1e-4)
    assert not [each for each in recwarn if each.category is ppl.SamplingWarning]


@pytest.mark.slow
def test_evidence_from_draws_that_round_onto_a_boundary():
    model = ppl.model(lambda: ppl.observe("k", dist.Binomial(10, ppl.param("p", dist.Beta(0.05, 0.05))), 10))()
    estimate, error = ppl.log_evidence(model, sample(model), seed=1)
    assert abs(estimate - stats.betabinom(10, 0.05, 0.05).logpmf(10)) < 4.5 * error


@pytest.mark.parametrize("unit", [1, pytest.param(1e-3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_mode_of_laplace_steps_is_that_of_total_variation_denoising(unit, recwarn):
    y = unit * (np.repeat([0, 3, 1], 8) + np.random.default_rng(0).normal(size=24))

    @ppl.model
    def steps():
        ppl.observe("y", dist.Normal(ppl.param("level", dist.RandomWalk(dist.Laplace(0, unit / 5), 24)), unit), y)

    differences = np.eye(24) - np.eye(24, k=-1)
    by_the_dual = y - differences.T @ optimize.lsq_linear(differences.T, y, (-5 * unit, 5 * unit), method="bvls").x
    assert_allclose(ppl.optimize(steps(), seed=1)["level"], by_the_dual, atol=1e-5 * unit)
    assert not [each for each in recwarn if each.category is ppl.SamplingWarning]


@pytest.mark.parametrize("method", ["pathfinder", "laplace"])
@pytest.mark.slow
def test_an_approximation_of_broad_angles_has_their_spread(method):
    seen, kappa = np.array([0.3, 3.1, -2.0]), np.array([1.5, 0.7, 30])
    model = ppl.model(
        lambda: ppl.observe("seen", dist.VonMises(ppl.param("a", dist.VonMises(0, 0), shape=3), kappa), seen)
    )
    posterior = ppl.approximate(model(), method, draws=4000, seed=1).posterior
    cosines = np.cos(posterior["a"].values[0] - seen)
    error = cosines.std(0) * (1 / posterior.attrs["importance_ess"] + 1 / 4000) ** 0.5
    assert (abs(cosines.mean(0) - special.i1(kappa) / special.i0(kappa)) < 4.5 * error).all()


def test_a_ridge_is_found_whatever_the_direction_of_the_nudge():
    def evaluate(x):
        across = x @ [1, 0.3]
        return Point(x, -across[..., None] * [1, 0.3], -(across**2) / 2)

    start = evaluate(np.array([[1.0, 1.0]]))
    with np.errstate(all="ignore"):
        for seed in range(40):
            assert find_mode(evaluate, start, np.dtype(float), np.random.default_rng(seed)).loose.all()
