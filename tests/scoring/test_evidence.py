"""The marginal likelihood, where it is known exactly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.helpers import made_up_fit


@pytest.mark.slow
def test_the_evidence_of_discrete_parameters_alone_is_their_exact_sum():
    y = np.array([0.2, 0.9, 1.0])
    model = ppl.model(lambda y: ppl.observe("y", dist.Normal(ppl.param("z", dist.Bernoulli(0.3)), 1), y))(y)
    expected = np.log(0.7 * stats.norm.pdf(y, 0).prod() + 0.3 * stats.norm.pdf(y, 1).prod())
    assert_allclose(ppl.log_evidence(model, made_up_fit(model, 40, z=1)), (expected, 0))
