"""What an accelerator needs of a run, checked on vectorised chains on the CPU: few calls, few bytes and one loop."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from benchmarks import simulated_models
from ppl import distributions as dist
from ppl._api.engines import choice
from ppl._graph.cache import lower
from ppl._graph.recent import Recent
from ppl.inference import _placement, _programs
from ppl.inference._runtime.block import Noise
from ppl.inference._runtime.draws import DeviceTable
from ppl.inference._runtime.noise import NoisePages
from ppl.inference._runtime.runner import Runner
from tests.helpers import assert_conjugate, assert_same_draws, compilations, conjugate, sample, schools


@pytest.fixture
def vectorised(monkeypatch):
    monkeypatch.setattr(_placement, "VECTORISE_ON_CPU", True)
    monkeypatch.setattr(_programs, "_compiled", Recent(9))


class Card:
    platform = "gpu"


@pytest.fixture
def beside_a_gpu(monkeypatch):
    """JAX's default device is a GPU that cannot be used."""
    cpus = jax.local_devices(backend="cpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend == "cpu" else [Card()])


@pytest.fixture
def traffic(vectorised, monkeypatch):
    """After warm-up: the calls of each program, and the bytes that come to the host. Blocks are at their longest."""
    counts, fetch = Counter(), DeviceTable.__array__

    def counting_lower(name, *arguments, **options):
        compile_with = lower(name, *arguments, **options)
        return lambda settings: counted(name, compile_with(settings))

    def counted(name, program):
        def call(*arguments):
            results = program(*arguments)
            counts[name] += 1
            is_fetched = lambda leaf: name != "block" or leaf.ndim == 2  # noqa: E731
            counts["bytes"] += sum(leaf.nbytes for leaf in jax.tree.leaves(results) if is_fetched(leaf))
            return results

        return call

    def counting_fetch(table, *arguments, **options):
        counts["bytes"] += table.table.nbytes
        return fetch(table, *arguments, **options)

    def longest(run, first, stop):
        if first == run.warmup:
            counts.clear()
        return stop - first

    monkeypatch.setattr(_programs, "lower", counting_lower)
    monkeypatch.setattr(DeviceTable, "__array__", counting_fetch)
    monkeypatch.setattr(Runner, "_length", longest)
    return counts


@ppl.model
def groups(count=300):
    effects = ppl.param("effects", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), shape=count)
    ppl.observe("y", dist.Normal(effects[np.arange(2 * count) // 2], 1), np.sin(np.arange(2 * count)))


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (ppl.HMC(num_steps=2), {"thin": 4}),
        pytest.param(ppl.NUTS(max_depth=3), {"keep": "spread"}, marks=pytest.mark.slow),
        pytest.param(ppl.Gibbs(), {}, marks=pytest.mark.slow),
    ],
    ids=["HMC", "NUTS", "Gibbs"],
)
def test_a_block_takes_two_calls_and_brings_back_only_what_is_stored(sampler, options, traffic):
    fit = sample(groups(), sampler, warmup=256, draws=1024, **options)
    assert (traffic["block"], traffic["table"], traffic["gradient"], traffic["record"]) == (4, 4, 0, 0)
    statistics = 9 * 8 * 4 * 1024
    states = 4 * 4 * 4 * 8 * 301
    assert fit.posterior["spread"].nbytes < traffic["bytes"] < 1.01 * fit.posterior.nbytes + statistics + states


KERNELS = {
    "NUTS": ppl.NUTS(rotate=True),
    "refined": ppl.NUTS(refine=True),
    "HMC": ppl.HMC(rotate=True),
    "ChEES": ppl.ChEES(rotate=True),
}


@pytest.mark.usefixtures("vectorised")
@pytest.mark.parametrize("name", KERNELS)
def test_a_block_is_one_loop_with_no_branch(name, monkeypatch):
    def lowered(name, function, examples, **options):
        raise InterruptedError(jax.jit(function).lower(*examples).as_text())

    monkeypatch.setattr(_programs, "lower", lowered)
    with pytest.raises(InterruptedError) as raised:
        sample(ppl.LogDensity(lambda x: -x @ x, 40), KERNELS[name])
    counts = [str(raised.value).count(f"stablehlo.{operation}") for operation in ("while", "case", "if")]
    assert counts == [1, 0, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("vectorised")
def test_gibbs_draws_the_same_on_vectorised_chains_and_few_chains_compile_no_noise(monkeypatch):
    with compilations() as compiled:
        fit = sample(schools(), ppl.Gibbs(), draws=100, thin=3)
    assert not any("of_page" in str(each) for each in compiled)
    monkeypatch.setattr(_placement, "VECTORISE_ON_CPU", False)
    threads = sample(schools(), ppl.Gibbs(), draws=100, thin=3, device="cpu")
    np.testing.assert_allclose(fit.posterior["mu"], threads.posterior["mu"], atol=1e-6)


def test_a_call_for_one_chain_leaves_the_noise_of_the_others_as_it_was():
    """Gibbs runs the first chain alone at the end of warm-up, to measure how quickly crossed effects mix."""
    shapes = Noise(*[jax.ShapeDtypeStruct((4, 8, 3), np.float64)] * 2)
    pages = NoisePages(shapes, is_vectorised=True)
    pages.around(1, range(4), transition=0)
    pages.around(1, range(1), transition=0)
    expected = NoisePages(shapes, is_vectorised=False).around(1, range(4), transition=8)
    np.testing.assert_array_equal(pages.around(1, range(4), transition=8), expected)


CHOICES = {
    "logistic": "gpu",
    "credit": "cpu",
    "matches": "gpu",
    "crossed": "gpu",
    "answers": "gpu",
    "process": "gpu",
    "linear_mixed": "gpu",
    "regimes": "cpu",
    "carryover": "cpu",
    "field": "cpu",
}


def first_choice(monkeypatch, model, **options):
    """The engine and the platform that `sample` would try first."""

    def stop(request, offers=choice._offers):
        placement, offer = offers(request)[0]
        raise InterruptedError(offer.name, placement.platform)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError) as raised:  # noqa: PT012
        patch.setattr(choice, "_offers", stop)
        sample(model, **options)
    return raised.value.args


@pytest.mark.slow
@pytest.mark.usefixtures("beside_a_gpu")
@pytest.mark.parametrize("name", CHOICES)
def test_a_large_model_goes_to_the_device_that_is_quicker(name, monkeypatch):
    engine, platform = first_choice(monkeypatch, getattr(simulated_models, name)())
    assert platform == CHOICES[name]
    assert (engine == "gibbs") == (name == "linear_mixed")


@pytest.mark.usefixtures("beside_a_gpu")
def test_many_chains_go_to_the_accelerator_and_so_does_a_fit_that_names_it(monkeypatch):
    model = simulated_models.credit()
    assert first_choice(monkeypatch, model, chains=1024)[1] == "gpu"
    assert first_choice(monkeypatch, model, sampler=ppl.ChEES(), chains=1024)[1] == "gpu"
    assert first_choice(monkeypatch, model, sampler=ppl.ChEES(), chains=8)[1] == "cpu"
    assert first_choice(monkeypatch, model, device="gpu")[1] == "gpu"


@pytest.mark.usefixtures("beside_a_gpu")
def test_every_call_keeps_a_small_model_on_the_cpu():
    fit = sample(conjugate())
    assert_conjugate(fit)
    others = ppl.approximate(conjugate(), seed=1), sample(ppl.LogDensity(lambda x: -0.5 * x @ x, 2), draws=1)
    assert [each.posterior.attrs["device"] for each in (fit, *others)] == ["cpu"] * 3
    assert np.isfinite(ppl.optimize(conjugate(), seed=1)["mu"])


def test_a_checkpoint_resumes_on_the_kind_of_device_that_made_it(tmp_path, monkeypatch, request):
    sample(conjugate(), draws=10, device="cpu", checkpoint=tmp_path / "run")
    whole = sample(conjugate(), draws=20, device="cpu")
    request.getfixturevalue("beside_a_gpu")
    monkeypatch.setattr("ppl.inference._prices._CPU_OPERATION", 1.0)
    assert first_choice(monkeypatch, conjugate())[1] == "gpu"
    assert_same_draws(sample(conjugate(), draws=20, checkpoint=tmp_path / "run"), whole)


def test_an_option_that_xla_does_not_know_is_left_out():
    options = {"xla_no_such_option": 1, "xla_gpu_enable_command_buffer": "NO_SUCH_COMMAND"}
    for given in options, _programs.compiler_options("gpu"):
        program = _programs.compiled_with(lower("test", jnp.negative, [np.ones(2)]), given)
        assert program(np.ones(2)).tolist() == [-1, -1]


def test_a_device_that_runs_out_of_memory_gives_the_remedy(monkeypatch):
    def too_large(*_, **__):
        return jnp.zeros(2**45).block_until_ready()

    monkeypatch.setattr(Runner, "_length", too_large)
    with pytest.raises(ppl.SamplingError, match=r"ran out of memory \(.*bytes.*\)\. Use fewer chains"):
        sample(conjugate())
