"""What a formula's fit holds, and that predictions need no more."""

import gc
import shutil
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from ppl._fit.fit import as_fit, groups_of
from ppl._fit.restating import restated_start
from ppl._language.interpreter import Context, Handler, interpret
from tests.formulas import format_3
from tests.formulas.helpers import FIXTURES, TABLE, N, as_posterior, regression
from tests.helpers import assert_mean, sample

ROWS = TABLE.drop(columns="y")
SHORT = {"chains": 1, "warmup": 30, "draws": 20}


def joined(fits):
    groups = groups_of(fits[0], "test")
    for name in ("posterior", "sample_stats"):
        by_fit = [groups_of(fit, "test")[name] for fit in fits]
        groups[name] = xr.concat(by_fit, "chain", join="outer").assign_coords(chain=range(len(fits)))
    return as_fit(groups)


@pytest.mark.usefixtures("unoptimised")
def test_a_fit_holds_what_a_user_would_report_and_predicts_from_that():
    priors = {"z": dist.Normal(0, 1), "size.sd": dist.HalfNormal(1)}
    formula = "x + z + s(x, size=4) + (1 + x | g) + (1 + z | size)"
    fit = as_posterior(regression(TABLE, formula, priors=priors))
    groups = [f"mu.{group}.{part}" for group in ("g", "size") for part in ("effect", "sd", "corr")]
    smooth = ["mu.s(x, size=4).values", "mu.s(x, size=4).wiggliness"]
    assert set(fit.posterior.data_vars) == {"mu.b", *groups, *smooth, "mean", "sigma"}
    assert "mu.b[z]" in az.summary(fit, var_names=["mu.b"], kind="stats").index
    found = ppl.predict(regression(ROWS[:3], formula, priors=priors), fit).predictions
    assert_allclose(found["mean"], fit.posterior["mean"].values[..., :3], atol=1e-9)
    for name in ("mu.g.sd", "mu.g.corr", "mu.size.sd", "mu.size.corr"):
        assert_allclose(found[name], fit.posterior[name], atol=1e-9)


def test_a_start_may_have_the_names_that_a_fit_shows():
    """The mode of a density that has two says where the climb began."""

    @ppl.model
    def either_sign():
        mean = ppl.terms("mu", "0 + x", {"x": [100.0]}, scale=3)
        ppl.observe("square", dist.Normal(mean**2, 1), [9.0])

    for sign in (-1, 1):
        mode = ppl.optimize(either_sign(), init={"mu.b": [sign * 0.02]}, seed=1)
        assert np.sign(mode["mu.standard_b"]) == sign


@pytest.mark.slow
def test_a_draw_starts_a_fit_that_keeps_the_same_names():
    model = regression(TABLE, "x + s(z, size=4, by=arm) + (1 + z | g)", priors={"x": dist.Normal(0, 1)})
    draw = dict(as_posterior(model).posterior.isel(chain=0, draw=0).data_vars)
    shown = [name for name in draw if name != "mean"]
    still = ppl.NUTS(max_depth=1, step_size=1e-9)
    fit = sample(model, sampler=still, init=[draw], keep=shown, chains=1, warmup=0, draws=4)
    assert set(fit.posterior.data_vars) == set(shown)
    for name in shown:
        assert_allclose(fit.posterior[name][0, 0], draw[name], atol=1e-4)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"mu.b": [1, 2, 3]}, r"of the shape \(2,\)"),
        ({"mu.g.sd": [1, 1]}, "give both"),
        ({"mu.s(z).values": [1, 2]}, "each of its 10 knots"),
    ],
)
def test_a_start_that_cannot_be_used_is_refused(init, message):
    with pytest.raises(ppl.ModelError, match=message):
        restated_start(init, regression(TABLE, "x + s(z) + (1 + z | g)")._layout())


def imputed_tables():
    generator = np.random.default_rng(1)
    return [TABLE.assign(x=TABLE["x"].mask(TABLE.index < 40, generator.normal(50, 10, N))) for _ in range(2)]


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
def test_fits_to_imputed_tables_join_by_chain():
    pooled = joined([sample(regression(table, "x + z"), **SHORT) for table in imputed_tables()])
    assert list(pooled.posterior.data_vars) == ["mu.b", "mean", "sigma"]
    found = ppl.predict(regression({"x": [90.0], "z": [2.0]}, "x + z"), pooled).predictions["mean"]
    assert_allclose(found[..., 0], pooled.posterior["mu.b"].values @ [1, 90, 2])


@pytest.mark.slow
def test_so_do_those_with_group_slopes_and_a_curve_of_a_whole_column():
    formula = "x + s(z) + (1 + x | g)"
    fits = [sample(regression(table, formula), **SHORT) for table in imputed_tables()]
    *apart, pooled = (ppl.predict(regression(ROWS[:3], formula), fit) for fit in (*fits, joined(fits)))
    assert_allclose(pooled.predictions["mean"], np.concatenate([each.predictions["mean"] for each in apart]))


@pytest.mark.parametrize("formula", ["scale(x) + z", pytest.param("s(x)", marks=pytest.mark.slow)])
def test_chains_whose_draws_mean_different_things_are_refused(formula):
    pooled = joined([sample(regression(table, formula), **SHORT) for table in imputed_tables()])
    with pytest.raises(ppl.ModelError, match="make this call with each fit"):
        ppl.predict(regression(ROWS[:3], formula), pooled)


@pytest.mark.slow
def test_coefficients_that_rounding_has_spoilt_are_not_predicted_from():
    table = TABLE.assign(x=TABLE["x"] + 2000)
    fit = sample(regression(table, "x + I(x^2) + I(x^3)"), dtype="float32", **SHORT)
    found = ppl.predict(regression(table.drop(columns="y"), "x + I(x^2) + I(x^3)"), fit).predictions["mean"]
    assert_allclose(found, fit.posterior["mean"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_fit_of_format_3_predicts_as_it_did():
    fit = ppl.load(FIXTURES / "fit-3-formula.nc")
    found = ppl.predict(format_3.with_priors(format_3.NEW_ROWS), fit).predictions["mean"]
    assert_allclose(found, np.load(FIXTURES / "fit-3-formula-mean.npy"), atol=1e-9)
    ppl.posterior_predictive(format_3.with_priors(format_3.ROWS), fit, seed=1)  # which compares the fit's log density


@pytest.mark.slow
def test_a_checkpoint_of_format_3_goes_on(tmp_path):
    path = shutil.copy(FIXTURES / "checkpoint-3-formula.db", tmp_path)
    fit = sample(format_3.with_defaults(format_3.ROWS), draws=8, checkpoint=path, **format_3.RUN)
    assert_allclose(fit.posterior["mu.b"][:, :4], np.load(FIXTURES / "checkpoint-3-formula-b.npy"), rtol=0)


@ppl.model
def imputing(df, predictor):
    x = ppl.observe("x", dist.Normal(50, 10), df["x"], impute=True)
    mean = ppl.deterministic("mean", predictor({**df, "x": x}))
    ppl.observe("y", dist.Normal(mean, 0.5), df.get("y"))


def formula_of(text):
    return lambda columns: ppl.terms("mu", text, columns, scale=3)


GAPS = TABLE.assign(x=TABLE["x"].mask(TABLE.index % 4 == 0), y=0.5 * TABLE["y"] + 0.2 * (TABLE["x"] - 50))


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
def test_an_imputed_predictor_stands_in_linear_terms():
    prior = ppl.prior_predictive(imputing(GAPS, formula_of("x * flag + (0 + x | g)")), draws=5, seed=1).prior
    x = np.tile(GAPS["x"], (5, 1))
    x[:, ::4] = prior["x_imputed"][0]
    b = prior["mu.b"].values[0].T[..., None]
    by_group = prior["mu.g.effect"].sel(g=GAPS["g"].to_numpy(object)).values[0, ..., 0]
    flag = GAPS["flag"].to_numpy()
    assert_allclose(prior["mean"][0], b[0] + b[2] * flag + x * (b[1] + b[3] * flag + by_group), atol=1e-9)


@pytest.mark.slow
def test_its_slope_is_that_of_the_term_written_by_hand():
    def by_hand(columns):
        return ppl.param("level", dist.Normal(0, 3)) + ppl.param("slope", dist.Normal(0, 0.3)) * (columns["x"] - 50)

    fit = sample(imputing(GAPS, predictor := formula_of("x")))
    slopes = sample(imputing(GAPS, by_hand)).posterior["slope"]
    assert_mean(fit.posterior["mu.b"].values[..., 1] - slopes.values, 0)
    found = ppl.predict(imputing({"x": [60, np.nan]}, predictor), fit, seed=1).predictions["mean"].values
    b = fit.posterior["mu.b"].values
    assert_allclose(found[..., 0], b @ [1, 60])
    assert_mean(((found[..., 1] - b @ [1, 50]) / b[..., 1]) ** 2, 100)


@pytest.mark.parametrize(
    ("predictor", "remedy"),
    [
        (formula_of("log(x)"), "transform the column before it is imputed"),
        (formula_of("s(x)"), "only by itself or in an interaction"),
        (lambda columns: ppl.terms("mu", "x", {"x": columns["x"] - 50}, scale=1), "add its term yourself"),
        (lambda columns: ppl.terms("mu", "x", TABLE.assign(x=columns["x"]), scale=1), "give ppl.terms a dict"),
        (lambda columns: ppl.spline("f", columns["x"], scale=1), "give it a linear or polynomial term"),
    ],
)
def test_elsewhere_it_is_refused_with_the_remedy(predictor, remedy):
    with pytest.raises(ppl.ModelError, match=remedy):
        ppl.sample(imputing(GAPS, predictor))


class Ones(Handler):
    def param(self, site):
        return np.ones(site.shape)


def run_formula(number):
    """Another formula and another table each time, with nothing traced."""
    table = TABLE.assign(x=TABLE["x"] + number)
    formula = f"0 + C(k, reference=2) + I(x + {number}) + (1 | g:arm)"
    interpret(lambda: ppl.terms("mu", formula, table, scale=1), Context(), Ones())


def test_threads_leave_the_warning_filters_as_they_were(monkeypatch):
    """A pause after each filter that pandas sets makes threads overlap there, if they can."""
    set_filter = warnings.simplefilter

    def set_filter_and_pause(*arguments):
        set_filter(*arguments)
        time.sleep(0.001)

    run_formula(0)
    before = list(warnings.filters)
    monkeypatch.setattr(warnings, "simplefilter", set_filter_and_pause)
    with ThreadPoolExecutor(4) as threads:
        for start in range(0, 32, 4):
            list(threads.map(run_formula, range(start, start + 4)))
            assert warnings.filters == before


@pytest.mark.slow
def test_no_memory_is_kept_for_each_call():
    counts = []
    for numbers in (range(260), range(260, 360)):  # the first fill the cache of parsed formulas
        for number in numbers:
            run_formula(number)
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[1] - counts[0] < 100 * 10, "one parsed formula, or one table, takes dozens of blocks"
