"""The price of a sweep beside that of a draw by NUTS, in the operations of `Graph.operations`.

The weights were fitted to timings of ten mixed models, with dense blocks of 1 to 560 effects, and come within a factor
of two of each.
"""

import numpy as np

from ppl._speedups.cells import find_cells
from ppl.inference._gibbs.dense import is_diagonal
from ppl.inference._gibbs.sweep import REJECTIONS, Plan

_FOR_AN_ENTRY = 10  # of the dense block's precision, to make it
_FOR_FACTORING = 0.03  # of the cube of its size
_WITH_PRODUCTS = 8  # times that, if its loadings are a full matrix
_FOR_A_PRODUCT = 0.18  # of each multiplication in a product of matrices
_FOR_AN_EVALUATION = 1000  # of any density within a loop
_FOR_A_LEVEL = 20  # and for each pair of its columns
_FOR_A_COORDINATE = 50  # in a step of NUTS, whatever the rows
_STEPS = 32  # that NUTS takes for as good a draw as a sweep's: 16 for a draw, and about two draws


def sweeps_for_a_draw_of_nuts(plan: Plan, operations: float) -> float:
    """`operations` are those of the model's log density, row by row. NUTS merges the rows that have the same levels."""
    model = plan.design.model
    rows = len(model.response)
    least = _FOR_A_COORDINATE * len(model.degrees) + model.hyper_cost
    sweep = _sweep_cost(plan)
    is_close = _STEPS * least < sweep
    cells = find_cells([factor.codes for factor in model.factors], rows, rows / 2) if is_close else None
    return _STEPS * (least + operations * (cells.count / rows if cells else 1)) / sweep


def _sweep_cost(plan: Plan) -> float:
    design = plan.design
    size = max(len(design.dense.noise), len(design.dense.response))
    factoring = _FOR_FACTORING * size**3 * (1 if is_diagonal(design.dense) else _WITH_PRODUCTS)
    of_theta = _FOR_AN_EVALUATION + design.model.hyper_cost
    of_dense = of_theta + _FOR_AN_ENTRY * size**2 + factoring
    total = (_evaluations(plan.shared) + (not design.trees)) * of_dense
    for tree, in_dense, in_tree in zip(design.trees, plan.dense, plan.trees, strict=True):
        columns, levels = tree.response.shape
        of_tree = of_theta + _FOR_A_LEVEL * columns**2 * tree.gram.shape[-1]
        explaining = tree.with_dense.size * (_FOR_A_PRODUCT * size if tree.classes is None else 1)
        total += (_evaluations(in_dense) + 1) * of_dense + explaining
        total += _evaluations(in_tree) * of_tree + _FOR_A_LEVEL * columns**2 * levels
    return total


def _evaluations(coordinates: np.ndarray) -> float:
    """Of the density, to slice-sample these: one at the start, and for each its rejections and its acceptance."""
    return bool(len(coordinates)) + (REJECTIONS + 1) * len(coordinates)
