"""The guard on pinned memory sees what a container may still take."""

import pytest

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def v2(folder, limit, usage, cached=0):
    stat = f"anon 1\nactive_file {cached // 2}\ninactive_file {cached // 2}\n"
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": stat}
    return {f"{V2}/{folder}/{name}": content for name, content in files.items()}


def v1(folder, limit, usage, cached=0):
    files = {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": f"inactive_file 1\ntotal_inactive_file {cached}\n",
    }
    return {f"{V1}/{folder}/{name}": content for name, content in files.items()}


CASES = {
    "used": ("0::/", v2("", 1000, 900), 100),
    "cached files": ("0::/", v2("", 1000, 900, 600), 700),
    "over the limit": ("0::/", v2("", 1000, 1200), 0),
    "a parent's limit": ("0::/pod/job", v2("pod", 1000, 800) | v2("pod/job", "max", 10), 200),
    "its own limit": ("0::/pod/job", v2("pod", 1000, 100) | v2("pod/job", 300, 50), 250),
    "v1": ("5:cpu:/x\n4:memory:/job\n0::/", v1("", 2**63 - 4096, 5) | v1("job", 900, 500, 50), 450),
    "v1 in Docker": ("4:blkio,memory:/docker/abc", v1("", 1000, 400), 600),
}


@pytest.mark.parametrize(("membership", "files", "free"), CASES.values(), ids=CASES)
def test_room_in_a_container(tmp_path, membership, files, free):
    from sglang.srt.scale_seq.model.free_memory import free_host_bytes

    for name, content in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}".strip() + "\n")
    assert free_host_bytes(tmp_path) == free


def test_without_a_limit_the_host_decides(tmp_path):
    from sglang.srt.scale_seq.model.free_memory import free_host_bytes

    assert free_host_bytes(tmp_path) > 2**28
    assert free_host_bytes() > 2**28
