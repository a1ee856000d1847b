"""The launcher's hold on one host's agent, and on the processes that the agent runs."""

import threading
from collections import deque
from functools import partial
from typing import Any

from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch.channel import Forwarder
from hvdgluon.launch.failures import (
    HOST_LOST,
    Exit,
    HostUnreachableError,
    quote_lines,
    stopped_before_start,
)
from hvdgluon.launch.messages import HEARTBEAT_SECONDS, Message, decode, encode
from hvdgluon.launch.output import LineSplitter, Output
from hvdgluon.launch.placement import Slot
from hvdgluon.launch.remote.connections import AgentConnection

_COMPLAINTS_KEPT = 25


class AgentLink:
    """Call `poll` as `descriptors` become readable, then `close`.

    It sets `stop` if the host is told to stop, as Slurm's time limit does.
    """

    def __init__(self, connection: AgentConnection, output: Output, stop: threading.Event) -> None:
        self.host = connection.host
        self.children: dict[str, RemoteChild] = {}
        self.early_exit: str | None = None
        self.loss: Exit | None = None  # set if the connection breaks before the agent has ended
        self.clock_offset = 0.0  # the seconds by which the host's perf_counter is ahead of ours
        self.descriptors = [
            d for d in (connection.complaints, connection.messages) if d is not None
        ]
        self._connection, self._output, self._stop = connection, output, stop
        self._reply: Message | None = None
        self._has_agent_ended = False
        self._complaints: deque[str] = deque(maxlen=_COMPLAINTS_KEPT)
        self._splitter, self._unfinished = LineSplitter(), b""
        self._sending, self._ended = threading.Lock(), threading.Event()
        if output.channel:
            self._forwarder = Forwarder(output.channel, partial(self.send, "data"))
            output.channel.other_hosts.append(lambda number: self.send("signal", number=number))
        # In a thread, because a slow reader of the job's output can block the launcher.
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def send(self, kind: str, **fields: Any) -> None:
        with self._sending:
            if not self._ended.is_set():
                self._connection.write(encode(kind, **fields))

    def take_reply(self) -> Message | None:
        """None if it is still to come. Raises if the agent refused, or has gone."""
        reply, self._reply = self._reply, None
        if reply is None and not self.descriptors:
            if self._stop.is_set() or self._connection.ended_by_stop_signal():
                self._stop.set()
                raise stopped_before_start()
            raise self.no_answer()
        if reply is not None and reply["kind"] == "error":
            raise (UsageError if reply["is_usage"] else JobError)(
                f"On {self.host}: {reply['text']}"
            )
        return reply

    def no_answer(self) -> HostUnreachableError:
        return HostUnreachableError(
            self.host,
            f"Could not start the job on {self.host}. {self._connection.cure}"
            + quote_lines("The attempt printed", self._complaints),
        )

    def poll(self) -> None:
        """Never blocks."""
        self._read_complaints()
        if (messages := self._connection.messages) not in self.descriptors:
            return
        *lines, self._unfinished = (self._unfinished + self._read(messages)).split(b"\n")
        for line in lines:
            if message := decode(line):
                self._receive(message)
            else:
                self._complain([line.decode(errors="replace")])
        if messages not in self.descriptors:
            self._note_the_end()

    def end(self) -> None:
        """Ask the agent to end its processes, and the attempt."""
        with self._sending:
            if not self._ended.is_set():
                self._ended.set()
                self._connection.write(encode("end"))
            if not (self.children and self.descriptors):  # no last output is left to wait for
                self._connection.stop_writing()

    def close(self) -> None:
        try:
            self.end()
        finally:
            self._connection.close(bool(self.children), is_finished=not self.descriptors)
            self._heart.join()

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            self.send("heartbeat")

    def _read(self, descriptor: int) -> bytes:
        try:
            data = self._connection.read(descriptor)
        except BlockingIOError:
            return b""
        if not data:
            self.descriptors.remove(descriptor)
        return data

    def _read_complaints(self) -> None:
        if (complaints := self._connection.complaints) in self.descriptors:
            self._complain(self._splitter.feed(self._read(complaints)))

    def _complain(self, lines: list[str]) -> None:
        self._complaints.extend(line.rstrip() for line in lines if line.strip("- \r"))

    def _receive(self, message: Message) -> None:
        kind = message["kind"]
        if kind in ("reply", "error"):
            self._reply = message
        elif kind == "stopping":
            self._stop.set()
        elif kind == "ended":
            self._has_agent_ended = True
            self.descriptors.clear()
            self.end()
        elif kind == "early_exit":
            self.early_exit = message["slot"]
        elif kind == "progress":
            self._output.show_progress(self.children[message["slot"]].slot, message["text"])
        elif kind == "lines":
            child = self.children[message["slot"]]
            child.last_lines = (child.last_lines + message["lines"])[-_COMPLAINTS_KEPT:]
            self._output.show_lines(child.slot, message["lines"], message["is_stderr"])
        elif kind == "data":
            self._forwarder.write(message["connection"], message["data"])
        elif kind == "spans":
            slot = self.children[message["slot"]].slot
            self._output.add_spans(slot, message["lines"], self.clock_offset)
        elif kind == "exit":
            child = self.children[message["slot"]]
            child.status, child.last_lines = message["status"], message["lines"]

    def _note_the_end(self) -> None:
        if self.descriptors:
            self._connection.await_last_words()
            self._read_complaints()
        self._complain(self._splitter.finish())
        self.descriptors.clear()  # a shared ssh connection may hold standard error for ever
        for child in self.children.values():
            if child.status is None:
                child.status, child.last_lines = HOST_LOST, list(self._complaints)
            if not (self._has_agent_ended or self.loss):
                self.loss = Exit(child.slot, HOST_LOST, list(self._complaints))


class RemoteChild:
    """What the supervisor sees of a process on another host."""

    def __init__(self, slot: Slot, link: AgentLink) -> None:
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
