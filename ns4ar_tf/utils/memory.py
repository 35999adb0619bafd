"""The memory that this process uses and may use."""

from pathlib import Path

import psutil

_CONTROL_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_used_memory() -> int:
    """The resident bytes of this process."""
    return psutil.Process().memory_info().rss


def get_available_memory() -> float:
    """The bytes that this process may hold in all, by the free memory and by its limits."""
    process = psutil.Process()
    limits = [psutil.virtual_memory().available + get_used_memory()]
    for path in map(Path, _CONTROL_GROUP_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    if hasattr(process, "rlimit"):
        limits.append(process.rlimit(psutil.RLIMIT_DATA)[0])
    return min(limit for limit in limits if limit > 0)
