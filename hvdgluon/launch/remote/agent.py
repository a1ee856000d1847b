"""The launcher's stand-in on one host.

It obeys messages on its standard input. When that closes or falls silent, or the agent is killed,
the host's processes end. The first host's agent also holds the job's rendezvous, so the hosts
never need to reach the launcher.
"""

import os
import queue
import select
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from hvdgluon.errors import HvdgluonError, UsageError
from hvdgluon.launch.child import STOP_SECONDS, Child, end_children, poll_children, start_children
from hvdgluon.launch.output import Output
from hvdgluon.launch.placement import Slot, divide_this_hosts_cores
from hvdgluon.launch.processes import describe_processes
from hvdgluon.launch.remote.addresses import find_this_host
from hvdgluon.launch.remote.messages import SILENCE_SECONDS, Message, decode, encode, slot_from
from hvdgluon.launch.rendezvous import Rendezvous, open_rendezvous
from hvdgluon.launch.spec import JobSpec

_Inbox = queue.SimpleQueue[Message | None]


def main() -> None:
    inbox = _Inbox()
    threading.Thread(target=_listen, args=[inbox], daemon=True).start()
    with closing(_Agent()) as agent:
        try:
            agent.serve(inbox)
        except HvdgluonError as error:
            _send("error", text=str(error), is_usage=isinstance(error, UsageError))


def _listen(inbox: _Inbox) -> None:
    unfinished = b""
    with suppress(OSError):
        while select.select([0], [], [], SILENCE_SECONDS)[0] and (data := os.read(0, 1 << 16)):
            *lines, unfinished = (unfinished + data).split(b"\n")
            for message in filter(None, map(decode, lines)):
                inbox.put(message)
    inbox.put(None)
    # The main thread may be stuck writing to a dead connection. The keepers clean up without it.
    time.sleep(STOP_SECONDS)
    os._exit(1)


def _send(kind: str, **fields: Any) -> None:
    data = encode(kind, **fields)
    with suppress(OSError):  # the launcher has gone, as standard input is about to say
        while data:
            data = data[os.write(1, data) :]


class _Relay(Output):
    def __init__(self) -> None:
        super().__init__(None)

    def show_lines(self, slot: Slot, lines: list[str], is_stderr: bool) -> None:
        if lines:
            _send("lines", slot=slot.name, lines=lines, is_stderr=is_stderr)

    def show_progress(self, slot: Slot, text: str) -> None:
        _send("progress", slot=slot.name, text=text)

    def add_spans(self, slot: Slot, lines: list[str], clock_offset: float = 0.0) -> None:
        _send("spans", slot=slot.name, lines=lines)


class _RendezvousElsewhere(Rendezvous):
    def __init__(self, variables: Mapping[str, Mapping[str, str]]) -> None:
        self._variables = variables

    def variables(self, slot: Slot) -> dict[str, str]:
        return dict(self._variables[slot.name])


class _Agent:
    def __init__(self) -> None:
        self._children: list[Child] = []
        self._rendezvous = Rendezvous()
        self._slots: dict[str, Slot] = {}  # the whole job's, on the first host only
        self._finished: list[str] = []
        self._deserter: Slot | None = None

    def serve(self, inbox: _Inbox) -> None:
        orders = {
            "locate": self._locate,
            "clock": lambda: _send("reply", time=time.perf_counter()),
            "meet": self._meet,
            "start": self._start,
            "ask_to_stop": self._ask_to_stop,
            "finished": self._note_finished,
            "heartbeat": lambda: None,
        }
        while True:
            while not (self._children and inbox.empty()):
                message = inbox.get()
                if message is None or message["kind"] == "end":
                    return
                orders[message.pop("kind")](**message)  # type: ignore[operator]
            for child in poll_children(self._children):
                _send("exit", slot=child.slot.name, status=child.status, lines=child.last_lines)
            self._report_deserter()

    def close(self) -> None:
        with closing(self._rendezvous):
            end_children(self._children)

    def _locate(
        self, folder: str, name: str, reached_at: str | None, interface: str | None, alone: bool
    ) -> None:
        try:
            os.chdir(folder)
        except OSError as error:
            raise UsageError(
                f"Cannot enter the working folder {folder!r}: {error.strerror}. "
                "Share it between the hosts, or copy it to them with --sync-dst-dir."
            ) from None
        os.environ["PWD"] = folder
        _send("reply", host=None if alone else asdict(find_this_host(name, reached_at, interface)))

    def _meet(self, spec: Message, address: str, slots: list[Message]) -> None:
        self._slots = {slot.name: slot for slot in map(slot_from, slots)}
        self._rendezvous = open_rendezvous(JobSpec(**spec), address)
        variables = {name: self._rendezvous.variables(slot) for name, slot in self._slots.items()}
        _send("reply", variables=variables, patience=self._rendezvous.patience_seconds)

    def _start(
        self,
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
        job = JobSpec(**spec)
        placed = divide_this_hosts_cores(job, [slot_from(slot) for slot in slots])
        processes = describe_processes(job, placed, _RendezvousElsewhere(variables), columns)
        self._children.extend(start_children(processes, _Relay()))
        _send("reply")

    def _ask_to_stop(self, slot: str) -> None:
        for child in self._children:
            if child.slot.name == slot:
                child.ask_to_stop()

    def _note_finished(self, slots: list[str]) -> None:
        self._finished = slots

    def _report_deserter(self) -> None:
        finished = [self._slots[name] for name in self._finished]
        running = [slot for slot in self._slots.values() if slot not in finished]
        deserter = self._rendezvous.abandoned_by(finished, running)
        if deserter != self._deserter:
            self._deserter = deserter
            _send("deserter", slot=deserter and deserter.name)
