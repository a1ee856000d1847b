"""A Slurm allocation: its hosts, the `srun` that starts an agent on one, and its signals."""

import itertools
import os
import re
import signal
from collections.abc import Mapping

from hvdgluon.errors import UsageError
from hvdgluon.launch.host_ranges import expand_list
from hvdgluon.launch.hostfile import HostEntry, merge_repeats

# srun would take these for the shape of the agent's step, and give it one task's share of a node.
_SHAPE_OF_A_TASK = re.compile(
    r"(SLURM|SRUN)_(NTASKS\w*|NPROCS|NNODES|\w+_PER_TASK|GPUS|\w+_BIND\w*|DISTRIBUTION|EXACT"
    r"|LABELIO|UNBUFFEREDIO|STD\w+MODE|INPUT|OUTPUT|ERROR)(_HET_GROUP_\d+)?"
)
_NUMBER_OF_TASKS = re.compile(r"SLURM_NTASKS(_PER_NODE)?(_HET_GROUP_\d+)?")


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
    return merge_repeats(host for suffix in _group_suffixes() for host in _hosts_of_group(suffix))


def _group_suffixes() -> list[str]:
    """A heterogeneous job has the variables once for each of its groups."""
    groups = os.environ.get("SLURM_HET_SIZE", "")
    return [f"_HET_GROUP_{group}" for group in range(int(groups))] if groups.isdecimal() else [""]


def _hosts_of_group(suffix: str) -> list[HostEntry]:
    variable = f"SLURM_JOB_NODELIST{suffix}"
    try:
        names = expand_list(os.environ[variable])
    except (KeyError, ValueError) as error:
        raise UsageError(f"Cannot read {variable} ({error}). Give -H.") from None
    per_node = os.environ.get(f"SLURM_TASKS_PER_NODE{suffix}", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node)
    tasks = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    has_asked = any(_NUMBER_OF_TASKS.fullmatch(name) for name in os.environ)
    if not has_asked or len(tasks) != len(names):
        return [HostEntry(name) for name in names]
    return [HostEntry(name, slots=count) for name, count in zip(names, tasks, strict=True)]


def task_sizes() -> dict[str, str]:
    """Hidden from srun, but scripts size their loaders by SLURM_CPUS_PER_TASK."""
    return {n: value for n, value in os.environ.items() if re.fullmatch(r"SLURM_\w+_PER_TASK", n)}


def srun_arguments(host: HostEntry) -> list[str]:
    """One task that has all of the job's cores and GPUs on that node."""
    groups = (
        f"--het-group={group}"
        for group, suffix in enumerate(_group_suffixes())
        if suffix and host.name in [member.name for member in _hosts_of_group(suffix)]
    )
    return [
        *itertools.islice(groups, 1),
        *("--nodes=1", "--ntasks=1", f"--nodelist={host.name}", "--job-name=hvdgluon"),
        *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--chdir=/"),
    ]


def srun_environment(env: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if not _SHAPE_OF_A_TASK.fullmatch(name)}
    return kept | {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1"}  # as flags, older versions refuse them
