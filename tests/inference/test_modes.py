"""Separate modes in warm-up. Every target here shares one compiled program for each metric."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl._target import Point
from ppl.inference._adaptation.rescue import Move, _is_part_of, rescues
from ppl.inference._curvature import Quadratic
from tests.helpers import assert_follows, warnings_of

DIM = 10


def two_modes(covariance, log_odds=0.0, distance=8.0):
    """A standard normal at −distance, and another normal at +distance."""
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    height = log_odds + np.linalg.slogdet(whitening)[1]

    def log_density(x):
        other = whitening @ (x - distance)
        return jnp.logaddexp(-0.5 * jnp.sum((x + distance) ** 2), height - 0.5 * other @ other)

    return ppl.LogDensity(log_density, len(covariance))


NARROW, TIED = 1e-8 * np.eye(DIM), 1e-8 * np.eye(DIM) + 1


def moves(fit):
    return json.loads(fit.posterior.attrs["rescues"])


@pytest.mark.parametrize("metric", ["auto", "unit"])
@pytest.mark.parametrize("covariance", [NARROW, TIED], ids=["narrow", "tied"])
def test_a_mode_of_equal_mass_keeps_its_chains(covariance, metric):
    fit, said = warnings_of(
        two_modes(covariance), ppl.NUTS(metric=metric), draws=100, init=[{}, {}, *[{"x": np.full(DIM, 8)}] * 2]
    )
    assert not moves(fit)
    assert (fit.posterior["x"].mean(("draw", "x_dim_0")) > 0).values.tolist() == [False, False, True, True]
    assert "R-hat" in said


def test_a_chain_leaves_a_negligible_mode_on_record_unless_it_was_put_there():
    target, heavy = two_modes(1e-2 * np.eye(DIM), log_odds=200), {"x": np.full(DIM, 8.0)}
    fit, said = warnings_of(target, init=[heavy, {}, heavy, heavy])
    assert [(move["chain"], move["negligible"]) for move in moves(fit)] == [(1, True)]
    assert said == ""
    assert ppl.diagnose(fit).ok
    assert "restarted chain 1" in ppl.diagnose(fit).summary
    assert_follows(fit.posterior["x"][..., 0], stats.norm(8, 0.1))
    fit.posterior.attrs["rescues"] = fit.posterior.attrs["rescues"].replace("true", "false")
    assert [problem.kind for problem in ppl.diagnose(fit).problems] == ["rescue"]
    for second, rescue in ({"x": np.full(DIM, -8.0)}, True), ({}, False):
        fit, said = warnings_of(target, init=[heavy, second, heavy, heavy], rescue=rescue)
        assert not moves(fit)
        assert "R-hat" in said


@pytest.mark.slow
def test_a_move_stays_on_record_when_a_warm_start_gives_way_to_a_whole_warm_up(monkeypatch):
    earlier, _ = warnings_of(two_modes(np.eye(DIM)), draws=100, init=[{"x": np.full(DIM, x)} for x in (8, -8, 8, 8)])
    monkeypatch.setattr("ppl.inference._adaptation.adaptor.is_drifting", lambda *_: True)
    fit, _ = warnings_of(two_modes(np.eye(DIM), log_odds=100), draws=100, init=earlier)
    assert (fit.posterior["x"] > 0).all()
    assert [move["chain"] for move in moves(fit)] == [1]


def test_a_region_with_no_mode_is_not_called_negligible():
    def evaluate(x):  # a normal mode, and far below it a ledge that ends at a wall
        value = np.where(x > 50, np.where(x < 60, x - 1e4, -np.inf), -0.5 * x**2)
        return Point(x, np.where(x > 50, 1, -x), value[..., 0])

    found = rescues(evaluate, evaluate(np.array([[0.3], [55.0]])), np.ones((2, 1)), np.ones(2, bool), np.dtype(float))
    assert found == [Move(1, 0, False)]


def test_no_chain_is_moved_where_walls_leave_neither_place_with_a_known_mass():
    def evaluate(x):  # a mode between near walls, and far below it a ledge too narrow to have a curvature
        value = np.where(abs(x) < 0.2, -0.5 * x**2, np.where(x == 55, -1e4, -np.inf))
        return Point(x, np.where(np.isfinite(value), -x, np.nan), value[..., 0])

    point = evaluate(np.array([[0.1], [55.0]]))
    with np.errstate(all="ignore"):
        assert not rescues(evaluate, point, np.ones((2, 1)), np.ones(2, bool), np.dtype(float))


def test_a_mode_that_every_chain_leaves_is_reported():
    # The ridge of the tied mode runs through the other's centre, so a chain started there slides away along it.
    target = two_modes(1e-4 * np.eye(DIM) + 4, distance=5.0)
    fit, said = warnings_of(target, init=[{"x": np.full(DIM, x)} for x in (5.0, 5.0, -5.0, -5.0)])
    assert fit.posterior["x"].mean(("draw", "x_dim_0")).min() > 3
    assert "left a separate mode, with about 50% of the mass" in said
    assert "lost mode" in [problem.kind for problem in ppl.diagnose(fit).problems]


@pytest.mark.parametrize(("height", "is_part"), [(0, True), (10, False)])
def test_a_narrower_top_in_the_bulk_of_a_visited_mode_is_part_of_it_unless_it_is_a_spike(height, is_part):
    visited = Quadratic(Point(np.zeros(2), np.zeros(2), 0.0), np.eye(2), np.ones(2))
    top = Quadratic(Point(np.ones(2), np.zeros(2), height), np.diag([0.1, 1]), np.ones(2))
    assert _is_part_of(top, visited) == is_part


def test_a_chain_that_lags_far_behind_on_its_way_to_the_only_mode_is_restarted():
    def evaluate(x):
        return Point(x, -x, -0.5 * np.sum(x**2, -1))

    point = evaluate(np.array([[0.5, -1], [30, 30], [-2, 2]]))
    assert rescues(evaluate, point, np.ones((3, 2)), np.ones(3, bool), np.dtype(float)) == [Move(1, 0, True)]
