"""From a job's slots to a full description of each process: command, environment and cores."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hvdgluon.errors import UsageError
from hvdgluon.launch.placement import Slot
from hvdgluon.launch.rendezvous import Rendezvous
from hvdgluon.launch.spec import GRACE_VARIABLE, JobSpec

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

# Prefixes of the variables by which an outer job's launcher tells a process what it is.
_OUTER_JOB_VARIABLES = (
    "DMLC_",
    "HOROVOD_CONTROLLER",
    "HOROVOD_CPU_OPERATIONS",
    "HOROVOD_CROSS_",
    "HOROVOD_ELASTIC",
    "HOROVOD_GLOO_IFACE",
    "HOROVOD_GLOO_RENDEZVOUS_",
    "HOROVOD_HOSTNAME",
    "HOROVOD_LOCAL_",
    "HOROVOD_RANK",
    "HOROVOD_SIZE",
    "HVDGLUON_JOINED",
    "HVDGLUON_RANK",
    "HVDGLUON_SCRATCH",
    "HVDGLUON_SECRET",
    "HVDGLUON_TRACE",
    "HVDGLUON_TTY",
    "KVSTORE_SECRET",
    "OMPI_COMM_WORLD_",
    "PMI_RANK",
    "PMI_SIZE",
)


@dataclass(frozen=True)
class ProcessSpec:
    """All that the supervisor needs to start one process."""

    slot: Slot
    command: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)  # holds the job's secret
    cores: tuple[int, ...] = ()
    network_namespace: int | None = None  # a descriptor; None is the launcher's own
    trace_bytes: int | None = None


def describe_processes(
    spec: JobSpec, slots: Sequence[Slot], rendezvous: Rendezvous, terminal_columns: int | None
) -> list[ProcessSpec]:
    """`terminal_columns` is the room for rank 0's progress bar, or None without a terminal."""
    processes = []
    for slot in slots:
        env = _environment(spec, slot, rendezvous)
        if terminal_columns and slot.role == "worker" and slot.rank == 0:
            env |= {"HVDGLUON_TTY": "1", "COLUMNS": str(terminal_columns)}
        command = _command(spec, slot)
        _check_runnable(command[0], env)
        # Pinning would crowd a user's larger thread count onto too few cores.
        threads = env.get("OMP_NUM_THREADS", "")
        crowded = threads.isdecimal() and int(threads) > len(slot.cores)
        cores = () if crowded else slot.cores
        processes.append(ProcessSpec(slot, command, env, cores, trace_bytes=spec.trace_bytes))
    return processes


def is_assigned(name: str) -> bool:
    """Whether a rendezvous may set this variable."""
    return name.startswith((*_OUTER_JOB_VARIABLES, "NCCL_SOCKET_IFNAME"))


def _command(spec: JobSpec, slot: Slot) -> tuple[str, ...]:
    if slot.role == "worker":
        return tuple(map(os.fspath, spec.command))
    if slot.role == "server" and spec.server_command:
        return tuple(spec.server_command)
    if spec.stock_servers:
        return sys.executable, "-c", "import mxnet"  # a stock server runs inside the import
    return sys.executable, "-m", "kvstore"


def _environment(spec: JobSpec, slot: Slot, rendezvous: Rendezvous) -> dict[str, str]:
    by_role = {"worker": spec.worker_env, "server": spec.server_env}.get(slot.role, {})
    requested = {**spec.env, **by_role}
    assigned = rendezvous.variables(slot)
    assigned["HVDGLUON_RESTART_COUNT"] = str(spec.restart_count)
    if slot.role == "worker":
        assigned["HVDGLUON_RANK"] = str(slot.rank)
    if slot.host.label and "HVDGLUON_HOST" not in {**os.environ, **requested}:
        assigned["HVDGLUON_HOST"] = slot.host.label
    for name in sorted(requested.keys() & assigned.keys()):
        raise UsageError(f"The launcher sets {name} for each process itself. Leave it out.")

    env = {name: value for name, value in os.environ.items() if _is_inherited(name, spec)}
    env |= requested | assigned | {GRACE_VARIABLE: f"{spec.grace:g}"}
    env.setdefault("PYTHONUNBUFFERED", "1")  # or a killed process would lose its last lines
    # A set of strings then has one order on all ranks, and in the run that resumes this one.
    env["PYTHONHASHSEED"] = env.get("PYTHONHASHSEED") or "0"
    if slot.role == "server":  # its idle threads would spin on the cores of the host's workers
        env.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The maths libraries fall back on OMP_NUM_THREADS, so a user's value must stand alone.
    if not env.get("OMP_NUM_THREADS"):
        for name in _THREAD_VARIABLES:
            env[name] = env.get(name) or str(slot.threads)
    return env


def _is_inherited(name: str, spec: JobSpec) -> bool:
    if name == "PORT":  # every ps-lite node would try to bind it
        return spec.backend != "kvstore"
    is_setting = name.startswith(("DMLC_LOG_", "DMLC_INTERFACE"))
    return is_setting or not name.startswith(_OUTER_JOB_VARIABLES)


def _check_runnable(program: str, env: Mapping[str, str]) -> None:
    if shutil.which(program, path=env.get("PATH")):
        return
    if " " in program and not os.path.exists(program):
        cure = "Give the program and its arguments as separate words: no shell splits them."
    elif program.endswith(".py"):
        cure = f"Name the interpreter too: python {shlex.quote(program)}"
    else:
        cure = "Check its spelling, its permissions and PATH."
    raise UsageError(f"Cannot run {program!r}: there is no such executable. {cure}")
