"""A predictor is recognised as a regression whose products are those of its design, written out in full."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ppl._graph.dependence import Dependence
from ppl._graph.graph import WRAPPERS, trace
from ppl._graph.linear import Linear
from ppl._rewrites.predictor import LinearPredictor

ROWS = 40
rng = np.random.default_rng(0)
X, Z, WEIGHTS = rng.normal(size=(ROWS, 3)), rng.normal(size=(ROWS, 2)), rng.normal(size=ROWS)
SCHOOL, CLASS = np.arange(ROWS) % 4, np.arange(ROWS) % 8
UNKNOWNS = [rng.normal(size=shape) for shape in [(), (3,), (6,), (8, 2)]]  # two schools have no rows
DESIGN = np.c_[np.ones(ROWS), X, np.eye(4)[SCHOOL], Z[:, :1] * np.eye(8)[CLASS], Z[:, 1:] * np.eye(8)[CLASS]]


def eta(level, b, by_school, by_class):
    return X[:, 0] ** 2 + 2 * level - X @ b + level * by_school[SCHOOL + 1] + (Z * by_class[CLASS]).sum(1)


@pytest.fixture(scope="module")
def recognised():
    graph = trace(eta, *UNKNOWNS, inline=WRAPPERS)
    predictor = LinearPredictor(Linear(Dependence(graph, graph.inputs), graph.inputs)(graph.outputs), ROWS)
    beta = np.concatenate(predictor.coefficients(dict(zip(graph.inputs, UNKNOWNS, strict=True))))
    return predictor.regression(np.ones(())), beta


def test_it_gives_the_predictor_as_written_on_all_rows_or_some(recognised):
    regression, beta = recognised
    assert_allclose(regression.predictor(beta), eta(*UNKNOWNS))
    assert_allclose(regression.subset(np.array([7, 2])).predictor(beta), eta(*UNKNOWNS)[[7, 2]])


def test_its_products_are_those_of_the_full_design(recognised):
    regression, _ = recognised
    assert_allclose(regression.times(np.eye(regression.size)), DESIGN)
    assert_allclose(regression.transposed(WEIGHTS), WEIGHTS @ DESIGN)
    assert_allclose(regression.gram(WEIGHTS), DESIGN.T * WEIGHTS @ DESIGN, atol=1e-12)


def test_its_factors_know_their_nesting(recognised):
    schools, classes, _ = recognised[0].factors
    assert classes.parents(schools).tolist() == [0, 1, 2, 3, 0, 1, 2, 3]
    assert schools.parents(classes) is None
