"""The price of a sweep beside that of a draw by NUTS, in the operations of `Graph.operations`.

A *sweep* is one Gibbs update of every parameter. It works on *trees*, which are lines of nested factors, and on the
*dense block* of all the other effects (`design.py`). θ is the hyperparameters. The *loadings* turn independent noise
into effects. A *class* is a set of a tree's levels that share one factorisation.

The weights were fitted to timings of ten mixed models, with dense blocks of 1 to 560 effects, and come within a factor
of two of each.
"""

import itertools

import numpy as np

from ppl._regression.prices import FOR_A_PRODUCT, FOR_AN_EVALUATION, draw_of_nuts
from ppl._speedups.cells import find_cells
from ppl.inference._gibbs.sweep import REJECTIONS, Plan

_FOR_AN_ENTRY = 10  # of the dense block's precision, to make it
_FOR_FACTORING = 0.03  # of the cube of its size
_WITH_PRODUCTS = 8  # times the price of factoring, if the dense block's loadings are a full matrix
_FOR_A_LEVEL = 20  # of a tree, for each pair of the tree's columns
_FOR_A_PAIR = 15  # of levels that share a row, in the product of two crossed factors


def sweeps_for_a_draw_of_nuts(plan: Plan, operations: float) -> float:
    """How many sweeps cost as much as an effective draw of NUTS, where the log density takes these operations."""
    regression = plan.design.regression
    prior = plan.design.prior
    cells = find_cells([factor.codes for factor in regression.factors], regression.rows, regression.rows / 2)
    if cells:  # NUTS merges the rows that have the same levels
        operations *= cells.count / regression.rows
    return draw_of_nuts(len(prior.degrees), prior.hyper_cost + operations) / sweep_cost(plan)


def sweep_cost(plan: Plan) -> float:
    """The operations of one sweep."""
    design = plan.design
    size = max(len(design.dense.noise), design.dense.size)
    factoring = _FOR_FACTORING * size**3 * (1 if design.dense.is_diagonal else _WITH_PRODUCTS)
    # `of_theta`, `of_dense` and `of_tree` are each the price of one evaluation of a density.
    of_theta = FOR_AN_EVALUATION + design.prior.hyper_cost
    of_dense = of_theta + _FOR_AN_ENTRY * size**2 + factoring
    total = _evaluations(plan.shared) * of_dense + (0 if design.trees else of_dense)
    for tree, dense_coordinates, tree_coordinates in zip(design.trees, plan.dense, plan.trees, strict=True):
        columns, levels = tree.shape
        classes = tree.gram.shape[-1]
        of_tree = of_theta + _FOR_A_LEVEL * columns**2 * classes
        # The price of `Elimination.explained_gram`, which integrates the tree out of the dense block's Gram matrix.
        explaining = size**2 * (FOR_A_PRODUCT * columns * levels if tree.classes is None else len(tree.basis))
        total += (_evaluations(dense_coordinates) + 1) * of_dense + explaining
        total += _evaluations(tree_coordinates) * of_tree + _FOR_A_LEVEL * columns**2 * levels
    for one, other in itertools.permutations(design.trees, 2):
        pairs_of_levels = min(design.regression.rows, one.shape[1] * other.shape[1])
        total += _FOR_A_PAIR * pairs_of_levels
    return total


def _evaluations(coordinates: np.ndarray) -> float:
    """The evaluations to slice-sample these coordinates: one to start, then each one's rejections and acceptance."""
    return 1 + (REJECTIONS + 1) * len(coordinates) if len(coordinates) else 0
