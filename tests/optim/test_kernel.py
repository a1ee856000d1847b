"""The fused update under AddressSanitizer. The conformance suite checks its values in jobs."""

import os
import shutil
import subprocess
import sys

from needs import missing
from paths import TESTS

SCRIPT = """
import tempfile
import hvdgluon as hg
from conformance import programs, sequences
from conformance.world import World, mlp

with tempfile.TemporaryDirectory() as folder:
    world = World(1, folder, {})
    assert world.trainer(world.initialize(mlp())).stats["path"] == "local+fused"
    sequences.one_optimizer_in_two_trainers(world)
    sequences.momentum_off_and_on(world)
    for seed in range(4):
        programs.compare(seed, world)
assert any("kernel-" in line for line in open("/proc/self/maps"))
"""


def runtime(name):
    found = subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True)
    return found.stdout.strip()


def test_the_kernel_stays_inside_its_arrays(tmp_path):
    if not shutil.which("g++") or not os.path.isabs(runtime("libasan.so")):
        missing("This needs g++ and its AddressSanitizer.")
    sanitized = {
        "CXX": "g++ -fsanitize=address",
        "HVDGLUON_CACHE": str(tmp_path),
        # The sanitizer finds C++ exceptions only if their library is loaded with it.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
    }
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(
        command, cwd=TESTS, env=os.environ | sanitized, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-3000:]
    (library,) = tmp_path.glob("kernel-*.so")
    assert b"__asan_report" in library.read_bytes()
