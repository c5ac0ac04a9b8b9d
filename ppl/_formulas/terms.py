"""`ppl.terms`: the parameters of a formula, and the linear predictor that they make."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ppl._formulas.algebra import Formula, parse
from ppl._formulas.columns import Value, finite_floats
from ppl._formulas.fixed import fixed_effects
from ppl._formulas.groups import group_effects
from ppl._formulas.monotonic import monotonic_effect
from ppl._formulas.priors import Priors
from ppl._formulas.smooths import smooth
from ppl._formulas.variables import Variables, within
from ppl._language.dimensions import check_name
from ppl._language.interpreter import current
from ppl._utils.arrays import Numbers, Tensor
from ppl._utils.errors import ModelError, brief
from ppl._utils.warnings import filters_lock
from ppl.distributions import Distribution

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame


def terms(
    name: str,
    formula: str,
    data: "IntoDataFrame | Mapping[str, Numbers]",
    *,
    scale: Numbers,
    centre: Numbers = 0,
    priors: Mapping[str, Distribution] | None = None,
) -> Tensor:
    """A linear predictor from a formula. It declares the parameters, and the fit keeps the coding for new rows.

    The coefficients are `name.b`, along `name.term`. A group g has `name.g.effect`, `name.g.sd` and `name.g.corr`.

    Args:
        name: what the names of its sites start with.
        formula: a right-hand side in R's notation, such as "x * arm + s(age) + (1 + x | clinic)".
        data: a pandas or polars DataFrame, or a dict of columns, which may hold an imputed predictor.
        scale, centre: roughly how far the result varies and where it lies, besides any offset. They set weak priors
            that do not depend on the predictors' units or origins.
        priors: distributions in the data's units, by term, by coefficient, or by a name such as "g.sd" or "g.corr".

    Returns:
        A value for each row.

    Example:
        >>> table = {"dose": [1, 2, 4, 8], "arm": ["a", "b", "b", "a"]}
        >>> model = ppl.model(lambda: ppl.terms("mu", "np.log(dose) + arm", table, scale=2))()
        >>> ppl.prior_predictive(model, seed=1).prior["mu.term"].values.tolist()
        ['Intercept', 'np.log(dose)', 'arm[T.b]']
    """
    current("terms")
    check_name(name, "ppl.terms: the")
    try:
        if not isinstance(formula, str):
            raise ModelError(f'the formula must be text, such as "x + (1 | g)", not {brief(formula)}')
        all_priors = Priors(name, scale, centre, {} if priors is None else priors)
        with filters_lock:  # pandas sets warning filters as it makes labels, and threads that overlap leave them on
            variables = Variables(name, data)
            parts = list(_parts(parse(formula), variables, all_priors))
        all_priors.require_all_used()
    except ModelError as error:
        error.args = (f'terms("{name}"): {error}',)
        raise
    return sum(parts[1:], parts[0]) if parts else np.zeros(variables.rows)


def _parts(formula: Formula, variables: Variables, priors: Priors) -> Iterator[Tensor]:
    """What each part of a formula adds to each row."""
    if formula.fixed:
        yield fixed_effects(formula.fixed, variables, priors)
    yield from group_effects(formula.groups, variables, priors)
    main_effects = [term[0].label for term in formula.fixed if len(term) == 1]
    for variable in formula.smooths:
        if variable.function == "mo":
            yield monotonic_effect(variable, variables, priors)
        else:
            yield smooth(variable, variables, priors, main_effects)
    for variable in formula.offsets:
        with within(variable):
            offset = variables.call(_offset, variable.node)
        yield offset


def _offset(x: Value) -> np.ndarray:
    """What `offset(x)` adds to each row. It is a copy, since the user's body may change the result in place."""
    return finite_floats(x).copy()
