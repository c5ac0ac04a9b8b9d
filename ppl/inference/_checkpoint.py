"""A run on disk, as one SQLite file, whose transactions make every save whole or absent.

Format 1. Table `run` has rows `identity` (JSON), `state` and `stamp`, which is new at each save; table `draws`
has one row for each stretch of draws, keyed by its first row. The state and the draws are NumPy `.npz` archives,
read without pickle. `PRAGMA user_version` holds the format.
"""

import io
import json
import os
import sqlite3
import time
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from ppl._errors import ModelError, some, warn
from ppl._target import Target
from ppl.inference._draws import Draws
from ppl.inference._engine import Engine
from ppl.inference._state import State
from ppl.inference._verification import disagreement

FORMAT = 1
_APPLICATION = int.from_bytes(b"pplc")
_SECONDS = 2.0
_PIECE = 2**26  # bytes; SQLite refuses a value past a gigabyte
_OTHER_NUMBERS = "belongs to another model or other data: they give other numbers at its last draw"
_LATER = ("0/rescues", "0/trail")  # what early files lack


def _named(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _packed(tree: Any) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **_named(tree))
    return buffer.getvalue()


def _unpacked(blob: bytes, like: Any) -> Any:
    with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
        leaves = [
            leaf if name in _LATER and name not in archive else archive[name][()] for name, leaf in _named(like).items()
        ]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _value(database: sqlite3.Connection, name: str) -> str:
    return (database.execute("SELECT value FROM run WHERE name = ?", [name]).fetchone() or [""])[0]


def _state(database: sqlite3.Connection) -> bytes:
    return b"".join(
        piece for (piece,) in database.execute("SELECT value FROM run WHERE name LIKE 'state%' ORDER BY name")
    )


class Checkpoint:
    """A context manager. While it is open, no other run can use the path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().resolve()
        self._lock = filelock.FileLock(f"{self._path}.lock", timeout=0, thread_local=False)
        self._identity: dict[str, Any] = {}
        self._stamp: str | None = None  # of the save that our next one adds to
        self._rows, self._transitions, self._due, self._warned = 0, -1, 0.0, False
        self.stored: dict[str, Any] | None = None

    def __enter__(self) -> "Checkpoint":
        if not self._path.parent.is_dir():
            raise ModelError(f"checkpoint: the folder {str(self._path.parent)!r} does not exist; create it first")
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ModelError(
                f"checkpoint {str(self._path)!r} is in use by another run; wait for it to end, or give each run a "
                "path of its own"
            ) from None
        except OSError:
            pass  # a folder that takes no lock takes no save either, and can still be read
        try:
            self.stored = self._stored_identity()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                os.unlink(self._lock.lock_file)
            self._lock.release()

    def _unreadable(self, error: Exception) -> ModelError:
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return ModelError(
                f"checkpoint {str(self._path)!r} is locked by another program; close that, and call again"
            )
        return self._refusal(f"is not a ppl checkpoint, or is damaged ({error})")

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"checkpoint {str(self._path)!r} {reason}. It is left as it is; pass another path, or delete it"
        )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path, isolation_level=None)) as database, database:
            database.execute("BEGIN")
            yield database

    def _stored_identity(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        try:
            with self._transaction() as database:
                application, version, pages = (
                    database.execute(f"PRAGMA {name}").fetchone()[0]
                    for name in ("application_id", "user_version", "page_count")
                )
                if pages == 0 and self._path.stat().st_size == 0:  # killed before its first save
                    return None
                if application != _APPLICATION:
                    raise self._refusal("is not a ppl checkpoint")
                if version > FORMAT:
                    raise self._refusal(f"has format {version}, from a newer ppl; upgrade ppl to go on with it")
                return json.loads(_value(database, "identity"))
        except (sqlite3.Error, json.JSONDecodeError) as error:
            raise self._unreadable(error) from error

    def claim(self, identity: Mapping[str, Any], target: Target, dtype: np.dtype) -> None:
        """Refuse a stored run that is not this one, before anything is compiled.

        The arrays of a program change with the library, so `program data` counts only under equal `versions`.
        """
        self._identity = json.loads(json.dumps(identity))
        if self.stored is not None:
            same_versions = self.stored["versions"] == self._identity["versions"]
            names = [n for n in self.stored if n != "versions" and (same_versions or n != "program data")]
            if different := [name for name in names if self.stored[name] != self._identity.get(name)]:
                raise self._refusal(
                    f"belongs to another model, other data or other settings: it differs in {some(different)}"
                )
            self._check_formula(target, dtype)

    def _check_formula(self, target: Target, dtype: np.dtype) -> None:
        """The same arrays can go into another formula, so the model must also give the same numbers."""
        try:
            with self._transaction() as database, np.load(io.BytesIO(_state(database))) as archive:
                x, value = (archive[f"0/chains/point/{name}"][0] for name in ("position", "log_density"))
                names = _named(target.tuning)
                tuning = jax.tree.unflatten(
                    jax.tree.structure(target.tuning), [archive[f"0/tuning/{n}"] for n in names]
                )
        except KeyError as error:
            raise self._refusal(f"is damaged, or belongs to another model ({error})") from error
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, EOFError) as error:
            raise self._unreadable(error) from error

        def expected(step: Any) -> dict[str, Any]:
            own = target.on_host(x, tuning, step) if target.on_host else np.nan
            return {"the log density": (np.asarray(own), abs(own))}

        if disagreement({"the log density": value}, expected, dtype):
            raise self._refusal(_OTHER_NUMBERS)

    def restore(self, like: State, engine: Engine, draws: Draws) -> State:
        try:
            with self._transaction() as database:
                state, values = _unpacked(_state(database), (like, draws.tables["values"]))
                self._check_model(state, values, engine, draws)
                draws.reserve(state.transitions)
                rows = 0
                for start, blob in database.execute("SELECT start, value FROM draws ORDER BY start"):
                    if start != rows:
                        break
                    draws.write(start, tables := _unpacked(blob, draws.tables))
                    rows += tables["statistics"]["lp"].shape[1]
                self._stamp = _value(database, "stamp")
        except ModelError:
            raise
        except KeyError as error:
            raise self._refusal(f"is damaged, or belongs to another model ({error})") from error
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, EOFError) as error:
            raise self._unreadable(error) from error
        if rows != draws.rows(state.transitions):
            raise self._refusal(f"is damaged: there is a gap in its draws from row {rows}")
        self._rows, self._transitions = rows, state.transitions
        return state

    def _check_model(self, state: State, values: Mapping[str, np.ndarray], engine: Engine, draws: Draws) -> None:
        """The same check, more closely and for every chain and variable, once there is a program."""
        point, tolerance = state.chains.point, 1e-9 if engine.placement.dtype == np.float64 else 1e-4
        pairs = [(engine.evaluate(point.position[:, None], state.tuning).log_density[:, 0], point.log_density)]
        pairs += [(now, values[name]) for name, now in _current_values(state, engine, draws).items()]
        if not all(np.allclose(now, then, tolerance, tolerance, equal_nan=True) for now, then in pairs):
            raise self._refusal(_OTHER_NUMBERS)

    def _is_as_left(self) -> bool:
        """Whether the file still holds our last save, and was not deleted or replaced since."""
        if self._stamp is None or not self._path.exists():
            return False
        try:
            with self._transaction() as database:
                return _value(database, "stamp") == self._stamp
        except sqlite3.Error as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                return False
            raise

    def save(self, state: State, engine: Engine, draws: Draws, *, now: bool = False) -> None:
        """Add the new draws and replace the state, if a save is due. A failure costs the run nothing."""
        started = time.monotonic()
        if not (now or started >= self._due):
            return
        rows = int(draws.rows(state.transitions))
        stride = max(1, _PIECE * rows // max(1, draws.size(state.transitions)))
        try:
            if not self._is_as_left():
                self._rows, self._transitions = 0, -1
                self._path.unlink(missing_ok=True)
            if state.transitions == self._transitions:
                return
            blob, stamp = _packed((state, _current_values(state, engine, draws))), uuid.uuid4().hex
            with self._transaction() as database:
                if self._rows and _value(database, "stamp") != self._stamp:
                    return  # it was replaced this very moment; the next save will find that
                database.execute(f"PRAGMA application_id = {_APPLICATION}")
                database.execute(f"PRAGMA user_version = {FORMAT}")
                database.execute("CREATE TABLE IF NOT EXISTS run (name TEXT PRIMARY KEY, value BLOB)")
                database.execute("CREATE TABLE IF NOT EXISTS draws (start INTEGER PRIMARY KEY, value BLOB)")
                database.execute("DELETE FROM run")
                database.execute("INSERT INTO run VALUES ('identity', ?)", [json.dumps(self._identity)])
                database.execute("INSERT INTO run VALUES ('stamp', ?)", [stamp])
                for start in range(0, len(blob), _PIECE):
                    database.execute(
                        "INSERT INTO run VALUES (?, ?)", [f"state {start:016}", blob[start : start + _PIECE]]
                    )
                for start in range(self._rows, rows, stride):
                    piece = _packed(draws.read(start, min(start + stride, rows)))
                    database.execute("INSERT OR REPLACE INTO draws VALUES (?, ?)", [start, piece])
            self._rows, self._transitions, self._stamp = rows, state.transitions, stamp
        except (sqlite3.Error, OSError) as error:
            if not self._warned:
                warn(
                    f"checkpoint {str(self._path)!r} could not be written ({error}); its last save is intact, the "
                    "run goes on in memory, and saving resumes if there is room again"
                )
            self._warned = True
        ended = time.monotonic()
        self._due = ended + max(_SECONDS, 10 * (ended - started))


def _current_values(state: State, engine: Engine, draws: Draws) -> dict[str, Any]:
    values = engine.record(state.chains.point.position[:, None], state.tuning).values
    return {name: values[name] for name in draws.tables["values"]}
