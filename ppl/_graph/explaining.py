"""Put the errors that a user's code raises, in JAX or in Python, in the terms of their model.

A *statement* is a call such as `ppl.param("mu", ...)` in a model, and a *site* is one that has run. A *table* is a data
frame or a column of pandas, polars, xarray or pyarrow.
"""

import ast
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from ppl._graph.internals import drop_footer, is_library_file
from ppl._utils.errors import ModelError

_TABLES = ("pandas", "polars", "xarray", "pyarrow")
# What an error's text has if it names or prints a column or a table.
_SHOWS_A_TABLE = r"\b(Series|DataFrame|DataArray|MaskedArray|masked arrays)\b|\n(Name|Length): .*dtype: "
_STATEMENTS = ("param", "observe", "deterministic", "factor", "data", "index", "draw", "latent", "spline")
TOO_LARGE = "look for a column of shape (n, 1) that meets one of shape (n,), and flatten it"
_BRANCH = (
    "Python needs the value of a traced quantity, for `if`, `while`, `float`, `math` or a list's index. Use "
    "jnp.where and jax.numpy, or the slower NUTS(ad=ppl.ad.Reverse(compiled=False)), which lets Python "
    "branch. Every jax.numpy result is traced, even one of data alone: compute those with NumPy"
)
# By a pattern in the text of an error from JAX or NumPy, what to say.
_REMEDIES = {
    "non-tuple sequence for multidimensional indexing": "an array is indexed by a list; pass np.asarray(codes), or "
    "let ppl.index make them",
    r"[Ii]ndexer must have integer|must have (an )?integer|indices.* integer": "an array is indexed by floats; convert "
    "the codes with .astype(int), or let ppl.index make them. A column with a gap is read as floats",
    "static start/stop/step|Slice entries must be static": "a slice has an end that depends on a parameter, so its "
    "length is unknown; keep every row, and choose with jnp.where(np.arange(n) < k, …)",
    r"[Ii]ncompatible shapes|could not be broadcast|contracting dimensions|mismatch in its core": "the shapes do not "
    "match ({error}); give each array one entry for each row, indexing group values by their codes, as in a[group]",
}


class BranchError(ModelError):
    """Python asked for the value of a traced quantity, so the code can only run eagerly."""


@contextmanager
def explained_errors(
    last_site: Callable[[], str | None] | None = None, diagnose: Callable[[Exception], str | None] = lambda error: None
) -> Iterator[None]:
    """A context that raises a `ModelError`, with a place and a remedy, for each error whose cause it can tell.

    `last_site` gives the last statement that ran, to place an error outside any statement. `diagnose` gives the
    caller's own explanation of an error, or None.

    A `ModelError` is raised again as it is, except that one from a distribution gets its place put in front if
    `last_site` is given. An error whose cause is unknown passes unchanged.
    """
    try:
        yield
    except ModelError as error:
        drop_footer(error)
        # A distribution starts its message with its own name, as in "Normal: ...", since it does not know its site.
        is_from_a_distribution = re.match(r"[A-Z][\w.]+[: (]", str(error))
        if is_from_a_distribution and last_site is not None:
            frames = _user_frames(error)
            statement = _statement_among(frames)
            place = f"{statement}: " if statement else _place(frames, last_site())
            error.args = (f"{place}{error}",)
        raise
    except (TypeError, ValueError, IndexError, NotImplementedError, MemoryError) as error:
        problem = _problem_of(error) or diagnose(error)
        if not problem:
            raise
        place = _place(_user_frames(error), last_site() if last_site else None)
        drop_footer(error)
        error_type = BranchError if problem == _BRANCH else ModelError
        raise error_type(place + problem) from error


def _user_frames(error: Exception) -> list[traceback.FrameSummary]:
    """The frames of the user's own code that an error passed through, the outermost first."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not is_library_file(frame.filename, installed=True)]


def _statement_at(frame: traceback.FrameSummary) -> str | None:
    """The innermost statement around a frame's position, as text such as `param("mu")`, or None if there is none.

    An error in a statement's arguments comes before the statement runs, so its name is read from the source.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(frame.filename)))
    except SyntaxError:
        return None
    position = frame.lineno or 0, frame.colno or 0
    innermost = None
    for node in ast.walk(tree):  # the outer ones come first
        match node:
            case ast.Call(ast.Attribute(attr=function) | ast.Name(id=function), [ast.Constant(str(name)), *_]):
                start = node.lineno, node.col_offset
                end = node.end_lineno or 0, node.end_col_offset or 0
                if function in _STATEMENTS and start <= position <= end:
                    innermost = f'{function}("{name}")'
    return innermost


def _statement_among(frames: list[traceback.FrameSummary]) -> str | None:
    """The statement of the innermost frame that has one."""
    statements = map(_statement_at, reversed(frames))
    return next(filter(None, statements), None)


def _place(frames: list[traceback.FrameSummary], last_site: str | None) -> str:
    """The start of a message: the statement or the last site, and the user's line, as far as they are known."""
    parts = []
    statement = _statement_among(frames)
    if statement or last_site:
        parts.append(statement or f"after {last_site}")
    if frames and frames[-1].line:
        parts.append(f"in `{frames[-1].line}` (line {frames[-1].lineno})")
    return f"{', '.join(parts)}: " if parts else ""


def _table_met_a_tracer(error: Exception) -> bool:
    """Whether JAX was given a table, or a table's code was given a traced value."""
    if re.search(_SHOWS_A_TABLE, str(error)):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _is_table_code(frame.f_code.co_filename)]
    names_a_tracer = "Tracer" in f"{type(error).__name__} {error}"
    holds_a_tracer = any(isinstance(value, jax.core.Tracer) for frame in frames for value in frame.f_locals.values())
    return bool(frames) and (names_a_tracer or holds_a_tracer)


def _is_table_code(filename: str) -> bool:
    return any(table in Path(filename).parts for table in _TABLES)


def _problem_of(error: Exception) -> str | None:
    """What went wrong and what to do, if the error is of a kind that models often raise."""
    text = str(error)
    if _table_met_a_tracer(error):
        return (
            'a column or table met a parameter; turn it into an array first: x = ppl.data("x", df["x"]), '
            "or ppl.index for group labels. A table cannot hold an imputed predictor, so give ppl.terms a dict"
        )
    if isinstance(error, MemoryError):
        return f"an array is too large for the memory that is free ({text}); {TOO_LARGE}"
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return (
            "NumPy or SciPy was given a value that depends on a parameter; use jax.numpy (jnp.exp for "
            "np.exp, jnp.asarray(table)[i] for table[i]), pass columns through ppl.data, or wrap NumPy code "
            "in ppl.ad.external"
        )
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        return _BRANCH
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, text):
            return remedy.format(error=text.splitlines()[0].rstrip(". "))
    return None
