"""The models of `benchmarks.accelerator` in NumPyro, with the same arguments, and with effects written centred."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import sample
from numpyro.infer import MCMC, NUTS


def _effects(name, count):
    return sample(name, dist.Normal(0, sample(f"sd_{name}", dist.HalfNormal(1))).expand([count]))


def logistic(x, y):
    sample("y", dist.Bernoulli(logits=x @ sample("b", dist.Normal(0, 1).expand([x.shape[1]]))), obs=y)


credit = logistic


def matches(first, second, won, players):
    skill = _effects("skill", players)
    sample("won", dist.Bernoulli(logits=skill[first] - skill[second]), obs=won)


def crossed(user, item, x, y, users, items):
    fixed = sample("a", dist.Normal(0, 2)) + x @ sample("b", dist.Normal(0, 1).expand([3]))
    sample("y", dist.Bernoulli(logits=fixed + _effects("user", users)[user] + _effects("item", items)[item]), obs=y)


def linear_mixed(user, item, y, users, items):
    mean = sample("a", dist.Normal(0, 2)) + _effects("user", users)[user] + _effects("item", items)[item]
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=y)


def answers(right):
    people, items = right.shape
    ability = sample("ability", dist.Normal(0, 1).expand([people]))
    slope = jnp.exp(sample("log_slope", dist.Normal(0, 0.5).expand([items])))
    difficulty = sample("difficulty", dist.Normal(0, 2).expand([items]))
    sample("right", dist.Bernoulli(logits=slope * (ability[:, None] - difficulty)), obs=right)


def process(x, y):
    scaled = x / sample("length", dist.LogNormal(0, 1).expand([3]))
    sd, noise = (sample(name, dist.LogNormal(0, 1)) for name in ("sd", "noise"))
    cov = sd**2 * jnp.exp(-0.5 * ((scaled[:, None] - scaled) ** 2).sum(-1)) + noise**2 * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), cov), obs=y)


def insteval(codes, x, good, counts):
    logit = sample("level", dist.Normal(0, 2)) + sample("beta", dist.Normal(0, 1)) * x
    for number, count in enumerate(counts):
        logit += _effects(f"by_{number}", count)[codes[number]]
    sample("good", dist.Bernoulli(logits=logit), obs=good)


def draws_of(model, arguments, chains, draws):
    """Vectorised chains after 500 transitions of warm-up, with the arrays passed as arguments of the program."""
    options = {"chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=draws, num_chains=chains, **options)
    arrays = {place: 1 * each for place, each in enumerate(arguments) if isinstance(each, np.ndarray)}

    def run(key, arrays):
        mcmc.run(key, *(arrays.get(place, each) for place, each in enumerate(arguments)))
        return mcmc.get_samples(group_by_chain=True)

    return jax.device_get(jax.jit(run)(jax.random.PRNGKey(0), arrays))
