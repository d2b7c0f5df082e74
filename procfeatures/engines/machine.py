"""How many cores and how much memory this process may use.

joblib reads a CPU quota only at the root of the cgroup tree, where Slurm and systemd set none, and psutil reads no
cgroup at all. So the limits are read here.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc/self")
_MEBIBYTE = 1 << 20


def cores() -> int:
    """This rank's share of the cores that affinity, cgroups and Slurm allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        quota = _numbers_in(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    if per_task := _variable("SLURM_CPUS_PER_TASK"):
        limits.append(per_task)
    elif per_node := _variable("SLURM_CPUS_ON_NODE"):
        limits.append(per_node // _slurm_tasks())
    # Slurm gives each task cores of its own, so only the ranks within one task share them.
    ranks_in_task = _ranks() // _slurm_tasks()
    return max(1, min(limits) // ranks_in_task)


def memory() -> int:
    """This rank's share, in bytes, of the memory that cgroups and Slurm allow. It works only on Linux."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        limits += _numbers_in(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    mebibytes = [_variable("SLURM_MEM_PER_NODE"), _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")]
    limits += [count * _MEBIBYTE for count in mebibytes if count]
    return min(limits) // _ranks()


def _ranks() -> int:
    """How many ranks of the job run on this node."""
    return max(_variable("LOCAL_WORLD_SIZE"), _slurm_tasks())


def _slurm_tasks() -> int:
    """How many tasks srun started on a node. For "4(x2),3" (three nodes) this is the first and largest number."""
    return max(1, _variable("SLURM_STEP_TASKS_PER_NODE"))


def _variable(name: str) -> int:
    """The number that an environment variable starts with, or 0."""
    number = re.match(r"\d+", os.environ.get(name, ""))
    return int(number[0]) if number else 0


def _numbers_in(folder: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist. "max" and "-1", which both mean no limit, are left out."""
    words = [word for name in names for word in _text(folder / name).split()]
    return [int(word) for word in words if word.isdigit()]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folder of this process's cgroup and those above it, in v1 and v2. A limit in any of them holds.

    In v1 the same path is tried under the mounts of other controllers too, which lack this one's files.
    """
    own = {}
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)$", _text(_PROC / "cgroup"), re.MULTILINE):
        if not controllers:
            own["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            own["cgroup"] = Path(path)
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) ", _text(_PROC / "mountinfo"), re.MULTILINE)
    for root, mount_point, version in mounts:
        yield Path(mount_point)
        # A container may mount only its own part of the tree, which starts at `root`.
        if version in own and own[version].is_relative_to(root):
            inner = own[version].relative_to(root)
            yield from (mount_point / folder for folder in (inner, *inner.parents))


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
