"""Whether MXNet can use this host's GPUs."""

import subprocess
import sys
from collections.abc import Iterator

from hvdgluon.cuda import describe_replacement, mxnet_wheels, replaced_cuda_wheel
from hvdgluon.tools.doctor import gpu_trial
from hvdgluon.tools.doctor.diagnosis import Diagnosis
from hvdgluon.tools.install import driver
from hvdgluon.tools.install.commands import without_role

_TIMEOUT_SECONDS = 120
_DRIVER_CURE = "See what `nvidia-smi` says. CUDA 11 needs driver 450.80 or later."


def examine_cuda_wheel() -> Iterator[Diagnosis]:
    if replaced := replaced_cuda_wheel():
        cure = "Run `hvdgluon setup` to restore it."
        yield Diagnosis("CUDA MXNet", False, describe_replacement(replaced), cure, essential=True)


def examine_gpus(*, mxnet_has_cuda: bool) -> Iterator[Diagnosis]:
    """One finding a GPU, or one on why there are none. A host without a driver has none."""
    if not driver.is_installed():
        return
    try:
        gpus = driver.visible_gpus()
    except driver.DriverError as error:
        yield Diagnosis("GPUs", False, str(error), _DRIVER_CURE)
        return
    if not gpus:
        cure = "Training uses the CPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        yield Diagnosis("GPUs", False, "the NVIDIA driver shows none", cure)
    # Another build, such as the user's own, may hold code for other GPUs. Only a trial tells.
    is_known = not mxnet_has_cuda or any(wheel.cuda_major == 11 for wheel in mxnet_wheels())
    for index, gpu in enumerate(gpus):
        name = f"GPU {index}"
        if is_known and not gpu.has_mxnet_code:
            detail = f"{gpu}: MXNet has no code for it"
            yield Diagnosis(name, False, detail, driver.NO_CODE_CURE, essential=mxnet_has_cuda)
        elif not mxnet_has_cuda:
            cure = f"Run `hvdgluon setup{'' if replaced_cuda_wheel() else ' --cuda'}`."
            yield Diagnosis(name, False, f"{gpu}: unused without MXNet's CUDA build", cure)
        else:
            yield _try_gpu(name, index, gpu)


def _try_gpu(name: str, index: int, gpu: driver.Gpu) -> Diagnosis:
    cure = "If it is not merely busy or full, run `hvdgluon setup --cuda`. " + _DRIVER_CURE
    try:
        done = subprocess.run(
            [sys.executable, gpu_trial.__file__, str(index)],
            env=without_role(),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Diagnosis(name, False, f"{gpu}: no answer in {_TIMEOUT_SECONDS} seconds", cure, True)
    if done.returncode == 0:
        return Diagnosis(name, True, f"{gpu}: computed the same gradient as the CPU")
    if done.returncode == gpu_trial.NOT_VISIBLE:
        detail = f"{gpu}: MXNet has code for it, but its CUDA runtime does not see it"
        return Diagnosis(name, False, detail, _DRIVER_CURE)
    reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return Diagnosis(name, False, f"{gpu}: {reason}", cure, essential=True)
