"""The launcher's hold on one host's agent, and on the processes that the agent runs."""

import os
import signal
import subprocess
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch.child import STOP_SECONDS
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.failures import HOST_LOST, quote_lines
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.output import LineSplitter, Output
from hvdgluon.launch.placement import Slot
from hvdgluon.launch.remote.messages import HEARTBEAT_SECONDS, Message, decode, encode
from hvdgluon.launch.remote.transports import agent_command, cure_for_no_agent

_COMPLAINTS_KEPT = 25


class Link:
    """Starts the agent. Call `poll` as `descriptors` become readable, then `close`."""

    def __init__(self, cluster: Cluster, host: HostEntry, output: Output) -> None:
        self.host = host
        self.children: dict[str, RemoteChild] = {}
        self.deserter: str | None = None
        self.clock_offset = 0.0  # the seconds by which the host's perf_counter is ahead of ours
        self._cluster, self._output = cluster, output
        self._reply: Message | None = None
        self._complaints: deque[str] = deque(maxlen=_COMPLAINTS_KEPT)
        self._splitter, self._unfinished = LineSplitter(), b""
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
        self._pipes = (self._process.stderr, self._process.stdout)
        self._stderr, self._stdout = (pipe.fileno() for pipe in self._pipes)
        self.descriptors = [self._stderr, self._stdout]
        for descriptor in self.descriptors:
            os.set_blocking(descriptor, False)
        self._sending, self._ended = threading.Lock(), threading.Event()
        # In a thread, because a slow reader of the job's output can block the launcher.
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def send(self, kind: str, **fields: Any) -> None:
        with self._sending, suppress(BrokenPipeError):  # `poll` reports a broken link
            if not self._stdin.closed:
                self._stdin.write(encode(kind, **fields))
                self._stdin.flush()

    def take_reply(self) -> Message | None:
        """None if it is still to come. Raises if the agent refused, or has gone."""
        reply, self._reply = self._reply, None
        if reply is None and not self.descriptors:
            raise self.no_answer()
        if reply is not None and reply["kind"] == "error":
            raise (UsageError if reply["is_usage"] else JobError)(
                f"On {self.host}: {reply['text']}"
            )
        return reply

    def no_answer(self) -> JobError:
        return JobError(
            f"Could not start the job on {self.host}. {cure_for_no_agent(self._cluster, self.host)}"
            + quote_lines("The attempt printed", self._complaints)
        )

    def poll(self) -> None:
        """Never blocks."""
        if self._stderr in self.descriptors:
            self._complain(self._splitter.feed(self._read(self._stderr)))
        if self._stdout not in self.descriptors:
            return
        *lines, self._unfinished = (self._unfinished + self._read(self._stdout)).split(b"\n")
        for line in lines:
            if message := decode(line):
                self._receive(message)
            else:
                self._complain([line.decode(errors="replace")])
        if self._stdout not in self.descriptors:
            self._note_the_end()

    def end(self) -> None:
        """Ask the agent to end its processes and leave."""
        if not self._ended.is_set():
            self._ended.set()
            self.send("end")  # closing alone would not do if the launcher's process has forked
            with self._sending, suppress(BrokenPipeError):
                self._stdin.close()

    def close(self) -> None:
        try:
            self.end()
            # With no process of the job there, nothing is worth waiting for.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1.0 if self.children else 0.2)
            if self._process.returncode is None:
                self._signal(signal.SIGTERM)  # on which mpirun removes its temporary files
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(STOP_SECONDS)
        finally:
            if self._process.returncode is None:
                self._signal(signal.SIGKILL)
                self._process.wait()
            self._heart.join()
            for pipe in self._pipes:
                pipe.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            self.send("heartbeat")

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return b""
        if not data:
            self.descriptors.remove(descriptor)
        return data

    def _complain(self, lines: list[str]) -> None:
        self._complaints.extend(line.rstrip() for line in lines if line.strip("- \r"))

    def _receive(self, message: Message) -> None:
        kind = message["kind"]
        if kind in ("reply", "error"):
            self._reply = message
        elif kind == "deserter":
            self.deserter = message["slot"]
        elif kind == "progress":
            self._output.show_progress(self.children[message["slot"]].slot, message["text"])
        elif kind == "lines":
            child = self.children[message["slot"]]
            child.last_lines = (child.last_lines + message["lines"])[-_COMPLAINTS_KEPT:]
            self._output.show_lines(child.slot, message["lines"], message["is_stderr"])
        elif kind == "spans":
            slot = self.children[message["slot"]].slot
            self._output.add_spans(slot, message["lines"], self.clock_offset)
        elif kind == "exit":
            child = self.children[message["slot"]]
            child.status, child.last_lines = message["status"], message["lines"]

    def _note_the_end(self) -> None:
        if self.descriptors:  # ssh's last words come just after it closes standard output
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            self._complain(self._splitter.feed(self._read(self._stderr)))
        self._complain(self._splitter.finish())
        self.descriptors.clear()  # a shared ssh connection may hold standard error for ever
        for child in self.children.values():
            if child.status is None:
                child.status, child.last_lines = HOST_LOST, list(self._complaints)


class RemoteChild:
    """What the supervisor sees of a process on another host."""

    def __init__(self, slot: Slot, link: Link) -> None:
        self.slot = slot
        self.status: int | None = None
        self.last_lines: list[str] = []
        self._link = link

    @property
    def descriptors(self) -> list[int]:
        return self._link.descriptors

    def poll(self) -> None:
        self._link.poll()

    def pass_on_spans(self) -> None:
        """The agent sends them, and `poll` takes them."""

    def ask_to_stop(self) -> None:
        self._link.send("ask_to_stop", slot=self.slot.name)

    def stop(self) -> None:
        self._link.end()

    def close(self, patience_seconds: float) -> None:
        """The link holds all that there is to release."""
