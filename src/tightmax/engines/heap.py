"""Reusing large blocks of memory during a pass."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@contextlib.contextmanager
def reused_heap() -> Iterator[None]:
    """glibc maps each block over 32 MB afresh, and the page faults cost as much as the arithmetic.

    Inside, such blocks come from the heap and stay there. Afterwards the memory goes back, and the
    thresholds are those that glibc itself settles on once it has freed a large block.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        for setting, value in (
            (_MMAP_MAX, 2**16),
            (_MMAP_THRESHOLD, 2**25),
            (_TRIM_THRESHOLD, 2**26),
        ):
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
