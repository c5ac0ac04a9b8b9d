"""Labels that are times, along which a series takes one step from each to the next."""

import contextlib
import re

import numpy as np

from ppl._utils.labels import Labels, in_zone, kind_of

# As pandas writes a year, a quarter, a month, a day, an hour, or a week as the span of its days.
_PERIOD = re.compile(r"(1[5-9]|20)\d\d(Q[1-4]|-\d\d(-\d\d([ T]\d\d:[\d:.]+|/[\d-]{10})?)?)?")
_DAY = np.timedelta64(24, "h")
_WORKING_WEEKS = ("Mon Tue Wed Thu Fri", "Sun Mon Tue Wed Thu")
_LONG = 1.5  # in usual steps: more than a long month is of a short one, and less than two
# By the digits after its year, the last period that a code may have: halves, thirds, quarters, months, weeks, days.
_LAST_PERIODS = {1: (2, 3, 4), 2: (4, 12, 13, 52, 53), 3: (365, 366)}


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
    """Whether the labels skip some time. After uneven fitted ones, that is a step clearly longer than theirs."""
    old = as_times(fitted)
    new = as_times(labels)
    if old is None or new is None or min(len(old), len(new)) < 2:
        return False
    if are_regular(fitted) and (new[1:] > new[:-1]).all():
        return bool(long_steps(new).any())
    return bool(abs(np.diff(new)).max() / abs(np.diff(old)).max() > _LONG)


def are_regular(labels: Labels) -> bool:
    """Whether they are times that increase in equal steps."""
    times = as_times(labels)
    return times is not None and bool((times[1:] > times[:-1]).all()) and not long_steps(times).any()


def long_steps(times: np.ndarray) -> np.ndarray:
    """Which steps between increasing times are clearly longer than the shortest, but for business days' weekends."""
    if len(times) < 3:
        return np.zeros(0, bool)
    steps = np.diff(times)
    if times.dtype.kind in "iuf" and _are_long(steps).any():
        return _long_steps_of_codes(times)
    if times.dtype.kind == "M" and abs(steps.min() / _DAY - 1) < 0.05:
        days = times.astype("M8[D]")
        weeks = [week for week in _WORKING_WEEKS if np.is_busday(days, weekmask=week).all()]
        return min(
            (np.busday_count(days[:-1], days[1:], week) > 1 for week in weeks), key=sum, default=_are_long(steps)
        )
    return _are_long(steps)


def _are_long(steps: np.ndarray) -> np.ndarray:
    return steps / steps.min() > _LONG


def _long_steps_of_codes(numbers: np.ndarray) -> np.ndarray:
    """Numbers may be a year and then a period, as 2019.4, 202012 and 20201231 are. A year's turn is then one step."""
    import pandas as pd

    is_long = _are_long(np.diff(numbers))
    decimals = next((count for count in range(3) if np.allclose(numbers.round(count), numbers, 0, 1e-4)), 0)
    codes = np.round(numbers * 10**decimals).astype(np.int64)
    digits = len(str(codes[0])) - 4
    years, periods = np.divmod(codes, 10 ** max(digits, 0))
    if not ((years >= 1500) & (years < 2100)).all():
        return is_long
    if digits == 4:
        dates = pd.to_datetime(codes.astype(str), format="%Y%m%d", errors="coerce")
        return is_long if dates.hasnans else long_steps(dates.to_numpy())
    lasts = [last for last in _LAST_PERIODS.get(digits, ()) if last >= periods.max() - (last in (52, 365))]
    if not lasts:
        return is_long
    is_turn = np.diff(years) > 0
    steps = np.diff(periods) + np.diff(years) * np.where(is_turn & (periods[:-1] > lasts[0]), periods[:-1], lasts[0])
    return _are_long(steps) if steps.min() > 0 else is_long
