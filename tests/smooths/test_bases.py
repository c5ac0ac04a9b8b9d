"""A basis stands for its kernel, and a spline keeps its knots."""

import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from tests.helpers import made_up_fit


@ppl.model
def process(x, length, basis=40):
    ppl.observe("y", dist.Normal(ppl.gp.latent("f", ppl.gp.ExpQuad(1, length), x, basis=basis), 0.3), np.sin(x))


@pytest.mark.usefixtures("unoptimised")
def test_a_basis_is_used_only_where_it_has_its_kernels_variance():
    x = np.linspace(0, 10, 12)
    fit = made_up_fit(process(x, 1))
    ppl.predict(process(np.array([13.0]), 1), fit)
    for call in (
        lambda: ppl.predict(process(np.array([14.8]), 1), fit),
        lambda: ppl.log_likelihood(process(np.array([14.8]), 1), fit),
        lambda: ppl.prior_predictive(process(x, 0.05)),
        lambda: ppl.sample(process(x, 7)),
    ):
        with pytest.raises(ppl.ModelError, match="of its kernel's variance"):
            call()


def test_a_spline_does_not_drop_knots():
    with pytest.raises(ppl.ModelError, match="two of its 10 knots"):
        ppl.model(lambda: ppl.spline("f", np.append(np.arange(30.0), 1e6), 1))()._layout()
