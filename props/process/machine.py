"""The cores and the memory that this process may use, which a container may limit; and what may end it."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from ulpcheck.errors import BadValue

CGROUP = Path("/sys/fs/cgroup")
# For cgroups 2 and 1: the limit, the use, and the line of memory.stat that gives the cache within that use.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # no such file, or the quota "max"
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            return min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


@contextmanager
def on_ending(handler: Callable[..., object] = signal.default_int_handler) -> Iterator[None]:
    """For Ctrl-C, a cancelled job and a closed terminal. Windows lacks the last, and nohup ignores it."""
    numbers = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    numbers = [signal.SIGINT, *(each for each in numbers if signal.getsignal(each) is not signal.SIG_IGN)]
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else []:
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def free_bytes() -> int:
    return int(min([psutil.virtual_memory().available, *container_room()]))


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


def require_bytes(needed: int, subject: str, remedy: str) -> None:
    """Raises BadValue, before the system would end the process without a word."""
    if needed > (free := free_bytes()):
        raise BadValue(
            f"{subject} needs about {needed / 2**30:,.1f} GiB, and {free / 2**30:.1f} are free; {remedy}"
        )
