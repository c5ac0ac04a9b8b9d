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


FLIGHT_FACTORS = ("carrier", "origin", "hour", "month")
INSTEVAL_FACTORS = ("student", "lecturer", "department")


def level_and_seasons():
    """The transition and the loading of a level and 11 monthly effects."""
    moves = np.eye(12, k=-1)
    moves[0, 0], moves[1] = 1, np.r_[0, -np.ones(11)]
    return {"moves": moves, "loading": 1.0 * (np.arange(12) < 2)}


def hinges(d):
    return np.maximum(d["t"][:, None] - d["t_change"], 0)
