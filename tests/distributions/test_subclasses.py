"""A subclass of a built-in family inherits only what still holds for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from ppl import distributions as dist

pytestmark = pytest.mark.usefixtures("unoptimised")


class Plain(dist.Normal):
    pass


class Positive(dist.Normal):
    support = dist.supports.positive


class Folded(Positive):
    def logcdf(self, x):
        return jnp.log(2 * jnp.exp(dist.Normal.logcdf(self, x)) - 1)


class ShiftedCdf(dist.Normal):
    def logcdf(self, x):
        return super().logcdf(x - 3)


class ShiftedSf(dist.Normal):
    def logsf(self, x):
        return super().logsf(x - 3)


@pytest.mark.parametrize(
    "ask",
    [
        lambda d: d.variance,
        lambda d: d.logcdf(1),
        lambda d: d.logsf(1),
        lambda d: d.icdf(0.25),
        lambda d: dist.Truncated(d, high=1).logpdf(0.5),
        lambda d: dist.ZeroInflated(d, 0.5).logcdf(1),
    ],
)
def test_a_narrowed_support_does_not_inherit_the_variance_or_the_tails(ask):
    with pytest.raises(ppl.ModelError, match=r"has no|has none"):
        ask(Positive(0, 1))


def test_an_unchanged_support_inherits_them():
    assert Plain(0, 2).variance == 4
    assert_allclose(dist.Censored(Plain(0, 2), high=1).logpdf(1), stats.norm(0, 2).logsf(1))


@pytest.mark.parametrize(
    ("kind", "law"), [(ShiftedCdf, stats.norm(3)), (ShiftedSf, stats.norm(3)), (Folded, stats.halfnorm())]
)
def test_one_overridden_tail_gives_the_other(kind, law):
    assert_allclose(dist.Censored(kind(0, 1), 1, 2).logpdf([1, 2]), [law.logcdf(1), law.logsf(2)])


def test_gaps_are_drawn_by_the_overriding_sample():
    class Far(dist.MultivariateNormal):
        def logpdf(self, x):
            return super().logpdf(x - 100)

        def sample(self, key, shape=()):
            return super().sample(key, shape) + 100

    assert (Far(0, cov=np.eye(2))._draw_missing(jax.random.key(0), jnp.zeros(2), np.ones(2, bool)) > 90).all()


def test_a_subclass_can_be_the_step_of_a_walk():
    model = ppl.model(lambda: ppl.param("x", dist.RandomWalk(Plain(0, ppl.param("s", dist.HalfFlat())), 2)))()
    assert_allclose(model.logp({"x": [1, 3], "s": 2}), stats.norm(0, 2).logpdf([1, 2]).sum())


@pytest.mark.parametrize("ask", [lambda d: d.sample(jax.random.key(0)), lambda d: dist.Censored(d, high=1).logpdf(1)])
def test_an_overridden_density_does_not_inherit_the_draws_or_the_tails(ask):
    class Shifted(dist.Normal):
        def logpdf(self, x):
            return super().logpdf(x - 3)

    with pytest.raises(ppl.ModelError, match=r"has no|has none"):
        ask(Shifted(0, 1))


class Heavier(Plain):
    def logpdf(self, x):
        return dist.Laplace(self.loc, self.scale).logpdf(x)


@pytest.mark.parametrize(
    "ask", [lambda d: d.sample(jax.random.key(0)), lambda d: d.logcdf(1), lambda d: d.mean, lambda d: d.variance]
)
def test_a_density_overridden_a_level_further_down_inherits_no_more(ask):
    with pytest.raises(ppl.ModelError, match="has no"):
        ask(Heavier(0, 1))


def test_an_override_may_build_on_its_family_through_any_other_subclass():
    class Far(Plain):
        def logpdf(self, x):
            return super().logpdf(x - 100)

        def sample(self, key, shape=()):
            return super().sample(key, shape) + 100

    class Both(Plain, ShiftedCdf):
        pass

    assert 90 < Far(0, 1).sample(jax.random.key(0)) < 110
    assert_allclose(Both(0, 1).logcdf(1), stats.norm(3).logcdf(1))


def test_a_subclass_of_a_family_with_no_cdf_has_none():
    class Joint(dist.MultivariateNormal):
        pass

    with pytest.raises(ppl.ModelError, match="no logcdf, and so no icdf"):
        Joint(0, cov=np.eye(2)).icdf(0.5)


def test_an_overridden_mean_builds_on_the_mean_of_the_family():
    class Shifted(ShiftedCdf):
        def logpdf(self, x):
            return super().logpdf(x - 3)

        @property
        def mean(self):
            return super().mean + 3

    assert Shifted(1, 1).mean == 4


def test_a_family_of_vectors_says_that_it_has_no_cdf():
    with pytest.raises(ppl.ModelError, match="Dirichlet has no logcdf"):
        dist.Dirichlet(np.ones(3)).logcdf(1.0)
