"""Modes at a kink, and evidence from draws on a boundary."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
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
