"""What a statement works out from the rows when it is fitted, and takes from the fit afterwards."""

from collections.abc import Callable

import numpy as np

from ppl._language.interpreter import Site, current
from ppl._language.statements import constant
from ppl._utils.arrays import Numbers
from ppl._utils.labels import Labels


def uses_earlier_fit() -> bool:
    """Whether the running body takes its constants from a fit, as it does to predict."""
    return current("constant").frozen is not None


def own_site(name: str) -> Site:
    """The site that the running body has made under this name, within any submodel."""
    run = current("constant")
    return run.sites[run.prefix + name]


def kept(name: str, work_out: Callable[[], Numbers], *, only_shapes_priors: bool = False) -> np.ndarray:
    """A `constant` whose value `work_out` gives when fitting. It is not called later, as new rows may be too few.

    `only_shapes_priors` says that the draws which a fit holds mean the same whatever the constant is.
    """
    value = constant(name, 0 if uses_earlier_fit() else work_out())  # under a fit, `constant` ignores the 0
    own_site(name).is_coding = True
    own_site(name).only_shapes_priors = only_shapes_priors
    return value


def fit_keeps(name: str) -> bool:
    """Whether the body runs under a fit that has this constant."""
    run = current("constant")
    return run.frozen is not None and run.frozen.kept(run.prefix + name) is not None


def fitted_labels(dim: str) -> "Labels | None":
    """The labels that a dimension has in the fit, if the body runs under one."""
    frozen = current("constant").frozen
    return None if frozen is None else frozen.labels.get(dim)
