"""Probability distributions, for priors and likelihoods."""

from ppl.distributions import supports
from ppl.distributions._base import Distribution
from ppl.distributions._bounded import Beta, Uniform, VonMises
from ppl.distributions._categorical import Categorical, Multinomial, OrderedLogistic, OrderedProbit
from ppl.distributions._counts import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    DiscreteUniform,
    Geometric,
    NegativeBinomial,
    Poisson,
)
from ppl.distributions._derived import Independent, Ordered, Transformed
from ppl.distributions._hmm import HMM
from ppl.distributions._matrices import LKJ, LKJCholesky, Wishart
from ppl.distributions._mixtures import Mixture
from ppl.distributions._multivariate import Dirichlet, MultivariateNormal, MultivariateStudentT, ZeroSumNormal
from ppl.distributions._positive import (
    Exponential,
    Gamma,
    HalfCauchy,
    HalfFlat,
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    LogNormal,
    Pareto,
    Weibull,
)
from ppl.distributions._real import Cauchy, Flat, Gumbel, Laplace, Logistic, Normal, SkewNormal, StudentT
from ppl.distributions._series import AR, RandomWalk
from ppl.distributions._spatial import ICAR
from ppl.distributions._state_space import StateSpace
from ppl.distributions._truncated import Censored, IntervalCensored, Truncated
from ppl.distributions._zeros import Hurdle, ZeroInflated, ZeroOneInflated

__all__ = [
    "AR",
    "HMM",
    "ICAR",
    "LKJ",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Dirichlet",
    "DiscreteUniform",
    "Distribution",
    "Exponential",
    "Flat",
    "Gamma",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfFlat",
    "HalfNormal",
    "HalfStudentT",
    "Hurdle",
    "Independent",
    "IntervalCensored",
    "InverseGamma",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "Normal",
    "Ordered",
    "OrderedLogistic",
    "OrderedProbit",
    "Pareto",
    "Poisson",
    "RandomWalk",
    "SkewNormal",
    "StateSpace",
    "StudentT",
    "Transformed",
    "Truncated",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wishart",
    "ZeroInflated",
    "ZeroOneInflated",
    "ZeroSumNormal",
    "supports",
]
