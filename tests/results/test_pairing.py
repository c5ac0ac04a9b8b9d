"""The groups that ArviZ pairs row by row have the same rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ppl
from ppl import distributions as dist
from tests.helpers import made_up_fit


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*are missing")
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_missing_outcomes_are_left_out_of_every_group_that_arviz_pairs(shape):
    counts = np.array([3, np.nan, 1, 4, np.nan, 2]).reshape(shape)
    model = ppl.model(lambda y: ppl.observe("y", dist.Poisson(ppl.param("rate", dist.Gamma(2, 1))), y))(counts)
    fit = ppl.prior_predictive(
        model, fit=ppl.log_likelihood(model, ppl.posterior_predictive(model, made_up_fit(model)))
    )
    observed = fit.observed_data["y"]
    assert (observed.values.tolist(), observed.dtype) == ([3, 1, 4, 2], np.int64)
    for group in ("posterior_predictive", "prior_predictive", "log_likelihood"):
        assert_array_equal(fit[group]["y"][observed.dims[0]], observed[observed.dims[0]])
    assert_array_equal(ppl.log_likelihood(model, fit).observed_data_with_gaps["y"], counts)
    assert ppl.predict(model, fit).predictions["y"].shape[2:] == shape


def test_flags_are_stored_as_their_replicates_are():
    prior = ppl.prior_predictive(ppl.model(lambda: ppl.observe("y", dist.Bernoulli(0.5), [True, False]))(), draws=1)
    assert prior.observed_data["y"].dtype == prior.prior_predictive["y"].dtype
