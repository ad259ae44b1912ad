"""How many compilers may run at once. Run as a module, it prints the number."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

# The hungriest compiler's peak, with room to spare.
BYTES_PER_JOB = 3 << 29


def count() -> int:
    wanted = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not wanted.isdecimal():
        raise SystemExit(f"MAX_JOBS got {wanted!r}; it takes a whole number")
    fitting = max(1, usable_memory() // BYTES_PER_JOB)
    return min(int(wanted) or fitting, fitting)  # to ninja, 0 means no limit


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes. A container or a batch job sees all the host's memory, so its limits count too."""
    meminfo = (root / "proc/meminfo").read_text()
    (available,) = re.findall(r"^MemAvailable: +(\d+) kB", meminfo, re.MULTILINE)
    limits = (file.read_text().strip() for file in _limit_files(root) if os.access(file, os.R_OK))
    return min([int(available) << 10, *(int(limit) for limit in limits if limit != "max")])


def _limit_files(root: Path) -> Iterator[Path]:
    """Those of our control groups and of their ancestors, in cgroup v2 and v1."""
    groups, mounts = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield mounts / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield mounts / "memory" / level / "memory.limit_in_bytes"


if __name__ == "__main__":
    print(count())
