"""How much memory a process uses, and how much there is."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


def used_bytes() -> int:
    """Leave out mapped files where the system tells them apart: it can drop those at will."""
    import psutil

    used = psutil.Process().memory_info()
    return int(used.vms if psutil.WINDOWS else used.rss - getattr(used, "shared", 0))


def default_memory() -> int:
    return machine_bytes() // 2


def machine_bytes() -> int:
    import psutil

    sizes: list[int] = [psutil.virtual_memory().total]
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", container_limit).read_bytes()))
    return min(sizes)
