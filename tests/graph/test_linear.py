"""The linear form, against the numbers of generated programs and for the ways that a predictor is written."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ppl._graph import host, linear
from ppl._graph.dependence import Dependence
from ppl._graph.graph import WRAPPERS, trace
from ppl._graph.linear import Linear
from ppl._speedups.cells import Cells
from tests.graph.programs import EXACT, SAFE, generated

rng = np.random.default_rng(0)
G, X, HOURS = rng.integers(4, size=9), rng.normal(size=(9, 2)), rng.gamma(2, size=9)
U, B, SD = rng.normal(size=(4, 2)), rng.normal(size=2), np.array(0.7)
ARITHMETIC = [
    lambda x, y, rng: 2 - x / (1 + rng.random(x.shape)),
    lambda x, y, rng: -x / y.ravel()[0] + y.ravel()[-1],
    lambda x, y, rng: jnp.log(rng.gamma(2, size=x.shape) * jnp.exp(x / 9)),
    lambda x, y, rng: jnp.tensordot(x, x, (0, 0)),
    lambda x, y, rng: x.at[rng.integers(len(x) + 2, size=3)].get(mode="fill", fill_value=5),
]


def value_of(form, values):
    return sum(term.value(values) for term in form)


def analysed(function, *inputs):
    graph = trace(function, *inputs, inline=WRAPPERS)
    return graph, Linear(Dependence(graph, graph.inputs), graph.inputs)


def test_the_form_of_a_generated_program_gives_its_numbers():
    taken_apart = 0
    for seed in range(150):
        program, inputs = generated(seed, EXACT + SAFE[:5] + 2 * ARITHMETIC, 3)
        graph, forms = analysed(program, *inputs)
        form = forms(graph.outputs)
        unknowns = {lookup.variable: lookup.variable for term in form for lookup in term.lookups}
        expected, values = host.evaluate(graph.only((graph.outputs, unknowns)), inputs)
        assert_allclose(np.broadcast_to(value_of(form, values), expected.shape), expected, 1e-9, 1e-12, err_msg=seed)
        taken_apart += unknowns.keys() <= set(graph.inputs)
    assert taken_apart > 50, "leaving every value whole would pass the first check"


SPELLINGS = {
    "by terms": lambda u, b, sd: b[0] + b[1] * X[:, 1] + sd * u[G, 0] + sd * u[G, 1] * X[:, 1],
    "in another order": lambda u, b, sd: X[:, 1] * (b[1] + (u * sd)[:, 1][G]) - (-b[0] - u.T[0][G] * sd),
    "by a design": lambda u, b, sd: np.c_[np.ones(9), X[:, 1]] @ b + (sd * u[G] * np.c_[np.ones(9), X[:, 1]]).sum(1),
    "by einsum": lambda u, b, sd: jnp.einsum(
        "ik,ki->i", (b + u @ (sd * np.eye(2)))[G], np.stack([X[:, 1] ** 0, X[:, 1]])
    ),
    "stacked": lambda u, b, sd: jnp.vecdot(jnp.stack([b[0] + sd * u[G, 0], b[1] + sd * u[G, 1]], 1), X ** [0, 1]),
    "through a link": lambda u, b, sd: jnp.log(HOURS * jnp.exp(((b + sd * u)[G] * X ** [0, 1]).sum(1)) / HOURS),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_predictor_is_recognised_however_it_is_written(spelling):
    graph, forms = analysed(SPELLINGS[spelling], U, B, SD)
    form = forms.checked(graph.outputs)
    assert {lookup.variable for term in form for lookup in term.lookups} == set(graph.inputs)
    expected = ((B + SD * U)[G] * X ** [0, 1]).sum(1)
    assert_allclose(value_of(form, dict(zip(graph.inputs, (U, B, SD), strict=True))), expected)


def test_what_is_not_linear_is_an_unknown_by_itself():
    graph, forms = analysed(lambda b: jnp.tanh(X @ b) + b[0], B)
    assert [term.lookups[0].variable in graph.inputs for term in forms(graph.outputs)] == [False, True]


@pytest.mark.parametrize("offset", [0, np.nan, np.where(np.arange(len(X)), 0, -np.inf)], ids=["0", "NaN", "infinite"])
def test_a_wrong_rule_is_caught_by_the_numbers(monkeypatch, offset):
    monkeypatch.setitem(linear.RULES, "sub", linear.RULES["add"])
    graph, forms = analysed(lambda b: X @ b - b[0] + offset, B)
    assert [term.lookups[0].variable for term in forms.checked(graph.outputs)] == [graph.outputs]


def test_nesting_is_that_one_code_determines_another():
    assert Cells(np.array([2, 0, 2, 1]), 3).parents(Cells(np.array([1, 0, 1, 1]), 2)).tolist() == [0, 1, 1]
    assert Cells(np.array([2, 0, 2]), 3).parents(Cells(np.array([1, 0, 0]), 2)) is None
