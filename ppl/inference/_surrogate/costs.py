"""The price of a surrogate beside that of plain NUTS, in the operations of `Graph.operations`.

A *surrogate* is a quadratic in place of a regression's log likelihood. Its variables are the *features*: the
coefficients, and then the *shared values*, such as a dispersion, which every row reads. An *expansion* is one
calculation of the log likelihood to second order.
"""

import numpy as np

from ppl._regression.prices import FOR_A_PRODUCT, draw_of_nuts
from ppl._regression.regression import Regression
from ppl._speedups.cells import find_cells
from ppl._utils.memory import fits_in_memory
from ppl._utils.threads import cores
from ppl.inference._surrogate.kernels import BLOCK

TERM_COST = 12  # of a row's log density, where each of its columns costs 1
MIN_WORK = 10**6  # of a gradient. Below that, plain NUTS takes about as long as a surrogate takes to compile
_GAIN = 2  # a surrogate's gradient must be this many times cheaper, to leave room for the accept step
_MERGING_GAIN = 16  # if merging equal rows leaves this many times fewer, plain NUTS on them beats a surrogate
_ROWS_PER_FEATURE = 10  # the usual rule for a likelihood to be anywhere near a quadratic
# Fitting a surrogate may come to nothing, so it may cost only a small share of the usual 4,000 draws of NUTS.
_STAKE = 4000 / 20
_EXPANSIONS = 15  # about as many as fitting a surrogate takes; each has an eigendecomposition
_FOR_EIGENVECTORS = 0.4  # of the cube of a matrix's size: 0.15 s at a size of 1,000
_MATRICES = 12  # of the features' size that are held at once, about


def row_cost(regression: Regression, features: int) -> int:
    """The price of one row's predictor and log density. Each shared value may be a coefficient of further data."""
    shared = features - regression.size
    return regression.dense.shape[1] + len(regression.factors) + max(TERM_COST, shared)


def pays(regression: Regression, features: int) -> bool:
    """Whether a surrogate in so many features is worth trying, and fits in memory.

    It is not worth trying if the exact gradient is cheap, if the rows are too few for the features, if fitting it would
    cost too much, or if the rows merge into a few groups of equal ones.
    """
    assert regression.likelihood is not None
    rows = int(np.count_nonzero(regression.weights))
    for_a_row = row_cost(regression, features)
    gradient = rows * for_a_row
    if gradient < max(MIN_WORK, _GAIN * features**2) or rows < _ROWS_PER_FEATURE * features:
        return False
    if _fitting_cost(regression, features) > _STAKE * draw_of_nuts(features, gradient):
        return False
    if not fits_in_memory(8 * features * (_MATRICES * features + 2 * cores() * BLOCK)):
        return False
    arrays = [regression.dense, *(array for each in regression.factors for array in (each.codes, *each.columns))]
    if not regression.likelihood.has_statistics:  # then only equal rows merge
        arrays += regression.data
    few_cells = max(rows / _MERGING_GAIN, MIN_WORK / for_a_row / 4)
    return find_cells(arrays, regression.rows, few_cells) is None


def _fitting_cost(regression: Regression, features: int) -> float:
    """The price of fitting a surrogate.

    Each expansion forms a Gram matrix, and passes over the rows twice for each shared value.
    """
    shared = features - regression.size
    for_a_row = row_cost(regression, features) * (FOR_A_PRODUCT * features + 2 * shared)
    return _EXPANSIONS * (regression.rows * for_a_row + _FOR_EIGENVECTORS * features**3)
