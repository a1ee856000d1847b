"""Takes the running environment from "hvdgluon is installed" to "Horovod reduces a tensor"."""

import fcntl
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from hvdgluon.cuda import cuda_major
from hvdgluon.errors import HvdgluonError, JobError
from hvdgluon.launch import JobSpec, run_job
from hvdgluon.storage.cache import cache_dir
from hvdgluon.tools.install import nccl, recipe, repairs
from hvdgluon.tools.install.commands import (
    Report,
    SetupError,
    import_failure,
    python_failure,
    run_pip,
)
from hvdgluon.tools.install.compiled import COMPILED_PARTS
from hvdgluon.tools.install.mxnet_wheel import MXNetPlan, import_cure, install_mxnet, plan_mxnet
from hvdgluon.tools.install.wheel import build_wheel, cached_wheel, check_build_tools

PROOF_SECONDS = 120


def set_up(report: Report, *, force: bool = False, cuda: bool = False) -> str:
    """Returns a sentence on what was done.

    `force` ignores the installed Horovod and the cache. `cuda` installs MXNet's CUDA build.
    """
    mxnet = plan_mxnet(cuda=cuda)
    key = recipe.wheel_key(f"{mxnet.name}-{mxnet.version}", nccl=nccl.is_wanted())
    folder = cache_dir() / "horovod" / key
    installed = None if force else _installed_horovod()
    # If a build is sure to come, what it lacks is named before the downloads.
    if force or not (cached_wheel(folder) or _may_be_kept(installed)):
        check_build_tools()
        nccl.find_toolkit(mxnet.name, nccl_is_coming=cuda)

    with _exclusive_use(folder, report):
        log = folder / "setup.log"
        log.write_text("")
        # Planned again, because a set-up that this one waited for may have done the work.
        install_mxnet(plan_mxnet(cuda=cuda), log, report)
        _make_imports_work(log, report)
        _build_kernel(report)
        if installed:
            report(f"Trying the installed Horovod {installed}", None)
            if (reason := _reason_to_replace(installed, mxnet)) is None:
                return f"Horovod {installed} already works."
            log.write_text(f"The installed Horovod {installed} will not do:\n{reason}\n")

        wheel = None if force else cached_wheel(folder)
        if wheel is None:
            check_build_tools()
            wheel = build_wheel(folder, log, report, nccl.find_toolkit(mxnet.name))
        report(f"Installing {wheel}", None)
        run_pip(
            ["install", "--no-deps", "--no-index", "--force-reinstall", wheel],
            log=log,
            failure="Could not install Horovod. If the cached wheel is damaged, "
            "`hvdgluon setup --force` builds it again.",
        )

    report("Summing a tensor over two processes", None)
    if failure := allreduce_failure():
        raise SetupError(
            f"Horovod is installed, but a two-process allreduce failed:\n{failure}\n"
            "`hvdgluon setup --force` builds it again from the source."
        )
    kind = " with NCCL" if nccl.is_wanted() else ""
    return f"Horovod {recipe.VERSION}{kind} is installed and works."


def _may_be_kept(installed: str | None) -> bool:
    """As far as can be told before MXNet is in place."""
    if installed and nccl.is_wanted():
        return _horovod_has("nccl") or import_failure("horovod.mxnet") is not None
    return installed is not None


def _reason_to_replace(installed: str, mxnet: MXNetPlan) -> str | None:
    if failure := allreduce_failure():
        if _horovod_has("nccl"):  # hard to build again, and it may serve the user under MPI
            raise SetupError(
                f"The installed Horovod {installed} has NCCL, so it was left alone, but a "
                f"two-process allreduce over Gloo failed:\n{failure}\n`hvdgluon setup --force` "
                f"replaces it, and with {nccl.VARIABLE}=NCCL the new one has NCCL too."
            )
        return failure
    if nccl.is_wanted() and not _horovod_has("nccl"):
        return "It has no NCCL."
    is_ours = installed == f"{recipe.VERSION}+{recipe.LOCAL_VERSION}"
    if cuda_major(mxnet.name) and not is_ours and not _horovod_has("cuda"):
        return "It cannot take arrays on a GPU."
    if "+hvdgluon." in installed and not is_ours and not _horovod_has("nccl"):
        return "It is an older build of ours."
    return None


def _horovod_has(feature: str) -> bool:
    question = f"import horovod.mxnet as hvd; raise SystemExit(not hvd.{feature}_built())"
    return python_failure(question) is None


def allreduce_failure() -> str | None:
    """Why two local Horovod ranks cannot sum a tensor, or None if they can."""
    command = [sys.executable, "-m", "hvdgluon.tools.install.allreduce_check"]
    spec = JobSpec(command=command, workers=2, backend="horovod")
    try:
        run_job(spec, output=lambda line: None, timeout=PROOF_SECONDS)
    except JobError as error:
        return str(error)
    return None


def _installed_horovod() -> str | None:
    try:
        return metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def _exclusive_use(folder: Path, report: Report) -> Iterator[None]:
    """Two set-ups at once share one build instead of racing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise SetupError(
            f"Cannot write to the cache folder {folder}: {error.strerror}. "
            "Set HVDGLUON_CACHE to a folder that you can write to."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report("Waiting for another `hvdgluon setup` to finish", None)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build_kernel(report: Report) -> None:
    report(f"Compiling: {', '.join(COMPILED_PARTS)}", None)
    for build, without in COMPILED_PARTS.values():
        try:
            build()
        except HvdgluonError as error:  # training works without them
            report(f"{error} {without}", None)


def _make_imports_work(log: Path, report: Report) -> None:
    report("Checking MXNet and OpenCV", None)
    if repairs.numpy_lacks_aliases():
        site_packages = Path(sysconfig.get_path("purelib"))
        if os.access(site_packages, os.W_OK):
            repairs.install_numpy_hook(site_packages)
        elif import_failure("mxnet"):
            raise SetupError(
                f"MXNet needs a start-up hook with this NumPy, but {site_packages} is read-only. "
                "Install hvdgluon in a virtual environment of your own."
            )
    if failure := import_failure("mxnet"):
        raise SetupError(f"MXNet does not import: {failure}\n{import_cure(failure)}")
    if repairs.opencv_lacks_desktop_libraries():
        report("Replacing opencv-python, which cannot load here, with its headless build", None)
        repairs.install_headless_opencv(log)
