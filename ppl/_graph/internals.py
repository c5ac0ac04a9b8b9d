"""Every use of JAX's internals, which JAX does not promise to keep.

Each is written so that a change in JAX should cost only speed, or a hint in a message.
"""

import contextlib
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn

_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_PPL = f"{Path(__file__).parents[1]}{os.sep}"
_FOOTER = "For simplicity, JAX has removed its internal frames"
# The start of JAX's warning about a damaged entry of one of our programs.
UNREADABLE_ENTRY = "Error reading persistent compilation cache entry for 'jit_ppl_"


def is_library_file(filename: str, *, installed: bool = False) -> bool:
    """Whether a file is JAX's or ours, or with `installed` that of any package or of Python itself."""
    if filename.startswith((_JAX, _PPL)):
        return True
    if not installed:
        return False
    folders = Path(filename).parts
    is_pythons = filename.startswith(sysconfig.get_path("stdlib") + os.sep)
    return is_pythons or "site-packages" in folders or "dist-packages" in folders


def wraps_user_code(eqn: JaxprEqn, programs: Sequence[Any]) -> bool:
    """Whether an equation's sub-programs may come from a user's function.

    If that cannot be told, as for any `custom_vjp_call`, the answer is yes, which only means that less is cached.
    """
    name = eqn.primitive.name
    try:
        files = [getattr(program, "jaxpr", program).debug_info.func_filename or _JAX for program in programs]
        # A loop or a rule of JAX's own, as in `fori_loop` or `odeint`, may wrap a function of the user's.
        if name.startswith(("scan", "while", "custom")) and eqn.source_info.traceback:
            codes = eqn.source_info.traceback.raw_frames()[0]
            callers = (code.co_filename for code in codes if not code.co_filename.startswith(_JAX))
            files.append(next(callers, _JAX))
    except (AttributeError, IndexError, TypeError):
        return True
    return name == "custom_vjp_call" or not all(map(is_library_file, files))


def drop_footer(error: BaseException) -> None:
    """Take JAX's note about its hidden frames off an error that has been explained."""
    error.__notes__ = [note for note in getattr(error, "__notes__", ()) if _FOOTER not in note]
    if error.__cause__ is not None and _FOOTER in str(error.__cause__):
        error.__cause__ = error.__cause__.__cause__


def remove_cache_entries(function_name: str) -> None:
    """Delete the disk cache's files for the programs of a function."""
    with contextlib.suppress(OSError):
        for entry in Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"jit_{function_name}-*"):
            entry.unlink(missing_ok=True)
