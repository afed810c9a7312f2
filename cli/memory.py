"""Keeps freed memory in a process that the command owns.

XLA frees a CPU step's scratch memory after each step. glibc returns it to the system, and the next step
then pays a page fault for every page of it.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_memory() -> None:
    """Call it before JAX starts its threads, each of which would get an arena with no room for scratch."""
    may_use_chips = importlib.metadata.entry_points(group="jax_plugins") or importlib.util.find_spec("libtpu")
    if platform.libc_ver()[0] == "glibc" and (os.environ.get("JAX_PLATFORMS") == "cpu" or not may_use_chips):
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
