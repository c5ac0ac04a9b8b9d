"""The inputs of a smooth function, which may be dates."""

import numpy as np

from ppl._arrays import Numbers, dates
from ppl._errors import ModelError
from ppl._modeling.statements import constant


def require_fitted_kind(name: str, x: Numbers, where: str) -> None:
    is_dated = dates(x) is not None
    if constant(f"{name}.dated", np.array(is_dated)) != is_dated:
        given, fitted = ("dates", "numbers") if is_dated else ("numbers", "dates")
        raise ModelError(f"{where}: x holds {given}, but {fitted} were fitted; pass those")
