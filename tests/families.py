"""The one table of distributions. A new family adds a row, and `test_families.py` does the rest."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import linalg, special, stats

from ppl import distributions as dist


class Row(NamedTuple):
    name: str
    make: Callable[..., dist.Distribution]
    parameters: tuple  # all continuous, so that gradients are taken in each
    reference: Callable[..., Any]  # of the same parameters; has SciPy's methods, or some of them
    moments: bool = True


def law(logpdf, cdf=None):
    """A reference from plain formulas."""
    tails = {"logcdf": lambda x: np.log(cdf(x)), "logsf": lambda x: np.log1p(-cdf(x))} if cdf else {}
    return SimpleNamespace(logpdf=logpdf, **tails)


EDGES = np.array([[0, 2], [2, 3], [3, 0], [3, 6], [5, 1], [2, 0]])  # a part of 4, a part of 2, and the island 4


def icar_covariance():
    links, covariance = np.zeros((7, 7)), np.eye(7)
    links[tuple(EDGES.T)] = links[tuple(EDGES.T[::-1])] = 1
    for part in (np.ix_(areas, areas) for areas in ([0, 2, 3, 6], [1, 5])):
        inverse = np.linalg.pinv(np.diag(links[part].sum(0)) - links[part])
        covariance[part] = inverse / stats.gmean(inverse.diagonal())
    return covariance


def dense(moves, shocks, loading, noise, start, spread, length):
    """The mean and covariance of a state-space model's outcomes, and those of its states with their loading."""
    size, loading = len(moves), np.kron(np.eye(length), loading)
    root = np.linalg.inv(np.eye(size * length) - np.kron(np.eye(length, k=-1), moves))
    states = root[:, :size] @ start, root @ linalg.block_diag(spread, *[shocks] * (length - 1)) @ root.T
    return loading @ states[0], loading @ states[1] @ loading.T + np.kron(np.eye(length), noise), *states, loading


def density(d, x):
    return d.pmf(x) if hasattr(d, "pmf") else d.pdf(x)


def truncated(d, low, high):
    below = d.cdf(low - 1 if hasattr(d, "pmf") else low)
    mass = d.cdf(high) - below
    return law(lambda x: np.log(density(d, x) / mass), lambda x: np.minimum((d.cdf(x) - below) / mass, 1))


def censored(d, low, high):
    top = d.sf(high - 1 if hasattr(d, "pmf") else high)
    return law(
        lambda x: np.log(np.where(x == low, d.cdf(low), np.where(x == high, top, density(d, x)))),
        lambda x: np.where(x >= high, 1, d.cdf(x)),
    )


def mixture(weights, parts):
    return law(
        lambda x: np.log(sum(w * density(d, x) for w, d in zip(weights, parts, strict=True))),
        lambda x: sum(w * d.cdf(x) for w, d in zip(weights, parts, strict=True)),
    )


def hurdle(d, p):
    return law(
        lambda x: np.log(np.where(x == 0, p, (1 - p) * density(d, x) / d.sf(0))),
        lambda x: 1 - (1 - p) * d.sf(x) / d.sf(0),
    )


def zero_one_inflated(d, p, share):
    return law(
        lambda x: np.log(np.select([x == 0, x == 1], [p * (1 - share), p * share], (1 - p) * d.pdf(x))),
        lambda x: np.where(x >= 1, 1, p * (1 - share) + (1 - p) * d.cdf(x)),
    )


def categorical(p):
    return stats.rv_discrete(values=(np.arange(len(p)), p))()


def ordinal(noise):
    return lambda eta, cutpoints: categorical(np.diff(noise.cdf(cutpoints - eta), prepend=0, append=1))


def each(logpdf):
    return law(lambda x: np.array([logpdf(one) for one in x]))


def lkj3(eta, matrix):
    # Integrating det^(eta − 1) over the 3 × 3 correlation matrices in closed form (Joe 2006).
    constant = np.pi**1.5 * special.gamma(eta) * special.gamma(eta + 0.5) / special.gamma(eta + 1) ** 2
    return (eta - 1) * np.linalg.slogdet(matrix)[1] - np.log(constant)


def hmm_by_enumeration(initial, moves, means, x):
    paths = np.array(list(itertools.product(range(len(initial)), repeat=len(x))))
    joint = initial[paths[:, 0]] * moves[paths[:, :-1], paths[:, 1:]].prod(1) * stats.norm(means[paths]).pdf(x).prod(1)
    return paths, joint


def ar_covariance(coefficients, scale, length):
    whitening = np.eye(length) - sum(c * np.eye(length, k=-1 - k) for k, c in enumerate(coefficients))
    return scale**2 * np.linalg.inv(whitening.T @ whitening)


def simplex(free):
    xp = np if isinstance(free, np.ndarray) else jnp
    return xp.concatenate([free, 1 - free.sum(-1, keepdims=True)], -1)


def cov(a):
    return a @ a.mT + np.eye(3)


class NegatedExp:
    def forward(self, x):
        return -jnp.exp(x)

    def inverse(self, y):
        return jnp.log(-y)

    def log_det_jacobian(self, x):
        return x


LOC, ROOT = np.array([0.5, -1.0, 2.0]), np.array([[1.0, 0.2, 0.1], [0.7, 0.5, -0.3], [-0.4, 0.1, 0.9]])
FREE, LOGITS, CUTS = np.array([0.2, 0.5]), np.array([0.3, -1.0, 1.2]), np.array([-1.0, 0.5, 2.0])

SCALAR = [
    Row("Normal", dist.Normal, (0.5, 2.0), stats.norm),
    Row("StudentT", dist.StudentT, (9.5, 0.5, 2.0), stats.t),
    Row("Cauchy", dist.Cauchy, (0.5, 2.0), stats.cauchy, False),
    Row("Laplace", dist.Laplace, (0.5, 2.0), stats.laplace),
    Row("Logistic", dist.Logistic, (0.5, 2.0), stats.logistic),
    Row("Gumbel", dist.Gumbel, (0.5, 2.0), stats.gumbel_r),
    Row("SkewNormal", dist.SkewNormal, (0.5, 2.0, -3.0), lambda m, s, a: stats.skewnorm(a, m, s)),
    Row("HalfNormal", dist.HalfNormal, (2.0,), lambda s: stats.halfnorm(0, s)),
    Row("HalfCauchy", dist.HalfCauchy, (2.0,), lambda s: stats.halfcauchy(0, s), False),
    Row("HalfStudentT", dist.HalfStudentT, (9.5, 2.0), lambda n, s: truncated(stats.t(n, 0, s), 0, np.inf)),
    Row("LogNormal", dist.LogNormal, (0.5, 0.4), lambda m, s: stats.lognorm(s, 0, np.exp(m))),
    Row("Exponential", dist.Exponential, (2.0,), lambda r: stats.expon(0, 1 / r)),
    Row("Gamma", dist.Gamma, (2.5, 3.0), lambda a, r: stats.gamma(a, 0, 1 / r)),
    Row(
        "Gamma-mean",
        lambda m, a: dist.Gamma(mean=m, concentration=a),
        (3.0, 2.5),
        lambda m, a: stats.gamma(a, 0, m / a),
    ),
    Row("InverseGamma", dist.InverseGamma, (9.5, 3.0), lambda a, s: stats.invgamma(a, 0, s)),
    Row("Weibull", dist.Weibull, (1.7, 3.0), lambda k, s: stats.weibull_min(k, 0, s)),
    Row("Pareto", dist.Pareto, (9.5, 3.0), lambda a, s: stats.pareto(a, 0, s)),
    Row("Uniform", dist.Uniform, (-1.0, 3.0), lambda a, b: stats.uniform(a, b - a)),
    Row("Beta", dist.Beta, (2.5, 4.0), stats.beta),
    Row(
        "Beta-mean", lambda m, s: dist.Beta(mean=m, precision=s), (0.3, 7.0), lambda m, s: stats.beta(m * s, s - m * s)
    ),
    Row("VonMises", dist.VonMises, (2.5, 1.5), lambda m, k: law(stats.vonmises(k, m).logpdf), False),
    Row("Bernoulli", dist.Bernoulli, (0.3,), stats.bernoulli),
    Row("Bernoulli-logit", lambda v: dist.Bernoulli(logit=v), (0.7,), lambda v: stats.bernoulli(special.expit(v))),
    Row("Binomial", lambda p: dist.Binomial(60, p), (0.7,), lambda p: stats.binom(60, p)),
    Row("Binomial-logit", lambda v: dist.Binomial(5, logit=v), (-0.7,), lambda v: stats.binom(5, special.expit(v))),
    Row("Poisson", dist.Poisson, (14.0,), stats.poisson),
    Row("Poisson-log", lambda v: dist.Poisson(log_rate=v), (0.7,), lambda v: stats.poisson(np.exp(v))),
    Row("NegativeBinomial", dist.NegativeBinomial, (2.5, 0.4), stats.nbinom),
    Row(
        "NegativeBinomial-mean",
        lambda m, r: dist.NegativeBinomial(mean=m, dispersion=r),
        (4.0, 2.5),
        lambda m, r: stats.nbinom(r, r / (r + m)),
    ),
    Row(
        "BetaBinomial",
        lambda a, b: dist.BetaBinomial(12, a, b),
        (0.7, 2.0),
        lambda a, b: law(stats.betabinom(12, a, b).logpmf),
    ),
    Row("Geometric", dist.Geometric, (0.3,), lambda p: stats.geom(p, -1)),
    Row("Categorical", lambda v: dist.Categorical(simplex(v)), (FREE,), lambda v: categorical(simplex(v))),
    Row("Categorical-logit", lambda v: dist.Categorical(logit=v), (LOGITS,), lambda v: categorical(special.softmax(v))),
    Row("OrderedLogistic", dist.OrderedLogistic, (0.3, CUTS), ordinal(stats.logistic)),
    Row("OrderedProbit", dist.OrderedProbit, (0.3, CUTS), ordinal(stats.norm)),
]

COMBINED = [
    Row(
        "Truncated",
        lambda m, a, b: dist.Truncated(dist.Normal(m, 1), a, b),
        (0.5, 3.5, 5.0),
        lambda m, a, b: stats.truncnorm(a - m, b - m, m),
        False,
    ),
    Row(
        "Truncated-high",
        lambda a, b: dist.Truncated(dist.Weibull(a, 2), high=b),
        (1.5, 1.2),
        lambda a, b: truncated(stats.weibull_min(a, 0, 2), 0, b),
        False,
    ),
    Row(
        "Truncated-count",
        lambda p: dist.Truncated(dist.Geometric(p), 2, 7),
        (0.3,),
        lambda p: truncated(stats.geom(p, -1), 2, 7),
        False,
    ),
    Row(
        "Censored",
        lambda m, s: dist.Censored(dist.Logistic(m, s), -1, 2),
        (0.5, 1.0),
        lambda m, s: censored(stats.logistic(m, s), -1, 2),
        False,
    ),
    Row(
        "Censored-count",
        lambda p: dist.Censored(dist.Geometric(p), 1, 5),
        (0.3,),
        lambda p: censored(stats.geom(p, -1), 1, 5),
        False,
    ),
    Row(
        "Mixture",
        lambda w, m: dist.Mixture(simplex(w), dist.Normal(m, 1)),
        (FREE, LOC),
        lambda w, m: mixture(simplex(w), list(map(stats.norm, m))),
    ),
    Row(
        "Mixture-list",
        lambda m, r: dist.Mixture([0.4, 0.6], [dist.Normal(m, 1), dist.Exponential(r)]),
        (-1.0, 2.0),
        lambda m, r: mixture([0.4, 0.6], [stats.norm(m), stats.expon(0, 1 / r)]),
    ),
    Row(
        "ZeroInflated",
        lambda q, p: dist.ZeroInflated(dist.Geometric(q), p),
        (0.3, 0.2),
        lambda q, p: mixture([p, 1 - p], [stats.bernoulli(0), stats.geom(q, -1)]),
    ),
    Row(
        "Hurdle", lambda q, p: dist.Hurdle(dist.Geometric(q), p), (0.3, 0.2), lambda q, p: hurdle(stats.geom(q, -1), p)
    ),
    Row(
        "Hurdle-continuous",
        lambda m, p: dist.Hurdle(dist.LogNormal(m, 0.5), p),
        (0.3, 0.2),
        lambda m, p: hurdle(stats.lognorm(0.5, 0, np.exp(m)), p),
    ),
    Row(
        "ZeroOneInflated",
        lambda a, p, share: dist.ZeroOneInflated(dist.Beta(a, 3), p, share),
        (1.5, 0.3, 0.4),
        lambda a, p, share: zero_one_inflated(stats.beta(a, 3), p, share),
    ),
    Row(
        "Transformed",
        lambda m: dist.Transformed(dist.Normal(m, 0.5), NegatedExp()),
        (0.3,),
        lambda m: law(
            lambda y: stats.lognorm(0.5, 0, np.exp(m)).logpdf(-y), lambda y: stats.lognorm(0.5, 0, np.exp(m)).sf(-y)
        ),
        False,
    ),
]

MULTIVARIATE = [
    Row(
        "MultivariateNormal",
        lambda m, a: dist.MultivariateNormal(m, cov=cov(a)),
        (LOC, ROOT),
        lambda m, a: stats.multivariate_normal(m, cov(a)),
    ),
    Row(
        "MultivariateNormal-chol",
        lambda a: dist.MultivariateNormal(0, chol=np.tri(3) * a),
        (ROOT,),
        lambda a: stats.multivariate_normal(cov=np.tril(a) @ np.tril(a).T),
    ),
    Row(
        "MultivariateNormal-precision",
        lambda a: dist.MultivariateNormal(LOC, precision=cov(a)),
        (ROOT,),
        lambda a: stats.multivariate_normal(LOC, np.linalg.inv(cov(a))),
    ),
    Row(
        "MultivariateStudentT",
        lambda n, m, a: dist.MultivariateStudentT(n, m, cov=cov(a)),
        (9.5, LOC, ROOT),
        lambda n, m, a: stats.multivariate_t(m, cov(a), n),
    ),
    Row("Dirichlet", dist.Dirichlet, (np.array([0.8, 2.0, 3.5]),), lambda a: each(stats.dirichlet(a).logpdf)),
    Row(
        "Multinomial", lambda v: dist.Multinomial(40, simplex(v)), (FREE,), lambda v: stats.multinomial(40, simplex(v))
    ),
    Row(
        "Multinomial-logit",
        lambda v: dist.Multinomial(4, logit=v),
        (LOGITS,),
        lambda v: stats.multinomial(4, special.softmax(v)),
    ),
    Row("LKJ", lambda eta: dist.LKJ(3, eta), (1.7,), lambda eta: each(lambda x: lkj3(eta, x))),
    Row(
        "LKJCholesky",
        lambda eta: dist.LKJCholesky(3, eta),
        (1.7,),
        lambda eta: each(lambda x: lkj3(eta, x @ x.T) + np.log(x[1, 1])),
    ),
    Row(
        "Wishart", lambda n, a: dist.Wishart(n, cov(a)), (4.5, ROOT), lambda n, a: each(stats.wishart(n, cov(a)).logpdf)
    ),
    Row(
        "ZeroSumNormal",
        lambda s: dist.ZeroSumNormal(s, 4),
        (1.5,),
        lambda s: stats.multivariate_normal(cov=s**2 * (np.eye(4) - 0.25), allow_singular=True),
    ),
    Row(
        "RandomWalk",
        lambda m, s, x0: dist.RandomWalk(dist.Normal(m, s), 4, x0),
        (0.3, 1.5, 2.0),
        lambda m, s, x0: stats.multivariate_normal(x0 + m * np.arange(1, 5), s**2 * np.tri(4) @ np.tri(4).T),
    ),
    Row(
        "RandomWalk-positive",
        lambda r: dist.RandomWalk(dist.Exponential(r), 3, 1),
        (2.0,),
        lambda r: law(lambda x: stats.expon(0, 1 / r).logpdf(np.diff(x, prepend=1)).sum(1)),
    ),
    Row(
        "AR",
        lambda c, s: dist.AR(c, s, 5),
        (np.array([0.6, -0.3]), 1.5),
        lambda c, s: stats.multivariate_normal(cov=ar_covariance(c, s, 5)),
    ),
    Row(
        "AR-stationary",
        lambda c, s, m: dist.AR(c, s, 4, start="stationary", mean=m),
        (np.array([0.6, -0.3, 0.2]), 1.5, np.arange(1.0, 5)),
        lambda c, s, m: stats.multivariate_normal(m, ar_covariance(c, s, 200)[-4:, -4:]),
    ),
    Row(
        "AR-start",
        lambda c, x: dist.AR(c, 1.5, 2, start=x),
        (np.array([0.6, -0.3]), np.array([1.0, 2.0])),
        lambda c, x: stats.multivariate_normal([m := c @ x[::-1], c @ [m, x[1]]], ar_covariance(c, 1.5, 2)),
    ),
    Row(
        "RandomWalk-drift",
        lambda d: dist.RandomWalk(dist.Gamma(6, 2), 3, 1, drift=d),
        (np.array([-0.5, -1, -2]),),
        lambda d: law(lambda x: stats.gamma(6, d, 0.5).logpdf(np.diff(x, prepend=1)).sum(1)),
    ),
    Row(
        "StateSpace",
        lambda t, a, h: dist.StateSpace(t / 3, cov(a), LOC, h, 1, 30, length=4),
        (ROOT, ROOT, 0.5),
        lambda t, a, h: stats.multivariate_normal(*dense(t / 3, cov(a), LOC, h, np.ones(3), 30 * np.eye(3), 4)[:2]),
    ),
    Row(
        "ICAR",
        lambda s: dist.ICAR(EDGES, 7, s),
        (1.5,),
        lambda s: stats.multivariate_normal(cov=s**2 * icar_covariance(), allow_singular=True),
    ),
    Row(
        "Independent",
        lambda a: dist.Independent(dist.Gamma(a, 2)),
        (np.array([0.8, 2.0, 3.5]),),
        lambda a: law(lambda x: stats.gamma(a, scale=0.5).logpdf(x).sum(1)),
    ),
    Row(
        "ZeroInflated-rows",
        lambda r, z: dist.ZeroInflated(dist.Independent(dist.Poisson(r)), logit=z),
        (np.array([0.5, 0.2]), 0.3),
        lambda r, z: law(
            lambda x: np.log(special.expit(z) * ~x.any(1) + special.expit(-z) * stats.poisson(r).pmf(x).prod(1))
        ),
    ),
    Row(
        "Hurdle-rows",
        lambda r, z: dist.Hurdle(dist.Independent(dist.Poisson(r)), logit=z),
        (np.array([0.5, 0.2]), 0.3),
        lambda r, z: law(
            lambda x: np.log(
                np.where(
                    x.any(1),
                    special.expit(-z) * stats.poisson(r).pmf(x).prod(1) / -np.expm1(-r.sum()),
                    special.expit(z),
                )
            )
        ),
    ),
    Row(
        "IntervalCensored",
        lambda m: dist.IntervalCensored(dist.Normal(m, 2)),
        (0.5,),
        lambda m: law(lambda x: stats.norm(m, 2).logpdf(x[:, 0])),
        False,
    ),
    Row(
        "HMM",
        lambda a, b, m: dist.HMM(simplex(a), simplex(b), dist.Normal(m[..., None, :], 1), length=4),
        (np.array([0.3]), np.array([[0.8], [0.4]]), np.array([-1.0, 2.0])),
        lambda a, b, m: each(lambda x: np.log(hmm_by_enumeration(simplex(a), simplex(b), m, x)[1].sum())),
    ),
]

UNBATCHED = [
    Row("DiscreteUniform", lambda _: dist.DiscreteUniform(2, 7), (0.0,), lambda _: stats.randint(2, 8)),
    Row(
        "Ordered",
        lambda m: dist.Ordered(dist.Normal(m, 2), 3),
        (0.5,),
        lambda m: law(lambda x: np.log(6) + stats.norm(m, 2).logpdf(x).sum(1)),
        False,
    ),
    Row(
        "Ordered-bounded",
        lambda a: dist.Ordered(dist.Beta(a, 2), 3),
        (1.5,),
        lambda a: law(lambda x: np.log(6) + stats.beta(a, 2).logpdf(x).sum(1)),
        False,
    ),
]

UNIVARIATE = SCALAR + COMBINED
EVERY = UNIVARIATE + MULTIVARIATE + UNBATCHED
