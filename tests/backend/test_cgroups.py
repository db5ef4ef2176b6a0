"""CPU and memory limits, read from imitations of /proc and /sys/fs/cgroup."""

import math
import os

import pytest

from orthoharm.backend import cgroups, validation
from orthoharm.backend.parallel import pool
from orthoharm.backend.validation import check_memory

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX paths")

GIB = 2**30
V2_MOUNT = "30 25 0:26 / {}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 25 0:27 ROOT {0}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 ROOT {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 ROOT {0}/memory rw master:9 - cgroup cgroup rw,memory\n"
)
V1_UNLIMITED_BYTES = 2**63 - 4096

# /proc/self/cgroup, /proc/self/mountinfo, the control files, and the expected cores and bytes.
CASES = {
    "v2 container": (
        "0::/\n",
        V2_MOUNT,
        {"v2/cpu.max": "150000 100000", "v2/memory.max": GIB},
        (1.5, GIB),
    ),
    "v2 nested": (
        "0::/job/step/task:0\n",
        V2_MOUNT,
        {
            "v2/job/cpu.max": "100000 50000",
            "v2/job/memory.max": 3 * GIB,
            "v2/job/step/cpu.max": "400000 100000",
            "v2/job/step/memory.max": 2 * GIB,
            "v2/job/step/task:0/cpu.max": "max 100000",
            "v2/job/step/task:0/memory.max": "max",
            "v2/other/memory.max": GIB,
        },
        (2, 2 * GIB),
    ),
    "v2 outside the namespace": (
        "0::/../other\n",
        V2_MOUNT,
        {"v2/memory.max": GIB},
        (math.inf, math.inf),
    ),
    "v1 nested beside v2": (
        "5:cpuset:/other\n4:memory:/slurm/job/step\n3:cpu,cpuacct:/job/step\n0::/\n",
        V1_MOUNTS.replace("ROOT", "/") + V2_MOUNT.replace("{}", "{0}"),
        {
            "cpu/job/cpu.cfs_quota_us": 300000,
            "cpu/job/cpu.cfs_period_us": 100000,
            "cpu/job/step/cpu.cfs_quota_us": -1,
            "cpu/job/step/cpu.cfs_period_us": 100000,
            "memory/slurm/job/memory.limit_in_bytes": GIB,
            "memory/slurm/job/step/memory.limit_in_bytes": V1_UNLIMITED_BYTES,
        },
        (3, GIB),
    ),
    "v1 container": (
        "4:memory:/docker/a1/inner\n3:cpu,cpuacct:/docker/a1\n",
        V1_MOUNTS.replace("ROOT", "/docker/a1"),
        {
            "cpu/cpu.cfs_quota_us": 25000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2 * GIB,
            "memory/inner/memory.limit_in_bytes": GIB,
        },
        (0.25, GIB),
    ),
    "no cgroups": ("", "", {}, (math.inf, math.inf)),
}


@pytest.fixture
def install_case(tmp_path, monkeypatch):
    def write_files(name):
        memberships, mounts, files, expected = CASES[name]
        root = tmp_path / "control groups"
        mountinfo = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        mountinfo += mounts.format(str(root).replace(" ", r"\040"))
        for path, value in (files | {"cgroup": memberships, "mountinfo": mountinfo}).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(str(value))
        monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", root)
        return expected

    return write_files


@pytest.mark.parametrize("name", CASES)
def test_the_lowest_limit_of_a_cgroup_and_its_ancestors_applies(name, install_case):
    expected = install_case(name)
    assert (cgroups.read_cpu_quota(), cgroups.read_memory_limit()) == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("v2 container", 2), ("v1 container", 1), ("no cgroups", 64)]
)
def test_the_thread_count_follows_the_quota(name, expected, install_case, monkeypatch):
    install_case(name)
    monkeypatch.setattr(pool, "get_cpu_affinity", lambda: set(range(64)))
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "99"})
    assert pool._most_threads.__wrapped__() == expected


def test_the_memory_check_follows_the_limit(install_case, monkeypatch):
    install_case("v2 container")
    monkeypatch.setattr(validation, "_measure_memory", validation._measure_memory.__wrapped__)
    check_memory(GIB, "the result")
    with pytest.raises(ValueError, match=r"about 1\.5 GB of memory; .*cgroup allows 1\.1 GB"):
        check_memory(1.5e9, "the result")
