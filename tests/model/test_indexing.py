"""An index that points outside its array is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ppl
from ppl import distributions as dist
from tests.helpers import UNIT

CODES = np.array([1, 2, 3])

OUT_OF_RANGE = {
    "a shifted scan": lambda a: lax.scan(lambda _, i: (0, a[i + 1]), 0, CODES - 1)[1].sum(),
    "a carried index": lambda a: lax.fori_loop(0, 3, lambda i, total: total + a[jnp.asarray(CODES)[i]], 0.0),
    "a missing label": lambda a: lax.scan(lambda _, i: (0, a[i]), 0, CODES - 2)[1].sum(),
    "nested loops": lambda a: lax.fori_loop(0, 3, lambda i, t: lax.fori_loop(0, 2, lambda j, s: s + a[i + j], t), 0.0),
    "a while loop": lambda a: lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] + a[s[0]]), (0, 0.0))[1],
    "a branch": lambda a: lax.cond(a[0] > 9, lambda: a[CODES].sum(), lambda: 0.0),
    "a discrete index": lambda a: a[ppl.param("drop", dist.DiscreteUniform(1, 3))],
    "an update": lambda a: ppl.param("drop", UNIT) + a.at[CODES].add(1.0).sum(),
}

IN_RANGE = {
    "a guarded branch": lambda a: lax.fori_loop(0, 5, lambda i, t: t + lax.cond(i < 3, lambda: a[i], lambda: 0.0), 0.0),
    "a masked step": lambda a: lax.fori_loop(0, 5, lambda i, t: t + jnp.where(i < 3, a[i], 0), 0.0),
    "the last entry": lambda a: lax.fori_loop(0, 3, lambda i, t: t + a[i - 1], 0.0),
    "a repeat": lambda a: jnp.repeat(a, np.array([1, 3, 0])).sum(),
}


@ppl.model
def indexed(lookup):
    ppl.factor("sum", lookup(ppl.param("a", dist.Flat(), shape=3)))


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_refused_wherever_it_is_used(name):
    with pytest.raises(ppl.ModelError, match=r"indexed by (3|-1)"):
        indexed(OUT_OF_RANGE[name]).logp({"a": [0.0, 1, 2], **({"drop": 0} if name == "an update" else {})})


@pytest.mark.parametrize("name", IN_RANGE)
def test_one_that_is_guarded_is_not(name):
    assert indexed(IN_RANGE[name]).logp({"a": [0.0, 1, 2]}) == 3


COMPUTED = {
    "a lookup": lambda a, index: a[index],
    "a lookup in a scan": lambda a, index: lax.scan(lambda _, step: (0, a[index + step]), 0, np.zeros(2, int))[1][0],
}


@pytest.mark.parametrize("name", COMPUTED)
def test_an_index_from_a_parameter_must_stay_in_range_over_its_support(name):
    def logp(prior, limit=lambda index: index):
        model = indexed(lambda a: COMPUTED[name](a, limit(jnp.floor(ppl.param("t", prior)).astype(int))))
        return model.logp({"a": [0.0, 1, 2], "t": 2.5}) - prior.logpdf(2.5)

    for prior in UNIT, dist.Uniform(0, 4), dist.HalfNormal(1):
        with pytest.raises(ppl.ModelError, match=r"worked out from a parameter.*jnp\.clip"):
            logp(prior)
    assert logp(dist.Uniform(0, 3)) == pytest.approx(2)
    assert logp(UNIT, lambda index: jnp.clip(index, 0, 2)) == pytest.approx(2)


def test_interpolating_and_sorting_by_parameters_stay_in_range():
    model = indexed(lambda a: jnp.interp(a[0], np.arange(3.0), a) + a[jnp.argsort(a)][-1] + a[jnp.argmin(a)])
    assert model.logp({"a": [0.5, 1, 2]}) == 3.25


SEEMINGLY_MASKED = {
    "a fill of NaN": lambda a: jnp.take(a, CODES),
    "a fill of NaN in a scan": lambda a: lax.scan(lambda _, i: (0, jnp.take(a, i)), 0, CODES)[1],
    "a table of flags": lambda a: a[0] * jnp.array([False, False, True])[CODES],
    "a table of flags in a scan": lambda a: lax.scan(lambda _, i: (0, a[0] * (a > -9)[i]), 0, CODES)[1],
    "a mask by a parameter": lambda a: jnp.where(a[0] * np.array([1, -1, 1]) > 0, a[CODES], 0),
    "the opposite mask": lambda a: jnp.where(a[0] * np.array([1, -1, -1]) > 0, a[CODES], 0),
    "a hinge": lambda a: jnp.maximum(a[CODES] + np.array([3, 3, -3]), 0),
    "a falling hinge": lambda a: jnp.maximum(np.array([3, 3, -3]) - a[CODES], 0),
    "updates that may be zero": lambda a: jax.ops.segment_sum(jnp.maximum(a, 0), CODES, 3),
    "the opposite updates": lambda a: jax.ops.segment_sum(jnp.maximum(-a, 0), CODES, 3),
}


@pytest.mark.parametrize("name", SEEMINGLY_MASKED)
def test_an_index_that_has_no_effect_at_one_point_is_still_refused(name):
    with pytest.raises(ppl.ModelError, match="indexed by 3"):
        indexed(SEEMINGLY_MASKED[name]).logp({"a": [0.0, 1, 2]})


def test_a_mask_may_multiply_a_function_that_is_not_defined_everywhere():
    assert indexed(lambda a: jnp.log((2 + a)[CODES]) * (CODES < 3)).logp({"a": [0.0, -1, -1]}) == 0


@pytest.mark.parametrize(("dtype", "size"), [(np.uint8, 3), (np.uint32, 3), (np.int8, 200)])
def test_a_loop_takes_codes_of_a_narrow_or_unsigned_type(dtype, size):
    def total(a):
        return lax.scan(lambda _, i: (0, jnp.resize(a, size)[i]), 0, np.arange(3, dtype=dtype))[1]

    assert indexed(total).logp({"a": [0.0, 1, 2]}) == 3


@pytest.mark.parametrize("sign", [1, -1])
def test_an_index_must_stay_in_range_where_two_discrete_parameters_are_at_opposite_ends(sign):
    def lookup(a):
        return a[2 + sign * (ppl.param("u", dist.Bernoulli(0.5)) - ppl.param("v", dist.Bernoulli(0.5)))]

    with pytest.raises(ppl.ModelError, match="indexed by 3"):
        indexed(lookup).logp({"a": [0.0, 1, 2]})
