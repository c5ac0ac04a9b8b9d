"""The prior's terms at the stored draws."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.helpers import made_up_fit


def test_a_draw_that_underflowed_is_refused():
    model = ppl.model(lambda: ppl.observe("y", dist.Poisson(ppl.param("r", dist.Gamma(0.001, 0.001))), np.zeros(3)))()
    found = ppl.log_prior(model, made_up_fit(model, r=1e-200)).log_prior["r"]
    assert_allclose(found, stats.gamma(0.001, scale=1000).logpdf(1e-200))
    with pytest.raises(ppl.ModelError, match=r'log_prior: the density of param\("r"\) is not finite'):
        ppl.log_prior(model, made_up_fit(model, r=[1, 0, 1, 1]))
