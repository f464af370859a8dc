"""Asks Linux for huge pages, which it maps about ten times sooner than the same in small ones."""

import ctypes
import mmap
import sys


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For memory that is about to be written in full. Neighbouring ranges can share a huge page."""
    if sys.platform == "linux":
        start = address - address % mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(address + nbytes - start)
        _LIBC.madvise(*span, mmap.MADV_HUGEPAGE)


if sys.platform == "linux":
    _LIBC = ctypes.PyDLL(None)  # It keeps Python's lock, which a busy thread is slow to give back.
