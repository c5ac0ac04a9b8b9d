"""The reductions that a family can declare: forms of its log density that let many rows be added up with less work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ppl._utils.arrays import Numeric


class Sufficient(NamedTuple):
    """Rows that share `arguments` have the total log density `log_density(*arguments, *sums of their statistics)`.

    If `exposure` is set, each row may also have a known factor of its own on the first argument. With "rate" the factor
    multiplies the argument, and with "log" its log is added. `statistics(factor)` returns, by row, the constant part of
    the log density and then each statistic.
    """

    arguments: tuple[Any, ...]  # arrays, or their variables once they are in a graph
    statistics: Callable[[Numeric], tuple[Any, ...]]
    log_density: Callable[..., Array]
    exposure: str | None = None
    cost: float = 1  # of one call of `log_density`, in units of one row's density


class Squares(NamedTuple):
    """The log density is that of `Normal(*arguments)` at a response, plus a constant.

    `response()` returns the response and the constant: for a log-normal outcome y, they are log y and −log y.
    """

    arguments: tuple[Any, Any]
    response: Callable[[], tuple[np.ndarray, Any]]


class Canonical(NamedTuple):
    """The log density is `successes` × η − `trials` × A(η) + `constant()`, where A is exp or log(1 + exp).

    A is the latter if `is_logistic`. η is the first argument, or its "log" or "logit" if there is a `link`. A second
    argument is a dispersion r: r is added to the trials, and log r is subtracted from η. The terms that this formula
    then lacks come from the first `others` items in the family's list of reductions.
    """

    arguments: tuple[Any, ...]
    link: str | None
    is_logistic: bool
    successes: np.ndarray
    trials: Any
    constant: Callable[[], Any]
    others: int = 0


Reduction = Sufficient | Squares | Canonical
