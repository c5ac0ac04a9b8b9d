"""Likelihoods of many rows: merged, reduced or in blocks, they are the model as written."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl._rewrites.target import Form, model_target
from ppl._speedups import blocks
from ppl._speedups.cells import find_cells
from tests.helpers import (
    assert_as_written,
    assert_follows,
    assert_same_draws,
    compilations,
    run_python,
    sample,
    warnings_of,
)

pytestmark = pytest.mark.usefixtures("small_cache")

N = 2500

rng = np.random.default_rng(0)

G, H, FLAG = rng.integers(7, size=N), rng.integers(3, size=N), rng.integers(2, size=N)

X, EXPOSURE = rng.normal(size=(N, 3)), rng.gamma(2, size=N)

WIDE = rng.normal(size=(N, 20))

REAL, POSITIVE, COUNT, CLASS = rng.normal(size=N), rng.gamma(2, size=N), rng.poisson(2, N), rng.integers(4, size=N)

GAPS = np.where(rng.random(N) < 0.2, np.nan, 0)

CUTS = np.array([-1.0, 0.2, 1.0])


class Own(dist.Distribution):
    support = dist.supports.real

    def __init__(self, centre):
        self.centre, self.batch_shape = centre, centre.shape

    def logpdf(self, x):
        return -jax.nn.softplus(x - self.centre) - jax.nn.softplus(self.centre - x)


class Doubled(dist.Normal):
    def logpdf(self, x):
        return 2 * super().logpdf(x)


def cell(a, b):
    return a[G] + b[0] * FLAG


QR, SUMS, EQUAL, BLOCKS = "QR", "sufficient statistics", "equal rows", "blocks"


def unpacked(a, b):
    slope, level = (a[:, None] + b[:2]).T
    return jnp.exp(slope)[G] * (b[H] - level[G])


CASES = {
    "normal by cell": (lambda a, b, s: (dist.Normal(jnp.tanh(cell(a, b)), s), REAL), QR, 14),
    "regression": (lambda a, b, s: (dist.Normal(a[0] + X @ b, s), REAL), QR, 1),
    "groups and slopes": (lambda a, b, s: (dist.Normal(a[G] + b[H] * X[:, 0] - X @ b / s + 2, s), REAL), QR, 21),
    "slopes by group": (lambda a, b, s: (dist.Normal((jnp.outer(a, b)[G] * X).sum(1) + EXPOSURE, s), REAL), QR, 7),
    "products": (lambda a, b, s: (dist.Normal((b[0] + X @ b) * a[G] * (X[:, 1] - s), s), REAL), QR, 7),
    "known errors": (lambda a, b, s: (dist.Normal(a[G] + X @ b, s / EXPOSURE), REAL + GAPS), QR, 7),
    "scale by group": (lambda a, b, s: (dist.Normal(X @ b, jnp.exp(a)[G]), REAL), QR, 7),
    "columns": (lambda a, b, s: (dist.Normal(a[G, None] + b, s), X + GAPS[:, None]), QR, 7),
    "log-normal": (lambda a, b, s: (dist.LogNormal(a[G] + X @ b, s), POSITIVE + GAPS), QR, 7),
    "Bernoulli": (lambda a, b, s: (dist.Bernoulli(logit=cell(a, b)), COUNT > 1), SUMS, 14),
    "Binomial": (lambda a, b, s: (dist.Binomial(COUNT + CLASS, jax.nn.sigmoid(cell(a, b))), COUNT + GAPS), SUMS, 14),
    "offset": (lambda a, b, s: (dist.Poisson(log_rate=a[G] + np.log(EXPOSURE) + b[0] * FLAG), COUNT), SUMS, 14),
    "exposure": (lambda a, b, s: (dist.Poisson(EXPOSURE * jnp.exp(cell(a, b) + X[:, 0])), COUNT + GAPS), SUMS, 14),
    "Exponential": (lambda a, b, s: (dist.Exponential(jnp.exp(a[G]) / EXPOSURE), POSITIVE), SUMS, 7),
    "Gamma": (lambda a, b, s: (dist.Gamma(s, s / jnp.exp(cell(a, b) + X[:, 0])), POSITIVE + GAPS), SUMS, 14),
    "Categorical": (lambda a, b, s: (dist.Categorical(logit=a[G, None] * np.arange(4.0)), CLASS), SUMS, 7),
    "one Categorical": (lambda a, b, s: (dist.Categorical(jax.nn.softmax(a[:4])), CLASS + GAPS), SUMS, 1),
    "logistic": (lambda a, b, s: (dist.OrderedLogistic(cell(a, b), s * CUTS), CLASS), SUMS, 14),
    "probit": (lambda a, b, s: (dist.OrderedProbit(cell(a, b), s * CUTS), CLASS), SUMS, 14),
    "gamma functions": (lambda a, b, s: (dist.NegativeBinomial(mean=jnp.exp(X @ b), dispersion=s), COUNT), SUMS, N),
    "own family": (lambda a, b, s: (Own(cell(a, b)), CLASS), EQUAL, 56),
    "subclass": (lambda a, b, s: (Doubled(cell(a, b), s), CLASS + GAPS), EQUAL, 70),
    "rows last": (lambda a, b, s: (dist.StudentT(3, b[:, None] + a[G], s), np.stack([FLAG] * 3)), EQUAL, 14),
    "bounds by row": (lambda a, b, s: (dist.Truncated(dist.Normal(a[G], s), low=-H), CLASS), EQUAL, 84),
    "short series": (
        lambda a, b, s: (dist.HMM([0.5, 0.5], np.eye(2) / 2 + 0.25, dist.Bernoulli(logit=b[:2])), X > 0),
        EQUAL,
        8,
    ),
    "a sum over rows": (lambda a, b, s: (dist.Normal(a[G] - a[G].mean(), s), REAL), QR, 7),
    "distinct": (lambda a, b, s: (dist.Bernoulli(logit=a[G] + WIDE @ jnp.tile(b, 7)[:20]), FLAG + GAPS), BLOCKS, N),
    "crossed": (
        lambda a, b, s: (dist.Normal(a[G] + b[G % 3] + jnp.tanh(WIDE * s).sum(1), s * EXPOSURE), REAL),
        BLOCKS,
        N,
    ),
    "nested": (lambda a, b, s: (dist.Bernoulli(logit=a[G] + s + b[G // 3] + b[H] + a[FLAG]), CLASS > 0), SUMS, 42),
    "one of several results": (lambda a, b, s: (dist.Bernoulli(logit=unpacked(a, b)), FLAG), SUMS, 21),
    "distinct bounds": (lambda a, b, s: (dist.Truncated(dist.Normal(a[G], s), low=-EXPOSURE), CLASS), None, N),
    "a neighbour": (lambda a, b, s: (dist.Normal(jnp.roll(a[G], 1), s), REAL), None, N),
    "reversed": (lambda a, b, s: (dist.Bernoulli(logit=a[G] + a[G][::-1]), FLAG), None, N),
    "a running sum": (lambda a, b, s: (dist.Bernoulli(logit=jnp.cumsum(a[G]) / N), FLAG), None, N),
    "one row set": (lambda a, b, s: (dist.Bernoulli(logit=a[G].at[3].set(s)), FLAG), None, N),
    "one row added to": (lambda a, b, s: (dist.Bernoulli(logit=a[G].at[3].add(s)), FLAG), None, N),
    "totals by row": (lambda a, b, s: (dist.Bernoulli(logit=jax.ops.segment_sum(a[G], H, N) / N), FLAG), None, N),
    "a baseline row": (lambda a, b, s: (dist.Normal(jnp.tanh(a[G])[100 + H], s), REAL), None, N),
    "a baseline rate": (lambda a, b, s: (dist.Poisson(EXPOSURE * jnp.exp(jnp.tanh(a[G]))[100 + H]), COUNT), None, N),
    "a column of rows": (lambda a, b, s: (dist.Normal(jnp.tanh(a[G, None] * b)[:, 1] + X @ b, s), REAL), QR, 7),
    "scale by column": (lambda a, b, s: (dist.Normal(jnp.tanh(WIDE * s), jnp.exp(b)[G[:20] % 3]), WIDE), BLOCKS, N),
    "known by column": (lambda a, b, s: (dist.Normal(jnp.tanh(WIDE * s), EXPOSURE[:20]), WIDE), BLOCKS, N),
    "a parameter for each": (
        lambda a, b, s: (dist.Bernoulli(logit=ppl.param("e", dist.Normal(0, 1), shape=N)), FLAG),
        None,
        N,
    ),
}


@ppl.model
def rows(likelihood):
    a, b = ppl.param("a", dist.Normal(0, 1), shape=7), ppl.param("b", dist.Normal(0, 1), shape=3)
    ppl.observe("y", *likelihood(a, b, ppl.param("s", dist.LogNormal(0, 1))))


def test_a_wide_matrix_that_fits_the_cache_runs_as_written(monkeypatch):
    monkeypatch.undo()
    assert assert_as_written(rows(CASES["distinct"][0])) == {}


@pytest.mark.parametrize("case", CASES)
def test_each_way_is_taken_where_it_applies_and_is_exact(case):
    likelihood, method, cells = CASES[case]
    assert assert_as_written(rows(likelihood)) == (
        {"y": {"method": method, "rows": N, "cells": cells}} if method else {}
    )


def generated(rng, a, b, s, depth):
    if not depth:
        leaves = [a[G], b[H], X @ b, X[:, 0], FLAG, s, 1.5, jnp.roll(a[G], 1), b[1] * EXPOSURE, a[G].sum() / N]
        return leaves[rng.choice(10, p=np.array([8, 4, 3, 3, 4, 4, 2, 1, 3, 1]) / 33)]
    u, v = (generated(rng, a, b, s, depth - 1) for _ in range(2))
    return [u + v, u - v, u * v, u / (2 + jnp.tanh(v)), jnp.exp(u / 9) + v, jnp.where(FLAG, u, v), -u][rng.integers(7)]


@pytest.mark.parametrize("seed", range(16))
def test_generated_models_are_rewritten_exactly(seed):
    def likelihood(a, b, s):
        rng = np.random.default_rng(seed)
        eta, missing_mask = generated(rng, a, b, s, 2) + a[0], GAPS if rng.random() < 0.3 else 0
        scale = jnp.exp(generated(rng, a, b, s, 0) / 4)
        family, y = [
            (dist.Normal(eta, scale), REAL),
            (dist.Normal(eta, s), REAL),
            (dist.Poisson(log_rate=eta / 3), COUNT),
            (dist.Gamma(s, jnp.exp(eta / 3) * scale), POSITIVE),
        ][seed % 4]
        return family, y + missing_mask

    assert_as_written(rows(likelihood))


def test_least_squares_keep_their_digits_far_from_zero_and_with_collinear_columns():
    time = 1.7e9 + 1e3 * X[:, 0]
    design = np.column_stack([time, time + 1e-3 * X[:, 1], H + 1e6])
    a, b = np.linspace(-1, 1, 7), np.array([0.5, 0.25, -2])
    y = (a[G] + design.astype(np.longdouble) @ b + REAL).astype(float)
    model = rows(lambda a, b, s: (dist.Normal(a[G] + design @ b, s), y))
    target, x = model_target(model._interpret, model._layout(), Form(centring=None)), np.r_[a, b, 0]
    residuals = (y - a[G] - design.astype(np.longdouble) @ b).astype(float)
    assert target.rewritten.notes["y"]["method"] == QR
    assert_allclose(target.log_density(x, target.data, ()), stats.norm.logpdf(np.r_[residuals, x]).sum(), atol=1e-3)


def test_cells_tell_rows_apart_exactly():
    flags = np.random.default_rng(0).integers(2, size=(20_000, 10)).astype(float)
    cells = find_cells([flags, np.full(20_000, np.nan)], 20_000, 10_000)
    assert cells.count == len(np.unique(flags, axis=0))
    assert np.array_equal(flags[cells.examples[cells.codes]], flags)
    assert find_cells([np.arange(20_000) // 2], 20_000, 10_000).count == 10_000
    assert find_cells([np.arange(20_000) % 10_001], 20_000, 10_000) is None


@ppl.model
def rates(y, group, exposure=EXPOSURE):
    ppl.observe("y", dist.Poisson(exposure * ppl.param("rate", dist.Gamma(2, 1), shape=300)[group]), y)


@pytest.mark.slow
def test_a_merged_fit_is_right_stays_by_row_and_serves_other_data():
    group = np.arange(N) % 300
    fit, said = warnings_of(model := rates(COUNT, group))
    assert said == ""
    assert json.loads(fit.posterior.attrs["rewritten_rows"]) == {"y": {"method": SUMS, "rows": N, "cells": 300}}
    assert_follows(
        fit.posterior["rate"][..., 0], stats.gamma(2 + COUNT[::300].sum(), scale=1 / (1 + EXPOSURE[::300].sum()))
    )
    rate = fit.posterior["rate"].values[0, 0]
    terms = stats.poisson.logpmf(COUNT, EXPOSURE * rate[group])
    assert_allclose(fit.sample_stats["lp"][0, 0], terms.sum() + np.sum(stats.gamma.logpdf(rate, 2) + np.log(rate)))
    assert_allclose(ppl.log_likelihood(model, fit.sel(draw=[0])).log_likelihood["y"][0, 0], terms)
    with compilations() as seen:
        other = sample(rates(COUNT[::-1], group % 290), draws=10)
    assert (seen, json.loads(other.posterior.attrs["rewritten_rows"])["y"]["cells"]) == ([], 290)
    assert "rows" not in sample(model, rewrite=False, draws=1, warmup=0).posterior.attrs["shortcuts"]


@pytest.mark.slow
def test_a_wrong_reduction_is_caught_before_the_run(monkeypatch):
    monkeypatch.setattr("ppl._speedups.cells.Cells.total", lambda cells, values: np.ones(cells.count))
    fit, said = warnings_of(rates(COUNT, G), draws=1, warmup=0)
    assert "differs from the model as written" in said
    assert fit.posterior.attrs["rewritten_rows"] == "{}"


@ppl.model
def robust():
    ppl.observe("y", Doubled(WIDE @ ppl.param("b", dist.Flat(), shape=20), 1), REAL)


def robust_posterior():
    return stats.norm(np.linalg.lstsq(WIDE, REAL)[0][0], np.linalg.inv(2 * WIDE.T @ WIDE)[0, 0] ** 0.5)


@pytest.mark.slow
def test_chains_share_parts_of_the_rows_and_keep_their_draws_when_paused(monkeypatch, tmp_path):
    monkeypatch.setattr(blocks, "_PART_OPERATIONS", 2**15)
    monkeypatch.setattr(blocks, "_BLOCK_ROWS", 300)
    assert_as_written(robust())
    assert len(model_target(robust()._interpret, robust()._layout(), Form()).rewritten.parts) >= 4
    options = {"chains": 5, "warmup": 60}
    fit = sample(robust(), draws=120, **options)
    assert_follows(fit.posterior["b"][..., 0], robust_posterior())
    sample(robust(), draws=7, checkpoint=tmp_path / "run", **options)
    assert_same_draws(sample(robust(), draws=20, checkpoint=tmp_path / "run", **options), fit.sel(draw=slice(19)))


SHARDED = """
import jax, pytest, ppl
from ppl.inference._compiled import CompiledTarget
from tests.rewrites.test_likelihoods import *

placed, inner = [], CompiledTarget._placed
CompiledTarget._placed = lambda *given: placed.append(inner(*given)) or placed[-1]
options = {"device": jax.devices(), "shard": "rows", "chains": 2}
assert_follows(sample(robust(), **options).posterior["b"][..., 0], robust_posterior())
held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(placed[0]))
assert held < 0.4 * WIDE.nbytes
assert "each device holds all" in warnings_of(rows(CASES["a neighbour"][0]), warmup=0, draws=1, **options)[1]
with pytest.raises(ppl.ModelError, match="shard must be"):
    ppl.sample(robust(), shard="columns")
"""


@pytest.mark.slow
def test_rows_are_split_over_several_devices():
    run_python(SHARDED, env={"JAX_NUM_CPU_DEVICES": "3"})


@pytest.mark.slow
def test_a_fit_of_large_data_leaves_no_copy_of_it_behind():
    x = np.random.default_rng(0).normal(size=(250_000, 10))

    @ppl.model
    def model():
        ppl.observe("y", dist.Bernoulli(logit=x @ ppl.param("b", dist.Normal(0, 1), shape=10)), x[:, 0] > x[:, 1] ** 2)

    tracemalloc.start()
    try:
        sample(model(), ppl.NUTS(max_depth=1), warmup=0, draws=1)
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert sum(each.size for each in arrays.traces) < x.nbytes / 2


@pytest.mark.parametrize("case", ["groups and slopes", "exposure", "own family", "distinct", "crossed"])
def test_weights_work_with_merged_rows(case, small_cache):
    @ppl.model
    def weighted():
        a, b = ppl.param("a", dist.Normal(0, 1), shape=7), ppl.param("b", dist.Normal(0, 1), shape=3)
        ppl.observe(
            "y", *CASES[case][0](a, b, ppl.param("s", dist.LogNormal(0, 1))), weights=np.nan_to_num(GAPS + H / 3)
        )

    assert assert_as_written(weighted())["y"]["method"] == CASES[case][1]
