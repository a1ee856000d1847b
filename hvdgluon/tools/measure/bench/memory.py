"""A contender's memory, in a fresh job that runs alone.

PSS divides each shared page among the processes that map it. So a sum over ranks counts shared
memory once, and other live jobs would lower it by sharing the libraries.
"""

from contextlib import closing, suppress
from dataclasses import dataclass

import psutil

from hvdgluon.tools.measure.bench.contenders import start
from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import Contender


@dataclass(frozen=True)
class Usage:
    """PSS in bytes: after warm-up, after the last step, and the most seen from the first step."""

    start: int
    end: int
    peak: int


@dataclass(frozen=True)
class Memory:
    steps: int
    workers: Usage
    servers: Usage | None


def measure_memory(
    contender: Contender, workload: Message, settings: Settings, steps: int
) -> Memory:
    """Raises `JobError` if the job fails."""
    with closing(start(contender, settings)) as job:
        job.ask(workload)
        roles = _by_role(job.channel.processes())
        samples: dict[str, list[int]] = {"worker": [], "server": []}

        def sample() -> None:
            for role, sizes in samples.items():
                sizes.append(_summed_pss(roles.get(role, [])))

        job.ask(settings.run_order(settings.warm_up), meanwhile=sample)
        first = len(samples["worker"])
        sample()
        job.ask(settings.run_order(steps), meanwhile=sample)
        sample()
    workers, servers = (Usage(sizes[first], sizes[-1], max(sizes)) for sizes in samples.values())
    return Memory(steps, workers, servers if contender.servers else None)


def _by_role(processes: list[psutil.Process]) -> dict[str, list[psutil.Process]]:
    roles: dict[str, list[psutil.Process]] = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            roles.setdefault(process.environ().get("DMLC_ROLE", "worker"), []).append(process)
    return roles


def _summed_pss(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # the job reports its own death
            total += process.memory_full_info().pss
    return total
