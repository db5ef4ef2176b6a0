"""The CPU and memory limits of Linux control groups, as containers and batch systems set them."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")
_UNIFIED = ""  # the controller list of the cgroup v2 hierarchy in /proc/self/cgroup


def read_cpu_quota() -> float:
    """Return the lowest CPU quota in cores of this process's cgroups and ancestors, or inf."""
    quotas = [math.inf]
    for directory in _iterate_directories("cpu"):
        version_1 = _read_words(directory / "cpu.cfs_quota_us")
        version_1 += _read_words(directory / "cpu.cfs_period_us")
        match _read_words(directory / "cpu.max") or version_1:
            case [quota_us, period_us] if quota_us.isdecimal():  # "max" and "-1" mean no limit
                quotas.append(int(quota_us) / int(period_us))
    return min(quotas)


def read_memory_limit() -> float:
    """Return the lowest memory limit in bytes of this process's cgroups and ancestors, or inf."""
    limits = [math.inf]
    for directory in _iterate_directories("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [int(word) for word in _read_words(directory / name) if word.isdecimal()]
    return min(limits)


def _iterate_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller`, and of their ancestors."""
    memberships: dict[str, PurePosixPath] = {}
    for line in _read_text(_PROCESS_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for hierarchy, root, mount_point in _iterate_mounts(controller):
        cgroup = memberships.get(hierarchy)
        # A container mounts a subtree only. ".." marks a cgroup outside the cgroup namespace.
        if cgroup and cgroup.is_relative_to(root) and ".." not in cgroup.parts:
            relative_path = cgroup.relative_to(root)
            yield from (Path(mount_point, x) for x in (relative_path, *relative_path.parents))


def _iterate_mounts(controller: str) -> Iterator[tuple[str, str, str]]:
    """Yield the hierarchy, root and mount point of each mount that may hold `controller`."""
    for line in _read_text(_PROCESS_DIRECTORY / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        match filesystem.split(" "):
            case ["cgroup2", *_]:
                hierarchy = _UNIFIED
            case ["cgroup", _, options] if controller in options.split(","):
                hierarchy = controller
            case _:
                continue
        root, mount_point = map(_unescape_octal, mount.split(" ")[3:5])
        yield hierarchy, root, mount_point


def _unescape_octal(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _read_words(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    """Return the content of `path`, or "" on a system or in a cgroup that lacks it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
