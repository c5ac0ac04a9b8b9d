import re
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import ppl
from ppl import distributions as dist
from ppl.inference._runtime import program
from ppl.inference._runtime.runner import Runner
from tests.helpers import (
    ARVIZ_1,
    Y,
    assert_conjugate,
    assert_follows,
    assert_same_draws,
    conjugate,
    gaussian,
    group_names,
    sample,
    schools,
    warnings_of,
)


@pytest.fixture(scope="module")
def fit():
    return sample(conjugate())


def test_the_result_is_what_arviz_expects(fit):
    assert type(fit).__name__ == ("DataTree" if ARVIZ_1 else "InferenceData")
    assert group_names(fit) == {"posterior", "sample_stats", "observed_data"}
    assert list(fit.posterior.data_vars) == ["mu", "rate", "double"]
    assert_array_equal(fit.posterior["double"], 2 * fit.posterior["mu"])
    assert_array_equal(fit.observed_data["y"], Y)
    names = "diverging energy reached_max_treedepth lp acceptance_rate step_size n_steps tree_depth"
    assert set(fit.sample_stats.data_vars) == set(names.split())
    assert (fit.sample_stats["energy"] >= -fit.sample_stats["lp"]).all()
    assert fit.posterior.attrs["gradient_evaluations"] > fit.sample_stats["n_steps"].sum()
    assert {"seed", "sampling_time", "compile_time", "device"} <= set(fit.posterior.attrs)
    assert list(az.summary(fit).index) == ["mu", "rate", "double"]
    assert az.plot_trace(fit) is not None
    assert az.plot_energy(fit) is not None


def test_draws_depend_on_the_seed_and_on_nothing_else(monkeypatch):
    first = sample(schools(), draws=300)
    monkeypatch.setattr(program, "cores", lambda: 1)
    monkeypatch.setattr(Runner, "_length", lambda self, first, stop: min(7, stop - first))
    assert_same_draws(first, sample(schools(), draws=300))
    assert len(np.unique(first.posterior["mu"][:, -1])) == 4


@pytest.mark.slow
def test_draws_do_not_depend_on_the_threads_of_linear_algebra():
    x = np.linspace(0, 5, 150)

    @ppl.model
    def process():
        length = ppl.param("length", dist.LogNormal(0, 0.3))
        cov = jnp.exp(-np.abs(x[:, None] - x) / length) + np.eye(len(x))
        ppl.observe("y", dist.MultivariateNormal(0, cov=cov), np.sin(x))

    fits = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            before = threadpool_info()
            fits.append(sample(process(), draws=10, warmup=20, chains=1))
            assert threadpool_info() == before
    assert_same_draws(*fits)


def test_seeds_differ_in_every_bit_and_an_unseeded_run_records_its_own():
    runs = [sample(conjugate(), draws=5, seed=seed) for seed in (1, 1 + 2**32, 1 + 2**70, None)]
    assert len({float(run.posterior["mu"][0, -1]) for run in runs}) == 4
    assert_same_draws(runs[-1], sample(conjugate(), draws=5, seed=runs[-1].posterior.attrs["seed"]))


def test_sampling_from_several_threads_at_once(fit):
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda y: ppl.sample(conjugate(y), seed=1, progress=False), [Y, Y + 5, Y]))
    assert_same_draws(fits[0], fit)
    assert_same_draws(fits[2], fit)
    assert_conjugate(fits[1], y=Y + 5)


def test_init_is_honoured_for_each_chain():
    still = ppl.NUTS(step_size=1e-12)
    draws = sample(
        conjugate(), still, warmup=0, draws=1, chains=2, init=[{"mu": 7, "rate": 3}, {"rate": 0.1}]
    ).posterior
    assert_allclose(draws["rate"][:, 0], [3, 0.1])
    assert_allclose(draws["mu"][0, 0], 7)


def test_thin_keep_and_save_warmup(fit):
    some = sample(conjugate(), thin=7, keep=["rate"], save_warmup=True)
    assert list(some.posterior.data_vars) == ["rate"]
    assert_array_equal(some.posterior["rate"], fit.posterior["rate"][:, 6::7])
    assert some.warmup_posterior["rate"].shape == some.warmup_sample_stats["lp"].shape == (4, 215 // 7)


def test_min_ess_samples_on_or_says_why_not():
    more = sample(conjugate(), draws=100, min_ess=3000)
    summary = az.summary(more, round_to=5)
    assert summary[["ess_bulk", "ess_tail"]].min().min() >= 3000
    assert summary["r_hat"].max() <= 1.01
    capped, said = warnings_of(conjugate(), draws=10, min_ess=1e6)
    assert capped.posterior.sizes["draw"] == 500
    assert "cap of 50 × draws" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws must be a whole number"),
        ({"chains": 2.5}, "chains must be"),
        ({"warmup": -1}, "warmup must be"),
        ({"seed": "a"}, "seed must be"),
        ({"thin": 2000}, "would store none"),
        ({"keep": ["nu"]}, "keep must name some of 'mu'"),
        ({"min_ess": -1}, "min_ess"),
        ({"progress": "yes"}, "progress"),
        ({"sampler": 1000}, "go by name"),
        ({"init": {"nu": 1}}, "no parameter is named 'nu'"),
        ({"init": [{}]}, "1 entries for 4 chains"),
        ({"init": {"rate": 0}}, "rate is on the boundary"),
        ({"init": {"mu": [1, 2]}}, r"has shape \(2,\)"),
        ({"device": "tpu"}, "finds none; pip install"),
        ({"device": "abacus"}, "device must be"),
        ({"dtype": "float16"}, "dtype must be"),
        ({"executor": 4}, "executor must be"),
        ({"draws": 10**12}, "GiB.*keep=.*thin="),
        ({"draws": 10**30}, "GiB.*keep=.*thin="),
        ({"draws": 10**30, "thin": 10**29}, "transitions that a chain can make"),
        ({"warmup": 10**12}, "transitions that a chain can make"),
        ({"chains": 10**12}, "GiB.*fewer chains"),
    ],
)
def test_bad_settings_are_refused_by_name(options, message):
    with pytest.raises(ppl.ModelError, match=message):
        ppl.sample(conjugate(), **options)


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (ppl.NUTS, {"target_accept": 1}),
        (ppl.NUTS, {"max_depth": 0}),
        (ppl.NUTS, {"metric": "full"}),
        (ppl.NUTS, {"step_size": -1}),
        (ppl.HMC, {"num_steps": 3, "trajectory_length": 1}),
        (ppl.ChEES, {"ad": "sideways"}),
    ],
)
def test_bad_sampler_settings_are_refused_by_name(sampler, options):
    with pytest.raises(ppl.ModelError, match=next(iter(options))):
        sampler(**options)


def test_progress_in_a_log_is_a_few_plain_lines(capsys):
    sample(conjugate())
    assert capsys.readouterr() == ("", "")
    sample(conjugate(), progress="auto")
    assert re.fullmatch(
        r"(ppl: [^\n\x1b]*\n){0,2}ppl: done, 1000/1000 draws in chains 0, 1, 2, 3; [^\n]*\n", capsys.readouterr().err
    )


def test_a_good_run_has_no_warnings(fit):
    assert warnings_of(conjugate())[1] == ""
    assert ppl.diagnose(fit).ok


def test_a_funnel_is_diagnosed_where_it_is():
    bad, said = warnings_of(schools(centered=True), ppl.NUTS(step_size=0.35))
    assert re.search(r"divergence.*gather where tau is low", said)
    assert re.search(r"ESS.*tau", said)
    assert "tau is low" in str(ppl.diagnose(bad))


def test_two_far_modes_are_flagged_and_names_stay_text():
    @ppl.model
    def modes():
        ppl.dim("kind", ["<script>", "b"])
        ppl.param("many", dist.Normal(0, 1), shape=30)
        ppl.param("x", dist.Mixture([0.5, 0.5], dist.Normal([-30, 30], 1)), dims="kind")

    bad, said = warnings_of(modes(), init=[{"x": [sign * 30, 30]} for sign in (1, 1, -1, -1)])
    assert re.search(r"R-hat is above 1.01 for x\[<script>\]", said)
    assert "x[&lt;script&gt;]" in ppl.diagnose(bad)._repr_html_()
    assert bad.sample_stats["n_steps"].mean() < 16


def test_tree_depth_and_energy_are_flagged(fit):
    assert (
        "maximum tree depth"
        in warnings_of(gaussian([1.0]), ppl.NUTS(metric="unit", step_size=1e-4), draws=20, warmup=0)[1]
    )
    slow = fit.copy(deep=True) if ARVIZ_1 else fit.copy()
    slow.sample_stats["energy"].values[1] = np.cumsum(np.random.default_rng(0).normal(size=1000))
    assert [problem.kind for problem in ppl.diagnose(slow).problems] == ["energy"]


@pytest.mark.slow
def test_an_improper_posterior_ends_with_a_warning():
    def said(prior):
        return warnings_of(ppl.model(lambda: ppl.param("x", prior))())[1]

    assert re.search(r"R-hat is above 1.01 for x \((1\.[1-9]|[2-9]).*an improper posterior", said(dist.Flat()))
    assert said(dist.Normal(0, 1e3)) == ""


def test_one_draw_of_one_chain_and_no_rows():
    tiny, said = warnings_of(conjugate(), draws=1, chains=1)
    assert tiny.posterior["mu"].shape == (1, 1)
    assert "too few" in said
    assert_conjugate(sample(conjugate(np.zeros(0))), y=np.zeros(0))


def test_a_derived_quantity_that_is_nan_is_flagged():
    logged = ppl.model(lambda: ppl.deterministic("log", jnp.log(ppl.param("x", dist.Normal(0, 1)))))
    assert "draws of log are NaN" in warnings_of(logged())[1]


def test_gathers_into_few_groups_keep_their_gradient():
    rng = np.random.default_rng(0)
    row, column, y = rng.integers(0, 3, 500), rng.integers(0, 2, 500), rng.normal(size=500)

    @ppl.model
    def cells():
        ppl.observe("y", dist.Normal(ppl.param("a", dist.Flat(), shape=(3, 2))[row, column], 1), y)

    fit = sample(cells())
    assert fit.sample_stats["n_steps"].mean() < 8  # a wrong gradient would still be corrected, but slowly
    inside = (row == 2) & (column == 0)
    assert_follows(fit.posterior["a"][..., 2, 0], stats.norm(y[inside].mean(), inside.sum() ** -0.5))


def test_constant_and_integer_deterministic_sites():
    @ppl.model
    def model():
        ppl.deterministic("three", 3.0)
        ppl.deterministic("table", np.arange(2))
        ppl.deterministic("positive", ppl.param("x", dist.Normal(0, 1)) > 0)
        ppl.param("none", dist.Normal(0, 1), shape=0)

    fit, said = warnings_of(model())
    assert said == ""
    assert_array_equal(fit.posterior["positive"], fit.posterior["x"] > 0)
    assert (fit.posterior["three"] == 3).all()
    assert (fit.posterior["table"] == [0, 1]).all()


@pytest.mark.parametrize("save_warmup", [False, True])
def test_an_interrupt_during_warm_up_returns_only_what_was_stored(save_warmup, monkeypatch):
    def length(self, first, stop):
        if first == 10:
            raise KeyboardInterrupt
        return 5

    monkeypatch.setattr(Runner, "_length", length)
    if save_warmup:
        fit, said = warnings_of(conjugate(), save_warmup=True)
        assert (fit.warmup_posterior.sizes["draw"], fit.posterior.sizes["draw"]) == (10, 0)
        assert "interrupted" in said
    else:
        with pytest.raises(KeyboardInterrupt):
            sample(conjugate())


def test_progress_is_live_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    sample(conjugate(), progress=True)
    assert re.search(r"divergences.*warm-up.*\x1b\[2K.*done.*1000/1000", capsys.readouterr().err, re.DOTALL)


@pytest.mark.sweep
@pytest.mark.parametrize("model", [ppl.LogDensity(lambda x: jnp.sum(x - jnp.exp(x)), 1), schools()], ids=["one", "ten"])
def test_where_blocks_end_changes_no_draw(model, monkeypatch):
    whole = [sample(model, draws=20, seed=seed) for seed in range(4)]
    monkeypatch.setattr(Runner, "_length", lambda *_: 1)
    for seed, fit in enumerate(whole):
        assert_same_draws(sample(model, draws=20, seed=seed), fit)


@pytest.mark.slow
def test_min_ess_holds_for_what_is_drawn_after_the_run():
    @ppl.model
    def squared():  # NUTS mixes in x² more slowly than in x
        ppl.draw("square", dist.Normal(ppl.param("x", dist.Normal(0, 1)) ** 2, 0.01))

    assert az.ess(sample(squared(), min_ess=3000).posterior["square"].values) >= 3000


def test_min_ess_lengthens_exact_draws():
    fit = sample(ppl.model(lambda: ppl.param("z", dist.Bernoulli(0.5)))(), draws=10, min_ess=1001)
    assert fit.posterior["z"].shape == (4, 251)


@pytest.mark.parametrize("setting", [np.timedelta64(1, "D"), [np.longdouble(2)], np.ones(2, np.longdouble)], ids=repr)
def test_an_argument_that_json_cannot_hold_does_not_cost_the_fit(setting):
    @ppl.model
    def scaled(y, setting):
        unit = np.ravel(setting)[0]
        ppl.observe("y", dist.Normal(ppl.param("mu", dist.Normal(0, 1)), float(unit / unit)), y)

    fit = sample(scaled(Y, setting), draws=10, warmup=20)
    assert "y" in ppl.log_likelihood(scaled(Y, setting), fit).log_likelihood
