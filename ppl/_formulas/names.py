"""The names that a formula gives to sites and dimensions, and which of them a fit shows."""

from collections.abc import Callable, Sequence

import numpy as np

from ppl._language.interpreter import current
from ppl._language.kept import fitted_labels, own_site
from ppl._language.restatement import Report, Restatement
from ppl._language.statements import dim
from ppl._utils.errors import ModelError, some


def as_name(text: str) -> str:
    """Text as the name of a site or a dimension. netCDF allows no slash, and a fit reserves "chain" and "draw"."""
    return f"{text}_" if text in ("chain", "draw") else text.replace("/", "_")


def declare_terms(prefix: str, labels: list[str]) -> str:
    """Declare the dimension that some coefficients lie along, and return its name.

    If the model runs with a fit's constants, labels other than the fitted ones are refused.
    """
    name = f"{prefix}.term"
    fitted = fitted_labels(name)
    if fitted is not None and list(fitted) != labels:
        raise ModelError(f"its terms are {some(labels)}, but the terms {some(fitted)} were fitted; use that formula")
    dim(name, labels)
    return name


def restate(
    name: str, sources: Sequence[str], recover: Callable[..., np.ndarray], report: Report | None = None
) -> None:
    """Leave a parameter out of the fit, since `recover` gives its draws from those of the variables in `sources`.

    `report` makes those variables from the draws, if the body does not. A discrete parameter is left as it is.
    """
    site = own_site(name)
    if not site.distribution.support.is_discrete:
        prefix = current("terms").prefix
        site.restatement = Restatement(tuple(prefix + source for source in sources), recover, report)
