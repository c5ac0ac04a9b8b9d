"""Design matrices that every library's version of a posteriordb model shares."""

import numpy as np


def interaction(a, b):
    return np.column_stack([np.ones(len(a)), a, b, a * b])


def lags(d):
    return np.column_stack([d["y"][d["K"] - k : -k] for k in range(1, d["K"] + 1)])


def centred_predictors(d):
    return d["X"][:, 1:] - d["X"][:, 1:].mean(0)


def squared_distances(d):
    return np.subtract.outer(d["x"], d["x"]).astype(float) ** 2


ELECTION_FACTORS = dict(zip("abcde", ["age", "edu", "age_edu", "state", "region_full"], strict=True))


def election_predictors(d):
    return np.column_stack([np.ones(d["N"]), d["black"], d["female"], d["v_prev_full"], d["female"] * d["black"]])


def hinges(d):
    return np.maximum(d["t"][:, None] - d["t_change"], 0)
