"""The cores of this process, and a pool of threads for work that is split over them."""

import os
from concurrent.futures import ThreadPoolExecutor


def cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


side_by_side = ThreadPoolExecutor(cores(), "ppl-part")
