"""The term `mo()`: an effect that rises or falls from each level to the next (Bürkner and Charpentier 2020)."""

import jax.numpy as jnp
import numpy as np

from ppl._formulas.algebra import FormulaVariable
from ppl._formulas.columns import Column, ColumnKind, Value, as_column, finite_floats
from ppl._formulas.factors import codes_among, order_of, ranks_in
from ppl._formulas.names import as_name
from ppl._formulas.priors import Priors
from ppl._formulas.variables import Variables, within
from ppl._language.kept import fitted_labels
from ppl._language.statements import dim, param
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError, at, first, quoted
from ppl._utils.labels import Labels, as_labels
from ppl.distributions import Dirichlet, Normal
from ppl.distributions._vector_supports import simplex

_MAX_STEPS = 200  # with more, a uniform prior on their shares leaves little but a straight line


def _mo(x: Value) -> Column:
    """`mo(x)`, which takes one column."""
    return as_column(x)


def monotonic_effect(variable: FormulaVariable, variables: Variables, priors: Priors) -> Tensor:
    """Declare the parameters of `mo(x)`, and return what it adds to each row.

    That is 0 at the lowest level and `total` at the highest. Each step between takes a share of the total.
    """
    name = as_name(f"{variables.name}.{variable.label}")
    with within(variable):
        column = variables.call(_mo, variable.node)
        levels = fitted_labels(f"{name}.level")
        if levels is None:
            levels = _levels(column, variables.name)
        lowest, highest = quoted(levels[[0, -1]])
        codes = codes_among(column, levels, f"was not fitted; the effect is known from {lowest} to {highest}")
    dim(f"{name}.level", levels)
    default = Normal(0, 2 * priors.scale)  # the default prior of a factor's contrast between two groups of one size
    total = param(f"{name}.total", priors.of(f"{variable.label}.total") or default)
    if len(levels) == 2:
        return total * codes.astype(float)
    dim(f"{name}.step", levels[1:])
    prior = priors.of(f"{variable.label}.shares") or Dirichlet(np.ones(len(levels) - 1))
    if prior.support is not simplex:
        raise ModelError(f"the shares of {variable.label} must add up to 1; give them a Dirichlet, not {prior!r}")
    shares = param(f"{name}.shares", prior, dims=f"{name}.step")
    return total * jnp.append(0, jnp.cumsum(shares))[codes]


def _levels(column: Column, formula_name: str) -> Labels:
    """Every level from the lowest that some row has to the highest, for an ordered category or for whole numbers."""
    if column.kind is ColumnKind.LABELS:
        order = order_of(column, formula_name)
        ranks = ranks_in(order, column)
        _require_some_steps(ranks)
        return order[ranks.min() : ranks.max() + 1]
    numbers = finite_floats(column)
    is_fraction = numbers % 1 != 0
    if is_fraction.any():
        raise ModelError(
            f"{column.where} is {numbers[is_fraction][0]:g}{at(first(is_fraction))}, but mo() takes whole numbers or "
            "an ordered category; write mo(cut(x, 5)), or s(x) for any smooth curve"
        )
    _require_some_steps(numbers)
    return as_labels(range(int(numbers.min()), int(numbers.max()) + 1), column.where)


def _require_some_steps(ranks: np.ndarray) -> None:
    """Refuse ranks that span no step, or too many."""
    steps = np.ptp(ranks) if len(ranks) else 0
    if not 0 < steps <= _MAX_STEPS:
        raise ModelError(
            f"it has {steps:,.0f} steps from its lowest level to its highest, and needs 1 to {_MAX_STEPS}; leave out "
            "a column that does not vary, and for a wide range write mo(cut(x, 5)) or s(x)"
        )
