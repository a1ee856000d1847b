"""Which hosts an elastic job uses for its next attempt, as hosts fail, appear and are withdrawn."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hvdgluon.errors import HvdgluonError, JobError
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.discovery import discover_hosts
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import Limits

POLL_SECONDS = 1.0
REST_SECONDS = 10.0
"""After which a lost host that the script still lists is tried again."""
MOST_LOSSES = 3
_HEALTHY_SECONDS = 600.0
"""Two failures that are this far apart do not count as in a row."""

Probe = Callable[[Sequence[HostEntry]], dict[HostEntry, HvdgluonError]]
"""Tries to reach hosts, and returns the errors of those that it could not."""


class HostPool:
    """Hosts go by their `str()`. The limits' `resize` is set when the job should change hosts."""

    def __init__(
        self, spec: JobSpec, cluster: Cluster, limits: Limits, say: Callable[[str], None]
    ) -> None:
        self._spec, self._cluster, self._limits, self._say = spec, cluster, limits, say
        self._least = cluster.min_workers or 1
        self._lock = threading.Lock()
        script = cluster.discovery_script
        listed = (
            discover_hosts(script, limits.stop) if script else _with_slots(cluster, spec.workers)
        )
        self._usable = {str(host): host for host in listed}
        """The longest-serving first, so that rank 0 stays where it is."""
        self.in_use: list[HostEntry] = []
        self._resting_until: dict[str, float] = {}
        self._losses: Counter[str] = Counter()
        self._last_failure = ("", -math.inf)

    def next_attempt(self) -> JobSpec:
        """On as many hosts as the job can use. With a script, it waits for enough of them."""
        began, has_announced = time.monotonic(), False
        while True:
            with self._lock:
                before, hosts = self.in_use, self._placement()
                if (workers := _slots(hosts)) >= self._least:
                    self.in_use = hosts
                    self._limits.resize.clear()
                    break
            short = f"The hosts have room for {workers} workers, and the job needs {self._least}."
            if not self._cluster.discovery_script:
                raise JobError(f"{short} Add hosts, or lower --min-workers.")
            if time.monotonic() - began > self._cluster.wait_seconds:
                raise JobError(
                    f"{short} None came in {self._cluster.wait_seconds:g} seconds. "
                    "Check the discovery script, or raise --wait-for-hosts."
                )
            if not has_announced:
                has_announced = True
                self._say(f"{short} Waiting for more.")
            self._limits.pause()
        if hosts != before:
            self._say(f"{'Going on' if before else 'Starting'} with {_describe(hosts)}.")
        return replace(self._spec, workers=workers, cluster=replace(self._cluster, hosts=hosts))

    def note_loss(self, name: str) -> None:
        """The host has gone, or could not be reached."""
        with self._lock:
            self._losses[name] += 1
            self._leave_out(name, REST_SECONDS if self._losses[name] < MOST_LOSSES else math.inf)

    def note_failure(self, name: str) -> bool:
        """A process has failed there. True if that leaves the host out."""
        with self._lock:
            (last, then), self._last_failure = self._last_failure, (name, time.monotonic())
            others = [host for key, host in self._usable.items() if key != name]
            is_repeat = last == name and time.monotonic() - then < _HEALTHY_SECONDS
            if not is_repeat or _slots(others) < self._least:
                return False
            self._leave_out(name, math.inf)
        return True

    @contextmanager
    def polling(self, probe: Probe, ended: threading.Event) -> Iterator[None]:
        """Runs the discovery script, if any, in a thread. `ended` cuts it or a probe short."""
        thread = threading.Thread(target=self._poll, args=(probe, ended), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _poll(self, probe: Probe, ended: threading.Event) -> None:
        said: set[str] = set()
        while (script := self._cluster.discovery_script) and not ended.wait(POLL_SECONDS):
            try:
                listed = discover_hosts(script, ended)
                complaints = {str(error) for error in self._take_listing(listed, probe)}
            except HvdgluonError as error:
                complaints = {f"{error}\nThe hosts stay as they are."}
            for complaint in () if ended.is_set() else complaints - said:
                self._say(complaint)
            said |= complaints

    def _take_listing(self, listed: Sequence[HostEntry], probe: Probe) -> list[HvdgluonError]:
        """A new host is reached first, so that the job does not stop for one that is not up."""
        by_name = {str(host): host for host in listed}
        with self._lock:
            for name in (self._resting_until.keys() | self._losses.keys()) - by_name.keys():
                self._resting_until.pop(name, None)  # when it is listed again, it starts afresh
                del self._losses[name]
            self._usable = {name: by_name[name] for name in self._usable if name in by_name}
            now = time.monotonic()
            due = (name for name in by_name if self._resting_until.get(name, 0) <= now)
            new = [by_name[name] for name in due if name not in self._usable]
        errors = probe(new) if new else {}
        with self._lock:
            for host in new:
                if host in errors:
                    self._leave_out(str(host), REST_SECONDS)
                else:
                    self._usable[str(host)] = host
            if self._placement() != self.in_use:
                self._limits.resize.set()
        return list(errors.values())

    def _leave_out(self, name: str, seconds: float) -> None:
        self._usable.pop(name, None)
        self._resting_until[name] = time.monotonic() + seconds

    def _placement(self) -> list[HostEntry]:
        """The hosts that get workers, each with its number of them as slots."""
        hosts, left = [], self._spec.workers
        for host in self._usable.values():
            if count := min(host.slots or 0, left):
                hosts.append(replace(host, slots=count))
                left -= count
        return hosts


def _with_slots(cluster: Cluster, workers: int) -> list[HostEntry]:
    """A host never takes more workers than its slots, or without any, than its first share."""
    shares = Counter(cluster.host_of_each_worker(workers))
    is_share = cluster.launcher == "slurm"
    return [
        replace(host, slots=shares[host] or 1) if is_share or not host.slots else host
        for host in cluster.hosts
    ]


def _slots(hosts: Sequence[HostEntry]) -> int:
    return sum(host.slots or 0 for host in hosts)


def _describe(hosts: Sequence[HostEntry]) -> str:
    shares = ", ".join(f"{host.slots} on {host}" for host in hosts)
    return f"{_slots(hosts)} worker{'s' * (_slots(hosts) > 1)}: {shares}"
