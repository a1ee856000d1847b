"""The checks, each with its cure."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from hvdgluon.comm.shared_memory import FOLDER
from hvdgluon.errors import HvdgluonError
from hvdgluon.launch import JobSpec, run_job
from hvdgluon.launch.lab import network
from hvdgluon.launch.spec import Backend
from hvdgluon.tools.doctor.diagnosis import Diagnosis
from hvdgluon.tools.doctor.gpus import examine_cuda_wheel, examine_gpus
from hvdgluon.tools.install.commands import without_role
from hvdgluon.tools.install.compiled import COMPILED_PARTS
from hvdgluon.tools.install.mxnet_wheel import import_cure

_TIMEOUT_SECONDS = 120
_ENOUGH_SHARED_MEMORY = 256 << 20  # a container's default is 64 MiB

_LIBRARY_CURES = {
    "NumPy": "Install a NumPy below 2: pip install 'numpy<2'",
    "MXNet": "",  # It depends on the failure.
    "Horovod": "Run `hvdgluon setup`, which builds Horovod against this MXNet.",
    "OpenCV": "GluonCV and 16-bit colour images need it. `hvdgluon setup` swaps in the build that "
    "needs no libGL.",
    "GluonCV": "Only its models need it. It needs MXNet and OpenCV, and no PyTorch 2 beside it.",
}
_OPTIONAL_LIBRARIES = ("OpenCV", "GluonCV")
_ENGINE_CURES: dict[Backend, str] = {
    "horovod": "Allow TCP on loopback. If it is allowed, rebuild with `hvdgluon setup --force`.",
    "kvstore": "Allow TCP on loopback. MXNet must list DIST_KVSTORE, as the mxnet==1.9.1 wheel "
    "for Linux does.",
}


def examine() -> Iterator[Diagnosis]:
    """Findings, as they come."""
    yield Diagnosis("Python", True, f"{platform.python_version()} on {platform.platform()}")
    libraries = {finding.name: finding for finding in _libraries()}
    yield from libraries.values()
    yield from examine_cuda_wheel()
    has_cuda = "CUDA" in libraries["MXNet"].detail.split()
    gpus = list(examine_gpus(mxnet_has_cuda=has_cuda)) if libraries["MXNet"].works else []
    yield from gpus
    # A GPU's failure must not pass for the engine's.
    device = "gpu" if gpus and all(gpu.works for gpu in gpus) else "cpu"
    for name, (build, without) in COMPILED_PARTS.items():
        yield _attempt(name, build, "compiled", without)
    yield _shared_memory()
    yield _program("ssh", "-V", "--launcher ssh", "openssh-client")
    yield _program("mpirun", "--version", "--launcher mpi", "openmpi-bin")
    yield _attempt(
        "network lab",
        network.check_available,
        "namespaces and shaped links",
        "Nothing else needs it.",
    )
    for engine in _ENGINE_CURES:
        needs = ("MXNet", "Horovod") if engine == "horovod" else ("MXNet",)
        if broken := [name for name in needs if not libraries[name].works]:
            yield Diagnosis(f"{engine} job", False, "not tried", f"Mend {broken[0]} first.", True)
        else:
            yield _job(engine, device)


def _libraries() -> Iterator[Diagnosis]:
    command = _command("libraries.py")
    try:
        done = subprocess.run(
            command, env=without_role(), capture_output=True, timeout=_TIMEOUT_SECONDS
        )
        output, ending = done.stdout, f"the importing process died with status {done.returncode}"
    except subprocess.TimeoutExpired as late:
        output, ending = late.stdout or b"", f"no answer in {_TIMEOUT_SECONDS} seconds"
    rows = (json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    answers = {name: (works, detail) for name, works, detail in rows}
    for name, cure in _LIBRARY_CURES.items():
        works, detail = answers.get(name, (False, ending))
        cure = cure or import_cure(detail)
        yield Diagnosis(name, works, detail, cure, essential=name not in _OPTIONAL_LIBRARIES)


def _command(program: str) -> list[str]:
    """By path: under `python -m`, a clone of hvdgluon in the working folder would be imported."""
    return [sys.executable, str(Path(__file__).with_name(program))]


def _attempt(
    name: str, action: Callable[[], object], success: str, cure: str, essential: bool = False
) -> Diagnosis:
    try:
        action()
    except HvdgluonError as error:
        return Diagnosis(name, False, str(error), cure, essential)
    return Diagnosis(name, True, success)


def _shared_memory() -> Diagnosis:
    cure = (
        "Ranks of a host that find no room use the engine, which is slower. Enlarge it: "
        f"`docker run --shm-size 2g`, or `mount -o remount,size=2g {FOLDER}`."
    )
    if not os.access(FOLDER, os.W_OK):
        return Diagnosis(FOLDER, False, "missing or read-only", cure)
    free = shutil.disk_usage(FOLDER).free
    return Diagnosis(FOLDER, free >= _ENOUGH_SHARED_MEMORY, f"{free >> 20} MiB free", cure)


def _program(name: str, version_flag: str, needed_by: str, package: str) -> Diagnosis:
    cure = f"Only {needed_by} needs it: apt install {package}"
    if not shutil.which(name):
        return Diagnosis(name, False, "not on PATH", cure)
    try:
        done = subprocess.run(
            [name, version_flag], capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Diagnosis(name, False, str(error), cure)
    first_line = (done.stdout + done.stderr).strip().partition("\n")[0]
    return Diagnosis(name, done.returncode == 0, first_line, cure)


def _job(engine: Backend, device: str) -> Diagnosis:
    spec = JobSpec([*_command("trial.py"), device], workers=2, backend=engine)
    run = partial(run_job, spec, output=lambda line: None, timeout=_TIMEOUT_SECONDS)
    success = f"two ranks took the right step on the {device.upper()}"
    return _attempt(f"{engine} job", run, success, _ENGINE_CURES[engine], essential=True)
