"""The cores and the memory that this process may use, within a container's quota."""

import contextlib
import math
import os
from pathlib import Path

_QUOTAS = Path("/sys/fs/cgroup")


def available_cores() -> int:
    cores = os.process_cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_QUOTAS / "cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def installed_memory() -> float:
    """In bytes. Infinite where the system does not say."""
    memory = math.inf
    with contextlib.suppress(OSError, ValueError, AttributeError):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        memory = min(memory, int((_QUOTAS / "memory.max").read_text()))
    return memory
