"""Discrete parameters, imputed predictors and weights, against enumeration by brute force and closed forms."""

import itertools

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl._fit.fit import as_fit, dataset, with_data
from ppl._graph import host
from ppl._graph.graph import trace
from ppl._language import planning
from ppl._matching.recording import record_of
from tests.helpers import (
    ARVIZ_1,
    assert_follows,
    assert_mean,
    compilations,
    group_names,
    made_up_fit,
    sample,
    warnings_of,
)

pytestmark = pytest.mark.filterwarnings("error::ppl.SamplingWarning")

Y, GROUP = np.array([-1.2, 0.3, 2.0, 1.1]), np.array([0, 1, 1, 0])

SITES = {
    "one": (lambda p: dist.Categorical([0.2, 0.5, 0.3]), (), [0, 1, 2]),
    "g": (lambda p: dist.Binomial([1, 2], p), (2,), [0, 1, 2]),
    "row": (lambda p: dist.Bernoulli(p), (4,), [0, 1]),
    "other": (lambda p: dist.DiscreteUniform(2, 3), (2,), [2, 3]),
}

USES = {
    "one": [lambda z: jnp.array([1.0, -1, 0.5])[z], lambda z: np.arange(4) > z],
    "g": [lambda z: z[GROUP], lambda z: z.sum(), lambda z: z[0]],
    "row": [lambda z: z, lambda z: jnp.roll(z, 1) * z, lambda z: jnp.where(GROUP, z, 1), lambda z: z[::-1]],
    "other": [lambda z: z[np.array([0, 0, 1, 1])] / 3, lambda z: z[GROUP] / 3],
}


def generated(seed):
    """A model, and the same log joint at arrays of discrete values, written with no statement."""
    rng = np.random.default_rng(seed)
    names = list(rng.choice(list(SITES), rng.integers(1, 4), replace=False))
    uses = [{name: USES[name][rng.integers(len(USES[name]))] for name in names} for _ in range(2)]

    def parts(mu, z):
        mean = mu * sum(uses[0][name](z[name]) for name in names) + np.zeros(4)
        return dist.Normal(mean, 1.0 + uses[1][names[0]](z[names[0]]) ** 2)

    @ppl.model
    def model():
        mu = ppl.param("mu", dist.Normal(0, 1))
        z = {name: ppl.param(name, SITES[name][0](jax.nn.sigmoid(mu)), shape=SITES[name][1]) for name in names}
        ppl.observe("y", parts(mu, z), Y)

    def log_joint(mu, z, kept=True):
        priors = sum(SITES[name][0](jax.nn.sigmoid(mu)).logpdf(z[name]).sum() for name in names)
        return priors + dist.Normal(0, 1).logpdf(mu) + parts(mu, z).logpdf(Y).sum(where=kept)

    each = [itertools.product(SITES[name][2], repeat=int(np.prod(SITES[name][1]))) for name in names]
    columns = zip(names, zip(*itertools.product(*each), strict=True), strict=True)
    return model(), log_joint, {name: np.reshape(values, (-1, *SITES[name][1])) for name, values in columns}


def on_host(function, *arguments):
    return host.evaluate(trace(function, *arguments), arguments)


@pytest.mark.parametrize("seed", range(20))
def test_generated_models_agree_with_brute_force(seed):
    model, log_joint, every = generated(seed)
    truth = on_host(jax.value_and_grad(lambda mu: jax.nn.logsumexp(jax.vmap(log_joint, (None, 0))(mu, every))), 0.7)
    assert_allclose(on_host(jax.value_and_grad(lambda mu: model.logp({"mu": mu})), 0.7), truth, rtol=1e-10)


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("seed", [0, 4, 7])
@pytest.mark.slow
def test_conditional_draws_follow_the_joint_distribution(seed):
    model, log_joint, every = generated(seed)
    fit = sample(model.condition({"mu": 0.7}), draws=3000)
    chances = special.softmax(on_host(jax.vmap(log_joint, (None, 0)), 0.7, every))
    drawn = np.hstack([fit.posterior[name].values.reshape(12_000, -1) for name in every])
    table = np.hstack([values.reshape(len(chances), -1) for values in every.values()])
    products = (drawn[:, :, None] + 1) * (drawn[:, None] + 1)
    expected = np.einsum("a,ai,aj->ij", chances, table + 1, table + 1)
    assert drawn.dtype.kind == "i"
    assert (np.abs(products.mean(0) - expected) < 4.5 * products.std(0) / 12_000**0.5).all()


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
def test_a_second_change_point_may_follow_the_first():
    counts = np.array([0, 1, 5, 6, 1, 0])

    @ppl.model
    def changes():
        start = ppl.param("start", dist.DiscreteUniform(0, 4))
        stop = ppl.param("stop", dist.DiscreteUniform(start + 1, 5))
        ppl.observe("k", dist.Poisson(jnp.where((np.arange(6) >= start) & (np.arange(6) < stop), 5, 1)), counts)

    def joint(a, b):
        return stats.poisson.pmf(counts, np.where((np.arange(6) >= a) & (np.arange(6) < b), 5, 1)).prod() / 5 / (5 - a)

    assert_allclose(np.exp(changes().logp({})), sum(joint(a, b) for a, b in itertools.combinations(range(6), 2)))
    assert_allclose(np.exp(changes().logp({"start": 2})), sum(joint(2, b) for b in (3, 4, 5)))
    assert_allclose(np.exp(changes().logp({"start": 2, "stop": 4})), joint(2, 4))


@ppl.model
def mixture(y, size=None, weights=None):
    p = ppl.param("p", dist.Beta(2, 2))
    centre = ppl.deterministic(
        "centre", jnp.array([-1.0, 2.0])[ppl.param("z", dist.Bernoulli(p), shape=size or len(y))]
    )
    ppl.observe("y", dist.Normal(centre, 1), y, weights=weights)


@pytest.mark.slow
def test_a_rows_own_class_is_summed_out_in_scores_and_new_rows():
    fit, said = warnings_of(model := mixture(Y))
    p, z = fit.posterior["p"].values[..., None], fit.posterior["z"].values
    parts = (1 - p) * stats.norm.pdf(Y, -1), p * stats.norm.pdf(Y, 2)
    assert said == ""
    assert_allclose(fit.posterior["centre"], 3 * z - 1)
    assert_mean((z - parts[1] / sum(parts))[..., 1], 0)
    assert_allclose(ppl.log_likelihood(model, fit).log_likelihood["y"], np.log(sum(parts)))
    assert_allclose(ppl.log_likelihood(mixture(Y[:1]), fit).log_likelihood["y"], np.log(sum(parts))[..., :1])
    assert_follows(
        ppl.posterior_predictive(model, fit, seed=1).posterior_predictive["y"][..., 0] - (3 * z[..., 0] - 1),
        stats.norm(),
    )
    for size in (4, 9):
        assert_mean(ppl.predict(mixture(None, size), fit, seed=1).predictions["y"][..., 0] - (3 * p[..., 0] - 1), 0)
    assert_allclose(sample(model, draws=10, keep="z").posterior["z"], z[:, :10])
    estimate, error = ppl.log_evidence(model, fit, seed=1)
    grid = np.linspace(0, 1, 2001)[:, None]
    by_grid = (
        ((1 - grid) * stats.norm.pdf(Y, -1) + grid * stats.norm.pdf(Y, 2)).prod(1) @ stats.beta.pdf(grid, 2, 2) / 2000
    )
    assert abs(estimate - np.log(by_grid[0])) < 4.5 * error


VISITS = np.array([[1, 0, 0], [0, 0, 0], [1, 1, 0], [0, np.nan, 1], [0, 1, 0]])


@ppl.model
def occupancy(y, weights=None, false_alarm=0.0):
    z = ppl.param("z", dist.Bernoulli(0.4), shape=len(y))
    chance = jnp.where(z[:, None], ppl.param("p", dist.Beta(2, 2)), false_alarm)
    ppl.observe("y", dist.Bernoulli(jnp.repeat(chance, 3)), y.ravel(), weights=weights)


@pytest.mark.parametrize(("weights", "false_alarm"), [(None, 0.0), (np.tile([1, 2, 0.5], 5), 1e-9)])
def test_a_groups_value_is_summed_out_given_its_other_rows(weights, false_alarm):
    model = occupancy(VISITS, weights, false_alarm)
    fit, is_seen = made_up_fit(model, 2, z=1, p=[0.3, 0.6]), ~np.isnan(VISITS)

    def site(y, p):
        powers = 1 if weights is None else weights[:3]
        return sum(
            prior * np.nanprod(stats.bernoulli.pmf(y, q) ** powers) for prior, q in [(0.4, p), (0.6, false_alarm)]
        )

    expected = [[site(y, 0.3) / site(np.where(gap, np.nan, y), 0.3) for gap in np.eye(3)] for y in VISITS]
    found = ppl.log_likelihood(model, fit).log_likelihood["y"]
    assert_allclose(found[0, 0], np.log(expected)[is_seen], atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_scores_given_the_other_rows_agree_with_brute_force(seed):
    model, log_joint, states = generated(seed)
    layout, rng = model._layout(), np.random.default_rng(seed)
    values = {"mu": 0.4} | {
        name: np.broadcast_to(layout.reading.bounds[name][0], SITES[name][1]) for name in layout.summed
    }
    draws = dataset({name: np.asarray(value)[None, None] for name, value in values.items()}, layout)
    record_of(model, layout, draws).write(draws)
    found = ppl.log_likelihood(model, as_fit(with_data({"posterior": draws}, layout)), by_entry=True).log_likelihood[
        "y"
    ]
    row = rng.integers(4)
    totals = [
        special.logsumexp(on_host(jax.vmap(lambda z, kept=kept: log_joint(0.4, z, kept)), states))
        for kept in (True, np.arange(4) != row)
    ]
    assert_allclose(found[0, 0, row], totals[0] - totals[1])


def test_an_outcome_with_no_rows_may_share_a_value():
    model = ppl.model(lambda: ppl.observe("y", dist.Normal(ppl.param("z", dist.Bernoulli(0.5)), 1), np.ones(0)))()
    fit = as_fit({"posterior": dataset({"z": np.ones((1, 2), int)}, None)})
    assert ppl.log_likelihood(model, fit).log_likelihood["y"].shape == (1, 2, 0)


def test_a_value_for_all_rows_does_not_hide_those_of_groups():
    @ppl.model
    def model(y):
        chance = jnp.array([0.3, 0.5])[ppl.param("switch", dist.Bernoulli(0.5))]
        ppl.observe("y", dist.Bernoulli(chance * ppl.param("z", dist.Bernoulli(0.4), shape=30)[np.arange(60) // 2]), y)

    layout = (bound := model(np.tile([1, 0], 30)))._layout()
    fit = as_fit(
        with_data(
            {"posterior": dataset({"switch": np.ones((1, 1), int), "z": np.ones((1, 1, 30), int)}, layout)}, layout
        )
    )
    assert_allclose(ppl.log_likelihood(bound, fit).log_likelihood["y"][0, 0, :2], np.log([0.1 / 0.8, 0.5]))


def test_a_whole_weight_is_so_many_copies_of_the_row():
    weights, at = np.array([2, 0, 3, 1]), lambda model: on_host(lambda p: model.logp({"p": p}), 0.3)
    assert_allclose(at(mixture(Y, weights=weights)), at(mixture(np.repeat(Y, weights))))


@ppl.model
def patterns(y, weights=None):
    z = ppl.param("z", dist.Bernoulli(ppl.param("p", dist.Beta(2, 2))), shape=len(y))
    ppl.observe("y", dist.Bernoulli(jnp.array([[0.1, 0.2, 0.3], [0.8, 0.7, 0.9]])[z]), y, weights=weights)


@ppl.model
def flagged(x, weights=None):
    flag = ppl.observe("x", dist.Bernoulli(ppl.param("p", dist.Beta(2, 2))), x, impute=True, weights=weights)
    ppl.observe("y", dist.Normal(jnp.array([0.0, 2])[flag], 1), np.ones(len(x)), weights=weights)


@pytest.mark.parametrize(
    ("model", "rows", "weights"),
    [
        (patterns, [[1, 0, 1], [0, np.nan, 1], [0, 0, 0]], [5, 2, 0]),
        (mixture, [3.0], [10]),
        (flagged, [1, np.nan, 0, np.nan], [2, 3, 1, 2]),
        (flagged, [1.0, 0], [2, 3]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*left out")
def test_each_copy_of_a_row_has_its_own_class(model, rows, weights):
    each = model(np.array(rows), weights=weights), model(np.repeat(rows, weights, 0))
    assert_allclose(*(on_host(lambda p, one=one: one.logp({"p": p}), 0.3) for one in each))


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
def test_rows_stay_apart_through_loops_and_updates():
    y = np.random.default_rng(0).normal(size=(30, 5))

    def chain(level):
        return dist.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], dist.Normal(level[:, None, None] + np.arange(2), 1))

    @ppl.model
    def model():
        z = ppl.param("z", dist.Bernoulli(0.3), shape=30)
        ppl.observe("y", chain(jnp.ones((30, 2)).at[:, 0].set(z).sum(1)), y)

    parts = [np.log(p) + chain(np.full(30, level)).logpdf(y) for p, level in ((0.7, 1.0), (0.3, 2.0))]
    assert_allclose(model().logp({}), np.logaddexp(*parts).sum())
    with pytest.raises(ppl.ModelError, match="a slice has an end"):
        ppl.model(lambda: ppl.factor("f", jnp.ones(3)[: ppl.param("k", dist.Bernoulli(0.5))]))().logp({})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: ppl.param("z", dist.Poisson(3)), "Truncated"),
        (lambda: ppl.factor("f", jnp.diff(ppl.param("z", dist.Bernoulli(0.5), shape=500))), "as an HMM"),
        (lambda: ppl.param("z", dist.DiscreteUniform(0, 10**12)), "many values"),
        (lambda: ppl.param("z", dist.Binomial(ppl.param("n", dist.Uniform(1, 9)) // 1, 0.5)), "must be known"),
        (lambda: ppl.factor("f", 1 if ppl.param("z", dist.Bernoulli(0.5)) else 0), "jnp.where"),
        (lambda: ppl.param("z", dist.Uniform(0, 1 + ppl.param("k", dist.Bernoulli(0.5)))), "support depends"),
    ],
)
def test_what_cannot_be_summed_out_is_refused(body, message):
    with pytest.raises(ppl.ModelError, match=rf'param\("z".*{message}'):
        sample(ppl.model(body)())


def test_a_value_past_the_end_of_a_table_and_a_wrong_analysis_are_caught(monkeypatch):
    @ppl.model
    def lookup(high):
        z = ppl.param("z", dist.DiscreteUniform(0, high), shape=4)
        ppl.observe("y", dist.Normal(ppl.param("mu", dist.Normal(0, 1), shape=3)[z], 1), Y)

    with pytest.raises(ppl.ModelError, match="indexed by 3"):
        sample(lookup(3))
    element = planning.Reading._element
    monkeypatch.setattr(planning.Reading, "_element", lambda *given: element(*given)[::-1])
    with pytest.raises(ppl.ModelError, match="would get wrong"):
        sample(lookup(2), warmup=0, draws=1)


FRAME = pd.DataFrame({"x": [0.5, None, 1.5, None], "flag": [1, 0, None, 1], "y": Y}, list("abcd"))


@ppl.model
def regression(frame):
    ppl.dim("row", frame.index)
    x = ppl.observe("x", dist.Normal(1, 2), frame["x"], dims="row", impute=True)
    flag = ppl.observe("flag", dist.Bernoulli(0.3), frame["flag"], dims="row", impute=True)
    ppl.observe("y", dist.Normal(x + flag, 1), frame.get("y"), dims="row")


@pytest.mark.slow
def test_missing_predictors_are_imputed_under_their_labels():
    fit, said = warnings_of(model := regression(FRAME))
    x, chances = fit.posterior["x_imputed"], np.array([0.7, 0.3]) * stats.norm.pdf(2.0, [1.5, 2.5])
    assert (said, list(x["x_missing"].values)) == ("", ["b", "d"])
    assert_follows(x.sel(x_missing="b"), stats.norm((1 / 4 + 0.3) / 1.25, 1.25**-0.5))
    assert_mean(fit.posterior["flag_imputed"].sel(flag_missing="c"), chances[1] / chances.sum())
    scores = ppl.log_likelihood(model, fit).log_likelihood
    assert scores["x"].shape[2:] == (2,)
    assert_allclose(scores["y"].sel(row="c"), np.log(chances.sum()))
    drawn = ppl.posterior_predictive(model, fit, seed=1).posterior_predictive["y"]
    assert_follows(drawn.sel(row="a"), stats.norm(1.5))
    new = ppl.predict(regression(FRAME.drop(columns="y").rename({"d": "e"})), fit, seed=1).predictions["y"]
    assert_follows(new.sel(row="b") - x.sel(x_missing="b"), stats.norm())
    assert_follows(new.sel(row="e"), stats.norm(2, 5**0.5))


def test_an_imputed_value_keeps_to_its_rows_support():
    model = ppl.model(lambda: ppl.observe("x", dist.Uniform([0, 5, 7], [1, 6, 9]), [0.5, 5.5, None], impute=True))()
    assert_follows(sample(model).posterior["x_imputed"][..., 0], stats.uniform(7, 2))


@ppl.model
def grouped(y, group, weights=None, by_factor=False):
    codes = ppl.index("g", group)
    effects = ppl.param("effect", dist.Normal(ppl.param("mu", dist.Normal(0, 2)), 1), dims="g")
    if by_factor:
        ppl.factor("y", dist.Normal(effects[codes], 1).logpdf(y), dims="row", likelihood=True)
    else:
        ppl.observe("y", dist.Normal(effects[codes], 1), y, dims="row", weights=weights)


ROWS, LABELS = np.array([-1.2, 0.3, 2.0, 1.1, 0.4, -0.1]), np.array(list("uuvvww"))


def held_out(is_held):
    cov = 4 + (LABELS[:, None] == LABELS) + np.eye(6)
    gain = np.linalg.solve(cov[np.ix_(~is_held, ~is_held)], cov[~is_held]).T
    variance = np.diag(cov - gain @ cov[~is_held])
    return stats.norm.logpdf(ROWS[is_held], gain[is_held] @ ROWS[~is_held], variance[is_held] ** 0.5)


@pytest.mark.slow
def test_cross_validation_matches_the_closed_form_on_one_program():
    model, name = grouped(ROWS, LABELS), "elpd_i" if ARVIZ_1 else "loo_i"
    options = {"seed": 1, "progress": False, "draws": 4000}
    by_group = ppl.cross_validate(model, folds=LABELS, **options)
    with compilations() as seen:
        by_row = ppl.cross_validate(grouped(ROWS, LABELS), folds=6, **options)
    # A density of at most 0.4 and at least 0.05 on average, from over 8,000 effective draws, has an error under 0.03.
    assert_allclose(getattr(by_group, name), np.concatenate([held_out(label == LABELS) for label in "uvw"]), atol=0.09)
    assert_allclose(
        getattr(by_row, name), np.concatenate([held_out(flags) for flags in np.eye(6, dtype=bool)]), atol=0.09
    )
    assert seen == []
    assert (by_group.p if ARVIZ_1 else by_group.p_loo) > 0.5  # a group's own rows say much of it
    assert set(az.compare({"rows": by_row, "groups": by_group}).index) == {"rows", "groups"}
    with pytest.warns(ppl.SamplingWarning, match="without fold u, v, w did not converge"):
        assert ppl.cross_validate(model, folds=LABELS, **options | {"draws": 20}).warning
    with pytest.raises(ppl.ModelError, match="4 labels"):
        ppl.cross_validate(model, folds=GROUP)


@pytest.mark.slow
def test_weights_factors_and_new_levels_in_scores_and_predictions():
    fit, weights = sample(grouped(ROWS, LABELS, np.ones(6))), np.array([1, 0, 2, 1, 1, 0.5])
    terms = stats.norm.logpdf(ROWS, fit.posterior["effect"].values[..., [0, 0, 1, 1, 2, 2]])
    assert_allclose(ppl.log_likelihood(grouped(ROWS, LABELS, by_factor=True), fit).log_likelihood["y"], terms)
    scores = ppl.log_likelihood(grouped(ROWS, LABELS, weights), fit).log_likelihood["y"]
    assert_allclose(scores, (weights * terms)[..., weights > 0])
    typical = ppl.log_likelihood(grouped([3.0], ["x"]), fit, new_levels="typical").log_likelihood["y"]
    assert_allclose(typical[..., 0], stats.norm.logpdf(3, fit.posterior["mu"]))
    few = ppl.predict(grouped(None, ["x"]), fit, new_levels="typical", keep="y", draws=500, seed=1).predictions["y"]
    assert_follows(few[..., 0] - fit.posterior["mu"], stats.norm())
    assert list(few["draw"][:2]) == [0, 2]
    assert {"posterior", "prior", "prior_predictive"} <= group_names(
        ppl.prior_predictive(grouped(ROWS, LABELS), fit=fit, draws=2)
    )
    with pytest.raises(ppl.ModelError, match=r'observe\("y"\): the weight at row 1 is -1'):
        grouped(ROWS, LABELS, [1, -1, 1, 1, 1, 1]).logp({})


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
def test_a_categorical_outcome_goes_by_its_categories_and_keeps_them():
    import polars as pl

    levels, answers, p = ["low", "mid", "high"], ["high", "low", "high"], [0.2, 0.3, 0.5]

    @ppl.model
    def model(y):
        ppl.param("unused", dist.Bernoulli(0.5))
        ppl.observe("y", dist.Categorical(p), y)

    for column in pd.Series(pd.Categorical(answers, levels)), pl.Series(answers, dtype=pl.Enum(levels)):
        assert_allclose(model(column).logp({}), np.log(0.05))
    fit = ppl.posterior_predictive(model(column), sample(model(column), chains=1), seed=1)
    drawn = fit.posterior_predictive["y_class"][fit.posterior_predictive["y"]]
    assert_mean(drawn.values[..., 0] == "high", 0.5)
    reordered = model(pd.Series(pd.Categorical(answers)))
    assert_allclose(ppl.log_likelihood(reordered, fit).log_likelihood["y"][0, 0], np.log([0.5, 0.2, 0.5]))
    assert_allclose(
        dist.OrderedLogistic([0, 1], [-1, 1]).probabilities[1], np.diff(special.expit([-np.inf, -2, 0, np.inf]))
    )


def test_states_are_tabulated_with_no_lookup_for_each_row():
    @ppl.model
    def model():
        shares, chance = ppl.param("shares", dist.Dirichlet(np.ones(3))), ppl.param("chance", dist.Beta(1, 1))
        kind = ppl.param("kind", dist.Categorical(shares), shape=77)
        ppl.observe("y", dist.Bernoulli(chance * kind[:, None] / 2), np.eye(77, 4))

    target = model().log_density()
    graph = trace(jax.grad(target), np.zeros(target.dim))
    costly = [
        equation
        for equation in graph.only(graph.outputs).equations
        if equation.name in ("gather", "scatter-add", "log")
    ]
    assert max(graph.types[variable].size for equation in costly for variable in equation.inputs) < 77
