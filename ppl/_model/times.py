"""Labels that are times, along which a series takes one step from each to the next."""

import contextlib
import re

import numpy as np

from ppl._labels import Labels, in_zone, kind_of

# As pandas writes a year, a quarter, a month, a day, an hour, or a week as the span of its days.
_PERIOD = re.compile(r"(1[5-9]|20)\d\d(Q[1-4]|-\d\d(-\d\d([ T]\d\d:[\d:.]+|/[\d-]{10})?)?)?")
_DAY, _CLOSED = np.timedelta64(24, "h"), np.timedelta64(121, "h")  # the longest that a weekend with holidays lasts
_WORKING_WEEKS = ("Mon Tue Wed Thu Fri", "Sun Mon Tue Wed Thu")


def as_times(labels: "Labels | None") -> np.ndarray | None:
    """Numbers, dates or durations, or None. Periods, and their text, are the times at which they start."""
    import pandas as pd

    if labels is None:
        return None
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp().to_numpy()
    if labels.dtype.kind == "M":  # by the local clock, unless that repeats an hour when summer time ends
        local = labels.tz_localize(None).to_numpy()
        is_daily = (abs(np.diff(local)) >= _DAY).all()
        return local if is_daily else in_zone(labels, None).to_numpy()
    if labels.dtype.kind in "iufm":
        return labels.to_numpy()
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


def long_steps(times: np.ndarray) -> np.ndarray:
    """Which steps are clearly longer than the shortest. Business days may pause for a weekend with its holidays."""
    if len(times) < 3 or (times.dtype.kind in "iuf" and _may_be_codes(times)):
        return np.zeros(0, bool)
    steps = np.diff(times)
    is_long = steps / steps.min() > 1.5
    if times.dtype.kind == "M" and abs(steps.min() / _DAY - 1) < 0.05:
        days = times.astype("M8[D]")
        if any(np.is_busday(days, weekmask=week).all() for week in _WORKING_WEEKS):
            return is_long & (steps > _CLOSED)
    return is_long


def _may_be_codes(numbers: np.ndarray) -> bool:
    """Whether they may be a year and then a period, as 2019.4, 202012 and 20201231 are."""
    has_parts = bool((numbers % 1).any())
    years = (numbers / 10**digits for digits in ((0,) if has_parts else (1, 2, 3, 4)))
    return any(((each >= 1500) & (each < 2100)).all() for each in years)
