"""Hold BLAS to one thread. On more it rounds differently, and its idle threads spin on cores that the chains need.

The limit also covers OpenMP, on which some builds of BLAS run, and the factorisations in a compiled model, for which
XLA calls SciPy's LAPACK.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_libraries = cache(ThreadpoolController)
_keeper = ThreadPoolExecutor(1, "ppl-blas")  # threadpoolctl lets only the thread that set a limit lift it
_shared_limit = ExitStack()  # closing it lifts the limit
_lock = threading.Lock()
_holders: set[object] = set()  # the contexts that want the limit of the process


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context in which BLAS runs on one thread.

    Some libraries have one limit for the process, and others one for each thread, so both are set.
    """
    with _limit_of_the_process(), _libraries().limit(limits=1):
        yield


@contextmanager
def _limit_of_the_process() -> Iterator[None]:
    """Hold the limit that all threads share. Of contexts that overlap, the first sets it and the last lifts it.

    Those two may be in different threads, so each has the keeper's thread do it.
    """
    holder = object()
    try:
        with _lock:
            _holders.add(holder)
            if len(_holders) == 1:
                _keeper.submit(_set_shared_limit).result()
        yield
    finally:
        with _lock:
            _holders.discard(holder)  # which is not there if Ctrl-C came while waiting for the lock
            if not _holders:
                _keeper.submit(_shared_limit.close).result()


def _set_shared_limit() -> None:
    _shared_limit.enter_context(_libraries().limit(limits=1))
