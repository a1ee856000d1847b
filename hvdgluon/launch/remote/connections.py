"""The byte streams between the launcher and an agent."""

import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress

from hvdgluon.errors import JobError
from hvdgluon.launch import slurm
from hvdgluon.launch.child import STOP_SECONDS
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.messages import encode
from hvdgluon.launch.remote.transports import agent_command, cure_for_no_agent

# Two mpiruns that start at once race to make their shared temporary folder.
_MPIRUN_GAP_SECONDS = 0.1


class AgentConnection(ABC):
    """For one attempt of a job."""

    host: HostEntry
    messages: int
    """The descriptor on which the agent's messages arrive."""
    complaints: int | None = None
    """The standard error of the program that reaches the host."""
    cure: str
    """What to check if the agent does not answer."""

    @abstractmethod
    def read(self, descriptor: int) -> bytes:
        """Empty at the end. Raises `BlockingIOError` if nothing has come yet."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Never raises: `read` shows that the connection has broken."""

    def stop_writing(self) -> None:  # noqa: B027 (optional)
        """After the attempt's last message. An agent stays until then."""

    def await_last_words(self) -> None:  # noqa: B027 (optional)
        """The messages have ended, and complaints may still follow."""

    def ended_by_stop_signal(self) -> bool:
        """Slurm's signal ends an agent that has not set its handlers yet."""
        return False

    @abstractmethod
    def close(self, had_processes: bool, is_finished: bool) -> None:
        """`is_finished` if the agent's last message of the attempt has been read."""


class ProgramConnection(AgentConnection):
    """The standard streams of ssh, mpirun or srun, or of an agent on this host."""

    def __init__(self, cluster: Cluster, host: HostEntry) -> None:
        self.host, self.cure = host, cure_for_no_agent(cluster, host)
        self._is_srun = cluster.launcher == "slurm"
        command, env = agent_command(cluster, host)
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C must not cut the link before the job has ended
            )
        except OSError as error:
            raise JobError(
                f"Could not run {command[0]} for {host}: {error.strerror}. "
                "Use fewer hosts, or raise this shell's limits (see `ulimit -a`)."
            ) from error
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin = self._process.stdin
        self._pipes = (self._process.stdout, self._process.stderr)
        self.messages, self.complaints = (pipe.fileno() for pipe in self._pipes)
        for pipe in self._pipes:
            os.set_blocking(pipe.fileno(), False)

    def read(self, descriptor: int) -> bytes:
        return os.read(descriptor, 1 << 20)

    def write(self, data: bytes) -> None:
        with suppress(BrokenPipeError):
            self._stdin.write(data)
            self._stdin.flush()

    def stop_writing(self) -> None:
        if not self._stdin.closed:
            # Closing alone would not do if the launcher's process has forked.
            self.write(encode("outcome"))
        with suppress(BrokenPipeError):
            self._stdin.close()

    def await_last_words(self) -> None:
        self._wait(0.5)  # ssh's come just after it closes standard output

    def ended_by_stop_signal(self) -> bool:
        if not self._is_srun:
            return False
        self._wait(0.5)
        return self._process.returncode in [128 + number for number in slurm.stop_signals()]

    def close(self, had_processes: bool, is_finished: bool) -> None:
        try:
            self.stop_writing()
            # With no process of the job there, nothing is worth waiting for.
            self._wait(1.0 if had_processes else 0.2)
            self._signal(signal.SIGTERM)  # on which mpirun removes its temporary files
            self._wait(STOP_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()
            for pipe in self._pipes:
                pipe.close()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def start_agents(cluster: Cluster, hosts: Sequence[HostEntry]) -> Iterator[AgentConnection]:
    """One at a time, so that the caller can close those that came before a failure."""
    for index, host in enumerate(hosts):
        if index and cluster.launcher == "mpi":
            time.sleep(_MPIRUN_GAP_SECONDS)
        yield ProgramConnection(cluster, host)
