"""The launcher's stand-in on one host.

It obeys messages on its standard input. When that closes or falls silent, or the agent is killed,
the host's processes end. The first host's agent also holds the job's rendezvous, so the hosts
never need to reach the launcher.
"""

import os
import queue
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from hvdgluon.errors import HvdgluonError, UsageError
from hvdgluon.launch import slurm
from hvdgluon.launch.addresses import find_this_host
from hvdgluon.launch.channel import SOCKET_VARIABLE, Channel, Forwarder
from hvdgluon.launch.child import STOP_SECONDS, Child, end_children, poll_children, start_children
from hvdgluon.launch.messages import SILENCE_SECONDS, Message, decode, encode, slot_from
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import Slot, divide_this_hosts_cores
from hvdgluon.launch.processes import describe_processes
from hvdgluon.launch.rendezvous import Rendezvous, open_rendezvous
from hvdgluon.launch.spec import JobSpec

_TICK_SECONDS = 0.2


def main() -> None:
    stop = threading.Event()
    for number in slurm.stop_signals() if slurm.is_under_slurm() else ():
        signal.signal(number, lambda *_: stop.set())  # Slurm signals every process of a step
    launcher = Launcher(0, 1, SILENCE_SECONDS)
    agent = Agent(launcher, stop, Relay(launcher))

    def leave_by_force() -> None:
        """The main thread may be stuck writing to a dead connection. The keepers need no agent."""
        launcher.has_gone.wait()
        time.sleep(STOP_SECONDS + agent.time_to_save)
        os._exit(1)

    threading.Thread(target=leave_by_force, daemon=True).start()
    with closing(agent):
        agent.serve()
    # When a remote process exits, mpirun drops its output that is still on the way.
    launcher.send("ended")
    launcher.has_gone.wait()


class Launcher:
    """The launcher, as an agent sees it."""

    def __init__(self, reading: int, writing: int, silence_seconds: float | None = None) -> None:
        self.has_gone = threading.Event()
        self.outcome: Message | None = None
        """The launcher's last message. To a node it says how the whole job has ended."""
        self.forwarder: Forwarder | None = None
        self._writing, self._sending = writing, threading.Lock()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(reading, silence_seconds), daemon=True).start()

    @property
    def is_over(self) -> bool:
        """Whether no order is left, and none will come."""
        return self.has_gone.is_set() and self._inbox.empty()

    def send(self, kind: str, **fields: Any) -> None:
        data = encode(kind, **fields)
        with self._sending, suppress(OSError):  # the reading side tells if the launcher has gone
            while data:
                data = data[os.write(self._writing, data) :]

    def next_order(self, seconds: float) -> Message | None:
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None

    def _listen(self, reading: int, silence_seconds: float | None) -> None:
        unfinished = b""
        with suppress(OSError):
            while (
                not self.outcome
                and select.select([reading], [], [], silence_seconds)[0]
                and (data := os.read(reading, 1 << 16))
            ):
                *lines, unfinished = (unfinished + data).split(b"\n")
                for message in filter(None, map(decode, lines)):
                    if message["kind"] == "outcome":
                        self.outcome = message
                    elif message["kind"] == "data" and self.forwarder:  # the ranks are waiting
                        self.forwarder.write(message["connection"], message["data"])
                    elif message["kind"] == "signal":
                        if self.forwarder:
                            self.forwarder.channel.signal(message["number"])
                    else:
                        self._inbox.put(message)
        self.has_gone.set()
        self._inbox.put({"kind": "heartbeat"})  # wakes the agent


class Relay(Output):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__(None)
        self._launcher = launcher

    def show_lines(self, slot: Slot, lines: list[str], is_stderr: bool) -> None:
        if lines:
            self._launcher.send("lines", slot=slot.name, lines=lines, is_stderr=is_stderr)

    def show_progress(self, slot: Slot, text: str) -> None:
        self._launcher.send("progress", slot=slot.name, text=text)

    def add_spans(self, slot: Slot, lines: list[str], clock_offset: float = 0.0) -> None:
        self._launcher.send("spans", slot=slot.name, lines=lines)


class _RendezvousElsewhere(Rendezvous):
    def __init__(self, variables: Mapping[str, Mapping[str, str]]) -> None:
        self._variables = variables

    def variables(self, slot: Slot) -> dict[str, str]:
        return dict(self._variables[slot.name])


class Agent:
    """For one attempt. `stop` is set when this host is told to stop, which stops the whole job."""

    def __init__(self, launcher: Launcher, stop: threading.Event, output: Output) -> None:
        self.launcher = launcher
        self._stop, self._output = stop, output
        self._grace_seconds = 0.0
        self._children: list[Child] = []
        self._rendezvous = Rendezvous()
        self._slots: dict[str, Slot] = {}  # the whole job's, on the first host only
        self._finished: list[str] = []
        self._early_exit: Slot | None = None
        self._stopped_at: float | None = None

    @property
    def time_to_save(self) -> float:
        return self._grace_seconds if self._stop.is_set() else 0.0

    def serve(self) -> None:
        """Until the launcher ends the attempt, or has gone."""
        orders: dict[str, Callable[..., None]] = {
            "locate": self.locate,
            "clock": lambda: self.launcher.send("reply", time=time.perf_counter()),
            "meet": self._meet,
            "start": self.start,
            "ask_to_stop": self._ask_to_stop,
            "finished": self._note_finished,
            "heartbeat": lambda: None,
        }
        while not self.launcher.is_over or self._is_saving():
            while message := self.launcher.next_order(0 if self._children else _TICK_SECONDS):
                if (kind := message.pop("kind")) == "end":
                    return
                try:
                    orders[kind](**message)
                except HvdgluonError as error:
                    is_usage = isinstance(error, UsageError)
                    self.launcher.send("error", text=str(error), is_usage=is_usage)
                if self.launcher.is_over:
                    break
            if not self._children and self._stop.is_set():
                self.launcher.send("stopping")
                return
            exited = poll_children(self._children) if self._children else []
            self._report_stop()  # first, or workers that obeyed the signal would count as finished
            for child in exited:
                slot, status = child.slot.name, child.status
                self.launcher.send("exit", slot=slot, status=status, lines=child.last_lines)
            self._report_early_exit()

    def close(self) -> None:
        with closing(self._rendezvous):
            end_children(self._children)
        if self.launcher.forwarder:
            self.launcher.forwarder.channel.close()

    def locate(
        self,
        *,
        folder: str,
        name: str,
        reached_at: str | None,
        interface: str | None,
        alone: bool,
        towards: str | None,
    ) -> None:
        try:
            os.chdir(folder)
        except OSError as error:
            raise UsageError(
                f"Cannot enter the working folder {folder!r}: {error.strerror}. "
                "Share it between the hosts, or copy it to them with --sync-dst-dir."
            ) from None
        os.environ["PWD"] = folder
        interface = interface or os.environ.get("DMLC_INTERFACE") or None
        towards = towards or os.environ.get("SLURM_LAUNCH_NODE_IPADDR")
        host = None if alone else find_this_host(name, reached_at, interface, towards)
        self.launcher.send("reply", host=host and asdict(host))

    def start(
        self,
        *,
        spec: Message,
        slots: list[Message],
        variables: dict[str, dict[str, str]],
        inherited: dict[str, str],
        columns: int | None,
    ) -> None:
        os.environ.update(inherited)
        # No login activates the environment, yet `python` should be the one that has hvdgluon.
        path = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
        os.environ["PATH"] = os.pathsep.join(path)
        if SOCKET_VARIABLE in spec["env"]:
            forwarder = Forwarder(Channel(), partial(self.launcher.send, "data"))
            self.launcher.forwarder = forwarder
            spec["env"][SOCKET_VARIABLE] = forwarder.channel.address
            threading.Thread(target=forwarder.accept, daemon=True).start()
        self.start_slots(JobSpec(**spec), slots, variables, columns)

    def start_slots(
        self,
        spec: JobSpec,
        slots: list[Message],
        variables: dict[str, dict[str, str]],
        columns: int | None,
    ) -> None:
        self._grace_seconds = spec.grace
        placed = divide_this_hosts_cores(spec, [slot_from(slot) for slot in slots])
        processes = describe_processes(spec, placed, _RendezvousElsewhere(variables), columns)
        self._children.extend(start_children(processes, self._output))
        self.launcher.send("reply")

    def _meet(self, spec: Message, address: str, slots: list[Message]) -> None:
        self._slots = {slot.name: slot for slot in map(slot_from, slots)}
        self._rendezvous = open_rendezvous(JobSpec(**spec), address)
        variables = {name: self._rendezvous.variables(slot) for name, slot in self._slots.items()}
        self.launcher.send("reply", variables=variables, patience=self._rendezvous.patience_seconds)

    def _ask_to_stop(self, slot: str) -> None:
        for child in self._children:
            if child.slot.name == slot:
                child.ask_to_stop()

    def _report_stop(self) -> None:
        if self._stop.is_set() and self._stopped_at is None:
            self._stopped_at = time.monotonic()
            self.launcher.send("stopping")
            for child in self._children:
                if child.slot.role == "worker":
                    child.ask_to_stop()

    def _is_saving(self) -> bool:
        """The signal that stops a job may also have cut the connection to the launcher."""
        deadline = (self._stopped_at or time.monotonic()) + self.time_to_save
        is_running = any(child.status is None for child in self._children)
        return self._stop.is_set() and is_running and time.monotonic() < deadline

    def _note_finished(self, slots: list[str]) -> None:
        self._finished = slots

    def _report_early_exit(self) -> None:
        finished = [self._slots[name] for name in self._finished]
        running = [slot for slot in self._slots.values() if slot not in finished]
        early_exit = self._rendezvous.abandoned_by(finished, running)
        if early_exit != self._early_exit:
            self._early_exit = early_exit
            self.launcher.send("early_exit", slot=early_exit and early_exit.name)
