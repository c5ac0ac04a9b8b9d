"""Every rewrite that is tried, in order of preference. A new one is a class, and an entry here.

A *site* is one statement of a model. A reparameterisation changes the coordinates in which a parameter is sampled, a
likelihood rewrite sums many rows more quickly, and a marginalisation sums parameters out.
"""

from collections.abc import Collection

from ppl._language.layout import Layout
from ppl._rewrites.centring.autoregressive import Autoregressive
from ppl._rewrites.centring.correlated import Correlated
from ppl._rewrites.centring.elementwise import Elementwise
from ppl._rewrites.centring.hierarchical import Hierarchical
from ppl._rewrites.centring.walk import Walk
from ppl._rewrites.enumeration import Enumeration
from ppl._rewrites.interfaces import LikelihoodRewrite, Marginalisation, Reparameterisation, Total
from ppl._rewrites.large_site import LargeSite
from ppl._rewrites.likelihood.crossed import Crossed
from ppl._rewrites.likelihood.equal_rows import EqualRows
from ppl._rewrites.likelihood.in_blocks import InBlocks, SumOfSquares
from ppl._rewrites.likelihood.least_squares import LeastSquares
from ppl._rewrites.likelihood.sufficient import SufficientStatistics

REPARAMETERISATIONS: list[type[Reparameterisation]] = [Hierarchical, Elementwise, Walk, Correlated, Autoregressive]
LIKELIHOOD_REWRITES: list[LikelihoodRewrite] = [
    LeastSquares(),
    Crossed(),
    SufficientStatistics(),
    EqualRows(),
    SumOfSquares(),
    InBlocks(),
]
MARGINALISATIONS: list[type[Marginalisation]] = [Enumeration]


def reparameterisations(layout: Layout) -> dict[str, Reparameterisation]:
    """By site, the first reparameterisation that suits it."""
    found: dict[str, Reparameterisation] = {}
    for kind in REPARAMETERISATIONS:
        for each in kind.find(layout):
            found.setdefault(each.name, each)
    return {name: found[name] for name in layout.coordinates if name in found}


def rewritten_total(site: LargeSite, merges: bool) -> tuple[str, Total] | None:
    """The name and the result of the first likelihood rewrite that suits a site, or None if none does.

    With `merges` off, the rewrites that merge rows are skipped.
    """
    for rewrite in LIKELIHOOD_REWRITES:
        total = rewrite.total(site) if merges or not rewrite.merges else None
        if total is not None:
            return rewrite.name, total
    return None


def marginalisation(layout: Layout, given: Collection[str] = ()) -> Marginalisation | None:
    """The first marginalisation that has something to sum out, apart from the `given` sites; or None."""
    return next(filter(None, (kind.find(layout, given) for kind in MARGINALISATIONS)), None)
