"""New unknowns, given what was seen of them: their draws, and scores with them integrated out."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import ppl
from ppl import distributions as dist
from ppl._conditional import batches
from tests.helpers import UNIT, assert_follows, assert_mean, assert_normal, given, made_up_fit

pytestmark = [pytest.mark.filterwarnings("error::ppl.SamplingWarning"), pytest.mark.usefixtures("unoptimised")]
NAN, DRAWS = np.nan, 4000
GRID = np.linspace(-12, 12, 24_001)


def predictions(model, fit, new_levels="sample", **options):
    return ppl.predict(model, fit, new_levels=new_levels, seed=1, **options).predictions


def scores(model, fit, name="y", new_levels="sample"):
    return ppl.log_likelihood(model, fit, new_levels=new_levels, seed=1).log_likelihood[name]


def assert_on_grid(draws, log_density, grid=GRID):
    """The draws have the mean, the spread and the tails of this density."""
    weights = special.softmax(log_density)
    assert_mean(draws, mean := weights @ grid)
    assert_mean((draws - mean) ** 2, weights @ (grid - mean) ** 2)
    for level in (0.03, 0.97):
        assert_mean(draws < grid[np.searchsorted(weights.cumsum(), level)], level)


COV, DAYS = np.array([[4, 0.6], [0.6, 0.25]]), np.array([0.0, 1, 2, 5])


@ppl.model
def slopes(subject, day, y):
    code, mean = ppl.index("subject", subject), ppl.param("mean", UNIT, shape=2)
    effects = ppl.param("effects", dist.MultivariateNormal(mean, cov=COV), dims=("subject", "effect"))
    ppl.observe("y", dist.Normal(effects[code, 0] + effects[code, 1] * day, 0.3), y)


@pytest.fixture(scope="module")
def slopes_fit():
    return made_up_fit(slopes(list("aabb"), DAYS, DAYS), DRAWS, mean=[1, -1])


def visits_law():
    design = np.column_stack([np.ones(4), DAYS])
    return design @ [1, -1], design @ COV @ design.T + 0.09 * np.eye(4)


@pytest.mark.slow
def test_a_new_subject_is_predicted_given_three_visits(slopes_fit):
    y, (mean, cov) = np.array([4, 4.5, 5.5, NAN]), visits_law()
    found = predictions(slopes(list("zzzz"), DAYS, y), slopes_fit)["y"].values
    complete = predictions(slopes(list("ww"), DAYS[[0, 3]], np.array([30, 30])), slopes_fit)["y"].values
    assert_normal(found[..., 3], *given(mean, cov, y))
    # Neither the visits that were seen nor a subject with nothing missing inform their own replicates.
    assert_normal(found[..., :3], mean[:3], cov[:3, :3])
    assert_normal(complete, mean[[0, 3]], cov[np.ix_([0, 3], [0, 3])])
    assert_normal(predictions(slopes(list("zzzz"), DAYS, y), slopes_fit, given=())["y"].values, mean, cov)


@pytest.mark.slow
def test_each_visit_of_a_new_subject_is_scored_alone(slopes_fit):
    y, (mean, cov) = np.array([4, 4.5, 5.5, -9]), visits_law()
    found = scores(slopes(list("zzzz"), DAYS, y), slopes_fit.isel(draw=slice(50)))
    assert found.attrs["integration_error"] < 0.02
    expected = stats.norm.logpdf(y, mean, np.diag(cov) ** 0.5)
    assert_allclose(found, np.broadcast_to(expected, found.shape), atol=4.5 * 0.02)


DIFFICULTY = np.linspace(-2, 2, 15)


@ppl.model
def items(people, answers):
    ppl.dim("person", people)
    ability = ppl.param("ability", dist.Normal(0, ppl.param("spread", dist.HalfNormal(1))), dims="person")
    ppl.observe("y", dist.Bernoulli(logit=ability[:, None] - DIFFICULTY), answers, dims=("person", "item"))


@pytest.mark.slow
def test_new_people_are_scored_from_their_answers(monkeypatch):
    fit = made_up_fit(items(list("abc"), np.ones((3, 15))), DRAWS, spread=2)
    answers = np.array([np.ones(15), np.zeros(15), DIFFICULTY < 0.5])
    found = predictions(new := items(list("xyz"), answers), fit, given="y", keep=["ability", "y"])
    for person, row in enumerate(answers):
        likelihood = stats.bernoulli.logpmf(row, special.expit(GRID[:, None] - DIFFICULTY)).sum(1)
        assert_on_grid(found["ability"].values[..., person], likelihood + stats.norm(0, 2).logpdf(GRID))
    assert (found["y"] == answers).all()
    monkeypatch.setattr(batches, "cores", lambda: 1)
    assert_array_equal(predictions(new, fit, given="y", keep="ability")["ability"], found["ability"])
    right = special.softmax(stats.norm(0, 2).logpdf(GRID)) @ special.expit(GRID[:, None] - DIFFICULTY)
    assert_allclose(scores(new, fit.isel(draw=slice(20)))[0, 0], stats.bernoulli.logpmf(answers, right), atol=0.09)


@ppl.model
def measured(x, y):
    true = ppl.param("true", dist.Normal(0, 2), shape=len(x))
    ppl.observe("x", dist.Normal(true, 0.5), x)
    ppl.observe("y", dist.Normal(ppl.param("b", UNIT) * true, 0.2), y)


@pytest.mark.slow
def test_errors_in_variables():
    fit, x = made_up_fit(measured(np.ones(5), np.ones(5)), DRAWS, b=3), np.array([-2.0, 4])
    law = stats.norm(3 * x * 4 / 4.25, np.sqrt(9 * 4 * 0.25 / 4.25 + 0.04))
    for y, options in ((None, {}), (np.zeros(2), {"given": "x"})):
        found = predictions(measured(x, y), fit, **options)["y"].values
        assert_normal(found, law.mean(), np.diag(law.var()))
    assert_allclose(scores(measured(x, np.zeros(2)), fit.isel(draw=[0]))[0, 0], law.logpdf(0))
    with pytest.raises(ppl.ModelError, match=r'observe\("x"\), observe\("y"\) tell of each other.*given='):
        predictions(measured(x, np.zeros(2)), fit)
    with pytest.raises(ppl.ModelError, match="given names 'y', but the outcomes that have values are 'x'"):
        predictions(measured(x, None), fit, given="y")


def test_a_mediator_is_read_as_it_is_and_inferred_where_it_is_missing():
    @ppl.model
    def chain(m, y):
        mediator = ppl.observe("m", dist.Normal(ppl.param("a", UNIT) + np.zeros(len(y)), 1), m)
        ppl.observe("y", dist.Normal(2 * mediator, 1), y)

    fit = made_up_fit(chain(np.ones(5), np.ones(5)), DRAWS, a=0)
    found = predictions(chain(np.array([3, NAN]), np.array([NAN, 5])), fit)
    complete = predictions(chain(np.array([3, NAN]), np.array([5, NAN])), fit)
    assert_follows(found["y"][..., 0], stats.norm(6, 1))
    assert_follows(found["m"][..., 1], stats.norm(2, 0.2**0.5))
    assert_follows(complete["y"][..., 0], stats.norm(0, 5**0.5))


@pytest.mark.parametrize("form", ["series", "steps"])
@pytest.mark.long
def test_a_latent_walk_goes_on_given_later_outcomes(form):
    @ppl.model
    def walk(y):
        ppl.dim("time", np.arange(len(y)))
        if form == "series":
            level = ppl.param("x", dist.RandomWalk(UNIT, len(y)), dims="time")
        else:
            level = jnp.cumsum(ppl.param("x", UNIT, dims="time"))
        ppl.observe("y", dist.Normal(level, 0.5), y, dims="time")

    fit = made_up_fit(walk(np.zeros(4)), DRAWS, x=2 if form == "series" else 0.5)
    later, times = np.array([NAN, 6, NAN, 3, NAN, NAN]), np.arange(1, 7)
    mean, cov = np.full(6, 2.0), np.minimum.outer(times, times) + 0.25 * np.eye(6)
    found = predictions(longer := walk(np.append(np.zeros(4), later)), fit)["y"].values[..., 4:]
    assert_normal(found[..., np.isnan(later)], *given(mean, cov, later))
    expected = stats.norm.logpdf([6, 3], 2, np.diag(cov)[[1, 3]] ** 0.5)
    assert_allclose(scores(longer, fit.isel(draw=[0]))[0, 0, 4:], expected, atol=0.09)


@pytest.mark.slow
def test_an_imputed_predictor_is_learnt_from_the_outcomes_that_are_given():
    @ppl.model
    def line(x, y):
        x = ppl.observe("x", dist.Gamma(3, ppl.param("rate", dist.HalfNormal(1))), x, impute=True)
        ppl.observe("y", dist.Normal(x, 0.3), y)

    fit, new = made_up_fit(line(np.ones(5), np.ones(5)), DRAWS, rate=1), line(np.array([NAN, 1]), np.array([0.2, 1]))
    joint = stats.gamma(3).logpdf(GRID) + stats.norm.logpdf(0.2, GRID, 0.3)
    assert_on_grid(predictions(new, fit, given="y")["x"].values[..., 0], joint)
    assert_follows(predictions(new, fit)["x"][..., 0], stats.gamma(3))
    found = scores(new, fit.isel(draw=slice(20)))[..., 0]
    assert_allclose(found, special.logsumexp(joint) + np.log(GRID[1] - GRID[0]), atol=0.09)


CASES = {
    "two modes": (UNIT, lambda u: dist.Normal((u - 0.3) ** 2, 0.1), 2, lambda u: stats.norm((u - 0.3) ** 2, 0.1)),
    "an outlier": (UNIT, lambda u: dist.StudentT(2, u, 0.05), 4, lambda u: stats.t(2, u, 0.05)),
    "a kink": (UNIT, lambda u: dist.Laplace(u, 0.2), 1, lambda u: stats.laplace(u, 0.2)),
    "a window": (UNIT, lambda u: dist.Uniform(u - 1, u + 1), 1, lambda u: stats.uniform(u - 1, 2)),
    "a far count": (UNIT, lambda u: dist.Poisson(log_rate=u), 900, lambda u: stats.poisson(np.exp(u))),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep
def test_awkward_conditionals_match_quadrature(case):
    prior, outcome, y, truth = CASES[case]
    model = ppl.model(lambda y: ppl.observe("y", outcome(ppl.param("u", prior, shape=len(y))), y))
    fit, law = made_up_fit(model(np.ones(3)), DRAWS), truth(GRID)
    joint = stats.norm.logpdf(GRID) + (law.logpmf(y) if case == "a far count" else law.logpdf(y))
    assert_on_grid(predictions(model(np.array([y])), fit, given="y", keep="u")["u"].values[..., 0], joint)
    found = scores(model(np.array([y])), fit.isel(draw=slice(40)))
    errors = found.values - special.logsumexp(joint) - np.log(GRID[1] - GRID[0])
    assert np.sqrt((errors**2).mean()) < 3 * max(found.attrs["integration_error"], 0.005) < 0.1


@pytest.mark.long
def test_a_new_group_whose_rows_have_classes_of_their_own():
    @ppl.model
    def model(group, y):
        code = ppl.index("g", group)
        level = ppl.param("level", dist.Normal(0, ppl.param("s", dist.HalfNormal(1))), dims="g")
        kind = ppl.param("kind", dist.Bernoulli(0.3), shape=len(y))
        ppl.observe("y", dist.Normal(level[code] + 3 * kind, 0.5), y)

    fit, y = made_up_fit(model(list("aabbb"), np.ones(5)), DRAWS, s=2, kind=0), np.linspace(1, 2, 24)
    rows = np.log(0.7 * stats.norm.pdf(y, GRID[:, None], 0.5) + 0.3 * stats.norm.pdf(y, GRID[:, None] + 3, 0.5))
    found = predictions(model(["z"] * 2, y[:2]), fit, given="y", keep="level")["level"].sel(g="z").values
    assert_on_grid(found, rows[:, :2].sum(1) + stats.norm(0, 2).logpdf(GRID))
    expected = np.log(special.softmax(stats.norm(0, 2).logpdf(GRID)) @ np.exp(rows))
    assert_allclose(scores(model(["z"] * 24, y), fit.isel(draw=[0]))[0, 0], expected, atol=0.09)


@pytest.mark.long
def test_a_new_simplex_matches_its_conjugate_posterior():
    @ppl.model
    def model(counts):
        shares = ppl.param("shares", dist.Dirichlet([1, 2, 3]), shape=counts.shape)
        ppl.observe("y", dist.Multinomial(counts.sum(1), shares), counts)

    fit, counts = made_up_fit(model(np.ones((5, 3))), DRAWS, shares=1 / 3), np.array([[9, 0, 1], [2, 2, 2]])
    assert_follows(predictions(model(counts), fit, given="y", keep="shares")["shares"][..., 0, 1], stats.beta(2, 14))
    expected = stats.dirichlet_multinomial.logpmf(counts, [1, 2, 3], counts.sum(1))
    assert_allclose(scores(model(counts), fit.isel(draw=[0]))[0, 0], expected, atol=0.09)


def test_a_unit_that_is_too_large_is_refused():
    @ppl.model
    def crossed(a, b, y):
        a, b = ppl.index("a", a), ppl.index("b", b)
        ppl.observe("y", dist.Normal(ppl.param("u", UNIT, dims="a")[a] + ppl.param("v", UNIT, dims="b")[b], 1), y)

    fit, rows = made_up_fit(crossed([0, 0, 1], [0, 1, 1], np.ones(3))), np.arange(10, 510)
    with pytest.raises(ppl.ModelError, match=r'param\("u"\), param\("v"\).*limit is 200; fit the model again'):
        predictions(crossed(rows // 2, (rows + 1) // 2, np.ones(500)), fit, dict.fromkeys("ab", "sample"), given="y")


@ppl.model
def sites(site, y, weights=None, dims="site"):
    code = ppl.index("site", site)
    wet = ppl.param("wet", dist.Bernoulli(0.4), dims=dims, shape=len(set(site)))
    ppl.observe("y", dist.Bernoulli(0.1 + 0.7 * wet[code]), y, weights=weights)


@pytest.mark.slow
def test_a_whole_weight_is_so_many_copies_or_is_refused():
    assert_allclose(sites(list("ab"), [0, 1], [3, 2]).logp({}), sites(list("aaabb"), [0, 0, 0, 1, 1]).logp({}))
    with pytest.raises(ppl.ModelError, match=r'param\("wet"\) is looked up by weighted rows'):
        sites(list("ab"), [0, 1], [3, 2], dims=None).logp({})
    imputed = ppl.model(lambda: ppl.observe("x", UNIT, [NAN, 1], impute=True, weights=[2, 1]))
    with pytest.raises(ppl.ModelError, match="a weighted row reads an imputed value"):
        imputed().logp({"x_imputed": 0})


def test_a_site_keeps_its_class_and_a_new_one_learns_it():
    fit = made_up_fit(sites(list("aabb"), np.ones(4)), DRAWS, wet=0)
    assert_allclose(scores(sites(["a"], [1]), fit), np.log(0.1))
    assert_allclose(
        scores(sites(["z", "z"], [1, 1], [1, 3]), fit, new_levels={"site": "sample"})[0, 0],
        np.log(0.38) * np.array([1, 3]),
    )
    chance = 0.4 * 0.8**2 / (0.4 * 0.8**2 + 0.6 * 0.1**2)
    assert_mean(
        predictions(sites(["z", "z"], [1, NAN], [2, 1]), fit, {"site": "sample"})["y"][..., 1], 0.1 + 0.7 * chance
    )
