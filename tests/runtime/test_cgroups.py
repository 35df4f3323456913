"""The memory that control groups leave, read from made-up trees."""

import math

import pytest
import torch

from fastlin._runtime import cgroups, memory

V1_NONE = 9223372036854771712
V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory"
V2 = "46 36 0:42 {} /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"


def v1(limit, used=0, **stat):
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}


def v2(limit, used=0, high="max", **stat):
    return {"max": limit, "high": high, "current": used, "stat": stat}


@pytest.fixture
def headroom(tmp_path):
    def of(membership, mounts, groups):
        (tmp_path / "proc/self").mkdir(parents=True, exist_ok=True)
        (tmp_path / "proc/self/cgroup").write_text(f"{membership}\n")
        (tmp_path / "proc/self/mountinfo").write_text(f"1 0 8:1 / / rw - ext4 sda rw\n{mounts}\n")
        for name, files in groups.items():
            (folder := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True, exist_ok=True)
            stat = "".join(f"{key} {value}\n" for key, value in files["stat"].items())
            for file, value in (files | {"stat": stat}).items():
                (folder / f"memory.{file}").write_text(f"{value}\n")
        return cgroups.headroom(tmp_path)

    return of


@pytest.mark.parametrize("job, step, left", [(900, "max", 400), (900, 300, 200), (550, 300, 50)])
def test_the_tightest_ancestor_counts_in_version_2(headroom, job, step, left):
    groups = {"job": v2(job, 500), "job/step": v2(step, 100), "job/step/task": v2("max", 100)}
    assert headroom("0::/job/step/task", V2.format("/"), groups | {"other": v2(1)}) == left


def test_a_slurm_job_in_version_1_beside_an_empty_version_2(headroom):
    groups = {
        "memory": v1(V1_NONE, 5000),
        "memory/slurm/job": v1(900, 500),
        "memory/slurm/job/step": v1(V1_NONE, 100, hierarchical_memory_limit=900),
    }
    membership = "5:cpu,cpuacct:/elsewhere\n4:memory:/slurm/job/step\n1:name=systemd:/\n0::/"
    assert headroom(membership, f"{V1.format('/')}\n{V2.format('/')}", groups) == 400


def test_cache_is_free_but_shared_memory_is_not(headroom):
    stat = {"anon": 100, "file": 600, "shmem": 200, "active_file": 150, "inactive_file": 250}
    assert headroom("0::/", V2.format("/"), {"": v2(1000, 750, slab_reclaimable=50, **stat)}) == 700
    stat = {"inactive_file": 1, "total_active_file": 150, "total_inactive_file": 250}
    assert headroom("4:memory:/", V1.format("/"), {"memory": v1(1000, 700, **stat)}) == 700


@pytest.mark.parametrize(
    "own, mounted",
    [("/docker/a", "/docker/a"), ("/", "/"), ("/", "/../.."), ("/../b", "/"), ("/docker/a", "/")],
)
def test_a_container_sees_its_group_at_the_top(headroom, own, mounted):
    assert headroom(f"4:memory:{own}", V1.format(mounted), {"memory": v1(900, 100)}) == 800
    assert headroom(f"0::{own}", V2.format(mounted), {"": v2(700, 100)}) == 600


def test_a_group_inside_a_container_with_a_space_in_its_name(headroom):
    groups = {"memory": v1(900), "memory/inner": v1(300)}
    assert headroom("4:memory:/a b/inner", V1.format(r"/a\040b"), groups) == 300


def test_a_limit_above_the_container_in_version_1(headroom):
    groups = {"memory": v1(V1_NONE, 100, hierarchical_memory_limit=900)}
    assert headroom("4:memory:/pod/a", V1.format("/pod/a"), groups) == 800


def test_limits_and_usage_are_read_afresh(headroom):
    cases = (v2("max", 5), math.inf), (v2(900, 5, high=505), 500), (v2(900, 950), 0)
    for group, left in cases:
        assert headroom("0::/a", V2.format("/"), {"a": group}) == left


def test_no_groups_or_unreadable_ones_are_no_limit(headroom, tmp_path):
    assert cgroups.headroom(tmp_path) == math.inf
    assert headroom("0::/", V2.format("/"), {"": v2("")}) == math.inf
    assert headroom("4:memory:/", V1.format("/"), {"memory": v1(V1_NONE, 9)}) == math.inf


def test_the_budget_follows_it(monkeypatch):
    monkeypatch.setattr(memory, "headroom", lambda: 4000)
    cpu = torch.device("cpu")
    assert (memory.budget(None, cpu), memory.budget("1GB", cpu)) == (3000, 4000)
