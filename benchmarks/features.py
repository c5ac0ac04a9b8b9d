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
