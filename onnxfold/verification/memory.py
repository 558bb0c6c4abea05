"""How much memory this process uses, and how much the machine has."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    import ctypes

    def used_bytes() -> int:
        counters = (ctypes.c_size_t * 10)()  # PROCESS_MEMORY_COUNTERS_EX, which ends in PrivateUsage.
        ctypes.windll.psapi.GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return int(counters[9])

    def machine_bytes() -> int:
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own length, then ullTotalPhys.
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])

else:
    import resource

    def used_bytes() -> int:
        """Leave out mapped files where the system tells them apart: it can drop those at will."""
        try:
            _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
        except OSError:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return peak if sys.platform == "darwin" else peak * 1024
        return (int(resident) - int(shared)) * resource.getpagesize()

    def machine_bytes() -> int:
        sizes = [os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()]
        for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                sizes.append(int(Path("/sys/fs/cgroup", container_limit).read_bytes()))
        return min(sizes)
