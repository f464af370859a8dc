"""Asks Linux for huge pages, which it maps up to ten times faster than small ones."""

import ctypes
import functools
import mmap


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Call it on memory that is about to be written. Neighbouring ranges can share a huge page."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = address - address % mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start)
        _libc().madvise(*span, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Its calls keep the GIL, which a busy thread would be slow to give back."""
    return ctypes.PyDLL(None)
