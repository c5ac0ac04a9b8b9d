"""A run on disk, as one SQLite file, whose transactions make every save whole or absent.

Table `run` has rows `identity` (JSON), `state` (see `schema`) and `stamp`, which is new at each save. Table `draws` has
one row for each batch of draws, keyed by its first row, with arrays `values/<name>` and `statistics/<name>`. The state
and the draws are NumPy `.npz` archives, read without pickle. `PRAGMA user_version` holds the format. From format 4
each archive ends in a SHA-256 digest, which covers the identity too for the state, and the first row for draws.
"""

import hashlib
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
import numpy as np

from ppl._graph import host
from ppl._target import Target
from ppl._utils.errors import ModelError, some, warn
from ppl.inference._runtime import schema
from ppl.inference._runtime.engine import NamedArrays
from ppl.inference._runtime.runner import Runner
from ppl.inference._runtime.schema import FORMAT
from ppl.inference._verification import Figures, disagreement

_APPLICATION = int.from_bytes(b"pplc")
_FIRST_WITH_DIGESTS = 4  # format
_DIGEST_SIZE = hashlib.sha256().digest_size
_SECONDS = 2.0
_PIECE = 2**26  # bytes; SQLite refuses a value past a gigabyte
_OTHER_NUMBERS = "belongs to another model or other data: they give other numbers at its last draw"


def is_checkpoint(path: Path) -> bool:
    """By SQLite's header, which holds the application's number."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(72)
        return header.startswith(b"SQLite format 3") and int.from_bytes(header[68:]) == _APPLICATION
    return False


def _digest(archive: bytes, context: object) -> bytes:
    return hashlib.sha256(f"{context}\n".encode() + archive).digest()


def _packed(arrays: Mapping[str, Any], context: object) -> bytes:
    """An archive and its digest. `context` is what else must be as it was."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue() + _digest(buffer.getvalue(), context)


def _unpacked(blob: bytes, context: object, version: int) -> NamedArrays:
    if version >= _FIRST_WITH_DIGESTS and blob[-_DIGEST_SIZE:] != _digest(blob[:-_DIGEST_SIZE], context):
        raise ValueError("it does not match its digest")
    with np.load(io.BytesIO(blob), allow_pickle=False) as archive:
        return dict(archive)


def _value(database: sqlite3.Connection, name: str) -> str:
    return (database.execute("SELECT value FROM run WHERE name = ?", [name]).fetchone() or [""])[0]


class Checkpoint:
    """A context manager. While it is open, no other run can use the path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().resolve()
        self._lock = filelock.FileLock(f"{self._path}.lock", timeout=0, thread_local=False)
        self._identity: dict[str, Any] = {}
        self._stamp: str | None = None  # of the save that our next one adds to
        self._rows, self._transitions, self._due, self._warned = 0, -1, 0.0, False
        self._version = FORMAT  # of the stored run
        self.stored: schema.StoredRun | None = None
        self.hand_overs: dict[str, str] = {}  # why each earlier kind of run gave way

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
            self._read_state()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                os.unlink(self._lock.lock_file)
            self._lock.release()

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"checkpoint {str(self._path)!r} {reason}. It is left as it is; pass another path, or delete it"
        )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path, isolation_level=None)) as database, database:
            database.execute("BEGIN")
            yield database

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except (KeyError, StopIteration) as error:
            raise self._refusal(f"is damaged, or belongs to another model ({error})") from error
        except (sqlite3.Error, zipfile.BadZipFile, ValueError, EOFError, RuntimeError, TypeError, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise ModelError(
                    f"checkpoint {str(self._path)!r} is locked by another program; close that, and call again"
                ) from error
            raise self._refusal(f"is not a ppl checkpoint, or is damaged ({error})") from error

    def _read_state(self) -> None:
        if not self._path.exists():
            return
        try:
            self._path.open("rb").close()
        except OSError as error:
            raise ModelError(
                f"checkpoint {str(self._path)!r} cannot be read ({error.strerror}); mend that, or pass another path"
            ) from error
        with self._reading(), self._transaction() as database:
            application, version, pages = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "page_count")
            )
            if pages == 0 and self._path.stat().st_size == 0:  # killed before its first save
                return
            if application != _APPLICATION:
                raise self._refusal("is not a ppl checkpoint")
            if version > FORMAT:
                raise self._refusal(f"has format {version}, from a newer ppl; upgrade ppl to go on with it")
            pieces = database.execute("SELECT value FROM run WHERE name LIKE 'state%' ORDER BY name")
            identity = _value(database, "identity")
            arrays = _unpacked(b"".join(piece for (piece,) in pieces), identity, version)
            self.hand_overs = json.loads(str(arrays.pop("hand_overs", "{}")))
            self.stored = schema.converted(version, json.loads(identity), arrays)
            self._version = version

    def setting(self, name: str) -> Any:
        """A part of the stored run's identity, or None if there is no such run."""
        return self.stored and self.stored.identity.get(name)

    @property
    def engine(self) -> str | None:
        """The name of the stored run's engine."""
        return self.stored and str(self.stored.arrays.get("engine"))

    @property
    def centred_sites(self) -> set[str] | None:
        """The sites whose centring the stored run has tuned."""
        return self.stored and {name.split("/")[1] for name in self.stored.arrays if name.startswith("centring/")}

    def arrays(self, prefix: str) -> NamedArrays:
        """The stored arrays whose names start so, by the rest of their names."""
        arrays = self.stored.arrays if self.stored else {}
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    def claim(self, identity: Mapping[str, Any], target: Target, dtype: np.dtype) -> None:
        """Refuse a stored run that is not this one, before anything is compiled.

        A program changes with the library, so its digest counts only under equal `versions`. The numbers that it gives
        count always.
        """
        self._identity = json.loads(json.dumps(identity))
        if self.stored is None:
            return
        stored, arrays, equivalents, _ = self.stored
        ignored = {"versions", "device"}
        if stored.get("versions") != self._identity["versions"]:
            ignored.add("program")
        accepted = {name: (value, equivalents.get(name, value)) for name, value in stored.items()}
        names = [name for name in stored if name.split()[0] not in ignored]
        if different := [name for name in names if self._identity.get(name) not in accepted[name]]:
            raise self._refusal(
                f"belongs to another model, other data or other settings: it differs in {some(different)}"
            )
        with self._reading():
            x, value = (arrays[name][0] for name in ("position", "log_density"))
            centring = schema.centring_of(arrays, target)

        def expected(apply: host.Apply) -> Figures:
            own = np.asarray(target.on_host(x, centring, apply) if target.on_host else np.nan)
            return {"the log density": (own, abs(own))}

        if disagreement({"the log density": value}, expected, dtype):
            raise self._refusal(_OTHER_NUMBERS)

    def restore(self, run: Runner) -> None:
        """Give a run the stored state and its draws, unless it has to start afresh."""
        if self.stored is None:
            return
        with self._reading(), self._transaction() as database:
            self._check_numbers(self.stored.arrays, run)
            if not self.stored.is_resumable:
                return
            run.resume(self.stored.arrays)
            transitions, rows = run.now.transitions, 0
            run.draws.reserve(transitions)
            for start, blob in database.execute("SELECT start, value FROM draws ORDER BY start"):
                if start != rows:
                    break
                arrays = _unpacked(blob, start, self._version)
                run.draws.write(
                    start, {kind: {n: arrays[f"{kind}/{n}"] for n in t} for kind, t in run.draws.tables.items()}
                )
                rows += arrays["statistics/lp"].shape[1]
            if rows != run.draws.rows(transitions):
                raise self._refusal(f"is damaged: there is a gap in its draws from row {rows}")
            self._rows = rows if self._version == FORMAT else 0  # the next save converts the draws
            self._transitions = transitions
            self._stamp = _value(database, "stamp")

    def abandon(self) -> None:
        """Let the next save replace the stored run, whose sampler has handed over to another."""
        self.stored, self._stamp, self._due = None, None, 0.0

    def _check_numbers(self, arrays: NamedArrays, run: Runner) -> None:
        """Compare the stored numbers for every chain and variable, now that there is a program."""
        # The stored density is from the block's program, which may round an ill-conditioned model another way.
        tolerance = 1e-7 if run.engine.compiled.placement.dtype == np.float64 else 1e-4
        pairs = ((value, arrays[name].reshape(value.shape)) for name, value in run.recomputed(arrays).items())
        if not all(np.allclose(*pair, tolerance, tolerance, equal_nan=True) for pair in pairs):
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

    def save(self, run: Runner, *, now: bool = False) -> None:
        """Add the new draws and replace the state, if a save is due. A failure costs the run nothing."""
        started = time.monotonic()
        transitions = run.now.transitions
        if not (transitions and (now or started >= self._due)):
            return
        draws = run.draws
        rows = draws.rows(transitions)
        stride = max(1, _PIECE * rows // max(1, draws.size(transitions)))
        try:
            if not self._is_as_left():
                self._rows, self._transitions = 0, -1
                if self._path.exists():
                    os.truncate(self._path, 0)  # which keeps its permissions
            if transitions == self._transitions:
                return
            identity = json.dumps(self._identity)
            blob = _packed(run.stored() | {"hand_overs": json.dumps(self.hand_overs)}, identity)
            stamp = uuid.uuid4().hex
            with self._transaction() as database:
                if self._rows and _value(database, "stamp") != self._stamp:
                    return  # it was replaced this very moment; the next save will find that
                database.execute(f"PRAGMA application_id = {_APPLICATION}")
                database.execute(f"PRAGMA user_version = {FORMAT}")
                database.execute("CREATE TABLE IF NOT EXISTS run (name TEXT PRIMARY KEY, value BLOB)")
                database.execute("CREATE TABLE IF NOT EXISTS draws (start INTEGER PRIMARY KEY, value BLOB)")
                database.execute("DELETE FROM run")
                database.execute("DELETE FROM draws WHERE start >= ?", [self._rows])
                database.execute("INSERT INTO run VALUES ('identity', ?)", [identity])
                database.execute("INSERT INTO run VALUES ('stamp', ?)", [stamp])
                for start in range(0, len(blob), _PIECE):
                    database.execute(
                        "INSERT INTO run VALUES (?, ?)", [f"state {start:016}", blob[start : start + _PIECE]]
                    )
                for start in range(self._rows, rows, stride):
                    tables = draws.read(start, min(start + stride, rows))
                    arrays = {f"{kind}/{n}": a for kind, table in tables.items() for n, a in table.items()}
                    database.execute("INSERT INTO draws VALUES (?, ?)", [start, _packed(arrays, start)])
            self._rows, self._transitions, self._stamp = rows, transitions, stamp
        except (sqlite3.Error, OSError) as error:
            if not self._warned:
                warn(
                    f"checkpoint {str(self._path)!r} could not be written ({error}); its last save is intact, the "
                    "run goes on in memory, and saving resumes if there is room again"
                )
            self._warned = True
        ended = time.monotonic()
        self._due = ended + max(_SECONDS, 10 * (ended - started))
