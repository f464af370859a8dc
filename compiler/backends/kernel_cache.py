"""Keeps built kernels, for the CPU and for CUDA, in a folder that is private to the user."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

_MAX_BYTES = 256 << 20
_EVICTABLE = (".so", ".o", ".cubin")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Its files are loaded as code, so it is used only if nobody else can write there."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(home) / "poptorch_like" / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        # Windows reports open modes for any folder, and `mkdir` has restricted this one.
        is_private = os.name == "nt" or (
            status.st_uid == os.getuid() and not status.st_mode & 0o077
        )
        if is_private and stat.S_ISDIR(status.st_mode) and os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass
    return _temporary_folder()


@functools.cache
def _temporary_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="poptorch_like-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not in a forked child.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def path_for(suffix: str, *texts: str) -> Path:
    """The file for what is built from `texts`, which name everything that affects the result."""
    digest = hashlib.sha256("\0".join(texts).encode())
    return cache_folder() / (digest.hexdigest()[:32] + suffix)


def cached(suffix: str, texts: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` makes from `texts`, now or in an earlier run."""
    path = path_for(suffix, *texts)
    content = read(path)
    if content is None:
        content = build()
        # A folder that is full, or is cleared meanwhile, costs only the next build's time.
        with contextlib.suppress(OSError):
            write(path, content)
    return content


def write(path: Path, content: bytes) -> None:
    """Write the file whole or not at all, with a checksum at its end."""
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        draft = Path(work, path.name)
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)


def read(path: Path) -> bytes | None:
    """The content, or None unless the file is whole: truncated code would crash the process."""
    try:
        stored = path.read_bytes()
        os.utime(path)
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def evict() -> None:
    """Remove the least recently used kernels past the size limit."""
    try:
        entries = (entry for entry in os.scandir(cache_folder()) if entry.name.endswith(_EVICTABLE))
        files = [(entry.stat(), entry.path) for entry in entries]
        total = 0
        for status, path in sorted(files, key=lambda item: -item[0].st_mtime):
            total += status.st_size
            if total > _MAX_BYTES:
                os.unlink(path)
    except FileNotFoundError:
        pass  # Another process is evicting too.
