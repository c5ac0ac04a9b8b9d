"""Which backend is used: a sampler's own, else that of the nearest `using`, else the process default."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ppl._utils.errors import ModelError
from ppl.ad._backends import Auto, Backend, Forward, Reverse

_NAMED: dict[str, Backend] = {"auto": Auto(), "forward": Forward(), "reverse": Reverse()}
_default: Backend = _NAMED["auto"]
_scoped: ContextVar[Backend | None] = ContextVar("backend", default=None)
_safe = False


def resolve(backend: Backend | str | None) -> Backend:
    """The backend that a name stands for, or for None the one in force."""
    if backend is None:
        scoped = _scoped.get()
        return _default if scoped is None else scoped
    return _given(backend)


def _given(backend: Backend | str) -> Backend:
    """The backend that a user has named or passed."""
    if isinstance(backend, str) and backend in _NAMED:
        return _NAMED[backend]
    if isinstance(backend, Backend) and not isinstance(backend, type):
        return backend
    raise ModelError(
        f'{backend!r} is not a gradient backend; ad takes "auto", "forward", "reverse", '
        "or an object with a value_and_grad method, such as ppl.ad.Forward()"
    )


def set_backend(b: Backend | str) -> None:
    """Set the default backend of the whole process.

    Args:
        b: a `Backend`, or "auto", "forward" or "reverse".

    Example:
        >>> ppl.ad.set_backend("auto")
    """
    global _default
    _default = _given(b)


def get_backend() -> Backend | str:
    """The backend in force here, or "auto" if it is chosen for each function.

    Returns:
        A `Backend`, or "auto".

    Example:
        >>> ppl.ad.get_backend()
        'auto'
    """
    backend = resolve(None)
    return "auto" if isinstance(backend, Auto) else backend


@contextmanager
def using(b: Backend | str) -> Iterator[None]:
    """Use a backend within a `with` block, in this thread only.

    Args:
        b: a `Backend`, or "auto", "forward" or "reverse".

    Returns:
        A context manager.

    Example:
        >>> with ppl.ad.using("forward"):
        ...     print(ppl.ad.get_backend())
        Forward(chunk_size=None)
    """
    token = _scoped.set(_given(b))
    try:
        yield
    finally:
        _scoped.reset(token)


def set_safe(flag: bool) -> None:
    """In safe mode a non-finite gradient at a finite density is an error, where it would be a divergence.

    Args:
        flag: whether it is on, for the whole process.

    Example:
        >>> ppl.ad.set_safe(False)
    """
    global _safe
    _safe = bool(flag)


def is_safe() -> bool:
    """Whether `set_safe` is on."""
    return _safe
