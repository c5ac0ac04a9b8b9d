"""Find a later term that reads an outcome's missing values as if they were numbers.

A *term* is one entry of a site's log density, and the *gaps* of an outcome are its missing values.

`observe` hands back NumPy data, on which a comparison such as `kind == 1` leaves no trace. So the body is run again
with the gaps filled: with *usual* numbers like those of the data, and with *far* ones well outside it. Each such run is
a *trial*. A term that changes with the filling reads the gaps. That is wrong if, with the gaps left as NaN, the term is
NaN or is just what a far number gives, since the body then does not treat them as gaps.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ppl._language.discovery import Variation, discover
from ppl._language.interpreter import Site
from ppl._language.layout import SCORED, Interpret, Layout
from ppl._utils.errors import ModelError, at, first, some

_FILLINGS = 5  # values of the data that are tried: its quartiles and its ends. Each takes a run of the body
_FAR = 1000 * np.pi  # times the size of the data: beyond any threshold in the body, and equal to no code

Fills: TypeAlias = dict[str, float]  # by outcome, the number that is put in its gaps


def check_missing(interpret: Interpret, layout: Layout, variation: Variation) -> None:
    """Refuse a model in which a term takes the gaps of an earlier outcome for numbers."""
    scored = list(layout.of_kind(*SCORED).values())
    # The last site is left out, since no later term could read its gaps.
    with_gaps = [site for site in scored[:-1] if site.absent.any() and site.completed is None]
    if not with_gaps:
        return
    unfilled = layout.terms_somewhere()

    def terms_under(trials: list[Fills]) -> list[dict[str, np.ndarray]]:
        """Each site's terms, for each of the trials under which the body runs."""
        found = []
        for fills in trials:
            with contextlib.suppress(ValueError, IndexError):  # a filling may be no valid argument or index
                filled = discover(interpret, replace(variation, fills=fills), traceable=layout.is_traceable)
                found.append(filled.terms_somewhere())
        return found

    for usual, far in _trials({site.name: _fillings(site, layout) for site in with_gaps}):
        under_usual = terms_under(usual)
        under_far = terms_under(far)
        earlier: list[str] = []  # the filled outcomes so far, as messages name them
        for site in scored:
            if earlier and site.name in unfilled:
                is_wrong = _blind_terms(site.name, unfilled[site.name], under_usual, under_far)
                if is_wrong.any():
                    raise ModelError(
                        f"{site.where}{at(first(is_wrong))} reads a missing value of {some(earlier)} as if it were a "
                        "number; drop those rows, or find them with np.isnan and sum the value out, with Mixture or "
                        "ppl.factor"
                    )
            if site.name in far[0]:  # these trials fill it
                earlier.append(site.where)


def _trials(fillings: dict[str, tuple[list[float], list[float]]]) -> Iterator[tuple[list[Fills], list[Fills]]]:
    """The usual and the far fills for each outcome alone, and then for all at once.

    A term such as `(u == 1) & (v == 0)` does not change with u alone in a row that also lacks v.
    """
    for name, (usual, far) in fillings.items():
        yield [{name: value} for value in usual], [{name: value} for value in far]
    if len(fillings) > 1:
        least = {name: usual[0] for name, (usual, _) in fillings.items()}
        greatest = {name: usual[-1] for name, (usual, _) in fillings.items()}
        one_high = [least | {name: value} for name, value in greatest.items()]
        all_far = [{name: far[side] for name, (_, far) in fillings.items()} for side in (0, 1)]
        yield [least, greatest, *one_high], all_far


def _fillings(site: Site, layout: Layout) -> tuple[list[float], list[float]]:
    """Values to put in an outcome's gaps: some like its own, and one far out on each side."""
    present = site.value[~np.isnan(site.value)]
    if site.name in layout.discrete:
        present = np.append(present, [0, 1])
    values = np.unique(present) if present.size else np.array([0.5, 1.0])
    places = np.unique(np.linspace(0, len(values) - 1, _FILLINGS).astype(int))
    far = _FAR * (1 + np.abs(values).max())
    return list(values[places]), [-far, far]


def _blind_terms(
    name: str, unfilled: np.ndarray, under_usual: list[dict[str, np.ndarray]], under_far: list[dict[str, np.ndarray]]
) -> np.ndarray:
    """Flags for a site's terms that change with the filling, and unfilled are NaN or the same as under a far one."""

    def own(runs: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        return [terms[name] for terms in runs if name in terms and terms[name].shape == unfilled.shape]

    is_reading = np.any([np.isfinite(terms) & (terms != unfilled) for terms in own(under_usual + under_far)], axis=0)
    equals_a_far_one = np.any([terms == unfilled for terms in own(under_far)], axis=0)
    return is_reading & (np.isnan(unfilled) | equals_a_far_one)
