"""Centring, hoisting, the rewrites and the caches change no number, and one that did would be caught."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._graph import host
from ppl._graph.graph import trace
from ppl._graph.recent import Recent
from ppl._rewrites.centring import elementwise
from ppl._rewrites.target import Form, model_target
from ppl.inference._compiled import CompiledTarget
from ppl.inference._placement import place
from ppl.inference._verification import check_rounding, disagreement
from tests.helpers import Y, assert_follows, sample, warnings_of

SHIFT, TABLE = 0.0, np.zeros(3)


@jax.jit
def helper(x):
    return x * (1 + SHIFT) + TABLE[0]


ruled = jax.custom_jvp(helper)
ruled.defjvp(lambda primals, tangents: jax.jvp(helper, primals, tangents))
backward = jax.custom_vjp(helper)
backward.defvjp(lambda x: (helper(x), None), lambda _, slope: (helper(slope) - helper(0 * slope),))


class Stretch(NamedTuple):
    """A pytree with no leaves, whose methods read a global."""

    def forward(self, x):
        return x * (2 + SHIFT)

    def inverse(self, y):
        return y / (2 + SHIFT)

    def log_det_jacobian(self, x):
        return np.log(2 + SHIFT) + 0 * x


LINKS = [
    lambda x: ruled(x),
    lambda x: backward(x),
    lambda x: x + jax.lax.scan(lambda total, t: (total / 2 + t * SHIFT, None), x[0], TABLE)[0],
    lambda x: x - dist.Transformed(dist.Normal(0, 1), Stretch()).logpdf(x[0]) + jnp.sin(TABLE).sum(),
]
PRIORS = [
    dist.Normal,
    dist.LogNormal,
    lambda m, s: dist.StudentT(4, m, s),
    lambda m, s: dist.RandomWalk(dist.Normal(m, s), 3),
]
OUTCOMES = [lambda m: dist.Normal(m, 2), lambda m: dist.Poisson(log_rate=m / 9), lambda m: dist.Binomial(9, logit=m)]


@ppl.model
def generated(seed):
    rng = np.random.default_rng(seed)
    loc, scale = ppl.param("loc", dist.Normal(SHIFT, 1)), ppl.param("scale", dist.HalfNormal(1))
    a = ppl.param("a", PRIORS[seed % 4](loc, scale), shape=3)
    mean = a[rng.integers(3, size=60)] + rng.normal(size=(60, 2)) @ ppl.param("b", dist.Normal(0, 1), shape=2)
    for link in rng.permutation(4)[:3]:
        mean = LINKS[link](mean)
    ppl.observe("y", OUTCOMES[seed % 3](mean), rng.integers(9, size=60) + np.where(np.arange(60) < seed, np.nan, 0))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_the_compiled_density_is_that_of_logp_whatever_the_globals(seed, monkeypatch):
    model, rng = generated(seed), np.random.default_rng(seed)
    for shift in (0.0, 0.4):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        TABLE[:] = rng.normal(size=3)
        target = model_target(model._interpret, model._layout(), Form())
        x, centring = rng.uniform(-1, 1, 7), target.reparameteriser.trial
        compiled = CompiledTarget(target, ppl.ad.Reverse(), place(None, None, 1, False))
        point = compiled.evaluate(x[None], centring)
        assert compiled.split.optimisations == ["centring", "hoisting"]

        def expression(x, target=target, centring=centring):
            def values(x):
                return target.record(x, target.data, centring).values

            jacobian = jax.jacfwd(lambda x: jnp.hstack(jax.tree.leaves(values(x))))(x)
            return model.logp(values(x)) + jnp.linalg.slogdet(jacobian)[1]

        with jax.make_user_context(0)(object()):  # so that this side reuses no trace either
            value, gradient = jax.jit(jax.value_and_grad(expression))(x)
        assert_allclose(point.log_density[0], value, rtol=1e-10)
        assert_allclose(point.gradient[0], gradient, rtol=1e-8)


def test_eager_densities_follow_changed_globals_and_data(monkeypatch):
    y = np.ones(1)

    @ppl.model
    def model():
        x = ppl.param("x", dist.Flat())
        ppl.observe("y", dist.Normal(helper(x), 1), jnp.log(y))
        ppl.observe("z", dist.Transformed(dist.Normal(0, 1), Stretch()), 1.0)

    kept, TABLE[:] = model().log_density(), 0
    for shift in (0.0, 2.0):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        y[:] = np.exp(5 * shift)
        truth = stats.norm(1 + shift).logpdf(5 * shift) + stats.norm(0, 2 + shift).logpdf(1)
        assert_allclose([kept([1.0]), jax.jit(lambda x: kept(x))(np.ones(1)), model().logp({"x": 1})], truth)


def test_a_gradient_comes_back_in_its_own_containers():
    for key in (1, True, 1.0):
        assert repr(list(ppl.ad.gradient(lambda x: sum(x.values()), {key: 2.0})[1])) == repr([key])


GROUP = np.arange(24) % 2
DATA = np.tile(Y, 4) + GROUP


@ppl.model
def two_groups(shift=0.0):
    a = ppl.param("a", dist.Normal(0, ppl.param("scale", dist.LogNormal(0, 1e-3))), shape=2)
    ppl.observe("y", dist.Normal(jax.jit(lambda a: a + shift)(a)[GROUP], 1), DATA)


def wrong_centring(monkeypatch):
    right = elementwise.with_least_scale
    monkeypatch.setattr(
        elementwise, "with_least_scale", lambda law, dtype: right(law._replace(noise=dist.Normal(3, 1)), dtype)
    )


def wrong_rewrite(monkeypatch):
    def with_wrong_scatters(graph, on_cpu, *examples):
        def apply(equation, *operands):
            return 1.01 * equation.bind(*operands) if equation.name == "scatter-add" else equation.bind(*operands)

        return trace(lambda *arguments: graph.run(apply, arguments), *examples)

    monkeypatch.setattr("ppl.inference._differentiation.suited_to_device", with_wrong_scatters)


def wrong_key(monkeypatch):
    monkeypatch.setattr("ppl.inference._programs._compiled", Recent(9))
    monkeypatch.setattr("ppl._graph.graph.Graph.key", property(lambda graph: len(graph.equations)))
    sample(two_groups(shift=5.0), draws=1)


@pytest.mark.sweep
@pytest.mark.parametrize("plant", [wrong_centring, wrong_rewrite, wrong_key])
def test_a_faulty_shortcut_is_caught_and_the_plain_model_is_run(plant, monkeypatch):
    monkeypatch.setattr("ppl.inference._differentiation.traced", Recent(9))
    plant(monkeypatch)
    fit, said = warnings_of(two_groups(shift=0.5))
    assert said.count("differs from the model as written") == 1
    assert fit.posterior.attrs["shortcuts"] == "none"
    assert_follows(fit.posterior["a"][..., 1], stats.norm((DATA[1::2] - 0.5).sum() / 13, 13**-0.5))


def test_random_rounding_does_not_excuse_a_wrong_slope_of_a_maximum():
    graph = trace(jax.grad(lambda x: jnp.maximum(jnp.exp(x), 0.5).max()), np.array([0.3, 0.1]))
    for seed in range(5):
        assert_allclose(host.evaluate(graph, np.array([0.3, 0.1]), apply=host.roughly(seed)), [np.exp(0.3), 0])


def test_rounding_in_an_ill_conditioned_model_raises_no_alarm():
    distances = np.subtract.outer(*[np.linspace(0, 1, 20)] * 2) ** 2

    @ppl.model
    def model():
        cov = jnp.exp(-distances / ppl.param("length", dist.LogNormal(0, 1))) + 1e-13 * np.eye(20)
        ppl.observe("y", dist.MultivariateNormal(0, cov=cov), np.cos(np.arange(20.0)))

    fit, said = warnings_of(model(), ppl.HMC(num_steps=1, step_size=1e-9), warmup=0, draws=1)
    assert "differs" not in said
    assert fit.posterior.attrs["shortcuts"] == "hoisting"


def test_a_body_that_changes_between_runs_is_refused():
    rng = np.random.default_rng(0)

    @ppl.model
    def jittered():
        ppl.observe("y", dist.Normal(ppl.param("mu", dist.Normal(0, 1)) + rng.normal(size=6), 1), Y)

    with pytest.raises(ppl.ModelError, match=r'observe\("y"\) got other numbers'):
        sample(jittered(), draws=5)
    with pytest.raises(ppl.ModelError, match="fn gave other"):
        sample(ppl.LogDensity(lambda x: -(x @ x) * rng.uniform(1, 2), 1), draws=5)
    with pytest.raises(ppl.ModelError, match=r'observe\("y"\) got other numbers'):
        ppl.prior_predictive(jittered(), draws=2)


def test_a_subclass_keeps_to_its_own_support():
    class Positive(dist.Normal):
        support = dist.supports.positive

    class Plain(dist.Normal):
        pass

    def model(kind):
        return ppl.model(lambda: ppl.param("x", kind(1, ppl.param("s", dist.LogNormal(0, 1e-4)))))()

    assert_follows(sample(model(Positive)).posterior["x"], stats.truncnorm(-1, np.inf, 1))
    assert model(Plain)._layout().tunable
    with pytest.raises(ppl.ModelError, match="sample method for its own support"):
        ppl.prior_predictive(model(Positive))


@pytest.mark.parametrize("gap", [np.nan, np.inf])
def test_an_entry_that_is_not_finite_does_not_excuse_the_others(gap):
    def fault(entry):
        return disagreement({"d": np.array([gap, entry])}, lambda _: {"d": (np.array([gap, 1]), 1)}, np.dtype(float))

    assert fault(1) is None
    assert "is 5, not 1" in fault(5)


def test_a_chain_beside_a_wall_does_not_hide_the_rounding_of_float32():
    model = ppl.model(lambda: ppl.factor("f", jnp.where((x := ppl.param("x", dist.Flat())) > 0, 1e8 - x, -jnp.inf)))()
    with jax.enable_x64(False):
        target = model_target(model._interpret, model._layout(), Form())
        compiled = CompiledTarget(target, ppl.ad.Reverse(), place(None, "float32", 2, False))
        with pytest.warns(ppl.SamplingWarning, match="float32 rounding"):
            check_rounding(compiled, np.array([[1e-4], [1.0]]), np.ones((2, 1)), target.centring)
