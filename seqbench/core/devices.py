"""The device that a run uses, and a record of the machine around it."""

import ctypes
import logging
import math
import os
import platform
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.nn.modules.module import register_module_forward_hook

from seqbench.core.errors import BadInput
from seqbench.core.limits import machine_memory

_DRIVER = Path("/dev/nvidiactl")
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC(ATION)?_FAILED")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def pick_device(name: str) -> torch.device:
    """`auto` is CUDA when there is one. Under torchrun, `cuda` is this rank's card."""
    name = name.strip().lower()
    if name == "auto":
        name = _usual_device()
    if name == "mps" and not torch.backends.mps.is_available():
        raise BadInput("device 'mps' is not there, as torch sees no Apple GPU: use --device cpu")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if not re.fullmatch(r"cuda(:\d+)?", name):
        raise BadInput(f"unknown device {name!r}: choose auto, cpu, cuda, cuda:N or mps")
    index = int(name.partition(":")[2] or (os.environ["LOCAL_RANK"] if under_torchrun() else 0))
    if index >= torch.cuda.device_count():
        raise BadInput(
            f"device {name!r} is not there, as torch sees {torch.cuda.device_count()} GPUs: use --device cpu"
        )
    return torch.device("cuda", index)


@cache
def _usual_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.version.cuda and _DRIVER.exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        logging.getLogger("seqbench").warning(
            "warning: using the CPU, as torch cannot use this machine's NVIDIA GPU. It was built for CUDA %s: update "
            "the driver, or install a torch for the CUDA version that nvidia-smi shows",
            torch.version.cuda,
        )
    return "cpu"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def is_usable(device: torch.device) -> bool:
    """After some CUDA errors, such as an index out of range, every later call of the process fails too."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


@contextmanager
def same_random_numbers_after() -> Iterator[None]:
    """The caller's random generators go on as if the block had not run."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def using(device: torch.device, threads: int | None) -> Iterator[None]:
    """Work on that device with that many threads. The caller's device, threads and random state come back after."""
    previous = torch.get_num_threads()
    torch.set_num_threads(threads or previous)
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), same_random_numbers_after():
            yield
    finally:
        torch.set_num_threads(previous)


def seed_all(seed: int) -> None:
    """A user's mixer may draw from any of these."""
    # Without a card, torch.manual_seed would still record a traceback for each kind, which takes milliseconds.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA's driver and its libraries each word the error differently."""
    said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(torch.mps.recommended_max_memory()) if device.type == "mps" else machine_memory()


def memory_in_use(device: torch.device) -> int:
    """The bytes that this process holds: in tensors on CUDA, and in total on other devices."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return int(torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss)


def free_memory(device: torch.device) -> int:
    """Other processes' memory is subtracted on CUDA only. A CPU run then repeats exactly, whatever else is running."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return total_memory(device) - memory_in_use(device)


def release_memory(device: torch.device) -> None:
    """Give back what the allocator has kept of freed tensors."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def watching_memory(device: torch.device, limit: float = math.inf) -> Iterator[Callable[[], int]]:
    """Yield a function that gives the most `memory_in_use` since the block began.

    Only CUDA and Linux keep a peak that can be reset, so it also looks after each module's forward pass. Past `limit`
    it raises MemoryError there, as a CPU's process is killed rather than refused memory.
    """
    seen, is_reset = [memory_in_use(device)], False
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif device.type == "cpu":
        with suppress(OSError):
            is_reset = bool(Path("/proc/self/clear_refs").write_bytes(b"5"))

    def look(*_: object) -> None:
        seen.append(memory_in_use(device))
        if seen[-1] > limit:
            raise MemoryError

    def peak() -> int:
        kept = _proc_field("self/status", "VmHWM") if is_reset else None
        on_card = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        return max(*seen, memory_in_use(device), on_card, int(kept.split()[0]) * 1024 if kept else 0)

    with register_module_forward_hook(look):
        yield peak


def describe_hardware(device: torch.device) -> dict[str, Any]:
    processor = _proc_field("cpuinfo", "model name") or torch.cpu.get_capabilities()["cpu_name"] or platform.machine()
    family, model = _proc_field("cpuinfo", "cpu family"), _proc_field("cpuinfo", "model")
    if family and model:  # Virtual machines give processors of different generations one name.
        processor += f" (family {family}, model {model})"
    return {
        "device": device.type,
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "cpu": processor,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": machine_memory(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _proc_field(file: str, key: str) -> str | None:
    with suppress(OSError):
        found = re.search(rf"^{key}\s*:\s*(.+)$", Path("/proc", file).read_text("utf-8"), re.MULTILINE)
        return found[1] if found else None
    return None
