"""The folder of compiled executables. An entry is one file, named after the parts of its key."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from poptorch_like.options.errors import Error
from poptorch_like.options.log import warn
from poptorch_like.runtime import archive

Key = Mapping[str, str]

_SUFFIX = ".poptorch-cache"
_ENTRY = re.compile(rf"[0-9a-f-]+{re.escape(_SUFFIX)}")
_LEFTOVER = re.compile(rf"{_ENTRY.pattern}\.\w+{re.escape(archive.PARTIAL)}")
_DIGITS = 8
_DEFAULT_MEGABYTES = 2048
_PATIENCE_SECONDS = 900
"""After this long, the holder of a lock or the writer of a partial file is given up on."""


class Entry(NamedTuple):
    manifest: dict[str, Any]
    members: dict[str, bytes]
    private: bool
    """Whether only this user can have written it."""


class Cache:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()

    def read(self, key: Key) -> Entry | None:
        """None if there is no whole entry of this key."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                private = _is_private(os.fstat(file.fileno())) and _is_private(self.folder.stat())
                manifest, members = archive.read(file)
        except (OSError, archive.DamagedError):
            return None
        if manifest.get("key") != key:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return Entry(manifest, members, private)

    def write(self, key: Key, manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
        """A folder that cannot take the entry costs a warning."""
        limit = size_limit()
        try:
            self.folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            with archive.replacing(self._path(key), 0o644) as file:
                archive.write(file, {**manifest, "key": key}, members)
            self.shrink_to(limit)
        except OSError as error:
            warn(f"The executable could not be cached in {self.folder}: {error}.")

    @contextlib.contextmanager
    def locked(self, key: Key) -> Iterator[None]:
        """Wait for whoever is making this entry. Without a lock, work is only done twice."""
        # Lock files cannot safely be removed, so keys share a few hundred of them.
        number = sum(int(part, 16) for part in key.values()) % 251
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):
                self.folder.mkdir(mode=0o755, parents=True, exist_ok=True)
                path = self.folder / ".locks" / str(number)
                held.enter_context(filelock.FileLock(path, timeout=_PATIENCE_SECONDS))
            yield

    def why_missing(self, key: Key) -> str:
        """Names the parts in which the nearest entry differs."""

        def differing(path: Path) -> list[str]:
            theirs = dict(zip(key, path.stem.split("-"), strict=False))
            return [name for name, part in key.items() if part[:_DIGITS] != theirs.get(name)]

        nearest = min((differing(path) for path, _ in self.entries()), key=len, default=None)
        if nearest is None:
            return "the cache was empty"
        if not nearest:
            return "its entry was damaged"
        return f"the nearest entry differs in: {', '.join(nearest)}"

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """The most recently used first."""
        return sorted(self._files(_ENTRY), key=lambda item: -item[1].st_mtime_ns)

    def shrink_to(self, limit: int) -> None:
        """Remove the least recently used entries, and what killed writers left. Nothing else."""
        total = 0
        for path, status in self.entries():
            fits = status.st_size <= limit  # One that never can must not push the others out.
            total += status.st_size if fits else 0
            if total > limit or not (fits and limit):
                path.unlink(missing_ok=True)
        for path, status in self._files(_LEFTOVER):
            if time.time() - status.st_mtime > _PATIENCE_SECONDS:
                path.unlink(missing_ok=True)

    def _files(self, pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if pattern.fullmatch(path.name):
                    with contextlib.suppress(FileNotFoundError):  # Another process evicts too.
                        yield path, path.stat()

    def _path(self, key: Key) -> Path:
        return self.folder / ("-".join(part[:_DIGITS] for part in key.values()) + _SUFFIX)


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("POPTORCH_CACHE_MAX_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise Error(f"POPTORCH_CACHE_MAX_MB is {text!r}.", fix="Set it to a number, such as 500.")
    return int(float(text) * 2**20)


def _is_private(status: os.stat_result) -> bool:
    return hasattr(os, "getuid") and status.st_uid == os.getuid() and not status.st_mode & 0o022
