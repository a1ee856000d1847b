"""Which job a process belongs to, by the variables that its launcher has set."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from hvdgluon.errors import UsageError

JOINED_VARIABLE = "HVDGLUON_JOINED"
ALONE_VARIABLE = "HVDGLUON_ALONE"
ALONE_HINT = f"To let each process run by itself, set {ALONE_VARIABLE}=1."

Launcher = Literal["srun", "mpirun", "torchrun", "mpiexec"]

# For each way to describe a job, the variables that tell one such job from another.
_IDENTIFIERS = {
    "kvstore": ("DMLC_ROLE", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"),
    "horovod": ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT", "HOROVOD_RANK"),
    "local": ("HVDGLUON_RANK",),
    "srun": ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    "mpirun": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_COMM_WORLD_SIZE"),
    "torchrun": ("MASTER_PORT", "TORCHELASTIC_RUN_ID"),  # each agent counts its own restarts
    "mpiexec": ("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE"),
}
_PMI_RANKS = ("PMI_RANK", "MV2_COMM_WORLD_RANK", "FLUX_TASK_RANK")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, and the shell of salloc


@dataclass(frozen=True)
class OuterJob:
    """Several processes that another launcher has started.

    "torchrun" stands for whatever sets RANK and WORLD_SIZE. "mpiexec" is any MPI but Open MPI.
    `node` is the launcher's number for this process's host, if it gives one.
    """

    launcher: Launcher
    rank: int
    size: int
    node: str = ""

    def identity(self, env: Mapping[str, str] = os.environ) -> str:
        """The same on all ranks. It is no secret."""
        return f"{_digest(self.launcher, env)}-{self.size}"


def engine(env: Mapping[str, str] = os.environ) -> Literal["kvstore", "horovod", "local"]:
    """The engine on which this process joins its job."""
    if env.get("DMLC_ROLE") == "worker" and _is_open("kvstore", env):
        return "kvstore"
    if "HOROVOD_RANK" in env and _is_open("horovod", env):
        return "horovod"
    return "horovod" if outer_job(env) else "local"


def outer_job(env: Mapping[str, str] = os.environ) -> OuterJob | None:
    """None for a single task, and where the variables of an engine or of our launcher are set.

    Raises `UsageError` if the variables are malformed or incomplete.
    """
    ours = {"kvstore": "DMLC_ROLE", "horovod": "HOROVOD_RANK", "local": "HVDGLUON_RANK"}
    has_place = any(name in env and _is_open(kind, env) for kind, name in ours.items())
    if has_place or env.get(ALONE_VARIABLE) == "1":
        return None
    # Launchers nest: mpirun starts its daemons with srun, and either may start torchrun.
    job = _open_mpi(env) or _pmi_or_slurm(env)
    job = _torchrun(env, job) or job
    if job is None and not is_below_a_rank(env):
        _check_nothing_is_described(env)
    return job if job and job.size > 1 else None


def reserve_place() -> None:
    """The programs that this process starts will ignore the jobs that its environment describes.

    A launcher among them describes a new job, which the mark does not cover.
    """
    _take_places(str(os.getpid()))


def mark_as_joined() -> None:
    """Now a program that replaces this process runs alone too."""
    _take_places("")


def is_below_a_rank(env: Mapping[str, str] = os.environ) -> bool:
    return any(pid != str(os.getpid()) for pid in _holders(env).values())


def waiting_holders() -> set[int]:
    """The processes that had reserved a place, and not yet joined, when this one was started."""
    return {int(pid) for pid in _holders(os.environ).values() if pid.isdecimal()}


def read_number(env: Mapping[str, str], name: str, allowed: range = range(1 << 32)) -> int:
    text = env.get(name, "").strip()
    if not (text.isascii() and text.isdecimal() and len(text) < 12 and int(text) in allowed):
        found = f"is {env[name][:40]!r}" if name in env else "is not set"
        raise UsageError(
            f"{name} {found}, but the job needs a whole number from {allowed.start} to "
            f"{allowed.stop - 1} there. {ALONE_HINT}"
        )
    return int(text)


def _digest(kind: str, env: Mapping[str, str]) -> str:
    values = [kind, *(env.get(name, "").strip() for name in _IDENTIFIERS[kind])]
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


def _is_open(kind: str, env: Mapping[str, str]) -> bool:
    """Whether no ancestor of this process has already taken this place."""
    return _holders(env).get(_digest(kind, env), own := str(os.getpid())) == own


def _holders(env: Mapping[str, str]) -> dict[str, str]:
    """For each place that is taken, the id of the process that may still join there, if any."""
    entries = filter(None, env.get(JOINED_VARIABLE, "").split(","))
    return {digest: pid for digest, _, pid in (entry.partition("@") for entry in entries)}


def _take_places(holder: str) -> None:
    own = str(os.getpid())
    found = {_digest(kind, os.environ): own for kind in _IDENTIFIERS} | _holders(os.environ)
    holders = {digest: holder if pid == own else pid for digest, pid in found.items()}
    os.environ[JOINED_VARIABLE] = ",".join(f"{digest}@{pid}" for digest, pid in holders.items())


def _read(
    env: Mapping[str, str], launcher: Launcher, rank: str, size: str, node: str = ""
) -> OuterJob | None:
    if not env.get(size) or not _is_open(launcher, env):
        return None
    count = read_number(env, size, range(1, 1 << 20))
    own = read_number(env, rank, range(count)) if count > 1 else 0
    return OuterJob(launcher, own, count, env.get(node, ""))


def _open_mpi(env: Mapping[str, str]) -> OuterJob | None:
    return _read(env, "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")


def _pmi_or_slurm(env: Mapping[str, str]) -> OuterJob | None:
    step = _slurm_step(env)
    for rank, size in zip(_PMI_RANKS, _IDENTIFIERS["mpiexec"], strict=True):
        # `srun --mpi=pmi2` describes its step a second time.
        if (job := _read(env, "mpiexec", rank, size)) and not (step and step.size == job.size):
            return job
    return step


def _slurm_step(env: Mapping[str, str]) -> OuterJob | None:
    """SLURM_NTASKS would not do: a batch script has it too, and is a single process."""
    if not env.get("SLURM_STEP_ID", "").isdecimal() or _is_in_batch_script(env):
        return None
    if read_number(env, "SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP:
        return None
    return _read(env, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NODEID")


def _is_in_batch_script(env: Mapping[str, str]) -> bool:
    """One that was submitted from within a step inherits that step's variables."""
    with suppress(KeyError, ValueError, psutil.Error):
        daemon = psutil.Process(int(env["SLURM_TASK_PID"])).parent()
        return daemon is not None and ".batch]" in " ".join(daemon.cmdline())
    return False


def _torchrun(env: Mapping[str, str], other: OuterJob | None) -> OuterJob | None:
    if not env.get("RANK") or (is_below_a_rank(env) and not env.get("MASTER_PORT")):
        return None
    job = _read(env, "torchrun", "RANK", "WORLD_SIZE", "GROUP_RANK")
    if job is None or other is None or other.size == 1 or "TORCHELASTIC_RUN_ID" in env:
        return job
    # Job scripts export these for PyTorch's sake. Then they only repeat what the launcher says.
    return job if job.size not in (1, other.size) and env.get("MASTER_ADDR") else None


def _check_nothing_is_described(env: Mapping[str, str]) -> None:
    if "SLURM_JOB_ID" in env:  # a batch script may export WORLD_SIZE for its steps
        return
    _read(env, "torchrun", "RANK", "WORLD_SIZE")  # raises if only RANK is missing
    if "PMIX_RANK" in env:
        raise UsageError(
            "A PMIx launcher has started this process, but does not say how many there are. Start "
            f"the job with `hvdgluon run`, srun, or Open MPI's mpirun. {ALONE_HINT}"
        )
