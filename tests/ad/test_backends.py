import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import ppl
from ppl import ad
from ppl import distributions as dist
from ppl._graph.graph import trace
from tests.helpers import assert_conjugate, assert_follows, assert_mean, conjugate, sample, schools

EAGER = ad.Reverse(compiled=False)
BACKENDS = [ad.Reverse(), EAGER, ad.Forward(), ad.Forward(2)]
every_backend = pytest.mark.parametrize("backend", BACKENDS, ids=repr)


@pytest.mark.parametrize(
    ("dim", "chunk", "passes", "width"), [(7, 3, 3, 3), (6, 3, 2, 3), (2, 5, 1, 2), (90, None, 3, 40)]
)
def test_forward_mode_works_in_chunks(dim, chunk, passes, width):
    evaluate, x = ad.Forward(chunk).value_and_grad(lambda x: jnp.sin(x).sum()), np.arange(dim, dtype=float)
    assert_allclose(evaluate(x)[1], np.cos(x))
    graph = trace(evaluate, x)
    (loop,) = (equation for equation in graph.equations if equation.name == "scan")
    assert graph.types[loop.outputs[-1]].shape == (passes, width)


def test_selection_and_its_scope():
    assert ad.get_backend() == "auto"
    ad.set_backend("forward")
    elsewhere = []
    with ad.using(EAGER):
        thread = threading.Thread(target=lambda: elsewhere.append(ad.get_backend()))
        thread.start()
        thread.join()
        assert ad.get_backend() is EAGER
    assert elsewhere == [ad.get_backend()] == [ad.Forward()]
    for bad in (
        lambda: ad.set_backend("zygote"),
        lambda: ad.set_chunk_size(0),
        lambda: ad.Forward(0),
        lambda: ad.set_backend(ad.Forward),
    ):
        with pytest.raises(ppl.ModelError):
            bad()


def test_a_users_backend_needs_no_registration_and_a_samplers_choice_wins():
    class Differences:
        def value_and_grad(self, f):
            return lambda x: (f(x), jax.vmap(lambda e: (f(x + e) - f(x - e)) / 2e-6)(1e-6 * jnp.eye(len(x))))

    class Unusable:
        def value_and_grad(self, f):
            raise ZeroDivisionError

    with ad.using(Unusable()):
        assert_conjugate(sample(conjugate(), ppl.NUTS(ad=Differences())))
        with pytest.raises(ZeroDivisionError):
            sample(conjugate())


def test_auto_takes_forward_mode_for_a_while_loop():
    def root(a):
        return jax.lax.while_loop(lambda r: abs(r * r - a) > 1e-13 * a, lambda r: (r + a / r) / 2, a + 1)

    assert_allclose(ad.gradient(root, 4.0), (2, 0.25))
    with pytest.raises(ppl.ModelError, match='ad="forward"'):
        ad.gradient(root, 4.0, "reverse")
    fit = sample(ppl.LogDensity(lambda x: -0.5 * root(x[0] ** 2 + 1) ** 2, 1))
    assert_follows(fit.posterior["x"][..., 0], stats.norm())


@pytest.mark.long
def test_the_eager_tape_follows_python_branches_from_start_to_result():
    @ppl.model
    def lopsided():
        x = ppl.param("x", dist.Flat())
        scale = 2.0 if x > 0 else 0.5
        ppl.deterministic("scale", scale)
        ppl.observe("zero", dist.Normal(x / scale, 1), 0.0)

    fit = sample(lopsided(), ppl.NUTS(ad=EAGER), chains=2, warmup=40, draws=150)
    x = fit.posterior["x"].values
    assert_array_equal(fit.posterior["scale"], np.where(x > 0, 2, 0.5))
    assert_allclose(fit.sample_stats["lp"], stats.norm.logpdf(x / np.where(x > 0, 2, 0.5)))
    assert_mean(x > 0, 0.8)
    assert_allclose(ppl.log_likelihood(lopsided(), fit).log_likelihood["zero"], fit.sample_stats["lp"])
    assert [ad.gradient(lopsided().log_density(), [x], EAGER)[1][0] for x in (1.0, -1.0)] == [-0.25, 4]


def test_eager_models_keep_their_sites_and_their_indices_in_range():
    @ppl.model
    def fickle():
        if ppl.param("x", dist.Normal(0, 1)) > 0:
            ppl.factor("extra", 0.0)

    with pytest.raises(ppl.ModelError, match=r'factor\("extra"\) comes and goes'):
        sample(fickle(), ppl.NUTS(ad=EAGER))
    beyond = ppl.model(lambda: ppl.factor("f", ppl.param("a", dist.Normal(0, 1), shape=2)[np.array([1, 2])]))
    with pytest.raises(ppl.ModelError, match="count from 1"):
        sample(beyond(), ppl.NUTS(ad=EAGER))


@every_backend
def test_numpy_code_with_its_own_gradient(backend):
    cubic = ad.external(lambda x: (np.sum(x**3), 3 * x**2))
    value, gradient = ad.gradient(lambda x: 2 * cubic(x), np.array([1.0, 2.0, 3.0]), backend)
    assert (value, gradient.tolist()) == (72, [6, 24, 54])


@pytest.mark.slow
def test_sampling_through_numpy_code():
    fit = sample(ppl.LogDensity(ad.external(lambda x: (-0.5 * x @ x, -x)), 1), warmup=100, draws=400)
    assert_follows(fit.posterior["x"][..., 0], stats.norm())


@every_backend
def test_gradients_of_pytrees_are_projected_and_leave_their_arguments_alone(backend):
    x = {"a": np.array([1, 2], np.float32), "n": np.array([3]), "flag": True, "z": 1 + 2j, "b": 0.5}

    def f(p):
        p["n"] += 1
        return (p["a"] ** 2).sum() * p["n"][0] + abs(p["z"]) ** 2 + p.pop("b")

    value, gradient = ad.gradient(f, x, backend)
    assert_allclose(value, 25.5)
    assert (gradient["n"], gradient["flag"], gradient["a"].dtype) == (None, None, np.float32)
    assert_allclose([*gradient["a"], gradient["z"], gradient["b"]], [8, 16, 2 - 4j, 1])
    with pytest.raises(ZeroDivisionError):
        ad.gradient(lambda p: f(p) + 1 / 0, x, backend)
    assert (x["n"], x["b"]) == (3, 0.5)


def test_project():
    assert_array_equal(ad.project(np.zeros((3, 1)), np.ones((2, 3, 4))), np.full((3, 1), 8))
    assert ad.project((1.0, 2, True), (np.array([1 + 5j, 2]), 1.0, 1.0)) == (3, None, None)
    assert jax.vmap(ad.project)(np.zeros(2, np.float32), np.ones((2, 3))).dtype == np.float32
    for primal, cotangent in (
        (np.zeros(3), np.zeros(4)),
        (np.zeros(3), 1.0),
        (np.zeros((3, 1)), np.zeros((1, 3))),
        ([1.0], [1.0, 2.0]),
    ):
        with pytest.raises(ppl.ModelError, match="project"):
            ad.project(primal, cotangent)


def dihedral(points, xp=jnp):
    first, axis, last = xp.diff(points, axis=1).T
    near, far = xp.cross(first, axis), xp.cross(axis, last)
    return xp.arctan2(xp.cross(near, far) @ axis / xp.linalg.norm(axis), near @ far)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-8)])
@pytest.mark.parametrize("backend", ["forward", "reverse"])
def test_a_dihedral_angle_compiles_with_no_host_transfer(backend, dtype, tolerance):
    points = np.random.default_rng(0).normal(size=(3, 4))
    steps = 1e-6 * np.eye(12).reshape(12, 3, 4)
    truth = [(dihedral(points + step, np) - dihedral(points - step, np)) / 2e-6 for step in steps]
    on_device = jax.device_put(points.astype(dtype))
    with jax.transfer_guard("disallow"):
        value, gradient = jax.jit(lambda p: ad.gradient(dihedral, p, backend))(on_device)
    assert (gradient.dtype, gradient.shape) == (dtype, (3, 4))
    assert_allclose(value, dihedral(points, np), atol=tolerance)
    assert_allclose(gradient.ravel(), truth, atol=tolerance)


@pytest.mark.sweep
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("backend", BACKENDS[:3], ids=repr)
def test_derivative_rules(backend):
    def slopes(make, x, *parameters):
        return ad.gradient(lambda p: make(*p).logpdf(x), parameters, backend)[1]

    assert_allclose(slopes(lambda p: dist.Binomial(10, p), 3, 0.4), 3 / 0.4 - 7 / 0.6)
    assert slopes(dist.Binomial, 0, 10, 0.0) == (None, -10)
    assert_allclose([slopes(dist.Poisson, 3, 2.0), slopes(dist.Poisson, 0, 0.0)], [[0.5], [-1]])
    by_r, by_p = special.digamma(6.5) - special.digamma(2.5) + np.log(0.3), 2.5 / 0.3 - 4 / 0.7
    assert_allclose(slopes(dist.NegativeBinomial, 4, 2.5, 0.3), [by_r, by_p])
    assert_allclose(slopes(lambda r: dist.NegativeBinomial(r, 0.3), 4, 2.5), by_r)
    assert_allclose(slopes(lambda p: dist.NegativeBinomial(2.5, p), 0, 1.0), 2.5)


@every_backend
def test_constants_of_any_kind(backend):
    for one in (1, 1.0, True, math.pi / math.pi, np.float32(1), np.int64(1), np.array(1.0)):
        result = ad.gradient(lambda loc, one=one: dist.Normal(loc=loc, scale=one).logpdf(0), 2.0, backend)
        assert_allclose(result, (-2.9189385332046727, -2), rtol=1e-15)
    y, means = np.array([[0.3], [2.0]]), np.array([0.0, 1.0, 3.0])
    shares = special.softmax(stats.norm(means).logpdf(y), axis=1)
    _, gradient = ad.gradient(
        lambda m: ppl.special.logsumexp(dist.Normal(m, 1).logpdf(y) - math.log(3), 1).sum(), means, backend
    )
    assert_allclose(gradient, (shares * (y - means)).sum(0))


def test_verify_gradient_names_the_entries():
    assert ad.verify_gradient({"a": np.ones(2), "n": None})
    with pytest.warns(ppl.SamplingWarning, match=r"\['a'\]\[1\] is nan.*\['b'\] is inf"):
        assert not ad.verify_gradient({"a": np.array([0, np.nan]), "b": np.inf})


def test_safe_mode_names_the_site_element_and_values():
    @ppl.model
    def hole():
        a = ppl.param("a", dist.Normal(0, 1), shape=2)
        ppl.factor("f", jnp.where(a[1] < 1.5, 0 * jnp.sqrt(1.5 - a[1]), 0))

    ad.set_safe(True)
    with pytest.raises(ppl.SamplingError, match=r"gradient in a\[1\] is not finite.* a = \["):
        sample(hole(), init={"a": 0})


def test_check_gradient_reports_by_site():
    @ppl.model
    def wrong():
        ppl.param("fine", dist.Normal(0, 1), shape=50)
        ppl.factor("f", ad.external(lambda x: (x**2, x))(ppl.param("x", dist.Normal(0, 1))))

    assert ad.check_gradient(schools())
    with pytest.warns(ppl.SamplingWarning, match="fine: ok.*\nx: WRONG"):
        assert not ad.check_gradient(wrong())


@pytest.mark.parametrize("size", [1e7, 1e9, 1e10])
def test_the_rounding_of_a_large_density_neither_hides_a_wrong_gradient_nor_faults_a_right_one(size):
    def density(sign):
        return ppl.LogDensity(ad.external(lambda x: (np.sin(30 * x).sum() / 30 - size, sign * np.cos(30 * x))), 2)

    assert ad.check_gradient(density(1))
    with pytest.warns(ppl.SamplingWarning, match="WRONG"):
        assert not ad.check_gradient(density(-1))


def test_the_value_of_a_function_of_integers_alone_is_not_rounded():
    value, slope = ad.gradient(lambda n: n, 2**25 + 1)
    assert float(value) == 2**25 + 1
    assert slope is None
