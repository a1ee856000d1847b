"""Which contenders `bench` offers, and under which names."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hvdgluon.errors import UsageError
from hvdgluon.launch.lab.link import Link
from hvdgluon.tools.measure.bench.settings import Settings
from hvdgluon.tools.measure.contenders import (
    COMPRESSIONS,
    CONTENDERS,
    Contender,
    own_module,
    with_sync_batch_norm,
)
from hvdgluon.tools.measure.live_job import LiveJob


@dataclass(frozen=True)
class External(Contender):
    """Another program. It runs as a Horovod job only to get the same ranks, cores and threads."""

    command: tuple[str, ...] = ()


def start(contender: Contender, settings: Settings) -> LiveJob:
    command = contender.command if isinstance(contender, External) else own_module("bench.worker")
    placed = replace(contender, workers=settings.workers, **vars(Link.of(settings)))
    return LiveJob(placed, command, settings.timeout)


def kind_of(contender: Contender) -> str:
    if isinstance(contender, External):
        return "external"
    return "floor" if contender.mode == "floor" else "stock" if contender.stock else "hvdgluon"


def renamed(name: str, original: str) -> Contender:
    return replace(CONTENDERS[original], name=name)


DEFAULT = (
    *(contender for contender in CONTENDERS.values() if contender.stock),
    renamed("hvdgluon", "hvdgluon-shared"),
    CONTENDERS["hvdgluon-horovod"],
    CONTENDERS["hvdgluon-kvstore"],
    renamed("hvdgluon-kvstore-on-servers", "hvdgluon-server-update"),
)
ON_REQUEST = (
    CONTENDERS["hvdgluon-kvstore-shared"],
    *(contender for contender in CONTENDERS.values() if contender.mode in COMPRESSIONS),
    *(with_sync_batch_norm(contender) for contender in DEFAULT if not contender.stock),
)
ENGINES = (renamed("horovod", "stock-horovod"), renamed("kvstore", "stock-kvstore"))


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
    return External(name, "horovod", stock=True, command=command)
