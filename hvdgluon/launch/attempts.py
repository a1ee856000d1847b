"""Running a job to its end: starting it again after a failure, or on other hosts."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from hvdgluon.errors import HvdgluonError, UsageError
from hvdgluon.launch import spare
from hvdgluon.launch.channel import SOCKET_VARIABLE, Channel
from hvdgluon.launch.cluster import Cluster, Nodes
from hvdgluon.launch.elastic import HostPool
from hvdgluon.launch.failures import (
    HOST_LOST,
    GraceOverError,
    HostUnreachableError,
    JobStoppedError,
    ProcessFailedError,
)
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.local import start_on_this_machine
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import LOOPBACK, host_of_each_slot
from hvdgluon.launch.remote.connections import start_agents
from hvdgluon.launch.remote.coordinator import Coordinator
from hvdgluon.launch.remote.node import serve_as_node
from hvdgluon.launch.remote.start import Connect, probe_hosts, start_on_cluster
from hvdgluon.launch.remote.sync import copy_working_folder
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.supervisor import Limits, supervise
from hvdgluon.launch.trace.timeline import Timeline, Trace


def run_job(
    spec: JobSpec,
    *,
    output: Callable[[str], None] | None = None,
    timeout: float | None = None,
    stop: threading.Event | None = None,
    trace: Trace | None = None,
    channel: Channel | None = None,
) -> None:
    """Run a job to its end, from any thread.

    `output` gets each line as `[worker 0] text`, with no newline; by default lines go to the
    terminal. Raises `ProcessFailedError` for a failure with no restart left, and `JobTimeoutError`
    after `timeout` seconds in all. Setting `stop` sends the workers SIGTERM, and raises
    `JobStoppedError` once they have left or their grace is over. No process outlives the call.
    `trace` gets the spans of every attempt. The ranks can connect to `channel`, on any host.
    """
    if timeout is not None and not timeout > 0:
        raise UsageError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    limits = Limits(timeout or math.inf, time.monotonic(), stop or threading.Event(), spec.grace)
    cluster, lines = spec.cluster, Output(output)
    if cluster and cluster.nodes and cluster.nodes.rank:
        serve_as_node(spec, cluster, cluster.nodes, lines, limits.stop)
        return
    with ExitStack() as opened:
        # With --nodes, no new host can come, and each node keeps a copy of its own.
        if channel is None and cluster and cluster.is_elastic and not cluster.nodes:
            spare.Spares(channel := opened.enter_context(closing(Channel())))
            spec = replace(spec, env={**spec.env, spare.VARIABLE: "1"})
        if channel:
            lines.channel = channel
            spec = replace(spec, env={**spec.env, SOCKET_VARIABLE: channel.address})
        attempts = _Attempts(spec, lines, limits, trace)
        if cluster and cluster.nodes:
            attempts.connect = _be_node_zero(opened, spec, cluster, cluster.nodes, lines, limits)
        if cluster and cluster.is_elastic:
            attempts.pool = pool = HostPool(spec, cluster, limits, lines.announce)
            ended = threading.Event()
            opened.enter_context(pool.polling(partial(probe_hosts, cluster, lines, ended), ended))
        attempts.run()


def _be_node_zero(
    opened: ExitStack, spec: JobSpec, cluster: Cluster, nodes: Nodes, lines: Output, limits: Limits
) -> Connect:
    """It coordinates the job, and in a thread it is a node like the others."""

    def serve() -> None:
        with suppress(HvdgluonError):  # the coordinator raises the same
            # The port is open already. If it has closed again, the job is over.
            serve_as_node(spec, replace(cluster, wait_seconds=0), own, lines, limits.stop)

    thread = threading.Thread(target=serve, daemon=True)
    opened.callback(lambda: thread.join() if thread.ident else None)
    coordinator = Coordinator(spec, nodes, lines, limits)
    meeting = opened.enter_context(coordinator.meeting)
    own = replace(nodes, master=meeting.address.replace("0.0.0.0", LOOPBACK))
    thread.start()
    return coordinator.connect


class _Attempts:
    def __init__(self, spec: JobSpec, lines: Output, limits: Limits, trace: Trace | None) -> None:
        self.connect: Connect = start_agents
        self.pool: HostPool | None = None
        self._spec, self._lines, self._limits, self._trace = spec, lines, limits, trace
        self._restarts = 0
        """After failures. A change of hosts is free."""
        self._hosts_with_a_copy: set[str] = set()

    def run(self) -> None:
        for count in itertools.count():
            spec = self.pool.next_attempt() if self.pool else self._spec
            try:
                self._run_once(replace(spec, restart_count=count))
                return
            except (JobStoppedError, HostUnreachableError, ProcessFailedError) as ending:
                if self._limits.stop.is_set() or not self._may_go_on(ending):
                    raise

    def _may_go_on(self, ending: Exception) -> bool:
        pool, say = self.pool, self._lines.announce
        if isinstance(ending, JobStoppedError):  # for other hosts, since nobody has asked to stop
            if isinstance(ending, GraceOverError):
                say(f"The hosts have changed. {ending}")
            return True
        if isinstance(ending, HostUnreachableError):
            if pool:
                others = [host for host in pool.in_use if str(host) != str(ending.host)]
                for host, error in ({ending.host: ending} | self._probe(others)).items():
                    say(f"{error}\nLeaving out {host}.")
                    pool.note_loss(str(host))
            return pool is not None
        assert isinstance(ending, ProcessFailedError)
        name = ending.host_name
        if pool and ending.status == HOST_LOST:
            pool.note_loss(name)
            say(f"{ending}\nLeaving out {name}.")
        elif pool and pool.note_failure(name):
            say(f"{ending}\nLeaving out {name}, where the job has failed twice in a row.")
        elif self._restarts < self._spec.max_restarts:
            self._restarts += 1
            say(f"{ending}\nRestart {self._restarts} of {self._spec.max_restarts}.")
        else:
            return False
        return True

    def _probe(self, hosts: list[HostEntry]) -> dict[HostEntry, HvdgluonError]:
        """Hosts often go down together, and an attempt would wait for only one of them."""
        if (cluster := self._spec.cluster) is None or cluster.nodes:
            return {}
        errors = probe_hosts(cluster, self._lines, self._limits.stop, hosts)
        self._limits.pause()  # which raises if a stop has cut the probe short
        return errors

    def _run_once(self, spec: JobSpec) -> None:
        lines, stop, cluster = self._lines, self._limits.stop, spec.cluster
        if self._trace is not None:
            lines.timeline = Timeline(self._trace, spec)
            spec = replace(spec, trace_bytes=lines.timeline.bytes_per_process)
        if cluster is None:
            start = start_on_this_machine(spec, lines)
        else:
            self._copy_working_folder(spec, cluster)
            start = start_on_cluster(spec, cluster, self.connect, lines, stop)
        with start as (children, rendezvous):
            supervise(children, rendezvous, self._limits)

    def _copy_working_folder(self, spec: JobSpec, cluster: Cluster) -> None:
        """Once for each host, and one at a time, since they may share the folder."""
        for host in host_of_each_slot(spec, cluster) if cluster.sync_folder else ():
            if str(host) not in self._hosts_with_a_copy:
                copy_working_folder(cluster, host, self._limits.stop)
                self._hosts_with_a_copy.add(str(host))
