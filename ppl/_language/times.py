"""Read the labels of a dimension as times, and find where they skip some.

A time series takes one step from each label to the next, so it would take a gap in the labels for a single step.
"""

import re

import numpy as np

from ppl._utils.labels import Labels, in_zone, kind_of

# As pandas writes a year, a quarter, a month, a day, an hour, or a week as the span of its days.
_PERIOD = re.compile(r"(1[5-9]|20)\d\d(Q[1-4]|-\d\d(-\d\d([ T]\d\d:[\d:.]+|/[\d-]{10})?)?)?")
_FIRST_YEAR = 1500  # as in that pattern: the years that a table of data may well have
_LAST_YEAR = 2099
_DAY = np.timedelta64(24, "h")
_WORKING_WEEKS = ("Mon Tue Wed Thu Fri", "Sun Mon Tue Wed Thu")
_LONG = 1.5  # the ratio of steps that shows a gap: above 31 / 28, for months, and below 2, for one skipped time
# How many periods a year may have, by the number of digits that follow the year in a code such as 202012.
# One digit counts halves, thirds or quarters; two count quarters, months, four-week spans or weeks; three count days.
_PERIODS_IN_YEAR = {1: (2, 3, 4), 2: (4, 12, 13, 52, 53), 3: (365, 366)}
_WITH_LEAP_YEARS = (52, 365)  # of these periods, weeks and days, some years have one more


def as_times(labels: "Labels | None") -> np.ndarray | None:
    """Labels as numbers, dates or durations, or None if they are not times. A period is the time at which it starts."""
    import pandas as pd

    if labels is None:
        return None
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp().to_numpy()
    if labels.dtype.kind == "M":
        # Times that are a day or more apart go by the local clock, on which every day has 24 hours. Closer ones go by
        # UTC, since the local clock skips or repeats an hour when summer time starts or ends.
        local = labels.tz_localize(None).to_numpy()
        are_days_apart = (abs(np.diff(local)) >= _DAY).all()
        return local if are_days_apart else in_zone(labels, None).to_numpy()
    if labels.dtype.kind == "u" and labels.max() <= np.iinfo(np.int64).max:
        return labels.to_numpy(np.int64)  # so that a step back does not wrap round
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
    """Whether `labels` have a gap in time. They are all the labels of a dimension, any fitted ones among them included.

    If the `fitted` labels are regular and `labels` increase, a gap is what `long_steps` flags. Otherwise it is a step
    clearly longer than the longest fitted step. Labels that are not times have no gaps.
    """
    old = as_times(fitted)
    new = as_times(labels)
    if old is None or new is None or min(len(old), len(new)) < 2:
        return False
    if are_regular(fitted) and _are_increasing(new):
        return bool(long_steps(new).any())
    longest_step = abs(np.diff(new)).max()
    longest_fitted_step = abs(np.diff(old)).max()
    return bool(longest_step / longest_fitted_step > _LONG)


def are_regular(labels: Labels) -> bool:
    """Whether labels are times that increase and skip none, as `long_steps` judges that."""
    times = as_times(labels)
    return times is not None and _are_increasing(times) and not long_steps(times).any()


def _are_increasing(times: np.ndarray) -> bool:
    return bool((times[1:] > times[:-1]).all())


def long_steps(times: np.ndarray) -> np.ndarray:
    """A flag for each step between increasing times, set if it skips a time. Fewer than three times give no flags.

    As a rule, a step skips a time if it is clearly longer than the shortest step. There are two exceptions:

    - Numbers that are calendar codes go by the calendar, so 202012 to 202101 skips nothing.
    - Daily dates that all fall on working days may leave out the weekends, so Friday to Monday skips nothing.
    """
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
    possible_weeks = [week for week in _WORKING_WEEKS if np.is_busday(days, weekmask=week).all()]
    flags_by_week = [np.busday_count(days[:-1], days[1:], week) > 1 for week in possible_weeks]
    return min(flags_by_week, key=sum, default=is_long)  # if both working weeks fit, take the one with fewer gaps


def _are_long(steps: np.ndarray) -> np.ndarray:
    """Flags for the steps that are clearly longer than the shortest."""
    return steps / steps.min() > _LONG


def _long_steps_of_codes(numbers: np.ndarray) -> np.ndarray | None:
    """`long_steps` for numbers that are calendar codes, or None if they cannot be read as such.

    A code is a year followed by a period of that year: 2019.4 is a quarter, 202012 a month and 20201231 a date.
    Steps are counted in periods, so 202012 to 202101 is one step. The codes do not say how many periods a year has, so
    it is taken to have the fewest in `_PERIODS_IN_YEAR` that fit them.
    """
    import pandas as pd

    # The codes as whole numbers, with up to two decimals moved before the point.
    decimals = next((count for count in range(3) if np.allclose(numbers.round(count), numbers, rtol=0, atol=1e-4)), 0)
    codes = np.round(numbers * 10**decimals).astype(np.int64)
    period_digits = len(str(codes[0])) - 4  # those after the four of the year
    years, periods = np.divmod(codes, 10 ** max(period_digits, 0))
    if years.min() < _FIRST_YEAR or years.max() > _LAST_YEAR:
        return None
    if period_digits == 4:  # a month and a day
        dates = pd.to_datetime(codes.astype(str), format="%Y%m%d", errors="coerce")
        return None if dates.hasnans else long_steps(dates.to_numpy())
    year_lengths = _PERIODS_IN_YEAR.get(period_digits, ())
    possible_lengths = [length for length in year_lengths if periods.max() <= length + (length in _WITH_LEAP_YEARS)]
    if not possible_lengths:
        return None
    # A step from week 53 or day 366 starts in a year that is one period longer than usual.
    periods_in_year = np.maximum(periods[:-1], possible_lengths[0])
    steps = np.diff(periods) + np.diff(years) * periods_in_year
    return _are_long(steps) if steps.min() > 0 else None
