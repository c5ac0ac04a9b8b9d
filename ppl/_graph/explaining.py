"""Put the errors that a user's code raises, in JAX or in Python, in the terms of their model."""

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
_SHOWS_A_TABLE = r"\b(Series|DataFrame|DataArray|MaskedArray|masked arrays)\b|\n(Name|Length): .*dtype: "
_STATEMENTS = ("param", "observe", "deterministic", "factor", "data", "index", "draw", "latent", "spline")
TOO_LARGE = "look for a column of shape (n, 1) that meets one of shape (n,), and flatten it"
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
    """`last_site` places an error that arises outside any statement. `diagnose` explains those that it knows."""
    try:
        yield
    except ModelError as error:
        drop_footer(error)
        if re.match(r"[A-Z][\w.]+[: (]", str(error)) and last_site is not None:  # a distribution's, made for some site
            error.args = (_place(traceback.extract_tb(error.__traceback__), last_site(), quoted=False) + str(error),)
        raise
    except (TypeError, ValueError, IndexError, NotImplementedError, MemoryError) as error:
        if (explained := _explain(error, last_site() if last_site else None, diagnose(error))) is None:
            raise
        drop_footer(error)
        raise explained from error


def _statement_at(frame: traceback.FrameSummary) -> str | None:
    """The statement whose arguments were being worked out, which has not run yet and so is known only as text."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(frame.filename))))
    except SyntaxError:
        return None
    found, start = None, (frame.lineno or 0, frame.colno or 0)
    for node in nodes:  # the outer ones come first
        match node:
            case ast.Call(ast.Attribute(attr=kind) | ast.Name(id=kind), [ast.Constant(str(name)), *_]):
                end = node.end_lineno or 0, node.end_col_offset or 0
                if kind in _STATEMENTS and (node.lineno, node.col_offset) <= start <= end:
                    found = f'{kind}("{name}")'
    return found


def _place(frames: list[traceback.FrameSummary], last_site: str | None, quoted: bool = True) -> str:
    users = [frame for frame in frames if not is_library_file(frame.filename, installed=True)]
    site = next(filter(None, map(_statement_at, reversed(users))), None) or (last_site and f"after {last_site}")
    if site and not quoted and not site.startswith("after"):
        return f"{site}: "
    line = f"in `{users[-1].line}` (line {users[-1].lineno})" if users and users[-1].line else None
    return f"{', '.join(filter(None, (site, line)))}: " if site or line else ""


def _has_traced_operand(error: Exception) -> bool:
    """Whether the error came from code that was handed a traced value."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _is_table_code(frame.f_code.co_filename)]
    return any(isinstance(value, jax.core.Tracer) for frame in frames for value in frame.f_locals.values())


def _is_table_code(filename: str) -> bool:
    return any(table in Path(filename).parts for table in _TABLES)


def _explain(error: Exception, last_site: str | None, problem: str | None) -> ModelError | None:
    frames, text = traceback.extract_tb(error.__traceback__), str(error)
    from_table = any(_is_table_code(frame.filename) for frame in frames)
    kind = ModelError
    if re.search(_SHOWS_A_TABLE, text) or (
        from_table and ("Tracer" in f"{type(error).__name__} {error}" or _has_traced_operand(error))
    ):
        problem = (
            'a column or table met a parameter; turn it into an array first: x = ppl.data("x", df["x"]), '
            "or ppl.index for group labels. A table cannot hold an imputed predictor, so give ppl.terms a dict"
        )
    elif isinstance(error, MemoryError):
        problem = f"an array is too large for the memory that is free ({text}); {TOO_LARGE}"
    elif isinstance(error, jax.errors.TracerArrayConversionError):
        problem = (
            "NumPy or SciPy was given a value that depends on a parameter; use jax.numpy (jnp.exp for "
            "np.exp, jnp.asarray(table)[i] for table[i]), pass columns through ppl.data, or wrap NumPy code "
            "in ppl.ad.external"
        )
    elif isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        kind = BranchError
        problem = (
            "Python needs the value of a traced quantity, for `if`, `while`, `float`, `math` or a list's index. Use "
            "jnp.where and jax.numpy, or the slower NUTS(ad=ppl.ad.Reverse(compiled=False)), which lets Python "
            "branch. Every jax.numpy result is traced, even one of data alone: compute those with NumPy"
        )
    elif remedy := next((remedy for sign, remedy in _REMEDIES.items() if re.search(sign, text)), None):
        problem = remedy.format(error=text.splitlines()[0].rstrip(". "))
    return kind(_place(frames, last_site) + problem) if problem else None
