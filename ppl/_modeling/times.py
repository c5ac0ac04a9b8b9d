"""Labels that are times, along which a series takes one step from each to the next."""

import contextlib
import re

import numpy as np

from ppl._labels import Labels, in_zone, kind_of

# As pandas writes a year, a quarter, a month, a day, an hour, or a week as the span of its days.
_PERIOD = re.compile(r"(1[5-9]|20)\d\d(Q[1-4]|-\d\d(-\d\d([ T]\d\d:[\d:.]+|/[\d-]{10})?)?)?")
_CLOSED = np.timedelta64(5, "D")  # the longest that a weekend with holidays lasts


def as_times(labels: "Labels | None") -> np.ndarray | None:
    """Numbers, dates or durations, or None. Periods, and their text, are the times at which they start."""
    import pandas as pd

    if labels is None:
        return None
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp().to_numpy()
    if labels.dtype.kind in "iufmM":
        return (in_zone(labels, None) if labels.dtype.kind == "M" else labels).to_numpy()
    if kind_of(labels) == "text" and len(labels) and all(map(_PERIOD.fullmatch, labels)):
        starts = [
            re.sub(r"Q(\d)", lambda q: f"-{3 * int(q[1]) - 2:02}", each.partition("/")[0]) for each in labels.tolist()
        ]
        with contextlib.suppress(ValueError):
            return pd.to_datetime(starts, format="ISO8601").to_numpy()
    return None


def skips_times(fitted: Labels, labels: Labels) -> bool:
    """Whether some step is clearly longer than any that was fitted."""
    old, new = as_times(fitted), as_times(labels)
    if old is None or new is None or min(len(old), len(new)) < 2:
        return False
    return bool(abs(np.diff(new)).max() / abs(np.diff(old)).max() > 1.5)


def long_steps(labels: Labels) -> np.ndarray:
    """Which steps are clearly longer than most. Days and hours may pause while a market or an office is closed.

    Numbers count only if they go up in ones, as years do: others, such as 202012 or 2019.4, may be a code.
    """
    if (times := as_times(labels)) is None or len(times) < 3:
        return np.zeros(0, bool)
    steps = abs(np.diff(times))
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    is_plain = steps > _CLOSED if times.dtype.kind in "mM" else usual == 1 and abs(times).max() < 10_000
    return (steps / usual > 1.5) & is_plain
