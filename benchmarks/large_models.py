"""Models of many rows, written row by row. Each takes its data."""

import ppl
from benchmarks.features import FLIGHT_FACTORS
from benchmarks.models import diamonds, radon
from benchmarks.wide_models import election88, insteval
from ppl import distributions as dist


def _crossed(d):
    total = ppl.param("mu", dist.Normal(0, 2))
    for name in FLIGHT_FACTORS:
        prior = dist.Normal(0, ppl.param(f"sd_{name}", dist.HalfNormal(1)))
        total += ppl.param(f"by_{name}", prior, shape=d[f"n_{name}"])[d[name] - 1]
    return total


@ppl.model
def flights_late(d):
    ppl.observe("late", dist.Bernoulli(logit=_crossed(d)), d["late"])


@ppl.model
def flights_delay(d):
    mean = _crossed(d) + ppl.param("slope", dist.Normal(0, 1)) * d["distance"]
    ppl.observe("delay", dist.Normal(mean, ppl.param("sigma", dist.HalfNormal(2))), d["delay"])


@ppl.model
def logistic(d):
    eta = ppl.param("alpha", dist.Normal(0, 2)) + d["X"] @ ppl.param("beta", dist.Normal(0, 1), shape=d["K"])
    ppl.observe("y", dist.Bernoulli(logit=eta), d["y"])


SUITE = {each.__name__: each for each in (radon, election88, diamonds, insteval, flights_late, flights_delay, logistic)}
