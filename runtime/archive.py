"""The container of saved executables and cache entries: a plain ZIP file with checksums."""

import contextlib
import glob
import hashlib
import json
import os
import shutil
import stat
import sys
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL = ".partial"
_MANIFEST, _CHECKSUMS = "manifest.json", "checksums.json"


class DamagedError(Exception):
    """The bytes are not a whole container."""


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole, and else leaves no trace."""
    with _partial_file(path, mode) as partial:
        with _synced(partial) as file:
            yield file
        partial.replace(path)


@contextlib.contextmanager
def overwriting(path: Path) -> Iterator[BinaryIO]:
    """Like `replacing`, for a file of the user's: it keeps its permissions, owner and links."""
    if path.exists() and not path.is_file():  # Such as a pipe or /dev/null.
        with path.open("wb") as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    _remove_abandoned(path)
    exists = path.exists()
    with _partial_file(path, 0o600 if exists else 0o666) as partial:
        if exists:
            _copy_permissions(path, partial)
        with _synced(partial) as file:
            yield file
        if exists and path.exists() and path.stat().st_nlink > 1:
            # Its other names would keep the old content if it were replaced.
            with partial.open("rb") as whole, _synced(path) as file:
                shutil.copyfileobj(whole, file)
        else:
            partial.replace(path)


def _copy_permissions(source: Path, target: Path) -> None:
    source.open("r+b").close()  # A file that is protected from writing is not replaced either.
    status = source.stat()
    # Only root may give a file away, and some file systems have no owners or modes.
    for owner in (-1, status.st_uid) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(target, owner, status.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    """Writes over a file that exists, and waits until its content is on the disk."""
    with path.open("r+b") as file:
        yield file
        file.truncate()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _partial_file(path: Path, mode: int) -> Iterator[Path]:
    """An empty file beside `path`. It is locked while its writer lives, and is then removed."""
    with contextlib.ExitStack() as cleanup:
        while True:
            partial = path.with_name(f"{_stem(path)}.{uuid.uuid4().hex}{PARTIAL}")
            cleanup.callback(_remove, partial)
            partial.touch(mode, exist_ok=False)
            with contextlib.suppress(OSError):  # Not every file system has locks.
                cleanup.enter_context(_locked(partial, wait=True))
            if partial.exists():  # Else another writer took it for abandoned before it was locked.
                break
        yield partial


def _stem(path: Path) -> str:
    """The start of a partial file's name. File systems limit a whole name to 255 bytes."""
    return os.fsencode(path.name)[:160].decode(errors="ignore")


def _remove_abandoned(path: Path) -> None:
    """Remove the partial files that writers of `path` left when they were killed."""
    pattern = f"{glob.escape(_stem(path))}.{'[0-9a-f]' * 32}{PARTIAL}"
    for partial in path.parent.glob(pattern):
        with contextlib.suppress(OSError), _locked(partial, wait=False):
            partial.unlink()


@contextlib.contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[None]:
    if sys.platform == "win32":  # There, a file that is open cannot be removed.
        yield
        return
    import fcntl

    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def write(file: BinaryIO, manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
    members = {_MANIFEST: json.dumps(manifest).encode(), **members}
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {**members, _CHECKSUMS: json.dumps(sums).encode()}.items():
            archive.writestr(zipfile.ZipInfo(name), data)


def read(file: BinaryIO) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the other members, all checked. Nothing is unpacked to a path."""
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise DamagedError("it is not a regular file")
    try:
        with zipfile.ZipFile(file) as archive:
            listed = archive.infolist()
            packed = any(item.compress_type != zipfile.ZIP_STORED for item in listed)
            claimed = sum(max(item.file_size, item.compress_size) for item in listed)
            if packed or claimed > status.st_size:
                raise DamagedError("it claims to hold more than its own size")
            # First, so that a large ZIP of another kind, such as torch's, is not read.
            sums = dict(json.loads(archive.read(_CHECKSUMS)))
            members = {x.filename: archive.read(x) for x in listed if x.filename != _CHECKSUMS}
        for name in sums.keys() | members.keys():
            if name not in members or hashlib.sha256(members[name]).hexdigest() != sums.get(name):
                raise DamagedError(f"its part {name!r} is missing or altered")
        return dict(json.loads(members.pop(_MANIFEST))), members
    except (DamagedError, MemoryError):
        raise
    except Exception as error:  # zipfile raises a dozen types of error on bad bytes.
        raise DamagedError(f"it is truncated, altered or of another kind ({error})") from error
