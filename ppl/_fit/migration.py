"""Bring a fit of an earlier format up to date, once, as it is loaded."""

import numpy as np

from ppl._fit.fit import DATA, FITTED, Groups


def with_untilted_correlations(groups: Groups) -> Groups:
    """Up to format 3, a formula's group whose `sd` had a prior of the user's got uniform correlations.

    Such a group has no `basis`. It now keeps a `tilt`, and a shift of 0 with a stretch of 1 is the prior that it had.
    """
    holder = FITTED + DATA[1] if FITTED + DATA[1] in groups else DATA[1]
    draws = groups.get("posterior", groups.get("prior"))
    if draws is None:
        return groups
    constants = groups.get(holder, draws.drop_vars(list(draws.variables)))
    for name in map(str, draws.data_vars):
        group = name.removesuffix(".standard_root")
        if group != name and not (f"{group}.basis" in constants or f"{group}.tilt" in constants):
            shape = draws[name].shape[-2:]
            dims = [f"{group}.tilt_dim_{axis}" for axis in range(3)]
            constants = constants.assign({f"{group}.tilt": (dims, np.stack([np.zeros(shape), np.ones(shape)]))})
    return groups | {holder: constants} if constants.data_vars else groups
