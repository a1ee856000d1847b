"""Puts the right build of MXNet in place, and NVIDIA's libraries where the CUDA one finds them."""

import os
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hvdgluon.cuda import MXNetWheel, mxnet_wheels, replaced_cuda_wheel
from hvdgluon.storage.atomic import replacing
from hvdgluon.tools.install import driver
from hvdgluon.tools.install.commands import INDEX_CURE, Report, SetupError, run_pip

VERSION = "1.9.1"
CUDA_WHEEL = "mxnet-cu117"

# All that libmxnet.so links to, but for the driver. It needs cuDNN 8, of which this is the last.
NVIDIA_LIBRARIES = {
    "nvidia-cublas-cu11": "11.11.3.6",
    "nvidia-cuda-nvrtc-cu11": "11.8.89",
    "nvidia-cuda-runtime-cu11": "11.8.89",
    "nvidia-cudnn-cu11": "8.9.6.50",
    "nvidia-cufft-cu11": "10.9.0.58",
    "nvidia-curand-cu11": "10.3.0.86",
    "nvidia-cusolver-cu11": "11.4.1.48",
    "nvidia-cusparse-cu11": "11.7.5.86",
    "nvidia-nccl-cu11": "2.21.5",
    "nvidia-nvtx-cu11": "11.8.86",
}
# cuDNN looks for NVRTC under this name too, which the wheel lacks.
_SECOND_NAMES = {"libnvrtc.so.11.2": "libnvrtc.so"}


@dataclass(frozen=True)
class MXNetPlan:
    """The distribution that is to be in place, and what must be done for that."""

    name: str
    version: str
    install: bool = False
    uninstall: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()


def plan_mxnet(*, cuda: bool) -> MXNetPlan:
    """Changes nothing, so a refusal leaves the environment as it was."""
    wheels = mxnet_wheels()
    if cuda:
        return _plan_for_cuda(wheels)
    if replaced := replaced_cuda_wheel():
        _require_driver(
            f"Restoring {replaced.name}, which the CPU build has overwritten,",
            f"To stay on the CPU: pip uninstall {replaced.name} && hvdgluon setup",
        )
        return MXNetPlan(replaced.name, VERSION, install=True)
    if not wheels:
        return MXNetPlan("mxnet", _unrecorded_version())
    if wheels[0].in_place or (wheels[0].package / "libmxnet.so").exists():
        return MXNetPlan(wheels[0].name, wheels[0].version)
    # Uninstalling one distribution has taken the files of the other.
    return MXNetPlan(wheels[-1].name, VERSION, install=True)


def install_mxnet(plan: MXNetPlan, log: Path, report: Report) -> None:
    if plan.libraries:
        report("Installing NVIDIA's libraries (a download of up to 1.9 GB)", None)
        failure = f"Could not install NVIDIA's libraries, which take 3 GB of disk. {INDEX_CURE}"
        run_pip(["install", "--no-deps", *plan.libraries], log=log, failure=failure)
    if plan.install:
        report(f"Installing {plan.name} {plan.version}", None)
        # The record of `mxnet` stays. It meets hvdgluon's requirement, so that the next install of
        # hvdgluon leaves the files alone.
        install = ["install", "--no-deps", "--force-reinstall", f"{plan.name}=={plan.version}"]
        # A dead network stops the first command, before anything is removed. Removing another
        # distribution takes the shared files, so the last command brings them back.
        removal = [["uninstall", "--yes", *plan.uninstall], install] if plan.uninstall else []
        for arguments in (install, *removal):
            run_pip(arguments, log=log, failure=f"Could not install {plan.name}. {INDEX_CURE}")
        if plan.name not in [wheel.name for wheel in mxnet_wheels() if wheel.in_place]:
            raise SetupError(
                f"{plan.name} is installed, but `import mxnet` finds another copy first. "
                "Take that one out of PYTHONPATH, or uninstall it."
            )
    if plan.name == CUDA_WHEEL and not _missing_libraries():
        try:
            _link_libraries(mxnet_wheels()[0])
        except OSError as error:
            raise SetupError(
                f"Cannot link NVIDIA's libraries into MXNet's folder: {error}. "
                "Install hvdgluon in a virtual environment of your own."
            ) from error


def import_cure(failure: str) -> str:
    """What to do about an `import mxnet` that ended with `failure`."""
    if driver.LIBRARY in failure:
        names = " ".join(wheel.name for wheel in mxnet_wheels() if wheel.cuda_major)
        return (
            "A CUDA MXNet needs NVIDIA's driver, even for the CPU. Give a host without one an "
            "environment of its own, or go back to the CPU build: "
            f"pip uninstall {names} && hvdgluon setup"
        )
    if re.search(r"lib(cu|nccl|nv)\w*\.so", failure):
        return "`hvdgluon setup --cuda` installs NVIDIA's libraries where MXNet finds them."
    return (
        "MXNet needs NumPy below 2, with the aliases that `hvdgluon setup` restores, and libgomp "
        "and libquadmath (on Debian or Ubuntu: `sudo apt install libgomp1 libquadmath0`)."
    )


def gpu_note() -> str | None:
    """Why GPUs of this host will go unused, if some will."""
    wheels = mxnet_wheels()
    if not wheels or not driver.is_installed():
        return None
    try:
        gpus = driver.visible_gpus()
    except driver.DriverError:  # `doctor` reports that
        gpus = []
    unsupported = ", ".join(dict.fromkeys(str(gpu) for gpu in gpus if not gpu.has_mxnet_code))
    if wheels[0].cuda_major:
        return (
            f"MXNet has no code for {unsupported}. {driver.NO_CODE_CURE}" if unsupported else None
        )
    unused = "This host has an NVIDIA driver, but with MXNet's CPU build its GPUs will go unused."
    if gpus and not any(gpu.has_mxnet_code for gpu in gpus):
        return f"{unused} The CUDA build would not help: it has no code for {unsupported}."
    return f"{unused} `hvdgluon setup --cuda` installs the CUDA build."


def _plan_for_cuda(wheels: list[MXNetWheel]) -> MXNetPlan:
    _require_driver("--cuda", "For the CPU, leave --cuda out.")
    _refuse_to_overwrite_libraries()
    others = tuple(wheel.name for wheel in wheels if wheel.cuda_major and wheel.name != CUDA_WHEEL)
    ready = any(
        (wheel.name, wheel.version, wheel.in_place) == (CUDA_WHEEL, VERSION, True)
        for wheel in wheels
    )
    return MXNetPlan(CUDA_WHEEL, VERSION, bool(others) or not ready, others, _missing_libraries())


def _require_driver(needed_by: str, alternative: str) -> None:
    if not driver.is_installed():
        raise SetupError(
            f"{needed_by} needs NVIDIA's driver, and this host has no {driver.LIBRARY}. A CUDA "
            "MXNet cannot even be imported without it. Run the set-up on a host with a GPU, for "
            f"example under `srun --gpus 1` or `docker run --gpus all`. {alternative}"
        )


def _refuse_to_overwrite_libraries() -> None:
    """NVIDIA's wheels for different CUDA versions own some of the same files."""
    clashing = sorted(
        name
        for name in _installed_versions().keys() - NVIDIA_LIBRARIES.keys()
        if re.sub(r"-cu\d+$", "-cu11", name) in NVIDIA_LIBRARIES
    )
    if clashing:
        raise SetupError(
            f"MXNet's CUDA 11 libraries would overwrite files of {', '.join(clashing)}, and break "
            "what uses them, such as PyTorch. Give hvdgluon an environment of its own, or "
            "uninstall those packages."
        )


def _installed_versions() -> dict[str, str]:
    return {
        (found.name or "").replace("_", "-"): found.version for found in metadata.distributions()
    }


def _missing_libraries() -> tuple[str, ...]:
    installed = _installed_versions()
    return tuple(
        f"{name}=={version}"
        for name, version in NVIDIA_LIBRARIES.items()
        if installed.get(name) != version
    )


def _unrecorded_version() -> str:
    """For an MXNet that no wheel has installed, such as one built from its source."""
    for name, version in _installed_versions().items():
        if name.split("-")[0] == "mxnet":
            return version
    raise SetupError(f"MXNet is not installed here. Run: pip install mxnet=={VERSION}")


def _link_libraries(wheel: MXNetWheel) -> None:
    """libmxnet.so searches its own folder, so links there serve every process with no variable."""
    libraries = {
        file.name: Path(str(file.locate()))
        for name in NVIDIA_LIBRARIES
        for file in metadata.files(name) or ()
        if file.match("lib/*.so.*")
    }
    libraries |= {second: libraries[first] for first, second in _SECOND_NAMES.items()}
    for name, library in libraries.items():
        link, target = wheel.package / name, Path(os.path.relpath(library, wheel.package))
        if not link.is_symlink() or link.readlink() != target:
            with replacing(link) as temporary:
                temporary.symlink_to(target)

    # Listed in the record, the links go when the wheel is uninstalled.
    record = wheel.records / "RECORD"
    rows = record.read_text(encoding="utf-8").splitlines()
    if added := [row for name in libraries if (row := f"mxnet/{name},,") not in rows]:
        with replacing(record) as temporary:
            temporary.write_text("\n".join([*rows, *added, ""]), encoding="utf-8")
