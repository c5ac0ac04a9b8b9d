"""Gaussian processes and splines, and the statements that they are written with."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import ppl
from ppl import distributions as dist
from ppl import gp
from ppl._fit.fit import as_fit, dataset, with_data
from ppl.gp._covariances import Basis
from tests.helpers import assert_mean, assert_normal, empty_fit, given, sample, warnings_of

pytestmark = pytest.mark.filterwarnings("error::ppl.SamplingWarning")
rng = np.random.default_rng(0)
X, NEW = np.array([0, 1, 1, 2.5, 4, 6.0]), np.array([3, 1, 7, 3.0])
Y, PLANE = np.array([0.3, 1, 1.4, -0.2, -1, 0.5]), rng.uniform(-1, 1, (5, 2))


def test_covariance_functions_follow_their_formulas():
    lengths = np.array([0.5, 2])
    r = np.linalg.norm((PLANE[:, None] - PLANE[:3]) / lengths, axis=-1)
    assert_allclose(gp.ExpQuad(2, lengths)(PLANE, PLANE[:3]), 4 * np.exp(-(r**2) / 2))
    for nu in (0.5, 1.5, 2.5):
        s = np.sqrt(2 * nu) * r + 1e-30
        assert_allclose(
            gp.Matern(2, lengths, nu)(PLANE, PLANE[:3]),
            4 * 2 ** (1 - nu) / special.gamma(nu) * s**nu * special.kv(nu, s),
        )
    r, days = np.subtract.outer(X, X), pd.Timestamp("2020-01-01") + pd.to_timedelta(X, "D")
    expected = 4 * np.exp(-2 * np.sin(np.pi * r / 3) ** 2 / 0.25) * np.exp(-abs(r)) + np.exp(-(r**2) / 2)
    assert_allclose((gp.Periodic(2, 0.5, 3) * gp.Matern(1, 1, 0.5) + gp.ExpQuad(1, 1))(days), expected)


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(
    ("k", "columns", "tolerance"),
    [
        (gp.ExpQuad(2, [0.5, 0.8]), 2, 1e-8),
        (gp.Matern(2, 0.6, 2.5) + gp.ExpQuad(1, 0.5), 2, 3e-3),
        (gp.Periodic(2, 0.7, 1.3) * gp.ExpQuad(1, 0.8) + gp.Periodic(1, 1, 0.4), 1, 1e-8),
    ],
)
def test_a_basis_gives_back_its_covariance_function(k, columns, tolerance):
    x = PLANE[:, :columns]
    found = k._expansion(x, Basis([60] * columns, np.full(columns, -4.0), np.full(columns, 8.0)))
    assert_allclose((found.features * found.scales**2) @ found.features.T, k(x), atol=tolerance)


@ppl.model
def process(x, y=None, length=1.5, **options):
    ppl.observe("y", dist.Normal(gp.latent("f", gp.ExpQuad(1, length), x, **options), 0.3), y)


def posterior_at(new):
    noise = np.diag(np.r_[np.full(len(X), 0.09), np.zeros(len(new))])
    return given(np.zeros(len(noise)), gp.ExpQuad(1, 1.5)(np.r_[X, new]) + noise, np.r_[Y, np.nan * new])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"basis": 25, "boundary": 3}], ids=["exact", "basis"])
def test_a_latent_process_predicts_as_by_dense_algebra(options, tmp_path):
    fit, said = warnings_of(process(X, Y, **options))
    ppl.save(fit, tmp_path / "fit.nc")
    f = ppl.predict(process(NEW, **options), ppl.load(tmp_path / "fit.nc"), seed=1).predictions["f"].values
    (mean, cov), same = posterior_at(NEW), fit.posterior["f"].values[..., 1]
    assert said == ""
    assert_allclose([f[..., 0], f[..., 1]], [f[..., 3], same], atol=1e-12)
    for a, b in (0, 0), (1, 1), (2, 2), (0, 2):
        assert_mean(f[..., a], mean[a])
        assert_mean((f[..., a] - mean[a]) * (f[..., b] - mean[b]), cov[a, b])
    if options:
        with pytest.raises(ppl.ModelError, match=r'latent\("f"\) has inputs past the boundary.*boundary='):
            ppl.predict(process([13.0], **options), fit)
        with pytest.raises(ppl.ModelError, match="too short for its basis"):
            ppl.sample(process(X, Y, length=0.2, **options))


@pytest.mark.usefixtures("unoptimised")
def test_a_marginal_process_predicts_on_old_and_new_rows_together():
    @ppl.model
    def marginal(x, y):
        ppl.observe("y", dist.MultivariateNormal(0, cov=gp.ExpQuad(1, 1.5)(x) + 0.09 * np.eye(len(x))), y)

    drawn = ppl.predict(marginal(np.r_[X, NEW], np.r_[Y, np.nan * NEW]), empty_fit(), seed=1).predictions["y"]
    assert_normal(drawn.values[..., len(X) :], posterior_at(NEW)[0], posterior_at(NEW)[1] + 0.09 * np.eye(4))


@ppl.model
def curve(x, y=None):
    ppl.observe("y", dist.Normal(ppl.spline("f", x, 1), 0.1), y)


@pytest.mark.slow
def test_a_spline_by_label_has_a_curve_for_each():
    @ppl.model
    def curves(x, by, y=None):
        ppl.observe("y", dist.Normal(ppl.spline("f", x, 1, by=by), 0.1), y)

    x, by = np.tile(np.linspace(0, 2 * np.pi, 60), 2), np.repeat(["up", "down"], 60)
    truth = np.where(by == "up", 1, -1) * np.sin(x)
    fit = warnings_of(curves(x, by, truth + 0.1 * np.random.default_rng(0).normal(size=120)))[0]
    f = fit.posterior["f"].values
    assert np.abs((f.mean((0, 1)) - truth) / f.std((0, 1))).max() < 4
    assert (fit.posterior["f.wiggliness"].ndim, f.std((0, 1)).max() < 0.1) == (2, True)
    assert_allclose(ppl.predict(curves(x[70:71], ["down"]), fit).predictions["f"][..., 0], f[..., 70])


@pytest.mark.slow
def test_a_spline_recovers_a_curve_and_keeps_its_knots_for_any_units():
    x = np.linspace(0, 2 * np.pi, 100)
    days = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(100 * x, "D"))
    y = np.sin(x) + 0.1 * rng.normal(size=100)
    fit, said = warnings_of(curve(days, y))
    f = fit.posterior["f"].values
    assert said == ""
    assert np.abs((f.mean((0, 1)) - np.sin(x)) / f.std((0, 1))).max() < 4
    assert_allclose(f.sum(-1), 0, atol=1e-9)
    assert_allclose(ppl.predict(curve(days[7:8]), fit, draws=5).predictions["f"][..., 0], f[:, ::200, 7])
    values = {name: fit.posterior[name].values[0, 0] for name in ("f.slope", "f.wiggliness", "f.weights")}
    assert_allclose(
        curve(1e-6 * x, y).logp(values | {"f.weights": np.zeros(8)}),
        curve(days, y).logp(values | {"f.weights": np.zeros(8)}),
    )


def test_a_constant_comes_from_the_fit():
    @ppl.model
    def centred(x):
        ppl.deterministic("z", jnp.asarray(x - ppl.constant("centre", x.mean())))

    groups = {"posterior": dataset({"unused": np.zeros((1, 2))}, None)}
    fit = as_fit(with_data(groups, centred(X)._layout()))
    assert_allclose(ppl.predict(centred(NEW), fit).predictions["z"][0, 0], NEW - X.mean())
    assert_allclose(ppl.prior_predictive(centred(NEW), draws=1, fit=fit).prior["z"][0, 0], NEW - X.mean())
    with pytest.raises(ppl.ModelError, match=r'keeps no constant\("centre"\)'):
        ppl.predict(centred(NEW), as_fit(groups))


def test_a_length_too_long_for_the_boundary_is_refused():
    with pytest.raises(ppl.ModelError, match="lacks over 10% of its kernel's variance"):
        ppl.sample(process(X, Y, length=30, basis=20))


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_spline_takes_inputs_that_nearly_agree_and_keeps_to_dates():
    curve = ppl.model(lambda x: (ppl.spline("f", x, 1, size=50), ppl.constant("first", np.min(x))))
    prior = ppl.prior_predictive(curve([0.1 + 0.2, 0.3, 1, 2, 3]), draws=2, seed=1).prior
    assert_allclose(prior["f"].sum("f_dim_0"), 0, atol=1e-6)
    with pytest.raises(ppl.ModelError, match="take the logarithm"):
        ppl.prior_predictive(curve(np.random.default_rng(0).lognormal(0, 3, 300)))
    days = pd.date_range("2020", periods=5).values
    fit = sample(curve(days), draws=5, warmup=0)
    assert_allclose(ppl.predict(curve(days[2:]), fit).predictions["f"], fit.posterior["f"][..., 2:], atol=1e-9)
    with pytest.raises(ppl.ModelError, match="holds numbers, but dates were fitted"):
        ppl.predict(curve([1, 2]), fit)


def test_covariance_functions_are_summed_and_not_scaled():
    assert_allclose(sum([k := gp.ExpQuad(1, 2), k])(X), 2 * k(X))
    with pytest.raises(ppl.ModelError, match="by its amplitude"):
        np.float64(2) * k


def test_a_covariance_refuses_the_same_columns_in_another_order():
    places = pd.DataFrame(PLANE, columns=["east", "north"])
    covariance = gp.ExpQuad(1, 1)
    assert_allclose(covariance(places, places), covariance(PLANE))
    with pytest.raises(ppl.ModelError, match="in another order"):
        covariance(places, places[["north", "east"]])
