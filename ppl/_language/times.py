"""Labels that are times, along which a series takes one step from each to the next."""

import re

import numpy as np

from ppl._utils.labels import Labels, in_zone, kind_of

# As pandas writes a year, a quarter, a month, a day, an hour, or a week as the span of its days.
_PERIOD = re.compile(r"(1[5-9]|20)\d\d(Q[1-4]|-\d\d(-\d\d([ T]\d\d:[\d:.]+|/[\d-]{10})?)?)?")
_FIRST_YEAR = 1500  # as in that pattern: the years that a table of data may well have
_LAST_YEAR = 2099
_DAY = np.timedelta64(24, "h")
_WORKING_WEEKS = ("Mon Tue Wed Thu Fri", "Sun Mon Tue Wed Thu")
_LONG = 1.5  # in usual steps: more than a long month is of a short one, and less than two
# By the digits after its year, the last period that a code may have: halves, thirds, quarters, months, weeks, days.
_LAST_PERIODS = {1: (2, 3, 4), 2: (4, 12, 13, 52, 53), 3: (365, 366)}
_WITH_LEAP_YEARS = (52, 365)  # some years have one more


def as_times(labels: "Labels | None") -> np.ndarray | None:
    """Labels as numbers, dates or durations, or None if they are not times. A period is the time at which it starts."""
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
    if kind_of(labels) != "text" or not len(labels) or not all(map(_PERIOD.fullmatch, labels)):
        return None
    try:
        return pd.to_datetime(list(map(_start_of_period, labels)), format="ISO8601").to_numpy()
    except ValueError:
        return None


def _start_of_period(text: str) -> str:
    """A period's text as that of its start: a quarter becomes its first month, and a week its first day."""
    start = text.partition("/")[0]
    return re.sub(r"Q(\d)", lambda quarter: f"-{3 * int(quarter[1]) - 2:02}", start)


def skips_times(fitted: Labels, labels: Labels) -> bool:
    """Whether the labels skip some time. After uneven fitted ones, that is a step clearly longer than theirs."""
    old = as_times(fitted)
    new = as_times(labels)
    if old is None or new is None or min(len(old), len(new)) < 2:
        return False
    if are_regular(fitted) and _are_increasing(new):
        return bool(long_steps(new).any())
    return bool(abs(np.diff(new)).max() / abs(np.diff(old)).max() > _LONG)


def are_regular(labels: Labels) -> bool:
    """Whether labels are times that increase in equal steps."""
    times = as_times(labels)
    return times is not None and _are_increasing(times) and not long_steps(times).any()


def _are_increasing(times: np.ndarray) -> bool:
    return bool((times[1:] > times[:-1]).all())


def long_steps(times: np.ndarray) -> np.ndarray:
    """Flags for the steps between increasing times that skip some. The weekends of business days do not."""
    if len(times) < 3:
        return np.zeros(0, bool)
    steps = np.diff(times)
    is_long = _are_long(steps)
    if times.dtype.kind in "iuf" and is_long.any():
        by_calendar = _long_steps_of_codes(times)
        return is_long if by_calendar is None else by_calendar
    is_daily = times.dtype.kind == "M" and abs(steps.min() / _DAY - 1) < 0.05  # a day may have 23 or 25 hours
    if not is_daily:
        return is_long
    days = times.astype("M8[D]")
    weeks = [week for week in _WORKING_WEEKS if np.is_busday(days, weekmask=week).all()]
    by_week = [np.busday_count(days[:-1], days[1:], week) > 1 for week in weeks]
    return min(by_week, key=sum, default=is_long)  # by the working week under which the fewest days are skipped


def _are_long(steps: np.ndarray) -> np.ndarray:
    """Flags for the steps that are clearly longer than the shortest."""
    return steps / steps.min() > _LONG


def _long_steps_of_codes(numbers: np.ndarray) -> np.ndarray | None:
    """`long_steps` for codes of a year and then a period, such as 2019.4, 202012 and 20201231; None for other numbers.

    The turn of a year is then one step.
    """
    import pandas as pd

    # The codes as whole numbers, with up to two decimals moved before the point.
    decimals = next((count for count in range(3) if np.allclose(numbers.round(count), numbers, rtol=0, atol=1e-4)), 0)
    codes = np.round(numbers * 10**decimals).astype(np.int64)
    period_digits = len(str(codes[0])) - 4
    years, periods = np.divmod(codes, 10 ** max(period_digits, 0))
    if years.min() < _FIRST_YEAR or years.max() > _LAST_YEAR:
        return None
    if period_digits == 4:
        dates = pd.to_datetime(codes.astype(str), format="%Y%m%d", errors="coerce")
        return None if dates.hasnans else long_steps(dates.to_numpy())
    lasts = _LAST_PERIODS.get(period_digits, ())
    possible = [last for last in lasts if periods.max() <= last + (last in _WITH_LEAP_YEARS)]
    if not possible:
        return None
    periods_in_year = np.maximum(periods[:-1], possible[0])  # a year that has reached its leap period is that long
    steps = np.diff(periods) + np.diff(years) * periods_in_year
    return _are_long(steps) if steps.min() > 0 else None
