"""Whether a stored run is recognised by its numbers. `results/test_storage.py` has the format and the resuming."""

import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from ppl._api.engines.hamiltonian import HamiltonianEngine
from tests.helpers import UNIT, assert_same_draws, sample


@ppl.model
def terms_that_cancel(rows=5000):
    """With an error of 0.24, a row's log density is 0 on average."""
    x, error = np.random.default_rng(0).normal(size=(2, rows))
    mean = ppl.param("a", UNIT) + ppl.param("b", UNIT) * x
    ppl.observe("y", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(1))), 1 + x + 0.2417 * error / error.std())


@pytest.mark.slow
def test_a_float32_run_resumes_where_its_log_density_is_near_zero(tmp_path, monkeypatch):
    model, options = terms_that_cancel(), {"dtype": "float32", "chains": 16}
    first = sample(model, draws=10, checkpoint=tmp_path / "run", **options)
    assert abs(first.sample_stats["lp"].mean()) < 5
    resumed = sample(model, draws=20, checkpoint=tmp_path / "run", **options)
    assert_same_draws(resumed, sample(model, draws=20, **options))

    monkeypatch.setattr(HamiltonianEngine, "recomputed", lambda _, arrays: {"log_density": arrays["log_density"] + 0.1})
    with pytest.raises(ppl.ModelError, match="other numbers"):
        sample(model, draws=30, checkpoint=tmp_path / "run", **options)
