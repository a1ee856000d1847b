"""Who can take part in a benchmark."""

import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hvdgluon.errors import UsageError
from hvdgluon.launch.spec import Backend

Kind = Literal["floor", "stock", "hvdgluon", "external"]


@dataclass(frozen=True)
class Contender:
    """`options` are the trainer's keyword arguments. An external contender has a `command`."""

    name: str
    kind: Kind
    backend: Backend
    options: Mapping[str, Any] = field(default_factory=dict)
    shared_memory: bool = False
    servers: int = 0
    command: tuple[str, ...] = ()

    @property
    def has_stock_servers(self) -> bool:
        return self.kind == "stock" and self.backend == "kvstore"


# The floor and external commands are launched as Horovod jobs for their ranks, cores and threads.
DEFAULT = (
    Contender("floor", "floor", "horovod"),
    Contender("stock-horovod", "stock", "horovod"),
    Contender("stock-horovod-grouped", "stock", "horovod", {"num_groups": 1}),
    Contender("stock-kvstore", "stock", "kvstore", {"update_on_kvstore": True}),
    Contender("stock-kvstore-on-workers", "stock", "kvstore", {"update_on_kvstore": False}),
    Contender("hvdgluon", "hvdgluon", "horovod", shared_memory=True),
    Contender("hvdgluon-horovod", "hvdgluon", "horovod"),
    Contender("hvdgluon-kvstore", "hvdgluon", "kvstore"),
    Contender("hvdgluon-kvstore-on-servers", "hvdgluon", "kvstore", {"update_on_kvstore": True}),
)
ON_REQUEST = (
    Contender("hvdgluon-kvstore-shared", "hvdgluon", "kvstore", shared_memory=True),
    Contender("hvdgluon-horovod-fp16", "hvdgluon", "horovod", {"compression": "fp16"}),
    Contender("hvdgluon-horovod-powersgd", "hvdgluon", "horovod", {"compression": "powersgd"}),
    Contender("hvdgluon-kvstore-fp16", "hvdgluon", "kvstore", {"compression": "fp16"}),
    Contender("hvdgluon-kvstore-powersgd", "hvdgluon", "kvstore", {"compression": "powersgd"}),
    Contender("hvdgluon-kvstore-2bit", "hvdgluon", "kvstore", {"compression": {"type": "2bit"}}),
)
ENGINES = (Contender("horovod", "stock", "horovod"), Contender("kvstore", "stock", "kvstore"))


def choose_trainers(
    names: Sequence[str], servers: Sequence[int], external: Sequence[str]
) -> list[Contender]:
    """`external` holds NAME=COMMAND texts. No `names` means the default contenders."""
    built_in = _named(names, DEFAULT + ON_REQUEST) if names else DEFAULT
    chosen = [*_for_each_server_count(built_in, servers), *map(_external, external)]
    taken = [contender.name for contender in chosen]
    if repeated := [name for name in taken if taken.count(name) > 1]:
        raise UsageError(f"Two contenders are called {repeated[0]}. Rename the --external one.")
    return chosen


def choose_engines(names: Sequence[str], servers: Sequence[int]) -> list[Contender]:
    return _for_each_server_count(_named(names, ENGINES) if names else ENGINES, servers)


def _named(names: Sequence[str], known: Sequence[Contender]) -> list[Contender]:
    by_name = {contender.name: contender for contender in known}
    if unknown := [name for name in names if name not in by_name]:
        raise UsageError(
            f"There is no contender {unknown[0]!r}. Choose from: {', '.join(by_name)}."
        )
    return [by_name[name] for name in names]


def _for_each_server_count(chosen: Sequence[Contender], servers: Sequence[int]) -> list[Contender]:
    contenders = []
    for contender in chosen:
        if contender.backend != "kvstore":
            contenders.append(contender)
            continue
        for count in servers:
            name = f"{contender.name}:{count}" if len(servers) > 1 else contender.name
            contenders.append(replace(contender, name=name, servers=count))
    return contenders


def _external(text: str) -> Contender:
    name, _, line = text.partition("=")
    try:
        command = tuple(shlex.split(line))
    except ValueError:  # an open quotation
        command = ()
    if not name or not command:
        raise UsageError(
            f"--external takes NAME=COMMAND, such as 'ddp=python benchmarks/ddp.py', not {text!r}."
        )
    if not shutil.which(command[0]):
        raise UsageError(
            f"--external {name}: there is no executable {command[0]!r}. Check its path."
        )
    return Contender(name, "external", "horovod", command=command)
