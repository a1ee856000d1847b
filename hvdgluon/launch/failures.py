"""Naming the process that broke a job."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hvdgluon.errors import JobError
from hvdgluon.launch.exits import LOST_A_PEER
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.placement import Slot

HOST_LOST = 256  # in place of a status, which no process can exit with

_LINES_SHOWN = 25
# A stock Horovod script has no status for a lost peer, only these words. ps-lite just waits.
_LOST_PEER = re.compile(
    r"Horovod has been shut down"
    r"|gloo.*(Connection (closed|reset|refused)|Broken pipe|Socket (unexpectedly )?closed)"
)
# What a rank says, just before it exits, of another that kept it waiting.
_ACCUSATIONS = {
    re.compile(
        r"The script ended on ranks? (\d+)"
    ): "ended while other workers were waiting for it",
    re.compile(r"Timed out: rank \d+ has waited .* for ranks? (\d+)"): "stalled",
}
_LINES_OF_AN_ACCUSATION = 5
# What each stock engine says in a job that was launched for the other.
_WRONG_BACKEND = {
    "Unsupported controller type": (
        "The script starts Horovod, but this is a kvstore job. Add --drop-in, or launch it with "
        "`hvdgluon run --backend horovod`."
    ),
    'find("DMLC_NUM_WORKER")': (
        "The script opens a distributed kvstore, but this job has no servers. Add --drop-in, or "
        "launch it with `hvdgluon run --backend kvstore --stock-servers`."
    ),
}
_JOINED_TWICE = (
    "The workers had left this kvstore job, and a second program has tried to join it. Launch each "
    "program as a job of its own. If a script starts a helper, import hvdgluon before that."
)


@dataclass(frozen=True)
class Exit:
    """How a process ended. A negative `status` is the number of the signal that killed it.

    With a `witness`, the status and lines are that process's, and `deed` is what it said of `slot`.
    """

    slot: Slot
    status: int
    last_lines: Sequence[str]
    witness: Slot | None = None
    deed: str = ""

    @property
    def lost_a_peer(self) -> bool:
        has_crashed = self.status == 1 or self.status < 0  # any other status is the script's own
        in_stock_words = has_crashed and any(map(_LOST_PEER.search, self.last_lines))
        return self.status == LOST_A_PEER or in_stock_words


class ProcessFailedError(JobError):
    """A process failed, or left while others needed it, so the launcher ended the job."""

    def __init__(self, culprit: Exit) -> None:
        super().__init__(culprit)
        self.role, self.rank, self.status = culprit.slot.role, culprit.slot.rank, culprit.status
        self.last_lines = list(culprit.last_lines[-_LINES_SHOWN:])
        self.host_name = culprit.slot.host.name
        self._culprit = culprit

    @property
    def summary(self) -> str:
        """Who failed and how, in one line."""
        slot = self._culprit.slot
        name = f"{slot.name} on {slot.host.name}" if slot.host.name else slot.name
        return f"{name} {self._culprit.deed or _describe_status(self.status)}"

    def __str__(self) -> str:
        text = f"The job failed: {self.summary}."
        if witness := self._culprit.witness:
            return text + quote_lines(f"The last lines of {witness.name}", self.last_lines)
        if self.status == HOST_LOST:
            text += " Check that the host is up and reachable."
            return text + quote_lines("The connection printed", self.last_lines)
        said = "\n".join(self.last_lines)
        if cure := next((cure for sign, cure in _WRONG_BACKEND.items() if sign in said), None):
            text += f" {cure}"
        elif self.status == 0 and self.role == "scheduler":
            text += f" {_JOINED_TWICE}"
        elif self.status == 0:
            text += " Every rank must join the job and make the same collective calls."
        elif self.status == -signal.SIGKILL:
            text += " If nobody killed it, the host may have run out of memory."
        return text + quote_lines("Its last lines", self.last_lines)


class HostUnreachableError(JobError):
    """An attempt could not start, because this host did not answer."""

    def __init__(self, host: HostEntry, message: str) -> None:
        super().__init__(message)
        self.host = host


class JobTimeoutError(JobError):
    """The job ran past its time limit, so the launcher ended it."""


class JobStoppedError(JobError):
    """The job was asked to stop, and has ended."""


class GraceOverError(JobStoppedError):
    """Some workers had not left when their time to save was over."""


def stopped_before_start() -> JobStoppedError:
    return JobStoppedError("Stopped by SIGTERM before the job had started.")


def timed_out(seconds: float, running: Sequence[Slot], last_lines: Sequence[str]) -> JobError:
    """`last_lines` are those of the first slot in `running`."""
    names = ", ".join(slot.name for slot in running)
    return JobTimeoutError(
        f"The job timed out after {seconds:g} seconds. Still running: {names}."
        + quote_lines(f"The last lines of {running[0].name}", last_lines[-_LINES_SHOWN:])
    )


def own_failure(exits: Sequence[Exit]) -> Exit | None:
    """The first failure that is no echo of another.

    The order of exits is not enough: a Horovod rank that raises shuts the engine down on its way
    out, and its peers may be gone before it is.
    """
    return next((ended for ended in exits if ended.status and not ended.lost_a_peer), None)


def find_culprit(exits: Sequence[Exit], slots: Sequence[Slot]) -> Exit:
    """Of exits in the order seen, at least one of them a failure, the one that caused the rest."""
    left_early = (ended for ended in exits if ended.status == 0)
    first = own_failure(exits) or next(left_early, exits[0])
    return _accused_by(first, slots) or first


def _accused_by(witness: Exit, slots: Sequence[Slot]) -> Exit | None:
    workers = {slot.rank: slot for slot in slots if slot.role == "worker"}
    last_words = "\n".join(witness.last_lines[-_LINES_OF_AN_ACCUSATION:])
    for pattern, deed in _ACCUSATIONS.items():
        found = pattern.search(last_words)
        if found and (slot := workers.get(int(found[1]))) and slot != witness.slot:
            return replace(witness, slot=slot, witness=witness.slot, deed=deed)
    return None


def _describe_status(status: int) -> str:
    if status == 0:
        return "exited with status 0 while other workers were waiting for it"
    if status == HOST_LOST:
        return "was lost, with the connection to that host"
    if status > 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def quote_lines(title: str, lines: Sequence[str]) -> str:
    return f" {title}:" + "".join(f"\n    {line}" for line in lines) if lines else ""
