"""A Slurm allocation: its hosts, the `srun` that starts an agent on one, and its signals."""

import os
import re
import signal
from collections.abc import Mapping

from hvdgluon.errors import UsageError
from hvdgluon.launch.host_ranges import expand_list
from hvdgluon.launch.hostfile import HostEntry

# srun would take these for the shape of the agent's step, and give it one task's share of a node.
_SHAPE_OF_A_TASK = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|NNODES|\w+_PER_TASK|GPUS|\w+_BIND\w*|DISTRIBUTION|EXACT"
    r"|LABELIO|UNBUFFEREDIO|STD\w+MODE|INPUT|OUTPUT|ERROR)"
)


def is_under_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


def is_in_allocation() -> bool:
    """A login that Slurm has adopted has a job's id, but not its nodes."""
    return is_under_slurm() and "SLURM_JOB_NODELIST" in os.environ


def stop_signals() -> list[signal.Signals]:
    """SIGUSR1 is what `sbatch --signal=@60` sends before the time limit."""
    return [signal.SIGTERM, *[signal.SIGUSR1] * is_under_slurm()]


def allocated_hosts() -> list[HostEntry]:
    """Their slots are Slurm's tasks, if the user has asked for a number of tasks."""
    if not is_in_allocation():
        raise UsageError("--launcher slurm needs an allocation. Run it under sbatch or salloc.")
    nodes = os.environ["SLURM_JOB_NODELIST"]
    try:
        names = expand_list(nodes)
    except ValueError as error:
        raise UsageError(f"Cannot read SLURM_JOB_NODELIST={nodes}: {error}. Give -H.") from None
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    has_asked = os.environ.keys() & {"SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"}
    if not has_asked or len(tasks) != len(names):
        return [HostEntry(name) for name in names]
    return [HostEntry(name, slots=count) for name, count in zip(names, tasks, strict=True)]


def task_sizes() -> dict[str, str]:
    """Hidden from srun, but scripts size their loaders by SLURM_CPUS_PER_TASK."""
    return {n: value for n, value in os.environ.items() if re.fullmatch(r"SLURM_\w+_PER_TASK", n)}


def srun_arguments(host: HostEntry) -> list[str]:
    """One task that has all of the job's cores and GPUs on that node."""
    return [
        *("--nodes=1", "--ntasks=1", f"--nodelist={host.name}", "--job-name=hvdgluon"),
        *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--chdir=/"),
    ]


def srun_environment(env: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if not _SHAPE_OF_A_TASK.fullmatch(name)}
    return kept | {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1"}  # as flags, older versions refuse them
