"""Steps that follow the fitted normal exactly, and the fixed length that may go with them."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl._target import Point
from ppl.inference._adaptation import adaptor
from ppl.inference._adaptation.mass_matrix import Correlation, MassMatrix
from ppl.inference._adaptation.rotation import FittedNormal, fitted_normal, hurrying_long_tails
from ppl.inference._kernels.hamiltonian import CorrelationRoot, Dynamics, Rotation
from ppl.inference._runtime.runner import Runner
from tests.helpers import assert_follows, assert_same_draws, conjugate, sample

SHAPE = 30.0
LOG_GAMMAS = ppl.LogDensity(lambda x: jnp.sum(SHAPE * x - jnp.exp(x)), 2000)  # large, and nearly normal


@pytest.fixture
def dear(monkeypatch):
    """So that a model of a test's size is worth a rotation."""
    monkeypatch.setattr("ppl.inference._compiled._DEAR", 0)


def test_a_step_follows_a_normal_exactly_however_long_it_is():
    centre, scale = np.array([1.0, -2.0]), np.array([0.5, 3.0])
    root = np.array([[1.2, 0.4], [0.4, 0.9]])
    whitening = np.linalg.inv(root) / scale

    def normal(x):
        z = whitening @ (x - centre)
        return -z @ z / 2, -whitening.T @ z

    rotation = Rotation(centre, np.ones(2, bool), np.ones(2), CorrelationRoot(matrix=np.linalg.inv(root)))
    dynamics = Dynamics(scale, CorrelationRoot(matrix=root), rotation)
    x, momentum = np.array([0.3, 1.0]), np.array([-0.7, 0.2])
    z = whitening @ (x - centre)
    end = dynamics.step(normal, dynamics.phase(Point(x, -z, -z @ z / 2), momentum), 2.5)
    np.testing.assert_allclose(whitening @ (end.point.position - centre), z * np.cos(2.5) + momentum * np.sin(2.5))
    np.testing.assert_allclose(end.momentum, momentum * np.cos(2.5) - z * np.sin(2.5))


def test_the_centre_of_a_normal_is_found_from_draws_far_from_it():
    scale, centre = np.array([0.5, 3.0]), np.array([1.0, -2.0])
    x = 40 + np.random.default_rng(0).normal(size=(1, 5, 2))
    found = fitted_normal(x, (centre - x) / scale**2, scale[None], Correlation.none(2), alike=np.ones(2))
    np.testing.assert_allclose(found.centre, centre)


def test_only_a_coordinate_with_a_long_tail_on_one_side_is_hurried():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 100, 20))
    gradients = -x
    x[..., 3] = np.log(rng.gamma(2, size=(4, 100)))
    gradients[..., 3] = 2 - np.exp(x[..., 3])
    gradients[..., 5] += rng.normal(0, 0.5, (4, 100))  # as along a ridge
    normal = hurrying_long_tails(FittedNormal(np.zeros(20), np.ones(20, bool), np.ones(20), True), x, gradients)
    assert list(np.flatnonzero(normal.pace > 1)) == list(np.flatnonzero(~normal.rotates)) == [3]


def skewed_and_heavy(x):
    return (2 * x[::2] - jnp.exp(x[::2])).sum() - 4.5 * jnp.log1p(x[1] ** 2 / 8)


WRONG = {
    "NUTS": {"sampler": ppl.NUTS(rotate=True, metric="diag", refine=False)},
    "fixed length": {},
    "HMC": {"sampler": ppl.HMC(rotate=True, metric="diag")},
    "ChEES": {"sampler": ppl.ChEES(rotate=True, metric="diag"), "chains": 32, "draws": 1500},
    "float32": {"sampler": ppl.NUTS(rotate=True, metric="diag", refine=False, ad="forward"), "dtype": "float32"},
}


@pytest.mark.parametrize(
    "case", [each if each == "NUTS" else pytest.param(each, marks=pytest.mark.slow) for each in WRONG]
)
@pytest.mark.usefixtures("dear")
def test_draws_are_exact_with_a_wrong_centre_and_wrong_scales(case, monkeypatch):
    def wrong_scales(self, positions, *_):
        return np.tile([1.6, 0.6, 0.5], (len(positions), 1)), Correlation.none(3)

    wrong_normal = FittedNormal(np.array([-1.0, 1.5, 0]), np.array([True, True, False]), np.array([1, 1, 2.0]), True)
    monkeypatch.setattr(MassMatrix, "fit", wrong_scales)
    monkeypatch.setattr(adaptor, "fitted_normal", lambda *_: wrong_normal)
    monkeypatch.setattr(adaptor, "hurrying_long_tails", lambda *_: wrong_normal)
    monkeypatch.setattr(adaptor, "have_settled", lambda *_: True)
    monkeypatch.setattr(adaptor, "mixes_slowly", lambda *_: False)
    monkeypatch.setattr(adaptor, "is_unsafe", lambda *_: False)
    fit = sample(ppl.LogDensity(skewed_and_heavy, 3), **{"draws": 20_000} | WRONG[case])
    assert fit.posterior.attrs["rotating"] == pytest.approx(2 / 3)
    assert (fit.posterior.attrs["sampler"] == "HMC") == (case in ("fixed length", "HMC"))
    assert_follows(fit.posterior["x"][..., 0], stats.loggamma(2))
    assert_follows(fit.posterior["x"][..., 1], stats.t(8))
    assert_follows(fit.posterior["x"][..., 2], stats.loggamma(2))


def gradients_for_an_effective_draw(fit):
    draws = fit.posterior["x"].values[..., :20]
    sizes = [az.ess(draws[..., n], method="tail", prob=(0.05, 0.95)) for n in range(20)]
    return fit.posterior.attrs["gradient_evaluations"] / np.median(sizes)


@pytest.mark.slow
@pytest.mark.usefixtures("dear")
def test_a_large_posterior_that_is_nearly_normal_takes_fewer_gradients():
    samplers = None, ppl.NUTS(), ppl.NUTS(rotate=False)
    chosen, tree, leapfrog = fits = [sample(LOG_GAMMAS, sampler) for sampler in samplers]
    assert [fit.posterior.attrs["sampler"] for fit in fits] == ["HMC", "NUTS", "NUTS"]
    assert [fit.posterior.attrs["rotating"] for fit in fits] == [1, 1, 0]
    assert gradients_for_an_effective_draw(chosen) < gradients_for_an_effective_draw(leapfrog) / 3
    assert gradients_for_an_effective_draw(tree) < gradients_for_an_effective_draw(leapfrog) / 1.5
    assert_follows(chosen.posterior["x"][..., 0], stats.loggamma(SHAPE))
    assert az.plot_energy(chosen) is not None


@pytest.mark.slow
@pytest.mark.usefixtures("dear")
def test_a_run_that_rotates_resumes_exactly_and_only_as_it_began(tmp_path, monkeypatch):
    whole, length = sample(LOG_GAMMAS, draws=30), Runner._length
    for pause in 35, 100:

        def until_the_pause(run, first, stop, pause=pause):
            if first >= pause:
                raise KeyboardInterrupt
            return length(run, first, min(stop, pause))

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(Runner, "_length", until_the_pause)
            sample(LOG_GAMMAS, draws=30, checkpoint=tmp_path / "run")
    with pytest.raises(ppl.ModelError, match="name no sampler"):
        sample(LOG_GAMMAS, ppl.NUTS(), draws=30, checkpoint=tmp_path / "run")
    assert_same_draws(sample(LOG_GAMMAS, draws=30, checkpoint=tmp_path / "run"), whole)


@pytest.mark.slow
@pytest.mark.usefixtures("dear")
def test_a_funnel_among_many_normal_coordinates_keeps_the_tree():
    def density(x):
        neck = -(x[0] ** 2) / 8 - 0.5 * jnp.sum(x[1:4] ** 2) * jnp.exp(-x[0]) - 1.5 * x[0]
        return neck - x[4:] @ x[4:] / 2

    fit = sample(ppl.LogDensity(density, 100), draws=10)
    assert (fit.posterior.attrs["sampler"], fit.posterior.attrs["rotating"]) == ("NUTS", 0)


def test_a_cheap_gradient_is_not_worth_a_rotation():
    assert sample(conjugate()).posterior.attrs["rotating"] == 0


@pytest.mark.slow
def test_a_refit_that_has_grown_dear_rotates_unless_its_earlier_fit_refused_to(monkeypatch):
    density = ppl.LogDensity(lambda x: jnp.sum(SHAPE * x - jnp.exp(x)), 50)
    earlier = sample(density, draws=200)
    assert earlier.posterior.attrs["rotating"] == 0
    monkeypatch.setattr("ppl.inference._compiled._DEAR", 0)
    assert sample(density, init=earlier, draws=10).posterior.attrs["rotating"] == 1
    with monkeypatch.context() as patch:
        patch.setattr(adaptor, "is_unsafe", lambda *_: True)
        refused = sample(density, draws=200)
    assert sample(density, init=refused, draws=10).posterior.attrs["rotating"] == 0
