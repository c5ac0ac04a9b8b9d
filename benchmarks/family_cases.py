"""A likelihood for each family, with a predictor `eta` for each row and one positive unknown `s`.

Each comes with the NumPy or SciPy call that makes the same draws, where there is one.
"""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from scipy import special, stats

import ppl
from ppl import distributions as dist

CUTS = np.array([-1.0, -0.2, 0.5, 1.3])
THREE = np.array([-1.0, 0.0, 1.0])
COV = 0.5 + 0.5 * np.eye(3)
STICKY = 0.1 + 0.7 * np.eye(3)
EXP = SimpleNamespace(forward=jnp.exp, inverse=jnp.log, log_det_jacobian=lambda x: x)
exp = jnp.exp


def vector(eta):
    return eta[:, None] * THREE


def follow_up(eta):
    """A censoring time for each row."""
    return np.linspace(0.5, 3, len(eta))


def beta(eta, s):
    return dist.Beta(5 * s * sigmoid(eta), 5 * s * sigmoid(-eta))


def negative_binomial(eta, s):
    return dist.NegativeBinomial(mean=exp(eta), dispersion=s)


FAMILIES = {
    "Normal": dist.Normal,
    "StudentT": lambda eta, s: dist.StudentT(4 * s, eta, s),
    "Cauchy": dist.Cauchy,
    "Laplace": dist.Laplace,
    "Logistic": dist.Logistic,
    "Gumbel": dist.Gumbel,
    "SkewNormal": lambda eta, s: dist.SkewNormal(eta, s, 2 * s),
    "HalfNormal": lambda eta, s: dist.HalfNormal(exp(eta)),
    "HalfCauchy": lambda eta, s: dist.HalfCauchy(exp(eta)),
    "HalfStudentT": lambda eta, s: dist.HalfStudentT(4 * s, exp(eta)),
    "LogNormal": dist.LogNormal,
    "Exponential": lambda eta, s: dist.Exponential(exp(-eta)),
    "Gamma": lambda eta, s: dist.Gamma(2 * s, exp(-eta)),
    "InverseGamma": lambda eta, s: dist.InverseGamma(2 * s, exp(eta)),
    "Weibull": lambda eta, s: dist.Weibull(s, exp(eta)),
    "Pareto": lambda eta, s: dist.Pareto(exp(eta), 1),
    "Uniform": lambda eta, s: dist.Uniform(-5, 5 + eta),
    "Beta": beta,
    "Beta, by its mean": lambda eta, s: dist.Beta(mean=sigmoid(eta), precision=5 * s),
    "VonMises": dist.VonMises,
    "Bernoulli, logit": lambda eta, s: dist.Bernoulli(logit=eta),
    "Bernoulli, probit": lambda eta, s: dist.Bernoulli(ppl.special.ndtr(eta)),
    "Binomial": lambda eta, s: dist.Binomial(20, logit=eta),
    "Poisson": lambda eta, s: dist.Poisson(log_rate=eta),
    "NegativeBinomial": negative_binomial,
    "BetaBinomial": lambda eta, s: dist.BetaBinomial(20, 5 * s * sigmoid(eta), 5 * s * sigmoid(-eta)),
    "Geometric": lambda eta, s: dist.Geometric(sigmoid(eta)),
    "Categorical": lambda eta, s: dist.Categorical(logit=vector(eta)),
    "OrderedLogistic": lambda eta, s: dist.OrderedLogistic(eta, s * CUTS),
    "OrderedProbit": lambda eta, s: dist.OrderedProbit(eta, s * CUTS),
    "Censored normal": lambda eta, s: dist.Censored(dist.Normal(eta, s), low=0),
    "Censored Weibull": lambda eta, s: dist.Censored(dist.Weibull(s, exp(eta)), high=follow_up(eta)),
    "Censored gamma": lambda eta, s: dist.Censored(dist.Gamma(2 * s, exp(-eta)), high=2 * follow_up(eta)),
    "IntervalCensored": lambda eta, s: dist.IntervalCensored(dist.Normal(eta, s)),
    "Truncated normal": lambda eta, s: dist.Truncated(dist.Normal(eta, s), low=0),
    "Truncated Poisson": lambda eta, s: dist.Truncated(dist.Poisson(log_rate=eta), low=1),
    "ZeroInflated Poisson": lambda eta, s: dist.ZeroInflated(dist.Poisson(log_rate=eta), 0.3 / s),
    "ZeroInflated negative binomial": lambda eta, s: dist.ZeroInflated(negative_binomial(eta, s), logit=-eta),
    "Hurdle Poisson": lambda eta, s: dist.Hurdle(dist.Poisson(log_rate=eta), 0.3 / s),
    "Hurdle negative binomial": lambda eta, s: dist.Hurdle(negative_binomial(eta, s), logit=-eta),
    "ZeroOneInflated": lambda eta, s: dist.ZeroOneInflated(beta(eta, s), 0.3 / s, 0.5),
    "Mixture": lambda eta, s: dist.Mixture([0.2, 0.3, 0.5], dist.Normal(vector(eta), s)),
    "Transformed": lambda eta, s: dist.Transformed(dist.Normal(eta, s), EXP),
    "Multinomial": lambda eta, s: dist.Multinomial(20, logit=vector(eta)),
    "Dirichlet": lambda eta, s: dist.Dirichlet(5 * exp(vector(eta))),
    "MultivariateNormal": lambda eta, s: dist.MultivariateNormal(vector(eta), cov=s * COV),
    "MultivariateStudentT": lambda eta, s: dist.MultivariateStudentT(4 * s, vector(eta), cov=s * COV),
    "ZeroSumNormal": lambda eta, s: dist.ZeroSumNormal(exp(eta), 3),
    "ICAR": lambda eta, s: dist.ICAR([[0, 1], [1, 2]], 3, exp(eta)),
    "Ordered": lambda eta, s: dist.Ordered(dist.Normal(eta[:, None], s), 3),
    "Independent": lambda eta, s: dist.Independent(dist.Normal(vector(eta), s)),
    "LKJ": lambda eta, s: dist.LKJ(3, 2 * exp(eta)),
    "LKJCholesky": lambda eta, s: dist.LKJCholesky(3, 2 * exp(eta)),
    "Wishart": lambda eta, s: dist.Wishart(5 + eta, s * COV),
    "RandomWalk": lambda eta, s: dist.RandomWalk(dist.Normal(eta, s), 10),
    "AR": lambda eta, s: dist.AR([0.5], s, 10, mean=eta[:, None]),
    "HMM": lambda eta, s: dist.HMM(STICKY[0], STICKY, dist.Normal(vector(eta)[:, None], s), length=10),
    "StateSpace": lambda eta, s: dist.StateSpace(1, s, 1, 1, 0, 1, mean=eta[:, None], length=10),
}

# Each takes a NumPy generator and `eta`, and `s` is 1.
NUMPY_DRAWS = {
    "Normal": lambda rng, eta: rng.normal(eta),
    "StudentT": lambda rng, eta: eta + rng.standard_t(4, len(eta)),
    "Cauchy": lambda rng, eta: eta + rng.standard_cauchy(len(eta)),
    "Laplace": lambda rng, eta: rng.laplace(eta),
    "Logistic": lambda rng, eta: rng.logistic(eta),
    "Gumbel": lambda rng, eta: rng.gumbel(eta),
    "SkewNormal": lambda rng, eta: stats.skewnorm.rvs(2, eta, random_state=rng),
    "HalfNormal": lambda rng, eta: abs(rng.normal(0, np.exp(eta))),
    "HalfCauchy": lambda rng, eta: np.exp(eta) * abs(rng.standard_cauchy(len(eta))),
    "HalfStudentT": lambda rng, eta: np.exp(eta) * abs(rng.standard_t(4, len(eta))),
    "LogNormal": lambda rng, eta: rng.lognormal(eta),
    "Exponential": lambda rng, eta: rng.exponential(np.exp(eta)),
    "Gamma": lambda rng, eta: rng.gamma(2, np.exp(eta)),
    "InverseGamma": lambda rng, eta: 1 / rng.gamma(2, np.exp(-eta)),
    "Weibull": lambda rng, eta: np.exp(eta) * rng.weibull(1, len(eta)),
    "Pareto": lambda rng, eta: 1 + rng.pareto(np.exp(eta)),
    "Uniform": lambda rng, eta: rng.uniform(-5, 5 + eta),
    "Beta": lambda rng, eta: rng.beta(5 * special.expit(eta), 5 * special.expit(-eta)),
    "VonMises": lambda rng, eta: rng.vonmises(eta, 1),
    "Bernoulli, logit": lambda rng, eta: rng.random(len(eta)) < special.expit(eta),
    "Bernoulli, probit": lambda rng, eta: rng.random(len(eta)) < special.ndtr(eta),
    "Binomial": lambda rng, eta: rng.binomial(20, special.expit(eta)),
    "Poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "NegativeBinomial": lambda rng, eta: rng.negative_binomial(1, special.expit(-eta)),
    "BetaBinomial": lambda rng, eta: rng.binomial(20, NUMPY_DRAWS["Beta"](rng, eta)),
    "Geometric": lambda rng, eta: rng.geometric(special.expit(eta)),
    "OrderedLogistic": lambda rng, eta: np.searchsorted(CUTS, rng.logistic(eta)),
    "OrderedProbit": lambda rng, eta: np.searchsorted(CUTS, rng.normal(eta)),
    "Censored normal": lambda rng, eta: np.maximum(rng.normal(eta), 0),
    "Truncated normal": lambda rng, eta: stats.truncnorm.rvs(-eta, np.inf, eta, random_state=rng),
    "ZeroInflated Poisson": lambda rng, eta: rng.poisson(np.exp(eta)) * (rng.random(len(eta)) > 0.3),
    "Multinomial": lambda rng, eta: rng.multinomial(20, special.softmax(vector(eta), 1)),
    "MultivariateNormal": lambda rng, eta: vector(eta) + rng.multivariate_normal(np.zeros(3), COV, len(eta)),
}
