"""Each rank greets the leader, and gets one answer when all have done so."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from hvdgluon.errors import JobError
from hvdgluon.launch import meeting
from hvdgluon.launch.messages import Message, decode
from hvdgluon.launch.outer_job import ALONE_HINT, OuterJob

_RETRY_SECONDS = 0.05
_QUIET_SECONDS = 30.0
# After an error, ranks that are still on their way get this long to come and hear of it.
_LINGER_SECONDS = 15.0
_CURE = "Give each job a MASTER_PORT of its own, and each process its own RANK."


class Gathering:
    """If a greeting has an "error", or a rank goes away, all ranks raise `JobError`."""

    def __init__(
        self, job: OuterJob, endpoint: meeting.Endpoint, key: Callable[[], bytes], timeout: float
    ) -> None:
        self._job, self._endpoint, self._key = job, endpoint, key
        self._deadline = meeting.Deadline(timeout, _QUIET_SECONDS, _say)
        self._errors: list[str] = []

    def attend(self, own: Message) -> Message:
        address, port = self._endpoint.address, self._endpoint.ports[0]
        greeting, received = own | {"name": str(self._job.rank)}, b""
        with meeting.call(
            self._endpoint,
            self._key,
            greeting,
            lambda _: self._wait(f"the first rank, at {address}:{port}"),
        ) as leader:
            leader.settimeout(1)
            while not received.endswith(b"\n"):
                try:
                    if not (piece := leader.recv(1 << 16)):
                        break
                    received += piece
                except OSError as error:
                    if error.errno:
                        break
                    self._wait(f"the ranks that the first one, on {address}, names")
        if (outcome := decode(received)) is None:
            raise JobError("The first rank went away during init(). Its own output says why.")
        meeting.raise_if_failed(outcome)
        return outcome["answer"]

    def lead(self, own: Message, answer: Callable[[list[Message]], list[Message]]) -> Message:
        """`answer` gets all greetings, and returns all answers, in rank order."""
        names = [str(rank) for rank in range(self._job.size)]
        others = [name for name in names if name != str(self._job.rank)]
        self._errors += filter(None, [own.get("error")])
        with meeting.Meeting(self._endpoint, self._key(), self._refusal, _say, _CURE) as held:
            try:
                self._await(others, held)
            except JobError as error:
                self._errors.append(str(error))
            if self._errors:
                raise JobError(self._errors[0])
            answers = answer([held.greetings.get(name, own) for name in names])
            held.dismiss({name: answers[int(name)] for name in others})
        return answers[self._job.rank]

    def _await(self, names: list[str], held: meeting.Meeting) -> None:
        last_well = time.monotonic()
        while missing := [name for name in names if name not in held.greetings]:
            if not self._errors:
                last_well = time.monotonic()
                gone = [name for name in list(held.greetings) if not held.is_connected(name)]
                self._errors += [f"Rank {n} went away during init(). See its output." for n in gone]
            elif time.monotonic() - last_well > _LINGER_SECONDS:
                return
            self._wait(f"rank{'s' * (len(missing) > 1)} {', '.join(missing)}")

    def _refusal(self, name: str, greeting: Message, is_twin: bool) -> JobError | None:
        if is_twin or name == str(self._job.rank):
            self._errors.append(twins := f"Two processes say that they are rank {name}. {_CURE}")
            return JobError(twins)
        self._errors += filter(None, [greeting.get("error")])
        return None

    def _wait(self, awaited: str) -> None:
        who = f"rank {self._job.rank} of {self._job.size}"
        if self._deadline.has_passed(f"{who} is waiting in init() for {awaited}. {ALONE_HINT}"):
            raise JobError(
                f"Timed out: {who} has waited {self._deadline.seconds:g} s in init() for "
                f"{awaited}. Look at its output. If it just needs longer, raise "
                f"init(timeout=...). {ALONE_HINT}"
            )
        time.sleep(_RETRY_SECONDS)


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"hvdgluon: {text}", file=sys.stderr, flush=True)
