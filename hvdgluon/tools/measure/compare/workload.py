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
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.live_job import LiveJob


class ProgressListener:
    """Is told how a comparison goes. This one stays silent."""

    def say(self, text: str) -> None: ...

    def start(self, run: Contender, done: int, total: int) -> None: ...

    def end_epoch(self) -> None: ...

    def end(self, run: RunResult) -> None: ...


class ScriptEndedError(Exception):
    def __init__(self, updates: int) -> None:
        self.updates = updates

    @staticmethod
    def listen(news: Message) -> None:
        if news["kind"] == "end":
            raise ScriptEndedError(news["updates"])


class Workload(ABC):
    """`runs` are the settings that were asked for, without the reference."""

    fewest_steps: int
    """Of a turn."""
    lead_in: int
    """The steps before those, which bring the ranks together and refill the caches."""

    def __init__(
        self,
        runs: Sequence[Contender],
        cluster: Cluster | None = None,
        timeout: float | None = None,
        host_options: Sequence[str] = (),
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}.")
        if cluster and any(run.link.texts for run in runs):
            raise UsageError("The network lab runs on this machine. Leave out its options, or -H.")
        if any(run.backend == "redis" for run in runs):
            if cluster:
                raise UsageError(
                    "The redis mode would open a Redis without a password on your network. "
                    "Leave it out of --modes, or leave out -H."
                )
            own_redis.check_available()
        self.runs, self.cluster, self.timeout = list(runs), cluster, timeout
        self._host_options = list(host_options)
        self.most_workers = max((run.workers for run in runs), default=1)
        self.cores = place_on_this_host(JobSpec([sys.executable], 1))[0].threads
        self.threads_per_rank = max(1, self.cores // self.most_workers)

    @abstractmethod
    def validate(self, scratch: Path) -> None:
        """Raise for bad input, before anything is written to the output folder."""

    @abstractmethod
    def plan(self, observer: ProgressListener) -> Results:
        """Results without runs. It may change `runs` to suit the workload."""

    @abstractmethod
    def launch(self, run: Contender, trace: Trace | None) -> LiveJob: ...

    @abstractmethod
    def warm_up(
        self, job: LiveJob, observer: ProgressListener, learns: bool
    ) -> tuple[list[Message], dict[str, Any]]:
        """The ranks' answers, and if the job `learns`, the fields of a `RunResult` about that."""

    def length_of(self, run: Contender) -> int | None:
        """About how many steps a job can take. None if it does not end."""
        return None

    def steps_after_warm_up(self, end: ScriptEndedError) -> int:
        """Raises `end` again if they are too few."""
        raise end

    def explain(self, end: ScriptEndedError) -> str:
        return f"The job ended after {end.updates} updates."

    def counted(self, run: Contender, answers: list[Message]) -> list[Message]:
        """A turn's answers, with the samples that count for each rank."""
        return answers

    def only_updates(self, run: Contender) -> bool:
        """Whether the run's step() exchanges nothing."""
        return run.backend == "local"

    def threads_of(self, run: Contender) -> int:
        """One process alone gets all the cores, as it would from its user."""
        return self.cores if run.backend == "local" else self.threads_per_rank

    def env_of(self, run: Contender) -> dict[str, str]:
        """On a cluster, the launcher divides each host's cores."""
        return {} if self.cluster else {"OMP_NUM_THREADS": str(self.threads_of(run))}

    def machine(self) -> dict[str, Any]:
        """Fields of `Results`."""
        hosts = [str(host) for host in self.cluster.hosts] if self.cluster else []
        threads = {"cores": self.cores, "threads_per_rank": self.threads_per_rank}
        return threads | {"hosts": hosts, "host_options": self._host_options}

    def notes(self) -> list[str]:
        """What limits any comparison."""
        if self.most_workers <= self.cores or self.cluster:
            return []
        return [
            f"Ranks outnumber cores: {self.most_workers} workers share {self.cores}, so their "
            "times include waiting for a core, and understate what as many machines would do."
        ]
