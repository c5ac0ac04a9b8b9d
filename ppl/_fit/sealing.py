"""A seal is a digest of a whole HDF5 file, put after its end. HDF5 reads no further than the length in its header."""

import hashlib
import io
from typing import BinaryIO

_MARK = b"\nppl sha256 "
_SIZE = len(_MARK) + hashlib.sha256().digest_size
_PIECE = 2**22  # bytes that are read at once
_PLACE_OF_LENGTH = {0: 40, 1: 44, 2: 28, 3: 28}  # by the version of HDF5's superblock, which is its ninth byte


def seal(content: bytes | memoryview) -> bytes:
    """The seal that is written after this content."""
    return _MARK + hashlib.sha256(content).digest()


def has_broken_seal(file: BinaryIO) -> bool:
    """Whether a file has a seal that does not match its content.

    A file with no seal passes, such as one of an earlier format or one that ArviZ wrote.
    """
    length = file.seek(0, io.SEEK_END) - _SIZE
    if length < 0:
        return False
    file.seek(length)
    found = file.read()
    if not found.startswith(_MARK):
        return _stated_length(file) == length  # so there was a seal, and its own mark is damaged
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, length, _PIECE):
        digest.update(file.read(min(_PIECE, length - start)))
    return found != _MARK + digest.digest()


def _stated_length(file: BinaryIO) -> int | None:
    """The length that an HDF5 file's header gives it, or None if the header is of no known version."""
    file.seek(8)
    version = file.read(1)[0]
    place = _PLACE_OF_LENGTH.get(version)
    if place is None:
        return None
    file.seek(place)
    return int.from_bytes(file.read(8), "little")
