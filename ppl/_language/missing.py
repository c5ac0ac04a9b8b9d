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
from ppl._language.layout import Interpret, Layout
from ppl._utils.errors import ModelError, at, first

_FILLINGS = 5


def check_missing(interpret: Interpret, layout: Layout, variation: Variation) -> None:
    scored = list(layout.of_kind("param", "observe", "fixed", "factor").values())
    for position, site in enumerate(scored[:-1]):
        if not site.absent.any() or site.completed is not None:
            continue
        present = np.unique(
            np.append(site.value[~np.isnan(site.value)], [0, 1] if site.name in layout.discrete else [])
        )
        if not present.size:
            present = np.array([0.5, 1.0])
        inside = present[np.unique(np.linspace(0, len(present) - 1, _FILLINGS).astype(int))]
        far = np.pi * 1e3 * (1 + np.abs(present).max())
        found = {}
        for fill in (*inside, -far, far):
            with contextlib.suppress(ValueError, IndexError):  # no distribution or table need take every filling
                filled = replace(variation, fills={site.name: fill})
                found[fill] = discover(interpret, filled, traceable=layout.is_traceable).terms_somewhere()
        plain = layout.terms_somewhere()
        for later in scored[position + 1 :]:
            if (unfilled := plain.get(later.name)) is None:
                continue
            terms = {
                fill: t[later.name]
                for fill, t in found.items()
                if later.name in t and t[later.name].shape == unfilled.shape
            }
            if terms:
                _refuse_if_blind(site, later, unfilled, list(terms.values()), [terms.get(-far), terms.get(far)])


def _refuse_if_blind(
    site: Site, later: Site, unfilled: np.ndarray, filled: list[np.ndarray], far: list[object]
) -> None:
    is_finite = np.isfinite(np.stack(filled))
    reads = (is_finite & (filled != unfilled)).any(0)
    blind = np.isnan(unfilled) | np.any([unfilled == terms for terms in far if terms is not None], 0)
    if (reads & blind).any():
        raise ModelError(
            f"{later.where}{at(first(reads & blind))} reads a missing value of {site.where} as if it were a number; "
            "drop those rows, or find them with np.isnan and sum the value out, with Mixture or ppl.factor"
        )
