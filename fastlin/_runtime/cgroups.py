"""The memory that Linux's control groups leave this process. The machine's figures do not show it.

A limit may be on the process's own group or on any above it, as Slurm's is on the job.
"""

import functools
import math
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Version(NamedTuple):
    """A group's files of limits and of usage, and the `memory.stat` keys of what can be freed."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


#: By the type of the file system.
_VERSIONS = {
    "cgroup": _Version(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Version(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}
#: Version 1 writes "no limit" as a number above this.
_UNLIMITED = 1 << 62


def headroom(root: Path = Path("/")) -> float:
    """The least that any group has left, in bytes; infinite without a limit."""
    groups = _groups(root, _text(root / "proc/self/cgroup"))
    return min((_left(*group) for group in groups), default=math.inf)


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="surrogateescape")
    except OSError:
        return ""


def _number(path: Path, default: float) -> float:
    return int(text) if (text := _text(path).strip()).isdigit() else default


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


@functools.lru_cache(maxsize=1)
def _groups(root: Path, membership: str) -> list[tuple[Path, _Version, bool]]:
    """The folders of the process's groups and their ancestors, and whether each is its own."""
    own = {}
    for controllers, name in re.findall(r"^\d+:([^:]*):(.*)$", membership, re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    groups, mounts = [], _text(root / "proc/self/mountinfo")
    pattern = r"^(?:\S+ ){3}(\S+) /(\S*) .* - (cgroup2?) \S* (\S+)$"
    for top, point, kind, options in re.findall(pattern, mounts, re.MULTILINE):
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container has a part of the tree mounted, which it may know by another name.
            path, top = own[kind], _unescaped(top)
            inside = path.is_relative_to(top) and ".." not in path.relative_to(top).parts
            path = path.relative_to(top) if inside else PurePosixPath()
            for one in (path, *path.parents):
                groups.append((root / _unescaped(point) / one, _VERSIONS[kind], one == path))
    return [group for group in groups if (group[0] / group[1].limits[0]).exists()]


def _left(folder: Path, version: _Version, own: bool) -> float:
    """What one group has left. In version 1, the process's `own` also knows of hidden limits."""
    limit = min(_number(folder / name, math.inf) for name in version.limits)
    if limit > _UNLIMITED and not own:
        return math.inf
    stat = dict(re.findall(r"^(\w+) (\d+)$", _text(folder / "memory.stat"), re.MULTILINE))
    limit = min(limit, int(stat.get("hierarchical_memory_limit", _UNLIMITED)))
    if limit >= _UNLIMITED:
        return math.inf
    reclaimable = sum(int(stat.get(key, 0)) for key in version.reclaimable)
    return max(0, limit - max(0, _number(folder / version.usage, 0) - reclaimable))
