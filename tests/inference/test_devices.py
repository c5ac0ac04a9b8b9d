"""Vectorised chains, float32, several devices and clusters, all on the CPU."""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference import _placement
from ppl.inference._runtime import remote
from ppl.inference._runtime.runner import Runner
from tests.helpers import (
    ARVIZ_1,
    Y,
    assert_conjugate,
    assert_follows,
    assert_same_draws,
    compilations,
    conjugate,
    gaussian,
    run_python,
    sample,
    schools,
    warnings_of,
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ppl.NUTS, ppl.HMC, partial(ppl.NUTS, refine=True)], ids=["NUTS", "HMC", "refined"])
def test_vectorised_chains_draw_what_threads_do(kind, monkeypatch):
    options = {"warmup": 0, "draws": 300, "thin": 7}
    threads = sample(conjugate(), kind(step_size=0.4), **options)
    monkeypatch.setattr(_placement, "VECTORISE_ON_CPU", True)
    with compilations() as compiled:
        vectorised = sample(conjugate(), kind(step_size=0.4), **options)
    assert compiled, "the same program would be compared with itself"
    np.testing.assert_allclose(vectorised.posterior["mu"], threads.posterior["mu"], atol=1e-6)
    assert_conjugate(sample(conjugate(), kind()))


@pytest.mark.slow
def test_chees_with_many_short_chains_raises_no_false_alarm():
    fit, said = warnings_of(conjugate(), ppl.ChEES(), chains=256, draws=20)
    assert_conjugate(fit)
    assert (fit.sample_stats["n_steps"] == fit.sample_stats["n_steps"][0]).mean() > 0.99
    assert np.bincount(fit.posterior["superchain"]).tolist() == [16] * 16
    assert said == ("" if ARVIZ_1 else "Nested R-hat was not checked. It needs ArviZ 1, and so Python 3.12 or later.")


@pytest.mark.skipif(not ARVIZ_1, reason="nested R-hat needs ArviZ 1")
@pytest.mark.parametrize("draws", [1, 20])
def test_nested_rhat_sees_groups_in_separate_modes(draws):
    modes = ppl.LogDensity(lambda x: -0.5 * (jnp.abs(x[0]) - 30) ** 2, 1)
    assert "Nested R-hat is above" in warnings_of(modes, ppl.ChEES(), chains=128, draws=draws)[1]


def test_chees_learns_the_length_that_the_widest_direction_needs():
    fit = sample(gaussian([1, 1, 8]), ppl.ChEES(metric="unit"), chains=128, draws=100)
    assert 8 < (fit.sample_stats["n_steps"] * fit.sample_stats["step_size"]).max() < 40
    assert_follows(fit.posterior["x"][..., 2], stats.norm(0, 8))


@pytest.mark.slow
def test_float32_is_right_and_says_when_it_cannot_be():
    fit, said = warnings_of(conjugate(), dtype="float32")
    assert (fit.posterior["mu"].dtype, fit.posterior.attrs["dtype"], said) == (np.float32, "float32", "")
    assert_conjugate(fit)
    assert jax.config.jax_enable_x64
    assert (
        "float32 rounding" in warnings_of(ppl.LogDensity(lambda x: -0.5 * x @ x - 3e6, 2), dtype="float32", draws=50)[1]
    )


@pytest.mark.slow
def test_no_fit_sees_the_float32_copy_of_another():
    centre = np.array([1 + 1e-12, 0.0])
    shifted = jax.jit(lambda x: x - centre)  # JAX's cache of its traces keeps the converted array alive

    @ppl.model
    def around():
        x = ppl.param("x", dist.Flat(), shape=2)
        ppl.factor("normal", -0.5 * shifted(x) ** 2)
        ppl.deterministic("centre", -shifted(0 * x))

    for dtype, value in ("float64", 1.0), ("float32", 2.0), ("float32", 3.0), ("float64", 4.0):
        centre[1] = value
        fit = sample(around(), dtype=dtype, draws=5, warmup=20)
        np.testing.assert_array_equal(fit.posterior["centre"][0, 0], centre.astype(dtype))


@pytest.mark.slow
def test_float32_takes_data_that_jax_already_holds_in_float64():
    y = jnp.asarray([1.2, 0.4, 2.1, 1.7, 0.9, 1.4])
    held = jax.make_jaxpr(lambda x: x * Y)(1.0)
    for data in (y, Y):
        assert_conjugate(sample(conjugate(data), dtype="float32"))
    assert held.consts[0].dtype == np.float64


@pytest.mark.slow
def test_float32_mode_set_by_the_user():
    code = """
    import jax, numpy as np, ppl
    from tests.helpers import assert_conjugate, conjugate, sample
    for dtype in (None, "float64"):
        fit = sample(conjugate(), dtype=dtype)
        assert_conjugate(fit)
        print(fit.posterior["mu"].dtype, ppl.posterior_predictive(conjugate(), fit).posterior_predictive["k"].dtype)

    centre = np.zeros(2)
    shifted = jax.jit(lambda x: x + centre)
    model = ppl.model(lambda: ppl.deterministic("c", shifted(0 * ppl.param("x", ppl.distributions.Normal(0, 1)))))()
    for centre[0] in (1, 2):
        assert ppl.prior_predictive(model, draws=1).prior["c"][0, 0, 0] == centre[0]
    """
    assert run_python(code, env={"JAX_ENABLE_X64": "0"}).split() == ["float32", "int64", "float64", "int64"]


def test_a_missing_gpu_is_an_error_and_the_device_is_recorded():
    assert sample(conjugate(), device=jax.devices("cpu")[0], draws=5).posterior.attrs["device"] == "cpu"
    if jax.default_backend() == "cpu":
        with pytest.raises(ppl.ModelError, match=r"ppl-hmc\[cuda\]"):
            sample(conjugate(), device="gpu")


@pytest.mark.slow
def test_chains_are_split_over_several_devices():
    code = """
    import jax, pytest, ppl
    from tests.helpers import assert_conjugate, conjugate, sample
    devices = jax.devices("cpu")
    for sampler in (ppl.NUTS(), ppl.ChEES()):
        fit = sample(conjugate(), sampler, device=devices, chains=8, draws=400)
        assert_conjugate(fit)
    assert_conjugate(sample(conjugate(), device=devices[1]))
    from concurrent.futures import ThreadPoolExecutor
    from ppl.inference._runtime import remote as remote_work
    with ThreadPoolExecutor(1) as pool:
        remote = sample(conjugate(), ppl.ChEES(), device=devices, chains=8, draws=400, executor=pool)
        assert (remote.posterior["mu"] == fit.posterior["mu"]).all()
        assert all(len(leaf.devices()) == 2 for data in remote_work._loaded._items.values() for leaf in data._data)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ppl.SamplingError, match="has 1 cpu devices"):
            patch.setattr(jax, "local_devices", lambda backend=None: devices[:1])
            sample(conjugate(), ppl.ChEES(), device=devices, chains=8, executor=pool)
    with pytest.raises(ppl.ModelError, match="evenly"):
        sample(conjugate(), device=devices, chains=3)
    print(fit.posterior.attrs["device"])
    """
    assert run_python(code, env={"JAX_NUM_CPU_DEVICES": "2", "PYTHONIOENCODING": "utf-8"}).strip() == "2 × cpu"


@pytest.mark.slow
def test_the_target_travels_only_to_a_worker_that_lacks_it():
    class Counting(ThreadPoolExecutor):
        parcels = 0

        def submit(self, function, *arguments):
            self.parcels += any(isinstance(argument, remote.Parcel) for argument in arguments)
            return super().submit(function, *arguments)

    with Counting(1) as executor:
        assert_same_draws(sample(schools(), executor=executor), sample(schools()))
        sent = executor.parcels
        with compilations() as seen:
            sample(schools(), executor=executor, seed=2)
        assert not seen
        assert 1 <= sent == executor.parcels <= 4
        with pytest.raises(ppl.ModelError, match="calls back into Python"):
            sample(ppl.LogDensity(ppl.ad.external(lambda x: (-x @ x, -2 * x)), 1), executor=executor)


def kill_after(monkeypatch, transitions, find_worker):
    """Kill a worker at the first block past so many transitions."""
    length, pending = Runner._length, [find_worker]

    def killing(self, first, stop):
        if first >= transitions and pending:
            os.kill(pending.pop()(), signal.SIGKILL)
        return length(self, first, stop)

    monkeypatch.setattr(Runner, "_length", killing)
    return pending


@pytest.mark.slow
def test_dask_gives_the_same_draws_through_a_killed_worker(monkeypatch):
    import distributed

    @ppl.model
    def unimportable():
        scale = ppl.param("scale", dist.HalfNormal(1))
        ppl.observe("y", dist.MultivariateNormal(0, cov=scale * np.eye(2) + 1), [[0.5, 1], [2, -1]])

    local = sample(unimportable())
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        distributed.Client(cluster) as client,
    ):
        pending = kill_after(monkeypatch, 100, lambda: min(client.run(os.getpid).values()))
        assert_same_draws(sample(unimportable(), executor=client.get_executor()), local)
    assert not pending


@pytest.mark.slow
def test_a_broken_pool_raises_and_keeps_the_checkpoint(monkeypatch, tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        kill_after(monkeypatch, 400, lambda: pool.submit(os.getpid).result())
        with pytest.raises(ppl.SamplingError, match="a worker died"):
            sample(schools(), executor=pool, checkpoint=tmp_path / "run")
    assert (tmp_path / "run").exists()
    assert_same_draws(sample(schools(), checkpoint=tmp_path / "run"), sample(schools()))


def test_a_float32_trace_that_lives_on_leaves_no_copy_of_the_librarys_own_constants():
    def densities(x):
        return dist.Poisson(3).logpdf(x) + dist.Beta(2, 2).logpdf(x / 9) + dist.Gamma(40, 9).logcdf(x)

    jax.clear_caches()
    gc.collect()
    with jax.enable_x64(False):
        held = jax.make_jaxpr(densities)(4.0)
    exact = stats.poisson(3).logpmf(4) + stats.beta(2, 2).logpdf(4 / 9) + stats.gamma(40, scale=1 / 9).logcdf(4)
    np.testing.assert_allclose(jax.jit(densities)(4.0), exact, rtol=1e-12)
    assert held.out_avals[0].dtype == np.float32
