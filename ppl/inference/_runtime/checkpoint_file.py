"""A run on disk, as one SQLite file, whose transactions make every save whole or absent.

The identity holds the settings and digests that a resumed run must match. The stamp is a random text that is new at
each save, by which a run notices that its file was replaced.

Table `run` has rows `identity` (JSON), `stamp`, and `state <offset>` (in pieces; see `schema`). Table `draws` has
one row for each batch of draws, keyed by its first row, with arrays `values/<name>` and `statistics/<name>`. The state
and the draws are NumPy `.npz` archives, read without pickle. `PRAGMA user_version` holds the format. From format 4
each archive ends in a SHA-256 digest, which covers the identity too for the state, and the first row for draws.
"""

import hashlib
import io
import json
import os
import sqlite3
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np

from ppl._utils.errors import ModelError
from ppl.inference._runtime.draws import StoredDraws
from ppl.inference._runtime.engine import NamedArrays
from ppl.inference._runtime.schema import FORMAT, Identity, StoredRun, converted

_APPLICATION = int.from_bytes(b"pplc")
_FIRST_WITH_DIGESTS = 4  # format
_DIGEST_SIZE = hashlib.sha256().digest_size
_PIECE = 2**26  # the bytes of one value, well under the gigabyte past which SQLite refuses it


def is_checkpoint(path: Path) -> bool:
    """Whether a file starts with SQLite's header, and has our application's number at its place there."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(72)
        return header.startswith(b"SQLite format 3") and int.from_bytes(header[68:]) == _APPLICATION
    return False


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator["CheckpointFile"]:
    """The file at a path, which need not exist yet. No other run can use it meanwhile."""
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise ModelError(f"checkpoint: the folder {str(path.parent)!r} does not exist; create it first")
    file = CheckpointFile(path)
    lock = filelock.FileLock(f"{path}.lock", timeout=0, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ModelError(
            f"{file.name} is in use by another run; wait for it to end, or give each run a path of its own"
        ) from None
    except OSError:
        pass  # a folder that takes no lock takes no save either, and can still be read
    try:
        yield file
    finally:
        if lock.is_locked:
            with suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()


class CheckpointFile:
    """Reads and writes one checkpoint. It knows what its last save held, so that the next adds only the new draws."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name = f"checkpoint {str(path)!r}"  # for messages
        self._version = FORMAT  # of the stored run
        # The last save's stamp, rows of draws and transitions. With no stamp, the next save replaces the whole file.
        self.stamp: str | None = None
        self._rows = 0
        self._transitions = 0

    def refusal(self, reason: str) -> ModelError:
        """The error for a file that this run must not use."""
        return ModelError(f"{self.name} {reason}. It is left as it is; pass another path, or delete it")

    @contextmanager
    def refusing_damage(self) -> Iterator[None]:
        """A context for reading the file or its arrays, in which a failure becomes a refusal."""
        try:
            yield
        except ModelError:
            raise
        except (KeyError, StopIteration) as error:
            raise self.refusal(f"is damaged, or belongs to another model ({error})") from error
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, EOFError, RuntimeError, TypeError, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise ModelError(f"{self.name} is locked by another program; close that, and call again") from error
            raise self.refusal(f"is not a ppl checkpoint, or is damaged ({error})") from error

    def read_state(self) -> StoredRun | None:
        """The stored run in the current format, without its draws; or None if nothing has been saved.

        Raises `ModelError` if the file is unreadable, damaged, no checkpoint, or from a newer ppl.
        """
        if not self._path.exists():
            return None
        try:
            self._path.open("rb").close()
        except OSError as error:
            raise ModelError(
                f"{self.name} cannot be read ({error.strerror}); mend that, or pass another path"
            ) from error
        with self.refusing_damage(), self._transaction() as database:
            # Asking SQLite first rolls back a save that was cut short.
            if _pragma(database, "page_count") == 0 and self._path.stat().st_size == 0:  # killed before its first save
                return None
            if _pragma(database, "application_id") != _APPLICATION:
                raise self.refusal("is not a ppl checkpoint")
            self._version = _pragma(database, "user_version")
            if self._version > FORMAT:
                raise self.refusal(f"has format {self._version}, from a newer ppl; upgrade ppl to go on with it")
            pieces = database.execute("SELECT value FROM run WHERE name LIKE 'state%' ORDER BY name")
            state = b"".join(piece for (piece,) in pieces)
            identity = _value(database, "identity")
            arrays = self._unpacked(state, identity)
            return converted(self._version, json.loads(identity), arrays)

    def read_draws(self, draws: StoredDraws, transitions: int) -> None:
        """Fill `draws` from the file, and note what it holds, so that the next save adds only new draws.

        `transitions` is how many the stored run has made. A file that lacks some of their draws is refused.
        """
        draws.reserve(transitions)
        rows = 0
        with self._transaction() as database:
            for start, blob in database.execute("SELECT start, value FROM draws ORDER BY start"):
                if start != rows:
                    break
                arrays = self._unpacked(blob, start)
                tables = {
                    kind: {name: arrays[f"{kind}/{name}"] for name in table} for kind, table in draws.tables.items()
                }
                draws.write(start, tables)
                rows += arrays["statistics/lp"].shape[1]
            if rows != draws.rows(transitions):
                raise self.refusal(f"is damaged: there is a gap in its draws from row {rows}")
            self.stamp = _value(database, "stamp")
        # Draws in an older format count as unsaved, so that the next save writes them all again in the current one.
        self._rows = rows if self._version == FORMAT else 0
        self._transitions = transitions

    def is_up_to_date(self, transitions: int) -> bool:
        """Whether the file holds this run as it is after so many transitions."""
        return transitions == self._transitions and self._is_as_left()

    def write(self, identity: Identity, state: NamedArrays, draws: StoredDraws, transitions: int) -> None:
        """Replace the state, and add the draws that the file lacks. A file without our last save is emptied first."""
        if not self._is_as_left():
            self._rows = 0
            if self._path.exists():
                os.truncate(self._path, 0)  # which keeps its permissions
        text = json.dumps(identity)
        blob = _packed(state, text)
        stamp = uuid.uuid4().hex
        rows = draws.rows(transitions)
        batch = max(1, _PIECE * rows // max(1, draws.size(transitions)))  # the rows that fill a piece
        with self._transaction() as database:
            if self._rows and _value(database, "stamp") != self.stamp:
                return  # the file was replaced since the check above, so the next save will write it afresh
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("CREATE TABLE IF NOT EXISTS run (name TEXT PRIMARY KEY, value BLOB)")
            database.execute("CREATE TABLE IF NOT EXISTS draws (start INTEGER PRIMARY KEY, value BLOB)")
            database.execute("DELETE FROM run")
            database.execute("DELETE FROM draws WHERE start >= ?", [self._rows])
            database.execute("INSERT INTO run VALUES ('identity', ?), ('stamp', ?)", [text, stamp])
            for start in range(0, len(blob), _PIECE):
                database.execute("INSERT INTO run VALUES (?, ?)", [f"state {start:016}", blob[start : start + _PIECE]])
            for start in range(self._rows, rows, batch):
                tables = draws.read(start, min(start + batch, rows))
                arrays = {f"{kind}/{name}": table[name] for kind, table in tables.items() for name in table}
                database.execute("INSERT INTO draws VALUES (?, ?)", [start, _packed(arrays, start)])
        self.stamp = stamp
        self._rows = rows
        self._transitions = transitions

    def _is_as_left(self) -> bool:
        """Whether the file still holds our last save, and was not deleted or replaced since."""
        if self.stamp is None or not self._path.exists():
            return False
        try:
            with self._transaction() as database:
                return _value(database, "stamp") == self.stamp
        except sqlite3.Error as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                return False
            raise

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection whose changes are committed together at the end, or not at all."""
        with closing(sqlite3.connect(self._path, isolation_level=None)) as database, database:
            database.execute("BEGIN")
            yield database

    def _unpacked(self, blob: bytes, context: object) -> NamedArrays:
        """The arrays that `_packed` was given. Raises `ValueError` if the blob and `context` do not fit the digest."""
        if self._version >= _FIRST_WITH_DIGESTS and blob[-_DIGEST_SIZE:] != _digest(blob[:-_DIGEST_SIZE], context):
            raise ValueError("it does not match its digest")
        with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
            return dict(archive)


def _packed(arrays: NamedArrays, context: object) -> bytes:
    """An archive of arrays, followed by a digest of it and of `context`: the identity, or the draws' first row."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]  # no array is named "allow_pickle"
    archive = buffer.getvalue()
    return archive + _digest(archive, context)


def _digest(archive: bytes, context: object) -> bytes:
    return hashlib.sha256(f"{context}\n".encode() + archive).digest()


def _pragma(database: sqlite3.Connection, name: str) -> int:
    """A number from SQLite's header."""
    return database.execute(f"PRAGMA {name}").fetchone()[0]


def _value(database: sqlite3.Connection, name: str) -> str:
    """A row of the table `run`, or "" if there is none."""
    row = database.execute("SELECT value FROM run WHERE name = ?", [name]).fetchone()
    return row[0] if row else ""
