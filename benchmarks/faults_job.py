"""A job as `faults.py` sees it from outside: its events, its processes and what they hold."""

import contextlib
import os
import queue
import re
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

WORKER = Path(__file__).with_name("faults_worker.py")

_SILENT_SECONDS = 120
_MARK = "FAULTS_JOB"  # an orphan is no longer a descendant, but it still carries this
_WORKER_EVENT = re.compile(r"\[worker 0\] @ (\w+) (\S+) ?(.*)")
_LAUNCHER_EVENT = re.compile(r"\[launcher\] The job failed: (.*?)\.(?: |$)")
_LISTENING = "0A"


class CheckFailedError(Exception):
    """The product broke a promise."""


class Event(NamedTuple):
    name: str
    time: float  # monotonic, which all processes of a host share
    detail: str


@dataclass
class Holdings:
    """What one attempt had, all of which must be gone when it ends."""

    processes: list[psutil.Process] = field(default_factory=list)
    sockets: set[str] = field(default_factory=set)
    segments: set[str] = field(default_factory=set)

    def leftovers(self) -> list[str]:
        return [
            *(f"process {process.pid}" for process in self.processes if _is_alive(process)),
            *(f"port {port}" for inode, port in _listening().items() if inode in self.sockets),
            *(f"segment {path}" for path in self.segments if os.path.exists(path)),
        ]


class WatchedJob:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], mark: str) -> None:
        self.history: list[Event] = []
        self._mark = mark
        self._events: queue.Queue[Event] = queue.Queue()
        self._last_lines: deque[str] = deque(maxlen=40)
        self._launcher = subprocess.Popen(
            command,
            env={**os.environ, **env, _MARK: mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        threading.Thread(target=self._read, daemon=True).start()

    def wait_for(self, *names: str, after: float = 0.0) -> Event:
        """The next event of these kinds. A failure or an exit that is not awaited raises."""
        while True:
            try:
                event = self._events.get(timeout=_SILENT_SECONDS)
            except queue.Empty:
                raise self.failure(f"The job was silent for {_SILENT_SECONDS} s.") from None
            self.history.append(event)
            if event.name in names and (event.time >= after or event.name == "idle"):
                return event
            if event.name in ("failed", "exit"):
                raise self.failure(f"Expected {names[0]}, but got {event.name}: {event.detail}.")

    def members(self, count: int) -> dict[str, psutil.Process]:
        """The workers, server and scheduler by the launcher's names, once all have started."""
        deadline = time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            found = {}
            with contextlib.suppress(psutil.Error):
                for keeper in psutil.Process(self._launcher.pid).children():
                    for process in keeper.children():
                        found[_name(process.environ())] = process
            if len(found) == count and "" not in found:
                return found
            time.sleep(0.05)
        raise self.failure(f"The job never had {count} processes.")

    def holdings(self) -> Holdings:
        held = Holdings()
        with contextlib.suppress(psutil.NoSuchProcess):
            held.processes = psutil.Process(self._launcher.pid).children(recursive=True)
        for pid in (self._launcher.pid, *(process.pid for process in held.processes)):
            with contextlib.suppress(OSError):
                maps = Path(f"/proc/{pid}/maps").read_text()
                held.segments.update(re.findall(r"/dev/shm/\S+", maps))
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        target = os.readlink(descriptor)
                        held.sockets.update(re.findall(r"socket:\[(\d+)\]", target))
        return held

    def orphans(self) -> list[str]:
        return [
            f"process {process.pid}"
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == self._mark and _is_alive(process)
        ]

    def failure(self, problem: str) -> CheckFailedError:
        return CheckFailedError("\n    ".join([problem, *self._last_lines.copy()]))

    def stop(self) -> None:
        self._launcher.terminate()

    def close(self) -> None:
        self._launcher.kill()  # its keepers then end the rest
        self._launcher.wait()

    def _read(self) -> None:
        assert self._launcher.stdout
        with self._launcher.stdout as lines:
            for line in lines:
                if said := _WORKER_EVENT.match(line):
                    self._events.put(Event(said[1], float(said[2]), said[3]))
                elif failed := _LAUNCHER_EVENT.match(line):
                    self._events.put(Event("failed", time.monotonic(), failed[1]))
                if " @ " not in line:
                    self._last_lines.append(line.rstrip())
        status = self._launcher.wait()
        self._events.put(Event("exit", time.monotonic(), str(status)))


def _name(env: Mapping[str, str]) -> str:
    if "HVDGLUON_RANK" in env:
        return f"worker {env['HVDGLUON_RANK']}"
    return {"server": "server 0", "scheduler": "scheduler"}.get(env.get("DMLC_ROLE", ""), "")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _listening() -> dict[str, int]:
    """Ports by socket inode, because another program may take a freed port at once."""
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    return {row[9]: int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}
