"""MXNet allocates anew for each operator's output, and ps-lite for each message.

Fresh pages cost more than filling them does.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_THREAD_HEAP_BYTES = 64 << 20


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory, instead of returning it to the kernel at each step."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)  # or a thread's heap is unmapped once it is empty


def release_freed_memory() -> None:
    """For the end of one-off work, such as initialising and comparing weights."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
