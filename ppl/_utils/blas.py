"""Hold BLAS to one thread. On more it rounds differently, and its idle threads spin on cores that the chains need.

The limit also covers the factorisations in a compiled model, for which XLA calls SciPy's LAPACK.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_libraries = cache(ThreadpoolController)
_keeper = ThreadPoolExecutor(1, "ppl-blas")  # threadpoolctl lets only the thread that set a limit lift it
_shared_limit = ExitStack()
_lock = threading.Lock()
_holders = 0  # the contexts that want the limit of the process


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context in which BLAS runs on one thread.

    Some libraries have one limit for the process, and others one for each thread, so both are set.
    """
    with _limit_of_the_process(), _libraries().limit(limits=1):
        yield


@contextmanager
def _limit_of_the_process() -> Iterator[None]:
    """Hold the limit that all threads share. Of contexts that overlap, the first sets it and the last lifts it."""
    global _holders
    try:
        with _lock:
            _holders += 1
            if _holders == 1:
                _keeper.submit(_set_shared_limit).result()
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _keeper.submit(_shared_limit.close).result()


def _set_shared_limit() -> None:
    _shared_limit.enter_context(_libraries().limit(limits=1))
