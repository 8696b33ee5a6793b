"""Has a CPU rank reuse its freed memory, as a GPU's caching allocator does."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
_LARGEST_FROM_HEAP = 32 * 2**20
"""Where glibc's own threshold stops rising. Setting either threshold freezes both."""


@cache
def keep_freed_memory() -> None:
    """glibc returns the top of the heap to the system whenever a few tensors are freed there, and
    each page then faults again. A user's own malloc settings are left alone."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
