"""What a user's subclass of a built-in family inherits: only what still holds for it.

A subclass *alters the law* if it has its own `logpdf` or a support other than its family's. The family's draws, tails
and moments are then those of another distribution. That is judged on each call, by the object's own class, so it holds
at any depth of subclassing.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ppl._utils.arrays import PyTree
from ppl.distributions._base import Distribution
from ppl.special import log1mexp

# For each public method, the private ones that bypass it, and so would miss a user's override.
_SHORTCUTS = {
    "logpdf": ["_logpdf_at", "_check_missing", "_logpdf_present", "_logpdf_by_entry", "_draw_missing"],
    "logcdf": ["_masked_log_cdf_sf", "_has_cdf"],
    "logsf": ["_masked_log_cdf_sf", "_has_cdf"],
    "sample": ["_draws", "_replicates"],
}
# These hold only for a built-in family exactly as it is.
_CLOSED_FORMS = ["_reduction", "_partial_mean", "_log_p_zero", "_draw_nonzero"]
# A family's formulas that an altered law cannot use: what a refusal calls each, and the methods that may build on it.
_FORMULAS = {
    "_draw": ("sample method", ["sample"]),
    "_log_cdf_sf": ("logcdf", ["logcdf", "logsf"]),
    "_variance": ("variance", []),  # none, since many families work it out from `_mean`, which may be the altered law's
}
# Those in whose place an altered law gets the method of `Distribution`, again with the methods that may build on them.
_WITH_GENERAL_FORMS = {"_mean": ["mean"], "_standardised": []}


def is_built_in(definition: object) -> bool:
    """Whether a class or a function was written in this package."""
    return definition.__module__.startswith("ppl.")


def guard_subclass(cls: type[Distribution], family: type[Distribution]) -> None:
    """Make the library call what a user's subclass of `family` overrides, and refuse what no longer holds for it."""
    for name, (what, callers) in _FORMULAS.items():
        if not _overrides(cls, name):
            setattr(cls, name, _refused_if_altered(getattr(cls, name), family, what, callers))
    for name, callers in _WITH_GENERAL_FORMS.items():
        setattr(cls, name, _general_if_altered(getattr(cls, name), family, getattr(Distribution, name), callers))
    _guard_flags(cls, family)
    _close_shortcuts(cls)
    _pair_tails(cls)


def _overrides(cls: type[Distribution], *names: str) -> bool:
    """Whether the user has written any of these methods or properties."""
    members = [getattr(cls, name) for name in names]
    return not all(is_built_in(getattr(member, "fget", member)) for member in members)


def _is_altered(dist: Distribution, family: type[Distribution]) -> bool:
    if _overrides(type(dist), "logpdf"):
        return True
    declared: Any = getattr(family, "support", dist.support)
    whole = declared.__get__(dist) if isinstance(declared, property) else declared
    return whole.description != dist.support.description


def _may_use_formula(dist: Distribution, family: type[Distribution], callers: list[str]) -> bool:
    """Whether the law is the family's, or one of the `callers` is the user's, and so may be calling super()."""
    return not _is_altered(dist, family) or _overrides(type(dist), *callers)


def _refused_if_altered(formula: Callable, family: type[Distribution], what: str, callers: list[str]) -> Callable:
    """A family's formula, which raises an error where it may not be used."""

    @functools.wraps(formula)
    def guarded(dist: Distribution, *arguments: PyTree) -> PyTree:
        if not _may_use_formula(dist, family, callers):
            raise dist._lacks(f"{what} for its own support or logpdf; write one, or use Truncated or Transformed")
        return formula(dist, *arguments)

    return guarded


def _general_if_altered(
    formula: Callable, family: type[Distribution], general: Callable, callers: list[str]
) -> Callable:
    """A family's formula, which gives way to the `general` one where it may not be used."""
    return lambda dist: formula(dist) if _may_use_formula(dist, family, callers) else general(dist)


def _guard_flags(cls: type[Distribution], family: type[Distribution]) -> None:
    """An altered law has no cdf of its family's, and integrates to 1 only if the user has written its density."""
    family_has_cdf = inspect.getattr_static(family, "_has_cdf").fget
    family_is_normalised = inspect.getattr_static(family, "_is_normalised").fget

    def has_cdf(dist: Distribution) -> bool:
        is_lost = _is_altered(dist, family) and not _overrides(type(dist), "_log_cdf_sf")
        return not is_lost and family_has_cdf(dist)

    def is_normalised(dist: Distribution) -> bool:
        is_narrowed = _is_altered(dist, family) and not _overrides(type(dist), "logpdf")
        return not is_narrowed and family_is_normalised(dist)

    for name, flag in {"_has_cdf": has_cdf, "_is_normalised": is_normalised}.items():
        setattr(cls, name, property(flag))


def _close_shortcuts(cls: type[Distribution]) -> None:
    """Put the general methods back in place of those that would bypass an override."""
    closed = list(_CLOSED_FORMS)
    for public, shortcuts in _SHORTCUTS.items():
        if _overrides(cls, public):
            closed += shortcuts
    for name in closed:
        setattr(cls, name, vars(Distribution)[name])


def _pair_tails(cls: type[Distribution]) -> None:
    """If the user has written only one of `logcdf` and `logsf`, make the other its complement."""
    if _overrides(cls, "logcdf") == _overrides(cls, "logsf"):
        return
    own, other = ("logcdf", "logsf") if _overrides(cls, "logcdf") else ("logsf", "logcdf")
    setattr(cls, other, lambda dist, x: log1mexp(getattr(dist, own)(x)))
