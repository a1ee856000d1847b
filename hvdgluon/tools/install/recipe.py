"""Which Horovod is built, with which settings and patches, and what a built wheel depends on."""

import hashlib
import platform
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from hvdgluon.tools.install.commands import SetupError

VERSION = "0.28.1"
LOCAL_VERSION = "hvdgluon.3"  # Raise it with each change that `setup` must install.
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

# CMake 4 refuses Gloo's `cmake_minimum_required`. Horovod's setup.py uses `tests_require` and
# `setup_requires`, which setuptools is retiring.
BUILD_TOOLS = ("cmake>=3.18,<4", "setuptools>=70.1,<81")

BUILD_SETTINGS = {
    "HOROVOD_WITH_MXNET": "1",
    "HOROVOD_WITH_GLOO": "1",
    "HOROVOD_WITHOUT_MPI": "1",
    "HOROVOD_WITHOUT_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_PYTORCH": "1",
    "HOROVOD_WITHOUT_NVTX": "1",
    "HOROVOD_LOCAL_VERSION": LOCAL_VERSION,
}

# Gloo's headers use `uint8_t` without this header, which libstdc++ no longer includes in passing.
COMPILER_FLAGS = "-include cstdint"

# Horovod compiles for whichever of these the building machine has.
CPU_FEATURES = ("avx", "f16c", "fma")


@dataclass(frozen=True)
class Patch:
    path: str
    old: str
    new: str

    def apply(self, source: Path) -> None:
        file = source / self.path
        text = file.read_text(encoding="utf-8")
        if text.count(self.old) != 1:
            raise SetupError(
                f"Cannot patch {self.path}: expected {self.old!r} exactly once, as in "
                f"Horovod {VERSION}, but found it {text.count(self.old)} times."
            )
        file.write_text(text.replace(self.old, self.new), encoding="utf-8")


_QUEUE = "horovod/common/tensor_queue.cc"
_SLEEP_WHILE_IDLE = """#include "logging.h"

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <thread>

namespace {
// Never destroyed: the background thread may still wait on them at exit.
auto& idle_mutex = *new std::mutex;
auto& idle_signal = *new std::condition_variable;
long queued_tensors = 0;

void CountQueuedTensors(long change) {
  std::lock_guard<std::mutex> guard(idle_mutex);
  queued_tensors += change;
  idle_signal.notify_one();
}
} // namespace

extern "C" { long horovod_linger_microseconds = 0; }

void HvdgluonSleepWhileIdle() {
  static const bool wanted = std::getenv("HOROVOD_SLEEP_WHILE_IDLE") != nullptr;
  if (!wanted) return;
  std::unique_lock<std::mutex> lock(idle_mutex);
  idle_signal.wait_for(lock, std::chrono::milliseconds(100), [] { return queued_tensors > 0; });
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(horovod_linger_microseconds));
}
"""


def _after(path: str, line: str, added: str) -> Patch:
    return Patch(path, line, f"{line} {added}")


def _without_cuda_guard(path: str, guarded: str) -> Patch:
    return Patch(f"horovod/mxnet/{path}", f"#if HAVE_CUDA\n{guarded}", f"#if 1\n{guarded}")


_WITHOUT_TOOLKIT = (
    # Stock Horovod starts any nvcc that it finds, and demands one beside a CUDA MXNet. Only NCCL
    # needs it.
    Patch(
        "CMakeLists.txt",
        "include(CheckLanguage)",
        "if(HOROVOD_GPU_OPERATIONS)\ninclude(CheckLanguage)",
    ),
    _after("CMakeLists.txt", "    enable_language(CUDA)\nendif()\n", "endif()\n"),
    Patch(
        "horovod/mxnet/CMakeLists.txt",
        "elseif (Mxnet_USE_CUDA AND NOT HAVE_CUDA)\n    add_cuda()\n",
        "",
    ),
    Patch("cmake/Modules/FindMxnet.cmake", "if (Mxnet_USE_CUDA)", "if (HAVE_CUDA)"),
    # Horovod sums a GPU's array by having MXNet copy it to the host and back. That code calls
    # nothing of CUDA, but is compiled only with it. Without it, Gloo would read a device address.
    _without_cuda_guard("tensor_util.h", "  static void AsyncCopyCPUToCuda"),
    _without_cuda_guard("tensor_util.cc", "void TensorUtil::AsyncCopyCPUToCuda"),
    _without_cuda_guard("mpi_ops.cc", "    // We expect splits"),
    _without_cuda_guard("mpi_ops.cc", "#if MXNET_ASYNC_GPU_ENGINE_SUPPORTED\nvoid DoHorovod"),
    *(
        Patch(
            "horovod/mxnet/mpi_ops.cc", f"HAVE_CUDA && !HOROVOD_GPU_{name}", f"!HOROVOD_GPU_{name}"
        )
        for name in ("ALLREDUCE", "ALLGATHER", "BROADCAST", "ALLTOALL", "REDUCESCATTER")
    ),
)

PATCHES = (
    *_WITHOUT_TOOLKIT,
    # Process sets ignore HOROVOD_GLOO_IFACE and listen on the address of the host's own name.
    # That exposes a local job, and breaks a multi-host one where the name resolves to loopback.
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        "  assert(global_context.IsEnabled());\n",
        "  assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;\n",
    ),
    # The background threads confer every millisecond even with nothing to send, which takes a
    # millisecond from each step on a busy core. With HOROVOD_SLEEP_WHILE_IDLE, which only
    # hvdgluon.init() sets, a thread sleeps until its rank has a tensor. On a long link it then
    # lingers for the tensors that follow, which would otherwise wait for a whole round.
    Patch(_QUEUE, '#include "logging.h"\n', _SLEEP_WHILE_IDLE),
    _after(_QUEUE, "emplace(e.tensor_name, std::move(e));", "CountQueuedTensors(1);"),
    _after(_QUEUE, "std::move(entries[i]));", "CountQueuedTensors(1);"),
    _after(_QUEUE, "        tensor_table_.erase(iter);", "CountQueuedTensors(-1);"),
    _after(
        "horovod/common/operations.cc", '#include "timeline.h"', "\nvoid HvdgluonSleepWhileIdle();"
    ),
    _after(
        "horovod/common/operations.cc",
        "bool RunLoopOnce(HorovodGlobalState& state) {",
        "HvdgluonSleepWhileIdle();",
    ),
    # Gloo compares a float16 with the bits of another, taken as a number. Where the two happen to
    # be equal, its assignment does nothing, and a sum loses a value.
    Patch("third_party/gloo/gloo/types.h", "return !(*this == rhs.x);", "return x != rhs.x;"),
    # A cached wheel must find the MXNet beside it, not the one in the environment that built it.
    Patch(
        "horovod/mxnet/CMakeLists.txt",
        'PROPERTIES PREFIX ""',
        'PROPERTIES PREFIX "" BUILD_WITH_INSTALL_RPATH TRUE INSTALL_RPATH "$ORIGIN/../../mxnet"',
    ),
    # Debug symbols slow the build and make up most of the wheel.
    Patch(
        "CMakeLists.txt",
        '"-O2" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
        '"-O2 -g" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
    ),
)


def wheel_key(mxnet: str, *, nccl: bool = False) -> str:
    """A folder name that differs wherever one wheel could not stand in for another.

    `mxnet` is the distribution and its version, such as `mxnet-cu117-1.9.1`.
    """
    cpu_info = Path("/proc/cpuinfo")
    cpu_words = set(cpu_info.read_text().split()) if cpu_info.exists() else set()
    # Hosts that share a home folder may differ in CPU and C library.
    machine = ([name for name in CPU_FEATURES if name in cpu_words], platform.libc_ver())
    recipe = (SOURCE_SHA256, BUILD_TOOLS, BUILD_SETTINGS, COMPILER_FLAGS, PATCHES)
    digest = hashlib.sha256(repr((recipe, machine)).encode()).hexdigest()[:12]
    return f"{sysconfig.get_config_var('SOABI')}-{mxnet}{'-nccl' if nccl else ''}-{digest}"
