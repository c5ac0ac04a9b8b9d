"""The NumPy evaluator both hoists and checks, so each of its rules is held to JAX itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from ppl._graph import host, numpy_rules
from ppl._graph.graph import trace
from tests.helpers import UNIT

pytestmark = pytest.mark.usefixtures("unoptimised")
FLOATS = np.array([0.0, -0.0, 1, -1, -2, 0.5, -2.5, 3, 300, -300, 1e10, -1e19, 1e30, np.inf, -np.inf, np.nan])
INTEGERS = np.array([0, 1, -1, 2, -2, 3, 7, -7, 100, -128, 127, 5, 4, -3, 9, 64])
TYPES = {"f": ("float64", "float32"), "i": ("int64", "int8", "uint8"), "b": ("bool",)}
CODES = np.array([0, 3, -1, 4, 9, 2])


def primitives(names, kinds, operands):
    return [(name, kinds, operands, getattr(lax, name)) for name in names.split()]


def solve(**options):
    return lambda a, b: lax.linalg.triangular_solve(a, b, **options)


MODES = ("clip", "fill")
CASES = [
    *primitives("abs neg sign square", "f", 1),
    *primitives("cos exp exp2 expm1 floor ceil log log1p sin sqrt tan tanh", "f", 1),
    *primitives("digamma erf erfc is_finite lgamma logistic rsqrt stop_gradient", "f", 1),
    *primitives("add sub mul div rem max min eq ne ge gt le lt", "fi", 2),
    *primitives("atan2 pow", "f", 2),
    *primitives("bitwise_and bitwise_or bitwise_xor", "ib", 2),
    *primitives("bitwise_not", "ib", 1),
    ("signs", "i", 1, lambda x: (lax.sign(x), lax.neg(x), lax.square(x), x**3)),
    ("powers", "f", 1, lambda x: (x**-2, x**0, x**3)),
    ("casts", "fib", 1, lambda x: [x.astype(each) for names in TYPES.values() for each in names]),
    ("choices", "fi", 2, lambda x, y: (jnp.where(x > y, x, y), lax.select_n(x.astype("int32"), x, y, x + y))),
    ("reductions", "fi", 1, lambda x: (x.sum(0), x.prod(1), x.max(0), x.min(1), x.argmax(1), x[:0].sum(0))),
    ("of nothing", "fi", 1, lambda x: (x[:0].min(0, initial=5), x[:0].max(0, initial=5))),
    ("flags", "b", 1, lambda x: (x.any(0), x.all(1), x.max(0))),
    (
        "runs",
        "fi",
        1,
        lambda x: [f(x, 1, r) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin) for r in (False, True)],
    ),
    ("products", "fi", 2, lambda x, y: (x @ y, jnp.einsum("ij,ij->i", x, y))),
    (
        "moves",
        "fib",
        2,
        lambda x, y: (jnp.concatenate([x, y]).T[::-1, 1::2], jnp.stack([x, y]), *jnp.split(x, 2), *jnp.unstack(y)),
    ),
    (
        "padding",
        "fi",
        2,
        lambda x, y: (
            lax.pad(x, y[0, 0], [(1, -1, 1), (-1, 2, 0)]),
            jnp.tile(x, (2, 1)),
            x[None].squeeze(0).reshape(-1),
        ),
    ),
    ("lookups", "fib", 1, lambda x: [x.at[CODES, 1].get(mode=mode) for mode in MODES] + [x[CODES], jnp.arange(4)]),
    ("slices", "fi", 1, lambda x: [lax.dynamic_slice(x, (jnp.asarray(start), 1), (2, 2)) for start in (-9, 1, 3)]),
    (
        "updates",
        "fi",
        2,
        lambda x, y: [x.at[CODES].add(y[0], mode=mode) for mode in MODES] + [x.at[CODES[3:]].set(y[1:])],
    ),
    ("applied updates", "f", 1, lambda x: x.at[:, 1].apply(jnp.sin)),
    (
        "factors",
        "f",
        1,
        lambda x: [lax.linalg.cholesky(a, symmetrize_input=False) for a in (x, jnp.tanh(x) + 5 * np.eye(4))],
    ),
    (
        "solves",
        "f",
        2,
        lambda x, y: [
            solve(left_side=s, lower=s != t, transpose_a=t)(jnp.tanh(x), jnp.tanh(y))
            for s in (False, True)
            for t in (False, True)
        ],
    ),
    (
        "loops",
        "f",
        1,
        lambda x: (
            lax.scan(lambda total, row: (total + row, total), x[0], x, reverse=True),
            lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        ),
    ),
    (
        "others",
        "f",
        2,
        lambda x, y: (lax.optimization_barrier(x), jnp.copy(y), jax.grad(lambda x: (x * y + x).sum())(x)),
    ),
]


def operand(generator, dtype, is_tame):
    values = generator.choice(FLOATS if np.dtype(dtype).kind == "f" else INTEGERS, (4, 4))
    if is_tame:
        values = generator.uniform(0.3, 3, (4, 4)) if values.dtype.kind == "f" else 1 + abs(values) % 5
    return values % 2 == 0 if dtype == "bool" else values.astype(dtype)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "kinds", "count", "function"), CASES, ids=[case[0] for case in CASES])
def test_each_rule_agrees_with_jax(name, kinds, count, function):
    generator, compiled = np.random.default_rng(0), jax.jit(function)
    for dtype in (dtype for kind in kinds for dtype in TYPES[kind]):
        graph = trace(function, *[np.zeros((4, 4), dtype)] * count)
        for trial in range(30):
            operands = [operand(generator, dtype, is_tame=trial % 3 == 0) for _ in range(count)]
            if name in ("reductions", "runs", "products", "updates") and dtype in TYPES["f"]:
                operands = [
                    np.where(np.isfinite(x), x.clip(-300, 300), x) for x in operands
                ]  # the order of sums is free
            found, expected = (jax.tree.leaves(each) for each in (host.evaluate(graph, *operands), compiled(*operands)))
            for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                if ours.dtype.kind == "f":
                    rounding = 3e3 * np.finfo(np.float32 if dtype == "float32" else ours.dtype).eps
                    assert_allclose(ours, theirs, rounding, rounding, err_msg=f"{dtype} {operands}")
                else:
                    np.testing.assert_array_equal(ours, theirs, err_msg=f"{dtype} {operands}")


def test_the_cases_cover_every_rule():
    met = set()
    for _, kinds, count, function in CASES:
        met |= {
            equation.name for equation in trace(function, *[np.zeros((4, 4), TYPES[kinds[0]][0])] * count).equations
        }
    unused_here = {"name", "platform_index", "stack", "tile", "unstack", "split"}  # not in every version of JAX's NumPy
    assert {*numpy_rules.ELEMENTWISE, *numpy_rules.RULES} - met <= unused_here


def test_what_is_written_to_a_reference_reaches_its_readers():
    @ppl.model
    def model():
        mean = jax.new_ref(jnp.zeros(2))
        mean[...] += ppl.param("a", UNIT, shape=2)
        mean[0] += 1.0
        ppl.observe("y", dist.Normal(mean[...], 1), [3.0, 2.0])

    assert_allclose(ppl.optimize(model(), seed=1)["a"], 1, atol=1e-5)
