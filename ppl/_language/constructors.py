"""Explain the error of a built-in distribution that was given the wrong arguments."""

import inspect
import re
import traceback

from ppl import distributions


def wrong_arguments(error: Exception) -> str | None:
    """What was wrong and how to call the distribution, or None if this is another error."""
    match = re.match(r"(\w+)\.__init__\(\) (.*)", str(error))
    if match is None:
        return None
    owner, complaint = match.groups()
    # Python names the class that defines the constructor, which several families may share.
    calls = {
        name: f"{name}({', '.join(inspect.signature(family).parameters)})"
        for name, family in vars(distributions).items()
        if inspect.isclass(family) and family.__init__.__qualname__.startswith(f"{owner}.")
    }
    if not calls:
        return None
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    on_that_line = [call for name, call in calls.items() if re.search(rf"\b{name}\(", line)]
    return f"a distribution {complaint}; the arguments are {' or '.join(on_that_line or calls.values())}"
