import pytest

from hvdgluon.cores import core_quota

V1 = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/job\n", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/pod/job\n", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "1000 50000"}, 1),
        (V1, v1("cpu,cpuacct/docker/abc", 400000) | v1("cpu,cpuacct", -1), 4),
        (V1, v1("cpu", 200000), 2),
        (V1, v1("cpu", -1), None),
        (None, {}, None),
    ],
)
def test_the_tightest_quota_counts_in_both_versions(tmp_path, membership, files, cores):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert core_quota(tmp_path) == cores
