"""The container of saved executables and cache entries: a plain ZIP file with checksums."""

import contextlib
import hashlib
import json
import os
import stat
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
    partial = path.with_name(f"{path.name[:160]}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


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
