"""A container's limits, from trees laid out as the kernel lays out its cgroups."""

import pytest

from maxtext_vllm.utils import host

GIB = 2**30
VERSION_1 = {
    "memory/{}memory.limit_in_bytes": GIB,
    "memory/{}memory.stat": f"cache 5\nrss 7\ntotal_rss {GIB // 4}",
    "cpu,cpuacct/{}cpu.cfs_quota_us": 50_000,
    "cpu,cpuacct/{}cpu.cfs_period_us": 100_000,
}
VERSION_2 = {"{}memory.max": GIB, "{}memory.stat": f"anon {GIB // 4}", "{}cpu.max": "50000 100000"}
NONE = {
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100_000,
    "memory.max": "max",
    "cpu.max": "max 100000",
}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(files, group=""):
        for name, value in files.items():
            path = tmp_path / name.format(group)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    (tmp_path / "own").write_text("4:memory:/a/b\n3:cpu,cpuacct:/a/b\n0::/a/b\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.delenv("MAXTEXT_VLLM_CPU_THREADS", raising=False)
    return write


@pytest.mark.parametrize("group", ["", "a/", "a/b/"])
@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_limit_on_this_process_or_above_it(cgroups, files, group):
    cgroups(files, group)
    assert host.memory() == (GIB, GIB * 3 // 4)
    assert host.cpu_threads() == 1


def test_no_limit_and_another_groups(cgroups):
    cgroups(NONE)
    cgroups(VERSION_1 | VERSION_2, "other/")
    assert host.memory()[0] == host.psutil.virtual_memory().total
    assert host.cpu_threads() == 64
