import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._graph import epochs, host
from ppl._graph.graph import trace
from ppl._graph.tracing import trace_afresh
from ppl._speedups.devices import suited_to_device
from ppl._speedups.hoisting import hoist
from ppl.inference._batches import chunk_for, for_each_row
from ppl.inference._placement import Placement
from tests.helpers import Y, assert_conjugate, assert_follows, compilations, conjugate, made_up_fit, run_python, sample

SHIFT = 0.0


def test_a_first_fit_compiles_two_programs_and_new_data_none():
    y = np.linspace(0, 1, 13)
    with compilations() as first:
        sample(conjugate(y))
    with compilations() as second:
        fit = sample(conjugate(y + 3, prior_scale=1), draws=1500, warmup=200, seed=2)
    assert (len(first), len(second)) == (3, 0)
    assert_conjugate(fit, y=y + 3, prior_scale=1)


def step(total, _):
    return total + SHIFT, None


@jax.jit
def shifted(x):
    return x + SHIFT


def test_a_changed_global_is_never_stale(monkeypatch):
    @ppl.model
    def model():
        ppl.param("plain", dist.Normal(SHIFT, 1))
        ppl.param("scanned", dist.Normal(jax.lax.scan(step, 0.0, length=1)[0], 1))
        ppl.param("jitted", dist.Normal(shifted(0.0), 1))

    bound = model()
    for shift in (3.0, -8.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        for draws in sample(bound).posterior.data_vars.values():
            assert_follows(draws, stats.norm(shift))


def shift_of(x):
    return x + SHIFT


inlined = jax.jit(shift_of, inline=True)


def while_compiling(x):
    with jax.ensure_compile_time_eval():
        return x + float(shifted(0.0))


@pytest.fixture
def long_life():
    """A process that has lived long shares its traces."""
    for _ in range(epochs._SHORT_LIFE):
        epochs.fresh_traces()


@pytest.mark.usefixtures("long_life")
@pytest.mark.parametrize(
    "helper",
    [
        shifted,
        inlined,
        while_compiling,
        lambda x: jax.lax.scan(step, x, length=1)[0],
        lambda x: jnp.piecewise(x[None], [x[None] < 9], [shift_of])[0],
    ],
)
def test_nor_is_it_stale_in_a_process_that_shares_its_traces(helper, monkeypatch):
    for shift in (3.0, -8.0, 5.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert host.evaluate(trace_afresh(helper, 1.0), 1.0) == 1 + shift


@pytest.mark.slow
@pytest.mark.usefixtures("long_life")
def test_repeated_predictions_leave_nothing_behind():
    fit = made_up_fit(conjugate())

    def objects_after(calls):
        for _ in range(calls):
            ppl.posterior_predictive(conjugate(), fit, seed=1)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(3)
    assert objects_after(10) - before < 1000


def test_data_changed_in_place_is_seen_and_the_old_fit_is_not_touched():
    y = Y.copy()
    model = conjugate(y)
    old = sample(model)
    y += 4
    assert_conjugate(sample(model), y=y)
    assert (old.observed_data["y"] == Y).all()


def test_data_only_arithmetic_leaves_the_gradient():
    def density(data, x):
        return jnp.sum(dist.Poisson(log_rate=x * jnp.sin(data)).logpdf(data))

    hoisted = hoist(trace(jax.value_and_grad(density, 1), np.arange(5.0), 0.5), varying=1)
    assert not {"sin", "log", "log1p"} & {equation.name for equation in hoisted.rest.equations}
    data = [np.arange(5.0)]
    parts = hoisted.unpack(hoisted.prepare(data))
    np.testing.assert_allclose(hoisted.rest(parts, 0.5), jax.value_and_grad(density, 1)(data[0], 0.5))


@pytest.mark.parametrize("on_cpu", [True, False])
def test_rewrites_keep_the_gradient(on_cpu):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(100, 3)), rng.integers(0, 3, 100), rng.normal(size=3)
    gradient = jax.value_and_grad(lambda x, group, b: jnp.sin(jnp.dot(x, b, precision="highest") + b[group]).sum(), 2)
    graph = trace(gradient, *data)
    quicker = suited_to_device(graph, on_cpu, *data)
    assert quicker is not graph
    np.testing.assert_allclose(np.hstack(quicker(*data)), np.hstack(gradient(*data)), rtol=1e-12)


FIT = """
import sys, warnings, jax, ppl
assert "arviz" not in sys.modules and "pandas" not in sys.modules
warnings.simplefilter("ignore")
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
jax.numpy.ones(2) + 1
fit = ppl.sample(ppl.LogDensity(lambda x: -x @ x, 1), ppl.HMC(num_steps=2), seed=1, draws=20, progress=False)
print(any(hits), float(fit.posterior["x"].sum()), jax.config.jax_compilation_cache_max_size)
"""


@pytest.mark.slow
def test_the_disk_cache_is_shared_bounded_and_harmless_when_damaged_or_unwritable(tmp_path):
    env = {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": None,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": None,
    }
    cold, warm = (run_python(FIT, env=env).split() for _ in range(2))
    assert (cold[0], warm[0]) == ("False", "True")
    assert int(cold[2]) > 0
    for entry in (tmp_path / "ppl-hmc").glob("*-cache"):
        entry.write_bytes(b"damaged")
    assert run_python(FIT, env=env).split()[1] == cold[1] == warm[1]
    assert all(entry.read_bytes() != b"damaged" for entry in (tmp_path / "ppl-hmc").glob("jit_ppl_block*-cache"))
    assert run_python(FIT, env=env).split()[:2] == warm[:2]
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "ppl-hmc").touch()  # no one can write below a file, whereas root can in a read-only folder
    assert run_python(FIT, env=env | {"XDG_CACHE_HOME": str(tmp_path / "blocked")}).split()[:2] == cold[:2]


@pytest.mark.slow
def test_the_users_settings_win(tmp_path):
    code = """
    import jax, ppl
    from ppl._graph.cache import use_disk_cache
    use_disk_cache()
    print(jax.config.jax_compilation_cache_dir, jax.config.jax_enable_x64)
    """
    off = {"JAX_COMPILATION_CACHE_DIR": None, "PPL_CACHE": "0", "JAX_ENABLE_X64": "0"}
    assert run_python(code, env=off).split() == ["None", "False"]
    assert run_python(code, env={"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}).split() == [str(tmp_path), "True"]


def test_a_failed_compilation_is_tried_again(monkeypatch):
    def failing(*_, **__):
        return lambda settings: 1 / 0

    model = ppl.LogDensity(lambda x: -0.5 * x @ x - jnp.sin(x[0]) ** 6, 1)
    with monkeypatch.context() as patch:
        patch.setattr("ppl.inference._programs.lower", failing)
        with pytest.raises(ZeroDivisionError):
            sample(model, ppl.HMC(num_steps=2))
    assert sample(model, ppl.HMC(num_steps=2)).posterior.sizes["draw"] == 1000


def products_of(monkeypatch, density, **options):
    texts = []

    def lower(name, function, examples, **options):
        texts.append(jax.jit(function).lower(*examples).as_text())
        return lambda settings: 1 / 0

    monkeypatch.setattr("ppl.inference._programs.lower", lower)
    with pytest.raises(ZeroDivisionError):
        sample(ppl.LogDensity(density, 40), **options)
    products = [line for line in "".join(texts).splitlines() if "dot_general" in line]
    assert len(products) > 3
    return products


def test_float32_products_ask_an_accelerator_for_full_precision(monkeypatch):
    monkeypatch.setattr(Placement, "on_cpu", False)
    products = products_of(monkeypatch, lambda x: -jnp.sum((np.ones((500, 40)) @ x) ** 2), dtype="float32")
    assert all("HIGHEST" in line for line in products)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the sampler's own products then ask for it")
def test_no_product_asks_a_cpu_for_the_precision_that_slows_it(monkeypatch):
    def density(x):  # the derivative of a Cholesky factor asks for it by itself
        return -jnp.sum(jnp.linalg.cholesky(jnp.diag(jnp.exp(np.eye(40) @ x))) ** 2)

    assert not any("HIGHEST" in line for line in products_of(monkeypatch, density))


def test_draws_are_recorded_in_chunks_on_an_accelerator():
    def program(data, positions, chunk):
        return for_each_row(lambda x: jnp.sin(x * data).sum(), positions, jnp.int32(5), chunk)

    data = np.ones(10**6)
    chunk = chunk_for(trace(lambda x: jnp.sin(x * data).sum(), np.ones(1)), 1024)
    assert 2**23 < trace(lambda *given: program(*given, chunk), data, np.ones((1024, 1))).largest() <= 2**24
    assert np.allclose(program(np.ones(2), np.arange(8.0)[:, None], 2)[:5], 2 * np.sin(range(5)))


def test_no_float64_is_cast_to_its_bits_as_a_tpu_cannot():
    law = dist.Truncated(dist.Gamma(2.0, 1.0), 30.0, 31.0)
    assert not re.search(r"bitcast_convert_type\S*\['u?int64'\]", trace(law.sample, jax.random.key(0)).text())
