"""Find a later term that reads an outcome's missing values as if they were numbers.

`observe` hands back NumPy data, on which a comparison such as `kind == 1` leaves no trace. So the body is run again
with the gaps filled. A term that changes with the filling reads them; if it takes NaN just as it takes a number far
outside the data, it does not know that they are gaps.
"""

import contextlib
from dataclasses import replace

import numpy as np

from ppl._language.discovery import Variation, discover
from ppl._language.interpreter import Site
from ppl._language.layout import SCORED, Interpret, Layout
from ppl._utils.errors import ModelError, at, first

_FILLINGS = 5  # values of the data that are tried: its quartiles and its ends. Each takes a run of the body
_FAR = 1000 * np.pi  # times the size of the data: beyond any threshold in the body, and equal to no code


def check_missing(interpret: Interpret, layout: Layout, variation: Variation) -> None:
    """Refuse a model in which a term takes the gaps of an earlier outcome for numbers."""
    scored = list(layout.of_kind(*SCORED).values())
    for position, site in enumerate(scored[:-1]):
        if not site.absent.any() or site.completed is not None:
            continue
        usual, far = _fillings(site, layout)
        by_filling = {}
        for filling in [*usual, *far]:
            with contextlib.suppress(ValueError, IndexError):  # no distribution or table need take every filling
                filled = replace(variation, fills={site.name: filling})
                by_filling[filling] = discover(interpret, filled, traceable=layout.is_traceable).terms_somewhere()
        unfilled = layout.terms_somewhere()
        for later in scored[position + 1 :]:
            if later.name in unfilled:
                own = {filling: terms[later.name] for filling, terms in by_filling.items() if later.name in terms}
                _refuse_if_blind(site, later, unfilled[later.name], own, far)


def _fillings(site: Site, layout: Layout) -> tuple[list[float], list[float]]:
    """Values to put in an outcome's gaps: some like its own, and one far out on each side."""
    present = site.value[~np.isnan(site.value)]
    if site.name in layout.discrete:
        present = np.append(present, [0, 1])
    values = np.unique(present) if present.size else np.array([0.5, 1.0])
    places = np.unique(np.linspace(0, len(values) - 1, _FILLINGS).astype(int))
    far = _FAR * (1 + np.abs(values).max())
    return list(values[places]), [-far, far]


def _refuse_if_blind(
    site: Site, later: Site, unfilled: np.ndarray, by_filling: dict[float, np.ndarray], far: list[float]
) -> None:
    """Refuse a term of a later site that changes with the filling, but does not tell NaN from a far one."""
    is_reading = np.zeros(unfilled.shape, bool)
    is_blind = np.isnan(unfilled)
    for filling, terms in by_filling.items():
        if terms.shape == unfilled.shape:
            is_reading |= np.isfinite(terms) & (terms != unfilled)
            if filling in far:
                is_blind |= terms == unfilled
    is_wrong = is_reading & is_blind
    if is_wrong.any():
        raise ModelError(
            f"{later.where}{at(first(is_wrong))} reads a missing value of {site.where} as if it were a number; "
            "drop those rows, or find them with np.isnan and sum the value out, with Mixture or ppl.factor"
        )
