"""Pytrees of unknowns, in `param` and in `LogDensity`."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT, assert_follows, assert_same_draws, made_up_fit, sample


class Pair(NamedTuple):
    w: np.ndarray
    b: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: np.ndarray
    b: float
    units: int = dataclasses.field(default=2, metadata={"static": True})


@dataclasses.dataclass
class Unregistered:
    w: np.ndarray


class Tempered(eqx.Module):
    weight: jax.Array
    temperature: float

    def __call__(self, x):
        return self.weight * x / self.temperature


TWO = np.zeros(2)
LIKE = {"line": Pair(TWO, 0.0)}
X = np.array([[1, 0], [0, 2], [-1, 0], [0, -2], [0, 0]], float)
Y = np.array([1.0, 3.0, -0.5, -2.0, 0.7])
# The columns of X and the intercept are orthogonal, so the posterior is independent.
PRECISIONS = 1 + np.array([2, 8, 5])
MEANS = np.append(Y @ X, Y.sum()) / PRECISIONS


@ppl.model
def line(x=X, y=Y):
    w, b = ppl.param("net", UNIT, like=LIKE)["line"]
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", x @ w + b), 1), y)


def log_line(tree):
    w, b = tree["line"]
    return -0.5 * (w @ w + b**2 + ((Y - X @ w - b) ** 2).sum())


@ppl.model
def of_tree(like, **options):
    ppl.param("net", UNIT, like=like, **options)


def assert_exact(w, b):
    for draws, mean, precision in zip([w[..., 0], w[..., 1], b], MEANS, PRECISIONS, strict=True):
        assert_follows(draws, stats.norm(mean, precision**-0.5))


@pytest.mark.parametrize(
    ("like", "names", "bare_names"),
    [
        ({"w": TWO, "b": 0.0}, ["net.b", "net.w"], ["b", "w"]),
        ([TWO, (None, 0.0)], ["net.0", "net.1.1"], ["x.0", "x.1.1"]),
        (Pair(TWO, 0.0), ["net.w", "net.b"], ["w", "b"]),
        (Layer(TWO, 0.0), ["net.w", "net.b"], ["w", "b"]),
        ({"mlp/linear": {3: jax.ShapeDtypeStruct((2,), "f")}}, ["net.mlp.linear.3"], ["mlp.linear.3"]),
        ({"act": jnp.tanh, "kind": "dense", "w": TWO}, ["net.w"], ["w"]),
        (np.zeros((2, 3)), ["net"], ["x"]),
    ],
)
def test_each_leaf_is_named_by_its_path_and_comes_back_in_its_place(like, names, bare_names):
    seen = []
    model = ppl.model(lambda: seen.append(ppl.param("net", UNIT, like=like)))()
    target = model.log_density()
    values = target.constrain(np.arange(target.dim))
    assert list(values) == names
    assert jax.tree.structure(seen[-1]) == jax.tree.structure(like)
    assert_allclose(target.unconstrain({"net": seen[-1]}), np.arange(target.dim))

    bare = ppl.LogDensity(lambda tree: seen.append(tree) or 0.0, like=like)
    assert list(bare.constrain(np.zeros(bare.dim))) == bare_names
    bare(np.arange(bare.dim))
    assert eqx.tree_equal(seen[-1], seen[-2])


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"a.b": TWO, "a": {"b": TWO}}, "two leaves of like have the path"),
        ({"a/b": TWO, "a.b": TWO}, "two leaves of like have the path"),
        ({1: TWO, "1": TWO}, "not a pytree"),
        ({"w": (3, 4)}, 'w.0" of like is 3, but an unknown is an array of floats'),
        ({"w": np.zeros(2, int)}, "an array of int64"),
        ({"key": jax.random.key(0)}, "an array of key"),
        ({"w": pd.Series([1.0])}, "is a Series"),
        ({"w": Unregistered(TWO)}, "register a class"),
        ({"layer": Tempered(TWO, 0.5)}, 'layer.temperature" of like is a Python float in a layer'),
        ({"w": None}, "like has no arrays"),
    ],
)
def test_a_tree_that_is_in_doubt_is_refused(like, message):
    with pytest.raises(ppl.ModelError, match=rf'^param\("net"\): .*{message}'):
        of_tree(like).log_density()
    with pytest.raises(ppl.ModelError, match=f"^LogDensity: .*{message}"):
        ppl.LogDensity(sum, like=like)


def test_names_and_arguments_that_clash_are_refused():
    with pytest.raises(ppl.ModelError, match="leave out shape"):
        of_tree(LIKE, shape=2).log_density()
    with pytest.raises(ppl.ModelError, match="leave out dim"):
        ppl.LogDensity(sum, 2, like=LIKE)
    with pytest.raises(ppl.ModelError, match=r'param\("net.w"\): that name is taken'):
        ppl.model(lambda: (ppl.param("net.w", UNIT), ppl.param("net", UNIT, like={"w": TWO})))().log_density()
    for like in {"draw": TWO}, {"w": TWO, "w_dim_0": 0.0}:
        with pytest.raises(ppl.ModelError, match="cannot hold a variable named"):
            ppl.LogDensity(sum, like=like)


def test_values_come_by_leaf_or_as_a_tree():
    tree = {"line": Pair([0.5, 1.0], -1.0)}
    leaves = {"net.line.w": np.array([0.5, 1.0]), "net.line.b": -1.0}
    truth = log_line({"line": Pair(*leaves.values())}) - 4 * np.log(2 * np.pi)
    assert_allclose([line().logp({"net": tree}), line().logp(leaves), line().condition({"net": tree}).logp({})], truth)
    outer = ppl.model(lambda: ppl.submodel("left", line().condition({"net": tree})))()
    assert_allclose(outer.logp({}), truth)
    with pytest.raises(ppl.ModelError, match=r"no parameter is named 'net\.line\.slope'"):
        line().logp({"net": {"line": {"slope": 1.0}}})
    with pytest.raises(ppl.ModelError, match=r"line\.w must have shape \(2,\)"):
        ppl.LogDensity(log_line, like=LIKE).unconstrain({"line": Pair(np.zeros(3), 0.0)})


def test_a_model_of_a_tree_fits_resumes_and_predicts(tmp_path):
    options = {"init": {"net": LIKE}, "keep": "net", "checkpoint": tmp_path / "run"}
    fit = sample(line(), **options)
    assert list(fit.posterior.data_vars) == ["net.line.w", "net.line.b"]
    w, b = fit.posterior["net.line.w"].values, fit.posterior["net.line.b"].values
    assert_exact(w, b)
    assert_same_draws(fit, sample(line(), **options))
    ppl.save(fit, tmp_path / "fit.nc")
    new = np.array([[3.0, 1.0], [0.5, -1.0]])
    predicted = ppl.predict(line(new, None), ppl.load(tmp_path / "fit.nc"), keep="mean").predictions["mean"]
    assert_allclose(predicted, w @ new.T + b[..., None], atol=1e-12)


@pytest.mark.slow
def test_a_log_density_of_a_tree_takes_every_call(tmp_path):
    target = ppl.LogDensity(log_line, like=LIKE)
    fit = sample(target, init=LIKE, checkpoint=tmp_path / "run")
    assert_exact(fit.posterior["line.w"].values, fit.posterior["line.b"].values)
    assert_same_draws(fit, sample(target, init={"line.w": TWO, "line.b": 0}, checkpoint=tmp_path / "run"))
    assert list(sample(target, keep="line.b", init={"line.b": 1}, draws=10).posterior.data_vars) == ["line.b"]
    assert_allclose(np.append(*ppl.optimize(target, init=LIKE).values()), MEANS, atol=1e-5)
    draws = ppl.approximate(target, "laplace", seed=1).posterior["line.b"].values
    assert abs(draws.mean() - MEANS[2]) < 4.5 * (PRECISIONS[2] * draws.size) ** -0.5
    evidence, error = ppl.log_evidence(target, fit, seed=1)
    truth = log_line({"line": Pair(MEANS[:2], MEANS[2])}) + np.log(2 * np.pi / PRECISIONS).sum() / 2
    assert abs(evidence - truth) < 4.5 * error


@pytest.mark.slow
def test_each_chain_starts_at_its_own_tree():
    def two_modes(pair):
        return -50 * (abs(pair.b) - 3) ** 2 - pair.w @ pair.w

    target = ppl.LogDensity(two_modes, like=Pair(TWO, 0.0))
    fit = sample(target, init=[Pair(TWO, 3.0), Pair(TWO, -3.0)], chains=2, draws=50)
    assert (np.sign(fit.posterior["b"].values) == [[1], [-1]]).all()
    assert_allclose(ppl.optimize(target, init=Pair(TWO, -2.0))["b"], -3, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("is_argument", [False, True])
def test_an_equinox_network_predicts_as_it_does_outside(is_argument):
    """It has as many units as there are rows, which must not make its weights the rows' own."""
    mlp = eqx.nn.MLP(2, "scalar", len(X), 1, jnp.tanh, key=jax.random.key(0))
    arrays, rest = eqx.partition(mlp, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    @ppl.model
    def network(x, y=None, like=None):
        net = ppl.param("net", UNIT, like=like or mlp)
        net = eqx.combine(structure.unflatten(list(net.values())), rest) if like else net
        ppl.observe("y", dist.Normal(ppl.deterministic("mean", jax.vmap(net)(x)), 1), y)

    like = dict(enumerate(map(np.asarray, leaves))) if is_argument else None
    names = network(X, Y, like).log_density().constrain(np.zeros(21))
    assert is_argument or "net.layers.0.weight" in names
    fit = made_up_fit(network(X, Y, like), **dict(zip(names, leaves, strict=True)))
    predicted = ppl.predict(network(X[:3] + 1, None, like), fit, keep="mean").predictions["mean"]
    assert_allclose(predicted[0, 0], jax.vmap(mlp)(X[:3] + 1))


def test_a_site_that_is_kept_by_its_prefix_is_still_tested():
    @ppl.model
    def centred(x, y=None):
        b = ppl.param("b", UNIT)
        ppl.deterministic("parts.centred", b * (x - x.mean()))
        ppl.observe("y", dist.Normal(b * x, 1), y)

    fit = made_up_fit(centred(np.arange(5.0), Y))
    with pytest.raises(ppl.ModelError, match=r'deterministic\("parts.centred"\) comes out otherwise'):
        ppl.predict(centred(np.array([7.0, 9.0])), fit, keep="parts")
