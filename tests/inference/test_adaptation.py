"""Ridges, the trajectory floor and refined steps."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl.inference._adaptation.adaptor import Adaptor
from ppl.inference._adaptation.floor import Floor
from tests.helpers import assert_follows, conjugate, sample


def funnel(x):
    return -(x[0] ** 2) / 18 - 0.5 * jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) - (len(x) - 1) / 2 * x[0]


@pytest.mark.slow
def test_ridges_among_many_coordinates_go_to_the_mass_matrix():
    parent = np.arange(1200) % 6

    @ppl.model
    def nested():
        effects = ppl.param("parent", dist.Normal(0, 1), shape=6)[parent] + ppl.param(
            "child", dist.Normal(0, 1), shape=1200
        )
        ppl.observe("y", dist.Normal(effects, 0.2), np.zeros(1200))

    fit = sample(nested(), ppl.NUTS(), keep="parent")
    assert (fit.posterior.attrs["metric"], fit.sample_stats["n_steps"].mean() < 32) == ("low_rank", True)
    assert az.ess(fit.posterior["parent"].values[..., 0]) > 2000
    assert_follows(fit.posterior["parent"][..., 0], stats.norm(0, (1 + 200 / 1.04) ** -0.5))


@pytest.mark.slow
def test_energy_errors_short_of_a_divergence_count_in_late_warm_up():
    ledge = ppl.LogDensity(lambda x: -0.5 * x @ x - 50 * (x[0] > 1.5), 2)
    fit = sample(ledge)
    assert (fit.posterior.attrs["refined"], fit.sample_stats["diverging"].sum()) == (1, 0)


def test_the_floor_stays_only_where_it_pays():
    fresh, floor = 2 * np.random.default_rng(0).normal(size=(4, 35, 1)), Floor(2.0, 0, speed=0.15 / 15, usual_steps=15)
    assert floor.if_it_pays(fresh, 47).width == 2
    assert floor.if_it_pays(fresh, 127).width == 0
    assert floor.if_it_pays(0.1 * fresh, 47).width == 0


@pytest.mark.slow
def test_refinement_reaches_the_neck_of_a_funnel_and_easy_models_go_without():
    fit = sample(ppl.LogDensity(funnel, 2), draws=20_000, thin=4)
    assert fit.posterior.attrs["refined"]
    assert fit.sample_stats["diverging"].sum() + fit.posterior.attrs["unstored_divergences"] <= 8
    assert_follows(fit.posterior["x"][..., 0], stats.norm(0, 3))
    assert sample(ppl.LogDensity(funnel, 2), ppl.NUTS(refine=False)).sample_stats["diverging"].sum() > 4
    assert not sample(conjugate()).posterior.attrs["refined"]


@pytest.mark.parametrize(
    ("counts", "is_refined"),
    [((3, 1, 0), False), ((1, 0, 3), False), ((3, 2, 0), True), ((3, 1, 1), True), ((9, 0, 0), True)],
)
def test_a_stray_near_divergence_does_not_cost_a_second_program(counts, is_refined, monkeypatch):
    end_window, late = Adaptor.end_window, iter(counts)

    def with_counts(adaptor, point, state, window):
        found = next(late, 0) if window.heeds_divergences else 0
        return end_window(adaptor, point, state._replace(window=state.window._replace(divergences=found)), window)

    monkeypatch.setattr(Adaptor, "end_window", with_counts)
    monkeypatch.setattr("ppl.inference._adaptation.adaptor._NORMAL", 0)  # so that warm-up reaches those windows
    assert sample(conjugate(), draws=1).posterior.attrs["refined"] == is_refined
