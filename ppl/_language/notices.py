"""Tell the user what may surprise them in a result that is right."""

from ppl._language.layout import Layout
from ppl._utils.errors import warn

# What ArviZ calls the dimensions that it makes, and what then fails.
_RESERVED = {"sample": "az.extract and some plots", "group": "some plots", "column": "some plots"}


def notify(layout: Layout, *, is_fitted: bool = True) -> None:
    """Warn of names that ArviZ reserves; and if the data is to be fitted, of outcomes that are empty or have gaps."""
    outcomes = layout.of_kind("observe") if is_fitted else {}
    for site in outcomes.values():
        if 0 in site.shape:
            warn(f"{site.where} has no rows, so it tells the fit nothing; check any filter on the data")
        if site.missing is not None and site.completed is None:
            warn(
                f"{site.where}: {site.missing.sum()} of {site.missing.size} values are missing and are left "
                "out of the likelihood; ppl.predict fills them in"
            )
    stored = layout.of_kind("param", "observe", "deterministic", "draw")
    names = {*stored, *(dim for site in stored.values() for dim in site.dims or ())}
    for name in sorted(names & _RESERVED.keys()):
        warn(
            f'ArviZ makes a dimension named "{name}", so {_RESERVED[name]} will fail on this model\'s own dimension or '
            f'site of that name; rename it, for example to "{name}_id"'
        )
