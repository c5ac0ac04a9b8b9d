import math
import runpy
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._utils import memory
from tests.helpers import Y, assert_follows, conjugate, sample, warnings_of

UNIT = dist.Normal(0, 1)
CODES = np.array([3, 1])


def conjugate_logp(mu, rate):
    priors = stats.norm(0, 2).logpdf(mu) + stats.gamma(3, scale=0.5).logpdf(rate)
    return priors + stats.norm(mu).logpdf(Y).sum() + stats.poisson(rate).logpmf([3, 1, 4]).sum()


def test_logp_has_no_jacobian_and_log_density_has():
    values, density = {"mu": 0.3, "rate": 1.7}, conjugate().log_density()
    assert_allclose(conjugate().logp(values), conjugate_logp(0.3, 1.7))
    assert density.dim == 2
    assert_allclose(density.unconstrain(values), [0.3, np.log(1.7)])
    assert_allclose(jax.jit(density)(density.unconstrain(values)), conjugate_logp(0.3, 1.7) + np.log(1.7))
    assert density.constrain([0.3, 0.0]) == {"mu": 0.3, "rate": 1.0}
    assert conjugate().logp({"mu": 0, "rate": -1}) == -np.inf


def test_condition_fixes_a_parameter_and_leaves_the_model_alone():
    model = conjugate()
    fixed = model.condition({"rate": 1.7})
    assert (fixed.log_density().dim, model.log_density().dim) == (1, 2)
    assert_allclose(fixed.logp({"mu": 0.3}), conjugate_logp(0.3, 1.7))
    with pytest.raises(ppl.ModelError, match="no parameter is named 'rat'"):
        model.condition({"rat": 1})
    with pytest.raises(ppl.ModelError, match=r'param\("rate"\): the value is -1'):
        model.condition({"rate": -1})


def test_submodels_nest_and_return():
    @ppl.model
    def inner(loc):
        return ppl.param("x", dist.Normal(loc, 1))

    @ppl.model
    def outer():
        first = ppl.submodel("a", inner(0))
        ppl.submodel("b", ppl.model(lambda: ppl.submodel("c", inner(first)))())
        ppl.factor("f", [first, ppl.submodel("d", inner(0).condition({"x": 2.0}))])

    assert_allclose(outer().logp({"a.x": 1.0, "b.c.x": 3.0}), stats.norm.logpdf([1, 2, 2]).sum() + 3)


@pytest.mark.slow
def test_bounds_that_are_parameters_and_a_simplex_keep_their_priors():
    @ppl.model
    def model():
        top = ppl.param("top", dist.Gamma(4, 1))
        ppl.deterministic("share", ppl.param("x", dist.Uniform(0, top)) / top)
        ppl.param("p", dist.Dirichlet([1, 2, 3]))
        ppl.param("sorted", dist.Ordered(dist.Uniform(0, 1), 3))
        ppl.param("corr", dist.LKJ(3, 2))

    draws = sample(model(), draws=2000).posterior
    assert_follows(draws["top"], stats.gamma(4))
    assert_follows(draws["share"], stats.uniform())
    assert_follows(draws["p"][..., 1], stats.beta(2, 4))
    assert_follows(draws["sorted"][..., 0], stats.beta(1, 3))
    assert_follows(draws["corr"][..., 2, 1], stats.beta(2.5, 2.5, -1, 2))


@pytest.mark.slow
def test_a_users_own_distribution():
    class Ramp(dist.Distribution):
        support = dist.supports.interval(0, 1)

        def logpdf(self, x):
            return jnp.log(2 * x)

        def sample(self, key, shape=()):
            return jnp.sqrt(jax.random.uniform(key, shape))

    @ppl.model
    def model():
        ppl.param("x", Ramp(), shape=2)
        ppl.param("m", dist.Mixture([0.5, 0.5], [Ramp(), dist.Beta(1, 2)]))

    for draws in (sample(model()).posterior, ppl.prior_predictive(model(), seed=1).prior):
        assert_follows(draws["x"][..., 1], stats.beta(2, 1))
        assert_follows(draws["m"], stats.uniform())


def test_tracing_from_several_threads():
    def trace(size):
        model = ppl.model(lambda: [ppl.param(f"x{size}.{i}", UNIT) for i in range(size)])()
        return list(model._layout().sites)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(trace, range(20, 28))) == [[f"x{size}.{i}" for i in range(size)] for size in range(20, 28)]


def test_views_list_the_sites_and_keep_text_as_text():
    assert "rate    ()   Gamma(concentration=3, rate=2)" in repr(conjugate())
    page = ppl.model(lambda: ppl.param("<b>", UNIT, shape=3, dims="<i>"))()._repr_html_()
    assert "&lt;b&gt;" in page
    assert "(&lt;i&gt;: 3)" in page


def x():
    return ppl.param("x", UNIT)


def vector():
    return ppl.param("a", UNIT, shape=3)


MISTAKES = {
    r'param\("x"\): that name is taken': lambda: (x(), x()),
    "non-empty string": lambda: ppl.param("a/b", UNIT),
    'other than "chain"': lambda: ppl.param("draw", UNIT),
    r'param\("k"\).* is discrete.*Truncated': lambda: ppl.param("k", dist.Poisson(3)),
    r"call it with its parameters": lambda: ppl.param("k", dist.Normal),
    r"not <scipy": lambda: ppl.param("k", stats.norm()),
    r"np.exp\(x\(\)\).*use jax.numpy": lambda: np.exp(x()),
    r"jnp.where.*Reverse\(compiled=False\)": lambda: 1 if x() > 0 else 2,
    "even one of data alone": lambda: 1 if jnp.sum(Y) > 0 else 2,
    r"`math`": lambda: math.exp(x()),
    r'observe\("y"\): the value is None': lambda: ppl.observe("y", dist.Normal(x(), 1), None),
    r'observe\("y"\): the value at row 1 is -2.* at least 0': lambda: ppl.observe(
        "y", dist.Exponential(x() ** 2), [1, -2]
    ),
    r"at row 0 is 1.5.*whole number": lambda: ppl.observe("y", dist.Poisson(log_rate=x()), [1.5]),
    r"at row 1 is inf": lambda: ppl.observe("y", dist.Normal(x(), 1), [1, np.inf]),
    r"at row 0 is -1": lambda: ppl.observe("y", dist.HalfNormal(x() ** 2), jnp.log(np.exp([-1.0, 1]))),
    r'\(6, 1\).*df\["y"\] rather than': lambda: ppl.observe("y", dist.Normal(x() * Y, 1), Y[:, None]),
    r"\(n, 1\) column": lambda: ppl.observe("y", dist.Normal(x() * Y[:, None], 1), Y),
    "event axes included": lambda: ppl.param("p", dist.Dirichlet([1, 1, 1]), shape=5),
    "centered=False needs": lambda: ppl.param("g", dist.Gamma(1, 1), centered=False),
    "inside a JAX transformation": lambda: jax.vmap(lambda m: ppl.param("z", dist.Normal(m, 1)))(vector()),
    r"ppl.submodel": lambda: (x(), conjugate()),
    "no free parameters": lambda: ppl.observe("y", UNIT, Y),
    "dimension .g. is unknown": lambda: ppl.param("a", UNIT, dims="g"),
    "name of a dimension": lambda: (ppl.dim("g", 2), ppl.param("g", UNIT, dims="g")),
    r'param\("a"\).* indexed by 3 at row 2.*count from 1': lambda: vector()[np.array([1, 2, 3])],
    r"has 3 entries but is indexed by 7": lambda: (2 * vector())[7],
    r"indexed by 4 at row 1": lambda: vector()[jnp.asarray([1, 5]) - 1],
    r"has 2 entries but is indexed by 2": lambda: ppl.param("b", UNIT, shape=(3, 2))[
        np.array([2, 0]), np.array([0, 2])
    ],
    r"indexed by 5 within a loop": lambda: (
        lambda a: ppl.factor("f", jax.lax.scan(lambda c, i: (c + a[i], None), 0.0, np.array([0, 5]))[0])
    )(vector()),
    r"has 3 entries but is indexed by 3 at row 0": lambda: jax.vmap(lambda j, a: a[j], (0, None))(CODES, vector()),
    r"has 3 entries but is indexed by 3 at row 1": lambda: jax.checkpoint(lambda a: a[CODES[::-1]])(vector()),
    r"is indexed by 4 at row 0": lambda: ppl.factor("f", jnp.where(CODES > 1, vector()[CODES + 1], 0)),
    r'factor\("f"\), in .*indexed by a list': lambda: ppl.factor("f", vector()[[0, 1]]),
    r'after param\("a"\), in .*indexed by floats': lambda: vector()[np.array([0.0, 1.0])],
    r'observe\("y"\).*shapes do not match.*\(3,\).*\(6,\)': lambda: ppl.observe("y", dist.Normal(vector() * Y, 1), Y),
    r"shapes do not match.*contracting": lambda: np.ones((6, 2)) @ vector(),
    r"""param\("b"\).*'mu'.*are Normal\(loc, scale\)$""": lambda: ppl.param("b", dist.Normal(mu=0, sigma=1)),
    r'param\("big"\).*GiB': lambda: ppl.param("big", UNIT, shape=10**10 * 100),
    r'param\("R"\).*GiB': lambda: ppl.param("R", dist.LKJ(10**6, 1)),
    r'index\("g"\).*GiB': lambda: (ppl.dim("g", 10**30), ppl.index("g", [0])),
    r"-1 at row 1.*missing label": lambda: vector()[np.array([0, -1, 1], np.int8)],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_site_and_the_remedy(message):
    with pytest.raises(ppl.ModelError, match=message) as caught:
        ppl.sample(ppl.model(MISTAKES[message])())
    assert "For simplicity" not in "".join(traceback.format_exception(caught.value))


VALID = {
    "an empty last group": lambda a: jnp.repeat(a, np.array([2, 1, 0])),
    "take with a fill": lambda a: jnp.take(a, CODES, mode="fill", fill_value=0),
    "a clipped lookup": lambda a: a.at[CODES].get(mode="clip"),
    "an update of nothing": lambda a: a.at[CODES].add(np.where(CODES < 3, 1.0, 0)),
    "the last grid point": lambda a: jax.scipy.ndimage.map_coordinates(a, [np.array([0.5, 2.0])], order=1),
    "a masked lookup": lambda a: jnp.where(CODES < 3, 2 * a[CODES], 0),
    "a lookup times a mask": lambda a: a[CODES - 2] * (CODES > 1),
    "a key from outside": lambda a, key=jax.random.key(0): a * jax.random.normal(key, (3,)),  # noqa: B008
    "int32 group sizes": lambda a: a / (jax.ops.segment_sum(jnp.ones(200, jnp.int32), np.arange(200) % 3, 3) + 1),
}


def test_valid_jax_is_sampled():
    @ppl.model
    def model():
        a = vector()
        for name, function in VALID.items():
            ppl.deterministic(name, function(a))

    fit, said = warnings_of(model(), chains=1)
    assert "differs" not in said
    for name, function in VALID.items():
        assert_allclose(fit.posterior[name][0, -1], function(jnp.asarray(fit.posterior["a"][0, -1].values)))


def test_a_library_frame_is_not_taken_for_the_users_line(tmp_path):
    helper = tmp_path / "dist-packages" / "helper.py"
    helper.parent.mkdir()
    helper.write_text("import numpy\ndef exp(x):\n    return numpy.exp(x)\n")
    exp = runpy.run_path(str(helper))["exp"]
    with pytest.raises(ppl.ModelError, match=r"in `.*lambda: exp\(x\(\)\)"):
        ppl.model(lambda: exp(x()))().logp({"x": 0})


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/memory.max": 5000, "a/memory.current": 4000, "a/memory.stat": "inactive_file 500\n"}),
        ("4:memory:/elsewhere", {"memory/memory.limit_in_bytes": 2000, "memory/memory.usage_in_bytes": 500}),
    ],
)
def test_free_memory_honours_a_cgroup(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": membership, "a/b/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    assert memory.free_memory() == 1500


def test_ordinary_indexing_is_left_alone():
    @ppl.model
    def model():
        a = vector()
        ppl.factor(
            "f",
            [
                a[-1],
                a[np.array([-2, 2])].sum(),
                jnp.roll(a, 1)[0],
                jnp.interp(Y, np.arange(3.0), a).sum(),
                jnp.sort(a)[1],
            ],
        )

    assert model().log_density().dim == 3


def test_calls_in_the_wrong_place():
    with pytest.raises(ppl.ModelError, match="outside a model"):
        x()
    with pytest.raises(ppl.ModelError, match=r"call it with its data first: conjugate\("):
        ppl.sample(conjugate)
    with pytest.raises(ppl.ModelError, match=r"ppl.param\('mu'"):
        ppl.sample("mu", UNIT)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda: ppl.observe("y", dist.Normal(x() * np.array([1, np.nan]), 1), [0, 0]),
            r'density of observe\("y"\) at row 1 is nan',
        ),
        (lambda: ppl.factor("root", jnp.sqrt(0 * vector()[1])), r'gradient in a\[1\] is not finite.*factor\("root"\)'),
    ],
)
def test_a_failed_start_names_the_site_and_element(body, message):
    with pytest.raises(ppl.SamplingError, match=message):
        sample(ppl.model(body)())


def test_a_body_that_branches_gets_no_stale_trace_of_a_jitted_helper():
    shift = [0.0]
    shifted = jax.jit(lambda x: x + shift[0])

    @ppl.model
    def model():
        x = ppl.param("x", dist.Flat())
        ppl.factor("value", shifted(x) if x > 0 else x)

    density = model().log_density()
    for shift[0] in 1.0, 2.0:
        assert model().logp({"x": 1.0}) == density(np.ones(1)) == 1 + shift[0]


def test_numpy_flags_choose_as_python_flags_do():
    @ppl.model
    def groups(centered):
        ppl.param("a", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), shape=3, centered=centered)

    assert groups("auto")._layout().tunable == ["a"]
    assert groups(np.True_)._layout().tunable == []
    assert ppl.NUTS(refine=np.True_).refine is True
