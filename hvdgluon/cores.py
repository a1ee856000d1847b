"""How many cores this process can keep busy. A container with a quota still sees all of them."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, core_quota() or allowed)


def core_quota(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota of this process's cgroup and its parents, rounded up."""
    quotas = []
    for folder in _cgroup_folders(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                words = [word for name in names for word in (folder / name).read_text().split()]
                quota, period = map(int, words)
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """A container may have its own cgroup mounted at the top, so each parent is tried."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                for mount in {controllers, controllers and "cpu"}:
                    yield from (root / "sys/fs/cgroup" / mount / p for p in (own, *own.parents))
