"""What `sample` and `diagnose` report, and the remedies that they name."""

import re

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import ppl
from ppl import distributions as dist
from ppl._diagnostics import diagnostics
from ppl._fit.fit import as_fit, dataset
from tests.helpers import sample, warnings_of


def fit_of(draws, lp=None):
    statistics = {"diverging": np.zeros(draws.shape[:2], bool)} | ({} if lp is None else {"lp": lp})
    return as_fit({"posterior": dataset({"x": draws}, None), "sample_stats": dataset(statistics, None)})


@pytest.mark.parametrize(("gap", "is_switching"), [(0, True), (40, False)])
def test_only_modes_of_equal_density_are_called_label_switching(gap, is_switching):
    rng, sides = np.random.default_rng(0), np.array([1, 1, -1, -1])[:, None]
    fit = fit_of(rng.normal(sides[..., None] * [9, -9], 1, (4, 200, 2)), rng.normal(gap * (sides < 0), 1, (4, 200)))
    assert ("label switching" in str(ppl.diagnose(fit))) == is_switching


def spoilt(kind, rng, size):
    """Draws that are near some limit, on either side of it."""
    x = rng.normal(size=(4, 1000))
    if kind == "slow":
        return signal.lfilter([1], [1, -0.75 - 0.1 * size], x)
    if kind == "shifted":
        return x + 0.5 * size * (np.arange(4) == 0)[:, None]
    if kind == "wide":
        return x * (1 + 0.7 * size * (np.arange(4) == 0)[:, None])
    if kind == "rare":
        return 1.0 * (signal.lfilter([1], [1, -0.9 - 0.09 * size], x) > 5 + 8 * size)
    for chain, half in np.ndindex(4, 2):  # each half of each chain sticks once in a tail
        x[chain, 500 * half + 200 :][: int(30 * size)] = 3 + 0.01 * x[chain, : int(30 * size)]
    return x


@pytest.mark.parametrize("kind", ["slow", "shifted", "wide", "rare", "sticky"])
def test_the_screen_of_sample_misses_nothing_that_diagnose_reports(kind):
    rng, verdicts = np.random.default_rng(0), []
    others = signal.lfilter([1], [1, -0.4], rng.standard_t(3, (4, 1000, 40)), axis=1)
    for size in np.linspace(0.2, 1, 12):
        bad = np.exp(spoilt(kind, rng, size))[..., None]
        verdicts.append(bool(ppl.diagnose(fit_of(bad)).problems))
        assert bool(list(diagnostics.suspected_problems(fit_of(np.concatenate([others, bad], -1))))) == verdicts[-1]
    assert any(verdicts)


def test_tail_ess_is_that_of_the_five_percent_tails():
    x = spoilt("sticky", np.random.default_rng(0), 0.8)
    assert az.ess(x, method="tail", prob=(0.11, 0.89)) > 400
    assert [problem.kind for problem in ppl.diagnose(fit_of(x)).problems] == ["ess"]


def advice_on(attrs=None, **draws):
    return str(ppl.diagnose(as_fit({"posterior": dataset(draws, None).assign_attrs(attrs or {})})))


def test_advice_names_the_cause():
    noise = np.random.default_rng(0).normal(size=(4, 500, 2))
    swapped, walk = np.array([[0, 9], [9, 0], [0, 9], [0, 9]])[:, None], noise[..., 0].cumsum(1)
    assert re.search("values of mu in different orders.*Ordered", advice_on(mu=noise + swapped))
    assert re.search(
        r"chains \[0, 2, 3\] and \[1\] sit in separate modes, with a near", advice_on(a=(noise + swapped)[..., 0])
    )
    assert re.search(
        "(a and b|b and a) lie on a ridge", advice_on(a=walk, b=0.1 * noise[..., 1] - walk, c=noise[..., 1])
    )
    assert "warmup=3000" in advice_on({"warmup_settled": 0, "tuning_steps": 1000}, a=walk)


def test_warnings_show_arviz_sample_size_and_dates_as_dates():
    @ppl.model
    def daily():
        ppl.dim("day", pd.date_range("2020-01-01", periods=2))
        ppl.param("x", dist.Normal(0, 1), dims="day")
        ppl.param("root", dist.LKJCholesky(2, 2))

    fit = sample(daily(), draws=30)
    report, x = str(ppl.diagnose(fit)), fit.posterior["x"].values[..., 0]
    least = min(az.ess(x), az.ess(x, method="tail", prob=(0.05, 0.95)))
    assert f"x[2020-01-01] ({np.floor(least):.0f})" in report
    assert "nan" not in report.lower()
    assert fit.posterior["x"].sel(day="2020-01-02").shape == (4, 30)


@pytest.mark.parametrize(
    ("law", "is_heavy"),
    [
        (stats.cauchy(), True),
        (stats.invgamma(1.4), True),
        (stats.t(4), False),
        (stats.lognorm(0.8), False),
        (stats.beta(0.02, 1), False),
        (stats.poisson(0.01), False),
    ],
    ids=lambda value: value if isinstance(value, bool) else value.dist.name,
)
def test_a_tail_that_is_too_heavy_for_a_mean_is_reported(law, is_heavy):
    draws = np.random.default_rng(0).normal(size=(4, 1000, 5))
    draws[..., 3] = law.rvs((4, 1000), random_state=0)
    said = "".join(diagnostics.suspected_problems(fit_of(draws)))
    assert bool(re.search(r"for x\[3\] \(\S+\), so the tail seems too heavy for a mean", said)) == is_heavy


@ppl.model
def far_out(prior):
    ppl.observe("y", dist.Normal(ppl.param("mu", prior, shape=2), 0.1), [0.5, 1000])


def test_a_posterior_far_outside_its_prior_is_named_unless_the_prior_has_heavy_tails():
    assert "of mu[1] lies far outside its own prior" in warnings_of(far_out(dist.Normal(0, 10)))[1]
    assert not warnings_of(far_out(dist.Normal(0, 300)))[1]
    assert not warnings_of(far_out(dist.Cauchy(0, 1e-2)), init={"mu": [0.5, 1000]})[1]


def test_so_is_one_far_outside_a_prior_whose_scale_is_learnt_but_not_an_outlier_among_effects():
    @ppl.model
    def learnt(y):
        mu = ppl.param("mu", dist.Normal(0, ppl.param("scale", dist.Uniform(5, 10))), shape=40)
        ppl.observe("y", dist.Normal(mu, 0.1), y)

    assert "lies far outside" in warnings_of(learnt(np.full(40, 1000.0)), draws=50)[1]
    assert "lies far outside" not in warnings_of(learnt(100.0 * (np.arange(40) == 0)), draws=50)[1]


def test_only_the_named_variables_must_converge_but_divergences_always_count():
    draws = np.random.default_rng(0).normal(size=(4, 1000))
    apart = draws + 9 * np.arange(4)[:, None]
    posterior = dataset({"net.w": apart, "net.b": draws, "curve": draws}, None)
    fit = as_fit({"posterior": posterior})
    assert ppl.diagnose(fit, var_names=["curve", "net.b"]).ok
    assert ppl.diagnose(fit, var_names="net").problems[0].kind == ppl.diagnose(fit).problems[0].kind == "rhat"
    diverged = as_fit({"posterior": posterior, "sample_stats": dataset({"diverging": draws > 3}, None)})
    assert [problem.kind for problem in ppl.diagnose(diverged, var_names="curve").problems] == ["divergences"]
    for wrong in "cruve", ["curve", "ne"], [], 3:
        with pytest.raises(ppl.ModelError, match=r"^diagnose: var_names must name some of 'net\.w'"):
            ppl.diagnose(fit, var_names=wrong)


@ppl.model
def mirrored():
    square = ppl.deterministic("square", ppl.param("root", dist.Normal(0, 3)) ** 2)
    ppl.draw("next", dist.Normal(square, 0.1))
    ppl.observe("y", dist.Normal(square, 0.1), [4.0])


def test_a_name_that_the_fit_will_not_hold_is_refused_before_the_run():
    for options in {"diagnose": "sqare"}, {"diagnose": "square", "keep": "root"}:
        with pytest.raises(ppl.ModelError, match="diagnose must name some of 'root'"):
            ppl.sample(mirrored(), draws=10**9, **options)


@pytest.mark.parametrize("name", ["square", pytest.param("next", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_run_goes_on_until_the_named_variables_converge(name):
    init = [{"root": root} for root in (2, -2, 2, -2)]
    fit, said = warnings_of(mirrored(), init=init, draws=100, min_ess=600, diagnose=name)
    assert "R-hat" not in said
    assert 100 < fit.posterior.sizes["draw"] < 5000
    assert az.ess(fit.posterior[name].values) >= 600
    assert "root" in str(ppl.diagnose(fit))


@pytest.mark.slow
def test_a_formula_is_judged_by_the_names_that_its_fit_shows():
    x = np.linspace(0, 1, 30)
    table = pd.DataFrame({"x": x, "z": np.cos(40 * x), "y": np.sin(4 * x)})
    model = ppl.model(lambda df: ppl.observe("y", dist.Normal(ppl.terms("mu", "z + s(x)", df, scale=1), 1), df.y))
    names = ["mu.b", "mu.s(x).values"]
    fit = sample(model(table), draws=50, min_ess=400, diagnose=names)
    assert float(az.ess(fit, var_names=names[1])[names[1]].min()) >= 400
    with pytest.raises(ppl.ModelError, match="diagnose must name"):
        sample(model(table), diagnose="mu.standard_b")


def test_chains_are_named_by_their_labels():
    draws = np.random.default_rng(0).normal(size=(4, 200)) + np.array([0, 0, 0, 20])[:, None]
    lp = np.where(np.arange(4)[:, None] == 3, 0, draws)
    report = str(ppl.diagnose(fit_of(draws, lp).sel(chain=[1, 2, 3])))
    assert "chains [1, 2] and [3] sit in separate modes" in report
    assert "Chain 3 never moved" in report


@pytest.mark.parametrize("selection", [{"chain": 0}, {"draw": 0}, {"draw": slice(0)}])
def test_a_fit_that_has_no_chains_of_draws_is_refused(selection):
    with pytest.raises(ppl.ModelError, match="no draws, or lacks a chain"):
        ppl.diagnose(fit_of(np.random.default_rng(0).normal(size=(4, 20))).isel(**selection))
