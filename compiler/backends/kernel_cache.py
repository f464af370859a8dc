"""Keeps built kernels, for the CPU and for CUDA, in a folder that is private to the user."""

import atexit
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

_MAX_BYTES = 256 << 20
_EVICTABLE = (".so", ".cubin")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Its files are loaded as code, so it is used only if nobody else can write there."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(home) / "poptorch_like" / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        is_own = not hasattr(os, "getuid") or status.st_uid == os.getuid()
        private = is_own and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
        if private and os.access(folder, os.W_OK):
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


def write(path: Path, content: bytes) -> Path:
    """Write the file whole or not at all. It ends in a checksum, which loaders ignore."""
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        draft = Path(work, path.name)
        draft.write_bytes(content + hashlib.sha256(content).digest())
        return draft.replace(path)


def read(path: Path) -> bytes | None:
    """The content, or None unless the file is whole: truncated code would crash the process."""
    try:
        stored = path.read_bytes()
        os.utime(path)
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def evict(folder: Path) -> None:
    """Remove the least recently used kernels past the size limit."""
    try:
        files = [(e.stat(), e.path) for e in os.scandir(folder) if e.name.endswith(_EVICTABLE)]
        total = 0
        for status, path in sorted(files, key=lambda item: -item[0].st_mtime):
            total += status.st_size
            if total > _MAX_BYTES:
                os.unlink(path)
    except FileNotFoundError:
        pass  # Another process is evicting too.
