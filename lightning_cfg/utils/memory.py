"""Measure the host memory that this process can still allocate."""

from collections.abc import Iterator
from pathlib import Path

import psutil  # type: ignore[import-untyped]

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller name: the limit file, the usage file and the reclaimable entry of `memory.stat`.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_memory() -> int:
    """Return the available bytes: the machine's, or fewer under a container's or a job's cgroup limit."""
    return min([psutil.virtual_memory().available, *_iter_cgroup_headroom()])


def _iter_cgroup_headroom() -> Iterator[int]:
    memberships = _CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if _CGROUP_MEMBERSHIP_FILE.exists() else []
    for membership in memberships:
        _, controller, group = membership.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_name, usage_name, reclaimable_name = _CGROUP_FILES[controller]
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            directory = _CGROUP_ROOT / controller / ancestor
            try:
                limit, usage = (int((directory / name).read_text()) for name in (limit_name, usage_name))
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                continue
            yield limit - usage + int(statistics.get(reclaimable_name, 0))
