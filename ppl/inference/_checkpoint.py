"""A run on disk, as one SQLite file, whose transactions make every save whole or absent.

Format 1. Table `run` has rows `identity` (JSON) and `state`; table `draws` has one row for each stretch of
draws, keyed by its first row. The state and the draws are NumPy `.npz` archives, read without pickle.
`PRAGMA user_version` holds the format.
"""

import io
import json
import os
import sqlite3
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ppl._errors import ModelError, some, warn
from ppl.inference._draws import Draws
from ppl.inference._engine import Engine
from ppl.inference._state import State

FORMAT = 1
_APPLICATION = int.from_bytes(b"pplc")
_SECONDS = 2.0
_PIECE = 2**26  # bytes; SQLite refuses a value past a gigabyte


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
        return jax.tree.unflatten(jax.tree.structure(like), [archive[name][()] for name in _named(like)])


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        self._identity: dict[str, Any] = {}
        self._rows, self._transitions, self._due, self._warned = 0, -1, 0.0, False
        self.stored = self._stored_identity()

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
        if not self._path.parent.is_dir():
            raise ModelError(f"checkpoint: the folder {str(self._path.parent)!r} does not exist; create it first")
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
                return json.loads(database.execute("SELECT value FROM run WHERE name = 'identity'").fetchone()[0])
        except sqlite3.Error as error:
            raise self._refusal(f"is not a ppl checkpoint, or is damaged ({error})") from error

    def claim(self, identity: Mapping[str, Any]) -> None:
        """Refuse a stored run that is not this one.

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

    def restore(self, like: State, engine: Engine, draws: Draws) -> State:
        try:
            with self._transaction() as database:
                blob = b"".join(
                    piece
                    for (piece,) in database.execute("SELECT value FROM run WHERE name LIKE 'state%' ORDER BY name")
                )
                state, values = _unpacked(blob, (like, draws.tables["values"]))
                self._check_model(state, values, engine, draws)
                draws.reserve(state.transitions)
                for start, blob in database.execute("SELECT start, value FROM draws"):
                    draws.write(start, _unpacked(blob, draws.tables))
        except (sqlite3.Error, zipfile.BadZipFile, KeyError) as error:
            raise self._refusal(f"is damaged, or belongs to another model ({error})") from error
        self._rows, self._transitions = int(draws.rows(state.transitions)), state.transitions
        return state

    def _check_model(self, state: State, values: Mapping[str, np.ndarray], engine: Engine, draws: Draws) -> None:
        """The same arrays can go into another formula, so the model must also give the same numbers."""
        point, tolerance = state.chains.point, 1e-9 if engine.placement.dtype == np.float64 else 1e-4
        pairs = [(engine.evaluate(point.position[:, None], state.tuning).log_density[:, 0], point.log_density)]
        pairs += [(now, values[name]) for name, now in _current_values(state, engine, draws).items()]
        if not all(np.allclose(now, then, tolerance, tolerance, equal_nan=True) for now, then in pairs):
            raise self._refusal("belongs to another model or other data: they give other numbers at its last draw")

    def save(self, state: State, engine: Engine, draws: Draws, *, now: bool = False) -> None:
        """Add the new draws and replace the state, if a save is due. A failure costs the run nothing."""
        started = time.monotonic()
        if state.transitions == self._transitions or not (now or started >= self._due):
            return
        rows = int(draws.rows(state.transitions))
        stride = max(1, _PIECE * rows // max(1, draws.size(state.transitions)))
        blob = _packed((state, _current_values(state, engine, draws)))
        try:
            with self._transaction() as database:
                database.execute(f"PRAGMA application_id = {_APPLICATION}")
                database.execute(f"PRAGMA user_version = {FORMAT}")
                database.execute("CREATE TABLE IF NOT EXISTS run (name TEXT PRIMARY KEY, value BLOB)")
                database.execute("CREATE TABLE IF NOT EXISTS draws (start INTEGER PRIMARY KEY, value BLOB)")
                database.execute("DELETE FROM run")
                database.execute("INSERT INTO run VALUES ('identity', ?)", [json.dumps(self._identity)])
                for start in range(0, len(blob), _PIECE):
                    database.execute(
                        "INSERT INTO run VALUES (?, ?)", [f"state {start:016}", blob[start : start + _PIECE]]
                    )
                for start in range(self._rows, rows, stride):
                    piece = _packed(draws.read(start, min(start + stride, rows)))
                    database.execute("INSERT OR REPLACE INTO draws VALUES (?, ?)", [start, piece])
            self._rows, self._transitions = rows, state.transitions
        except sqlite3.Error as error:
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
