"""The limits of containers, batch jobs and services, read from made-up cgroup trees."""

from types import SimpleNamespace

import pytest

from mirada import machine

GB, UNLIMITED = 10**9, 9223372036854771712
V2 = [("/", "unified", "cgroup2", "rw,nsdelegate")]


def v1(root="/"):
    return [(root, "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"), (root, "memory", "cgroup", "rw,memory")]


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


def memory(folder, limit, used, inherited=None):
    stat = f"rss 1\nshmem 1\nhierarchical_memory_limit {inherited or limit}\ntotal_cache {9 * GB}\ntotal_rss {used}"
    return {f"{folder}/memory.limit_in_bytes": limit, f"{folder}/memory.stat": stat}


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """The cores and the free memory that a process sees on a machine of 64 cores, with 100 of its 128 GB free."""
    monkeypatch.setattr(machine, "PROCESS", tmp_path)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB, total=128 * GB))

    def seen(membership, mounts, files):
        top = tmp_path / "my cgroups"
        escaped = str(top).replace("\\", "\\134").replace(" ", "\\040")
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        lines += [
            f"30 22 0:26 {root} {escaped}/{at} rw shared:9 - {kind} cgroup {how}" for root, at, kind, how in mounts
        ]
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text(membership + "\n")
        for name, content in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{content}\n")
        return machine.usable_cores(), machine.free_memory() / GB

    return seen


def test_a_container_in_version_2(limits):
    stat = f"anon {GB}\nfile {3 * GB}\nshmem {GB // 2}"
    files = {"unified/cpu.max": "150000 100000", "unified/memory.max": 4 * GB, "unified/memory.stat": stat}
    assert limits("0::/", V2, files) == (2, 2.5)


def test_the_tightest_of_nested_groups_binds(limits):
    """The slice has the larger limit, but other jobs have used most of it."""
    groups = {"jobs": ("300000 100000", 16 * GB, 15), "jobs/a:7": ("800000 100000", 8 * GB, 2)}
    groups |= {"jobs/a:7/step": ("max 100000", "max", 2), "jobs/other": ("100000 100000", GB, 1)}
    files = {}
    for name, (cpu, limit, used) in groups.items():
        files |= {f"unified/{name}/cpu.max": cpu, f"unified/{name}/memory.max": limit}
        files |= {f"unified/{name}/memory.stat": f"anon {used * GB}"}
    assert limits("0::/jobs/a:7/step", V2, files) == (3, 1)


def test_memory_past_the_throttling_limit_is_not_free(limits):
    files = {"unified/a/memory.max": "max", "unified/a/memory.high": 2 * GB, "unified/a/memory.stat": f"anon {3 * GB}"}
    assert limits("0::/a", V2, files) == (64, 0)


@pytest.mark.parametrize(("root", "place"), [("/docker/abc", "/docker/abc"), ("/", "/"), ("/", "/../elsewhere")])
def test_a_container_in_version_1(limits, root, place):
    files = quota("cpu,cpuacct", 50_000) | memory("memory", 3 * GB, GB)
    assert limits(f"5:cpuset:/\n4:cpu,cpuacct:{place}\n3:memory:{place}", v1(root), files) == (1, 2)


def test_a_limit_above_what_a_container_sees(limits):
    assert limits("3:memory:/task/abc", v1("/task/abc"), memory("memory", UNLIMITED, GB, inherited=6 * GB)) == (64, 5)


def test_nested_groups_in_version_1_beside_an_empty_tree_of_version_2(limits):
    files = quota("cpu,cpuacct", -1) | quota("cpu,cpuacct/user", 400_000) | quota("cpu,cpuacct/user/shell", -1)
    files |= memory("memory", UNLIMITED, 20 * GB) | memory("memory/slurm/job", 10 * GB, 7 * GB)
    files |= memory("memory/slurm/job/step", UNLIMITED, GB, inherited=10 * GB)
    assert limits("4:cpu,cpuacct:/user/shell\n3:memory:/slurm/job/step\n0::/user", v1() + V2, files) == (4, 3)


@pytest.mark.parametrize(
    ("membership", "mounts", "files"),
    [
        ("", [], {}),
        ("0::/gone", V2, {}),
        ("0::/", V2, {"unified/cpu.max": "max 100000", "unified/memory.max": "max"}),
        ("0::/", V2, {"unified/cpu.max/unreadable": "", "unified/memory.max": ""}),
        ("4:cpu,cpuacct:/\n3:memory:/", v1(), quota("cpu,cpuacct", -1) | memory("memory", UNLIMITED, 20 * GB)),
    ],
)
def test_without_limits_the_whole_machine_counts(limits, membership, mounts, files):
    assert limits(membership, mounts, files) == (64, 100)
