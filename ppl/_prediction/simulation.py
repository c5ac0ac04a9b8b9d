"""Run a body once for each draw, with fresh draws of whatever is not given."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from jax import Array

from ppl._fit.replaying import Arrays, for_each_draw, sites_of
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.replay import Simulate
from ppl._model import Model
from ppl._prediction.expected import expected_value, require_finite
from ppl._utils.errors import warn
from ppl._utils.memory import require_memory

_LEAST_INTEGER = np.iinfo(np.int64).min  # which a count becomes if its draw was NaN
_WITHOUT_A_MEAN = "leave it out with keep=, or predict without expected=True and take quantiles of the draws"


def simulate(
    model: Model,
    layout: Layout,
    values: Arrays,
    handler: Callable[[Mapping[str, Array], Array], Simulate],
    count: int,
    seed: int | Sequence[int],
    names: Collection[str],
    expected: Collection[str] = (),
) -> Arrays:
    """The named sites at each of `count` draws. The outcomes among `expected` give their expected values.

    `values` has the known parameters by draw. `handler` takes those of one draw and its random key, and returns what
    runs the body's statements. Discrete sites come back as integers if every draw fits one. It warns of draws that are
    NaN, and refuses an expected value that is not finite.
    """

    def result_of(site: Site) -> Array:
        if site.name not in expected:
            return site.value
        value = expected_value(site, _WITHOUT_A_MEAN)
        # Checked here, since an outcome with classes has a probability for each, and only a run shows how many.
        require_memory(8 * count * value.size, "the result", "use fewer draws, as with draws=, or fewer rows at a time")
        return value

    def at_one_draw(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
        sites = sites_of(model, layout, handler(values, key))
        return {name: result_of(sites[name]) for name in names}

    arrays = for_each_draw(at_one_draw, values, count, layout, names, seed)
    for name, array in arrays.items():
        site = layout.sites[name]
        if name in expected:
            require_finite(site, array, _WITHOUT_A_MEAN)
        elif name in layout.discrete and _fits_integers(array):
            arrays[name] = array.astype(np.int64, copy=False)
        elif site.kind != "deterministic":
            _warn_of_failed_draws(site, array)
    return arrays


def _fits_integers(counts: np.ndarray) -> bool:
    """Whether every draw can be held as an int64: none is NaN, or the integer that NaN turns into, or too large."""
    return bool(counts.size and counts.min() > float(_LEAST_INTEGER) and counts.max() < -float(_LEAST_INTEGER))


def _warn_of_failed_draws(site: Site, draws: np.ndarray) -> None:
    """Warn if some draws are NaN, or the integer that NaN turns into."""
    has_failed = np.isnan(draws) if draws.dtype.kind == "f" else draws == _LEAST_INTEGER
    if not has_failed.any():
        return
    cause = "invalid parameters there"
    if site.family == "Ordered":
        cause = f"elements that too seldom fall in order by chance, or {cause}"
    warn(f"{site.where}: {has_failed.sum()} simulated values are NaN, as its distribution had {cause}")
