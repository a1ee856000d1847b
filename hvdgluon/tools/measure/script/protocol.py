"""How a command and the script that it watches talk.

Orders travel in a variable and reports on standard output, so they also reach other hosts.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from hvdgluon.tools.measure.contenders import Contender

ORDERS_VARIABLE = "HVDGLUON_WATCH"
MARK = "hvdgluon-watch: "
MOST_STEPS = 10_000
"""The laps of as many steps still fit into one of the launcher's lines."""


@dataclass(frozen=True)
class Orders:
    task: Literal["time", "check", "weights"]
    contender: Contender
    steps: int
    warm_up: int = 0
    replaces: Literal["nothing", "stock", "all"] = "stock"
    """The drop-in runner serves "stock" scripts, and with "all" also splits a single process's."""
    straggler: float = 1
    keeps_trainer: bool = False
    """The contender's mode describes the script's own trainer, and is not to be applied."""
    seconds: float = 0
    """A check goes on past `steps` for this long."""

    run: str = ""
    """Names the folder that takes the script's writes."""

    def as_env(self) -> dict[str, str]:
        return {ORDERS_VARIABLE: json.dumps(asdict(self))}

    @staticmethod
    def from_env() -> "Orders":
        found = json.loads(os.environ[ORDERS_VARIABLE])
        return Orders(**found | {"contender": Contender(**found["contender"])})


@dataclass(frozen=True)
class About:
    """What kind of script it is."""

    written_for: str | None = None
    """One of "hvdgluon", "horovod", "kvstore" and "one process"."""
    mode: str = "sync"
    needs_servers: bool = False
    parameters: int = 0
    device: str | None = None
    counting: str | None = None
    sources: str | None = None
    """A hash of the user's own modules."""
    rate_changes: list[str] = field(default_factory=list)
    """The places in them that call set_learning_rate."""


class Enough(BaseException):
    """Raised from the last step that is watched. `except Exception` lets it pass."""


class Reporter:
    def __init__(self) -> None:
        self._descriptor = os.dup(1)  # the script may redirect its own output

    def send(self, kind: str, **fields: Any) -> None:
        # The first newline ends any line that the script has left open.
        data = f"\n{MARK}{json.dumps({'kind': kind, **fields})}\n".encode()
        while data:
            data = data[os.write(self._descriptor, data) :]
