"""Bring a fit of an earlier format up to date, once, as it is loaded."""

import numpy as np

from ppl._fit.fit import CONSTANT, FITTED, Groups


def with_untilted_correlations(groups: Groups) -> Groups:
    """The groups with a neutral `tilt` for each correlated group term that has neither a `tilt` nor a `basis`.

    A tilt is a shift and a stretch that shape the prior of a formula term's correlations. Up to format 3, a term whose
    `sd` had a prior of the user's got uniform correlations, and kept no such constant. A shift of 0 with a stretch of 1
    is that prior.
    """
    import xarray

    draws = groups.get("posterior", groups.get("prior"))
    if draws is None:
        return groups
    holder = FITTED + CONSTANT if FITTED + CONSTANT in groups else CONSTANT
    constants = groups.get(holder, xarray.Dataset(attrs=draws.attrs))
    for name in map(str, draws.data_vars):
        term = name.removesuffix(".standard_root")
        if term == name or f"{term}.basis" in constants or f"{term}.tilt" in constants:
            continue
        shape = draws[name].shape[-2:]
        dims = [f"{term}.tilt_dim_{axis}" for axis in range(3)]
        constants = constants.assign({f"{term}.tilt": (dims, np.stack([np.zeros(shape), np.ones(shape)]))})
    return groups | {holder: constants} if constants.data_vars else groups
