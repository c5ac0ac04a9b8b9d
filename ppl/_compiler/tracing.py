"""Trace a user's code: afresh, with its data lifted to arguments, and with JAX's errors put in our terms."""

import itertools
import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ppl._compiler.graph import Graph, trace
from ppl._errors import ModelError

# JAX reuses the trace of a function it has met before, as the step of a `scan` or under `jit`, even if a
# global that the function reads has changed since. A new epoch for each trace prevents that.
_epoch = jax.make_user_context(0)
_epochs = itertools.count(1)
_TABLES = ("pandas", "polars", "xarray", "pyarrow")
_SHOWS_A_TABLE = r"\b(Series|DataFrame|DataArray|MaskedArray|masked arrays)\b|\n(Name|Length): .*dtype: "


class BranchError(ModelError):
    """Python asked for the value of a traced quantity, so the code can only run eagerly."""


def fresh_traces() -> AbstractContextManager[Any]:
    return _epoch(next(_epochs))


def library_code() -> AbstractContextManager[Any]:
    """For our own pure functions, whose traces may be reused."""
    return _epoch(0)


def trace_afresh(function: Callable[..., Any], *arguments: Any, inline: bool = True) -> Graph:
    with fresh_traces(), explained_errors():
        return trace(function, *arguments, inline=inline)


def lift(function: Callable[..., Any], *arguments: Any) -> tuple[Graph, tuple[Any, ...]]:
    """A graph of `(data, *arguments)` and its data: the arrays and float scalars that the function used.

    Scalars inside a compiled call, such as the coefficients in a density, stay literal. So do exponents,
    which XLA turns into multiplications.
    """
    graph = trace_afresh(function, *arguments, inline=False)
    exponents = {step.inputs[1] for step in graph.steps if step.name == "pow"}
    floats = [slot for slot in graph.literals if jnp.issubdtype(graph.types[slot].dtype, jnp.floating)]
    return graph.lifted([slot for slot in floats if slot not in exponents])


@contextmanager
def explained_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        if isinstance(error, ModelError) or (explained := _explain(error)) is None:
            raise
        raise explained from error


def _explain(error: Exception) -> ModelError | None:
    frames = traceback.extract_tb(error.__traceback__)
    own = str(Path(__file__).parents[1]) + os.sep
    users = [
        f for f in frames if not f.filename.startswith(own) and not re.search(r"site-packages|contextlib", f.filename)
    ]
    line = f"In `{users[-1].line}` (line {users[-1].lineno}): " if users and users[-1].line else ""
    from_table = any(table in Path(frame.filename).parts for frame in frames for table in _TABLES)
    if re.search(_SHOWS_A_TABLE, str(error)) or (from_table and "Tracer" in f"{type(error).__name__} {error}"):
        return ModelError(
            f'{line}a column or table met a parameter; turn it into an array first: x = ppl.data("x", df["x"]), '
            "or ppl.index for group labels"
        )
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return ModelError(
            f"{line}NumPy or SciPy was given a value that depends on a parameter; use jax.numpy (jnp.exp for "
            "np.exp, jnp.asarray(table)[i] for table[i]), pass columns through ppl.data, or wrap NumPy code "
            "in ppl.ad.external"
        )
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        return BranchError(
            f"{line}Python needs the value of a traced quantity, for `if`, `while`, `float` or `math`. Use "
            "jnp.where and jax.numpy, or the slower NUTS(ad=ppl.ad.Reverse(compiled=False)), which lets Python "
            "branch. Every jax.numpy result is traced, even one of data alone: compute those with NumPy"
        )
    return None
