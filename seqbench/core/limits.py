"""What this machine can hold, and refusing what it cannot before any work."""

import ctypes
import os
import platform
import shutil
from pathlib import Path

import psutil

from seqbench.core.errors import BadInput, Forbidden


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_memory() -> int:
    """Physical memory, or the limit of the container or the Slurm job if that is lower."""
    limits = [int(psutil.virtual_memory().total)]
    if (megabytes := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit():
        limits.append(2**20 * int(megabytes))
    if (megabytes := os.environ.get("SLURM_MEM_PER_CPU", "")).isdigit():
        limits.append(2**20 * int(megabytes) * int(os.environ.get("SLURM_CPUS_ON_NODE", "1")))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.is_file() and (text := path.read_bytes().strip()).isdigit():
            limits.append(int(text))
    return min(filter(None, limits))  # To Slurm, 0 means the whole node.


def keep_freed_memory() -> None:
    """Have glibc keep a step's freed tensors for the next step, which otherwise spends a sixth of its time on page
    faults. It holds for the whole process, so only seqbench's own processes ask for it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**28)
        libc.mallopt(mmap_threshold, 2**25)


def require_memory(needed: float, what: str, advice: str, available: int | None = None) -> None:
    available = available or machine_memory()
    if needed > available:
        raise Forbidden(
            f"{what} needs about {size_text(needed)} of memory and there is {size_text(available)}: {advice}"
        )


def require_disk(needed: float, folder: Path, advice: str) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise BadInput(f"{folder} needs about {size_text(needed)} of disk and {size_text(free)} is free: {advice}")
