"""Explain the error of a built-in distribution that was given the wrong arguments."""

import inspect
import re
import traceback

from ppl import distributions


def wrong_arguments(error: Exception) -> str | None:
    """What was wrong and how to call the distribution, or None if this is another error."""
    owner = re.match(r"(\w+)\.__init__\(\) (.*)", str(error))
    if owner is None:
        return None
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    calls = [
        f"{family.__name__}({', '.join(inspect.signature(family).parameters)})"
        for family in vars(distributions).values()
        if inspect.isclass(family) and family.__init__.__qualname__.startswith(f"{owner[1]}.")
    ]
    named = [call for call in calls if re.search(rf"\b{call.partition('(')[0]}\(", line)]
    return f"a distribution {owner[2]}; the arguments are {' or '.join(named or calls)}" if calls else None
