"""A fast path finds the modes that plain NUTS does. `benchmarks.fast_paths` has many more cases."""

import numpy as np
import pytest
from scipy import optimize, stats

from benchmarks import fast_paths
from ppl.inference._surrogate import costs
from tests.helpers import sample

ROWS = 6000


@pytest.fixture(autouse=True)
def for_few_rows(monkeypatch):
    monkeypatch.setattr(costs, "MIN_WORK", 1000)


@pytest.mark.parametrize("start", [fast_paths.TRUTH, fast_paths.FLAT], ids=["the dominant mode", "the minor mode"])
def test_a_surrogate_is_fitted_in_the_mode_that_init_leads_to(start):
    model = fast_paths.tall("Student-t", "leverage", 0, ROWS)
    _, x, y = model._body.args

    def cost(values):
        return -stats.t.logpdf(y, 4, values[0] + values[1] * x, abs(values[2])).sum()

    slope = optimize.minimize(cost, list(start.values()), method="Nelder-Mead", options={"xatol": 1e-7}).x[1]
    posterior = sample(model, init=start, draws=200).posterior
    assert "surrogate_acceptance" in posterior.attrs
    assert abs(posterior["slope"].mean() - slope) < posterior["slope"].std()


def test_starts_in_two_modes_get_plain_nuts():
    model = fast_paths.tall("Student-t", "leverage", 0, ROWS)
    posterior = sample(model, init=[fast_paths.TRUTH, fast_paths.FLAT], chains=2, draws=50).posterior
    assert "surrogate_acceptance" not in posterior.attrs
    assert np.round(posterior["slope"].mean("draw").values).tolist() == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    ["Cauchy, leverage, random", "contaminated normal, outliers, random", "mixed, outside it", "mixed, one in each"],
)
def test_a_fast_path_gives_the_posterior_of_plain_nuts_or_its_warning(case):
    model, init = fast_paths.cases()[case]
    path, finding, agrees = fast_paths.compared(model(0) if "mixed" in case else model(0, ROWS), init, 0)
    assert agrees, (path, finding)
