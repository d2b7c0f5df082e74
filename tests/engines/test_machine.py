"""A job keeps to what its process may use, on mock clusters."""

import os

import pytest
import torch
import transformers

from procfeatures import map_with_processor
from procfeatures.engines import local, machine

GIB = 1 << 30
V1 = "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n2:cpuset:/other\n0::/\n"
V2 = "0::/slurm/job/step\n"


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node with 128 cores and 512 GiB. Call it with the process's cgroups and their files."""
    for name in list(os.environ):
        if name.startswith("SLURM_") or name == "LOCAL_WORLD_SIZE":
            monkeypatch.delenv(name)
    sizes = {"SC_PHYS_PAGES": 512 * GIB // 4096, "SC_PAGE_SIZE": 4096}
    sysconf = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: sizes[name] if name in sizes else sysconf(name))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(machine, "_PROC", tmp_path, raising=False)

    def set_up(cgroups, files, root="/"):
        mounts = (
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 20 0:30 {root} {tmp_path}/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
            f"31 20 0:31 {root} {tmp_path}/memory rw - cgroup cgroup rw,memory\n"
            f"32 20 0:32 {root} {tmp_path}/v2 rw - cgroup2 cgroup2 rw\n"
        )
        for name, text in {"cgroup": cgroups, "mountinfo": mounts, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return set_up


def v1_files(folder, quota, memory):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": quota,
        f"cpu/{folder}/cpu.cfs_period_us": 100000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def v2_files(folder, quota, memory):
    return {f"v2/{folder}/cpu.max": f"{quota} 100000", f"v2/{folder}/memory.max": memory}


@pytest.mark.parametrize("limited", [".", "slurm/job", "slurm/job/step"])
@pytest.mark.parametrize(
    ("cgroups", "files", "no_limits"), [(V1, v1_files, (-1, 2**63 - 4096)), (V2, v2_files, ("max", "max"))]
)
def test_a_limit_holds_at_any_level_above_the_process(node, cgroups, files, no_limits, limited):
    others = files("slurm/job/step", *no_limits) | files("slurm", 6400000, 64 * GIB) | files("other", 100000, GIB)
    node(cgroups, others | files(limited, 350000, 8 * GIB))
    assert (machine.cores(), machine.memory()) == (4, 8 * GIB)


@pytest.mark.parametrize(("root", "limited"), [("/slurm/job", "step"), ("/slurm/job/step", "."), ("/elsewhere", ".")])
def test_a_container_that_mounts_part_of_the_tree(node, root, limited):
    node(V1, v1_files(limited, 400000, 8 * GIB), root)
    assert (machine.cores(), machine.memory()) == (4, 8 * GIB)


def test_without_cgroups_affinity_decides(node, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    assert (machine.cores(), machine.memory()) == (6, 512 * GIB)


@pytest.mark.parametrize(
    ("variables", "cores", "gib"),
    [
        ("LOCAL_WORLD_SIZE=8", 16, 64),
        ("LOCAL_WORLD_SIZE=256", 1, 2),
        ("LOCAL_WORLD_SIZE= SLURM_CPUS_PER_TASK=many SLURM_MEM_PER_NODE=0", 128, 512),
        ("SLURM_CPUS_PER_TASK=4 SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_NODE=16384", 4, 16),
        ("SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_CPU=1024", 8, 8),
        ("SLURM_CPUS_ON_NODE=32 SLURM_STEP_TASKS_PER_NODE=4(x2),3", 8, 128),
        ("SLURM_CPUS_PER_TASK=32 SLURM_STEP_TASKS_PER_NODE=1(x2) LOCAL_WORLD_SIZE=8", 4, 64),
        ("SLURM_CPUS_PER_TASK=4 SLURM_STEP_TASKS_PER_NODE=8 LOCAL_WORLD_SIZE=8", 4, 64),
    ],
)
def test_slurm_and_the_ranks_of_a_node(node, monkeypatch, variables, cores, gib):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert (machine.cores(), machine.memory()) == (cores, gib * GIB)


@pytest.mark.parametrize(
    ("has_cuda_started", "num_proc", "expected"), [(False, None, {3}), (True, None, set()), (True, 2, {2})]
)
def test_once_cuda_has_started_only_num_proc_forks(
    monkeypatch, has_cuda_started, num_proc, expected, assert_rows, image_dataset
):
    pools = []
    start = local._processes
    monkeypatch.setattr(machine, "cores", lambda: 3)
    monkeypatch.setattr(machine, "memory", lambda: 100 * GIB)
    monkeypatch.setattr(local, "_SECONDS_PER_PROCESS", 1e-9)
    monkeypatch.setattr(local, "_processes", lambda *args: pools.append(args[2]) or start(*args))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: has_cuda_started)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", list)
    processor = transformers.ViTImageProcessor(do_resize=False)
    source = image_dataset(6)
    processed = map_with_processor(source, processor, batch_size=1, num_proc=num_proc)
    assert_rows(processed, [processor(row["image"], return_tensors="pt") for row in source])
    assert set(pools[-1:]) == expected
