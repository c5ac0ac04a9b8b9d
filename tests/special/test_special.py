import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ppl
from ppl import special
from ppl.special import _incomplete

mp.mp.dps = 60
MODES = [jax.jacrev, jax.jacfwd]
WIDTHS = [(np.float64, 1e-12), (np.float32, 1e-4)]


def slopes(function, x):
    return jax.grad(lambda x: function(x).sum())(x)


@pytest.mark.parametrize(("dtype", "low", "high"), [(np.float64, -37.5, 8), (np.float32, -12.9, 5)])
def test_ndtr_increases_strictly_inside_the_unit_interval(dtype, low, high):
    values = np.asarray(special.ndtr(np.linspace(low, high, 200, dtype=dtype)))
    assert values.dtype == dtype
    assert values[0] > 0
    assert values[-1] < 1
    assert (np.diff(values) > 0).all()


@pytest.mark.parametrize(("dtype", "high"), [(np.float64, 35), (np.float32, 12)])
def test_log_ndtr_is_finite_negative_and_increasing(dtype, high):
    values = np.asarray(special.log_ndtr(np.linspace(-100, high, 5001, dtype=dtype)))
    assert np.isfinite(values[0])
    assert values[-1] < 0
    assert (np.diff(values) > 0).all()


def exact_log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


@pytest.mark.parametrize(("dtype", "tolerance"), WIDTHS)
@pytest.mark.parametrize(
    ("function", "value", "slope"),
    [(special.ndtr, mp.ncdf, mp.npdf), (special.log_ndtr, exact_log_ndtr, lambda x: mp.npdf(x) / mp.ncdf(x))],
)
def test_normal_functions_match_mpmath(function, value, slope, dtype, tolerance):
    x = np.linspace(-100, 100, 1200, dtype=dtype).reshape(2, 3, 200)
    gradient = slopes(function, x)
    assert np.isfinite(gradient).all()
    assert (gradient >= 0).all()
    assert_array_equal(gradient, jax.jvp(function, (x,), (np.ones_like(x),))[1])
    for ours, exact in ((function(x), value), (gradient, slope)):
        truth = np.array([float(exact(mp.mpf(float(v)))) for v in x.ravel()])
        normal = np.abs(truth) > np.finfo(dtype).tiny
        assert normal.sum() > 150
        assert_allclose(np.ravel(ours)[normal], truth[normal], rtol=tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_every_special_pair_sums_as_logaddexp_does(dtype):
    pairs = np.array(list(itertools.product([0, 1, 1e33, -1e33, np.nan, np.inf, -np.inf], repeat=2)), dtype)
    with np.errstate(invalid="ignore"):
        truth = np.logaddexp(*pairs.T)
    assert_allclose(special.logsumexp(pairs, axis=1), truth, rtol=1e-6)
    index = np.tile(np.arange(len(pairs)), 2)
    assert_allclose(special.segment_logsumexp(pairs.T.ravel(), index), truth, rtol=1e-6)
    assert_allclose(special.segment_logsumexp(pairs[:, 0], index[: len(pairs)], initial=pairs[:, 1]), truth, rtol=1e-6)


@pytest.mark.slow
def test_empty_sums_and_tiny_terms():
    assert special.logsumexp(np.zeros(0)) == -np.inf
    assert_array_equal(special.segment_logsumexp([1.0], [1], 3), [-np.inf, 1, -np.inf])
    assert_array_equal(special.segment_logsumexp([], [], 1), [-np.inf])
    assert_allclose(special.logsumexp([0, -40]), np.exp(-40), rtol=1e-12)
    assert_allclose(special.segment_logsumexp([0, -40], [0, 0]), np.exp(-40), rtol=1e-12)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES)
def test_a_bad_segment_touches_no_other(mode):
    assert_array_equal(mode(special.logsumexp)(np.full(3, -np.inf)), 0)
    values, index = np.array([np.nan, 0, np.inf, np.log(3), -np.inf, 1]), [0, 1, 2, 1, 3, 0]
    assert_allclose(special.segment_logsumexp(values, index), [np.nan, np.log(4), np.inf, -np.inf])
    jacobian = mode(lambda v: special.segment_logsumexp(v, index))(values)
    assert_allclose(jacobian[1], [0, 0.25, 0, 0.75, 0, 0])
    assert_array_equal(jacobian[3], 0)


def test_segments_under_jit_and_vmap_along_any_axis():
    rng = np.random.default_rng(0)
    values, index, initial = rng.normal(size=(2, 3, 7)), rng.integers(0, 4, (2, 7)), rng.normal(size=(3, 4))
    ours = jax.jit(jax.vmap(lambda v, i: special.segment_logsumexp(v, i, initial=initial, axis=1)))(values, index)
    truth = np.log(np.exp(initial) + np.exp(values) @ (index[..., None] == np.arange(4)))
    assert_allclose(ours, truth, rtol=1e-13)
    assert np.isnan(jax.jit(lambda i: special.segment_logsumexp([1.0, 2.0], i, 2))(np.array([0, 2]))).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"index": [0, 2], "num_segments": 2}, "index is 2 at row 1"),
        ({"index": [-1, 0]}, "index is -1"),
        ({"index": [0, 1], "num_segments": 2, "initial": np.zeros(3)}, "initial has shape"),
        ({"index": [0]}, "must hold 2 integers"),
    ],
)
def test_bad_segments_are_refused(arguments, message):
    with pytest.raises(ppl.ModelError, match=message):
        special.segment_logsumexp([1.0, 2.0], **arguments)


@pytest.mark.parametrize("mode", MODES)
def test_zero_times_log_zero(mode):
    for function, edge in ((special.xlogy, 0.0), (special.xlog1py, -1.0)):
        assert function(0, edge) == 0
        assert mode(function, (0, 1))(0.0, edge) == (0, 0)
        assert function(2, edge) == -np.inf
        assert np.isnan(function(0, np.nan))
        assert_allclose(mode(function, (0, 1))(3.0, edge + 2), [np.log(2), 1.5])


@pytest.mark.parametrize(("dtype", "tolerance"), WIDTHS)
def test_log1mexp(dtype, tolerance):
    x = -np.geomspace(1e-30, 60, 50, dtype=dtype)
    assert_allclose(special.log1mexp(x), [float(mp.log1p(-mp.exp(float(v)))) for v in x], rtol=tolerance)
    assert_allclose(slopes(special.log1mexp, x), [float(-1 / mp.expm1(-float(v))) for v in x], rtol=tolerance)
    assert_array_equal(special.log1mexp([0, -np.inf]), [-np.inf, 0])


@pytest.mark.parametrize(("dtype", "tolerance"), WIDTHS)
def test_log_beta_at_any_size(dtype, tolerance):
    a, b = np.array(list(itertools.product([1e-8, 0.3, 1, 7.5, 8, 300, 1e9, 1e18], repeat=2)), dtype).T
    exact = [(mp.mpf(float(x)), mp.mpf(float(y))) for x, y in zip(a, b, strict=True)]
    truth = [float(mp.loggamma(x) + mp.loggamma(y) - mp.loggamma(x + y)) for x, y in exact]
    assert_allclose(special.log_beta(a, b), truth, rtol=tolerance, atol=tolerance)
    slope = [float(x * (mp.digamma(x) - mp.digamma(x + y))) for x, y in exact]
    assert_allclose(a * slopes(lambda a: special.log_beta(a, b), a), slope, rtol=tolerance, atol=tolerance)


def test_incomplete_gamma_matches_mpmath_over_all_shapes():
    shapes = np.repeat([1e-4, 0.1, 1, 2.5, 30, 1e3, 1e5], 7)
    x = np.maximum(
        shapes + np.tile([-30, -3, -0.5, 0, 1, 4, 40], 7) * np.sqrt(shapes + 1),
        shapes * np.tile(np.geomspace(1e-9, 0.5, 7), 7),
    )
    lower, upper = jax.jit(_incomplete.gamma_log_cdf_sf)(shapes, x, jnp.log(x))
    for a, point, ours in zip(shapes, x, zip(lower, upper, strict=True), strict=True):
        a, point = mp.mpf(a), mp.mpf(point)
        series = mp.hyp1f1(1, a + 1, point, maxterms=10**6) * mp.exp(a * mp.log(point) - point - mp.loggamma(a + 1))
        rest = 1 - series if point < a + 1 else mp.gammainc(a, point, regularized=True)
        assert_allclose(ours, [float(mp.log(series)), float(mp.log(rest))], rtol=1e-9, atol=1e-9)


def test_incomplete_beta_matches_mpmath_over_all_shapes():
    a, b, x = np.array(
        list(itertools.product([1e-3, 0.5, 4, 250], [1e-3, 1, 60], [1e-12, 0.02, 0.5, 0.8, 1 - 2**-30]))
    ).T
    ours = jax.jit(_incomplete.beta_log_cdf_sf)(a, b, x, 1 - x, np.log(x), np.log1p(-x))
    for tail, (p, q, point) in zip(ours, [(a, b, map(mp.mpf, x)), (b, a, (1 - mp.mpf(v) for v in x))], strict=True):
        truth = [float(mp.log(mp.betainc(i, j, 0, v, regularized=True))) for i, j, v in zip(p, q, point, strict=True)]
        assert_allclose(tail, truth, rtol=1e-9, atol=1e-9)


def test_the_hessian_of_logsumexp_is_right_at_a_tie():
    assert_allclose(jax.hessian(special.logsumexp)(np.zeros(3)), np.eye(3) / 3 - 1 / 9)


@pytest.mark.parametrize(("function", "y"), [(special.xlogy, 4.0), (special.xlog1py, 3.0), (special.xlogy, 1e-200)])
def test_the_hessian_of_x_log_y_is_right_where_x_is_0(function, y):
    hessian = jax.jit(jax.hessian(lambda both: function(both[0], both[1])))(np.array([0.0, y]))
    mixed = 1 / (y if function is special.xlogy else 1 + y)
    assert_allclose(hessian, [[0, mixed], [mixed, 0]])
