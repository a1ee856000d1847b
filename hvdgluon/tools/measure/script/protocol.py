"""What a command and the script that it watches say to each other.

The first order is an `Orders`. Each later one lets the script take some more `steps`. Between
orders it waits inside its last step, or after its end.
"""

from dataclasses import dataclass, field
from typing import Literal

from hvdgluon.tools.measure.contenders import Contender

FOLDER_VARIABLE = "HVDGLUON_WATCH"
"""Names the folder that takes the script's writes. `{rank}` in it stands for the rank."""
MOST_STEPS = 10_000


@dataclass(frozen=True)
class Orders:
    task: Literal["time", "check", "weights"]
    contender: Contender
    steps: int
    replaces: Literal["nothing", "stock", "all"] = "stock"
    """The drop-in runner serves "stock" scripts, and with "all" also splits a single process's."""
    straggler: float = 1
    keeps_trainer: bool = False
    """The contender's mode describes the script's own trainer, and is not to be applied."""
    holds_weights: bool = False
    """Each update of a check starts from the initial weights."""
    files: dict[str, str] = field(default_factory=dict)
    """To write privately before the script starts. A text has a character for each byte."""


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
    has_module: bool = False
    steps: int | None = None
    """How many one rank would take in all. Only a check tells them."""
    sources: str | None = None
    """A hash of the user's own modules."""
