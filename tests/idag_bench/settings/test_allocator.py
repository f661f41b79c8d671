"""The command restarts once to get huge pages, unless it cannot or the user has tuned glibc."""

import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import os, pathlib, platform, sys
from idag_bench.settings import allocator

print("start", flush=True)
allocator._KERNEL_SETTING = pathlib.Path(sys.argv[1])
platform.libc_ver = lambda: ("glibc", sys.argv[2])
allocator.restart_with_huge_pages()
allocator.reuse_memory()
print(os.environ.get("GLIBC_TUNABLES"), input(), sys.argv[3], sep="\\n")
"""
OFFERED, NEVER = "always [madvise] never", "always madvise [never]"
USERS = "glibc.malloc.tcache_count=0"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("kernel", "version", "given", "expected"),
    [
        (OFFERED, "2.36", {}, ["start", "glibc.malloc.hugetlb=1"]),
        (NEVER, "2.36", {}, ["None"]),
        (OFFERED, "2.9", {}, ["None"]),
        (OFFERED, "2.36", {"MALLOC_ARENA_MAX": "2"}, ["None"]),
        (OFFERED, "2.36", {"GLIBC_TUNABLES": USERS}, [USERS]),
    ],
)
def test_a_restart_keeps_the_arguments_and_the_input(tmp_path, kernel, version, given, expected):
    (setting := tmp_path / "enabled").write_text(kernel)
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", PROGRAM, setting, version, "a $b 'c'"]
    out = subprocess.check_output(command, env=plain | given, input="typed\n", text=True)
    assert out.splitlines() == ["start", *expected, "typed", "a $b 'c'"]
