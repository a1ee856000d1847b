"""What a comparison runs in each setting: a built-in model, or a user's script."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdgluon.errors import UsageError
from hvdgluon.launch import JobSpec, own_redis
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.placement import place_on_this_host
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.compare.results import Results, RunResult
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.laps import BLOCKS


class ProgressListener:
    """Is told how a comparison goes. This one stays silent."""

    def say(self, text: str) -> None: ...

    def start(self, run: Contender, done: int, total: int) -> None: ...

    def end_epoch(self) -> None: ...

    def end(self, run: RunResult) -> None: ...


class Workload(ABC):
    """`runs` are the settings that were asked for, without the reference."""

    def __init__(
        self,
        runs: Sequence[Contender],
        cluster: Cluster | None = None,
        timeout: float | None = None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}.")
        if cluster and any(run.bandwidth for run in runs):
            raise UsageError("The network lab runs on this machine. Leave out --bandwidth or -H.")
        if any(run.backend == "redis" for run in runs):
            if cluster:
                raise UsageError(
                    "The redis mode would open a Redis without a password on your network. "
                    "Leave it out of --modes, or leave out -H."
                )
            own_redis.check_available()
        self.runs, self.cluster, self.timeout = list(runs), cluster, timeout
        self.most_workers = max((run.workers for run in runs), default=1)
        self.cores = place_on_this_host(JobSpec([sys.executable], 1))[0].threads
        self.threads_per_rank = max(1, self.cores // self.most_workers)

    def folder_parent(self) -> Path | None:
        """Where the comparison's temporary folder must lie, if not in the usual place."""
        return None

    def validate(self, folder: Path) -> None:  # noqa: B027 (a script is checked by running it)
        """Raise for bad input, before anything is written to the output folder."""

    @abstractmethod
    def plan(self, observer: ProgressListener) -> Results:
        """Results without runs. It may change `runs` to suit the workload."""

    @abstractmethod
    def measure(
        self, run: Contender, folder: Path, observer: ProgressListener, trace: Trace | None = None
    ) -> RunResult:
        """Never raises for the run's own failure: the result's `error` holds the reason."""

    def prepare_reference(self, folder: Path, observer: ProgressListener) -> None:  # noqa: B027 (optional)
        """The reference's result is kept from earlier, and other runs are about to be measured."""

    def threads_of(self, run: Contender) -> int:
        """One process alone gets all the cores, as it would from its user."""
        return self.cores if run.backend == "local" else self.threads_per_rank

    def env_of(self, run: Contender) -> dict[str, str]:
        """On a cluster, the launcher divides each host's cores."""
        return {} if self.cluster else {"OMP_NUM_THREADS": str(self.threads_of(run))}

    def machine(self) -> dict[str, Any]:
        """Fields of `Results`."""
        hosts = [str(host) for host in self.cluster.hosts] if self.cluster else []
        return {"cores": self.cores, "threads_per_rank": self.threads_per_rank, "hosts": hosts}

    def notes(self, timed_steps: int, cure: str) -> list[str]:
        """What limits any comparison. `cure` says how to get more steps."""
        notes = []
        if self.most_workers > self.cores and not self.cluster:
            notes.append(
                f"Ranks outnumber cores: {self.most_workers} workers share {self.cores}, so their "
                "times include waiting for a core, and understate what as many machines would do."
            )
        if timed_steps < BLOCKS:
            notes.append(
                f"Too few steps were timed ({timed_steps}) to tell a difference from noise. {cure}"
            )
        return notes
