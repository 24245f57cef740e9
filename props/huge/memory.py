"""How much memory a case may use: what the machine, the container and the device have free."""

import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ulpcheck.errors import BadValue

# Beside a case's tensors: a worker that has loaded torch, and the 256 MiB that checking may take.
OVERHEAD = 512 * 2**20

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
# For cgroups 2 and 1: the limit, the use, and the line of memory.stat that gives the cache within that use.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def parse_size(size: str | int) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) *([a-z]*)", str(size).strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise BadValue(f"the memory limit must be a size such as 20GiB or 500MB, not {size!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def size_text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def free(device: torch.device) -> int:
    """In bytes. A device that cannot say is taken to share the host's memory."""
    backend = getattr(torch, device.type, None)
    if device.type != "cpu" and backend and hasattr(backend, "mem_get_info"):
        return int(backend.mem_get_info(device)[0])
    return min([psutil.virtual_memory().available, *container_room()])


def container_room(root: Path = Path("/")) -> Iterator[int]:
    """What is left under the limit of this process's cgroup, and of each one above it."""
    memberships = []
    with suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        for controller in set(controllers.split(",")) & set(_CGROUP_FILES):
            limit, use, cache = _CGROUP_FILES[controller]
            own = Path(path.lstrip("/"))
            # A container often mounts its own cgroup at the top, where the path does not lead.
            for folder in (root / "sys/fs/cgroup" / controller / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # no such folder, or the limit "max"
                    room = int((folder / limit).read_text()) - int((folder / use).read_text())
                    with suppress(OSError, KeyError):
                        stat = (folder / "memory.stat").read_text()
                        room += int(dict(map(str.split, stat.splitlines()))[cache])
                    yield max(room, 0)


def confine(device: torch.device, budget: int) -> None:
    """For a worker: past `budget` an allocation fails, and if the system must kill, it kills this first."""
    if device.type == "cuda":
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(budget / total, 1.0), device)
    if sys.platform != "linux":
        return
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if device.type == "cpu":
        # The limit counts address space, of which each thread reserves a stack and an arena.
        reserved = psutil.Process().memory_info().data + torch.get_num_threads() * 2**24
        present, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if present == resource.RLIM_INFINITY or present > reserved + budget:
            resource.setrlimit(resource.RLIMIT_DATA, (reserved + budget, hard))


def is_exhaustion(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "bad_alloc", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )
