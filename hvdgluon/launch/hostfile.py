"""Reading the hosts that a user lists: in a file, on the command line, or from a script."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hvdgluon.errors import UsageError
from hvdgluon.launch.host_ranges import MOST_HOSTS, expand_list

_LARGEST_LIST = 1 << 20
_MOST_SLOTS = 1023  # so a larger number after a colon is a port
# Neither name may start with a hyphen, which ssh would read as an option.
_HOST = re.compile(
    r"(?:(?P<user>\w[\w.@\\$-]*)@)?(?P<name>\w[\w.-]*)(?::(?P<number>\d{1,9}))?", re.ASCII
)
_SETTING = re.compile(r"(slots|max[_-]slots|port)=(\d{1,9})", re.ASCII | re.IGNORECASE)
_FORMS = "Write each host as gpu1, gpu1 slots=4 or ann@gpu1 port=2222 slots=4"


@dataclass(frozen=True)
class HostEntry:
    """`port` is ssh's. `slots` is the most workers that the host takes, or None for no limit."""

    name: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None

    def __str__(self) -> str:
        return self.name if self.port is None else f"{self.name}:{self.port}"


def read_hosts(argument: str) -> list[HostEntry]:
    """The value of -H: a hostfile if there is one of that name, or else the list itself."""
    if not os.path.exists(argument) and "/" not in argument and re.search(r"[:,\[=]", argument):
        return parse_hosts(os.fsencode(argument), "-H, which is no file", colon_is_slots=True)
    try:
        with open(argument, "rb") as file:
            hosts = parse_hosts(file.read(_LARGEST_LIST + 1), argument, colon_is_slots=False)
    except OSError as error:
        raise UsageError(
            f"Cannot read the hostfile {argument!r}: {error.strerror}. "
            "Give -H a file with one host a line, or a list such as host1:4,host2:4."
        ) from None
    if not hosts:
        raise UsageError(f"{argument} lists no hosts. {_FORMS}.")
    return hosts


def parse_hosts(data: bytes, source: str, *, colon_is_slots: bool) -> list[HostEntry]:
    """Lines or commas part the hosts.

    After a colon, Horovod's lists have slots. Files have slots for MPICH, and a port for MXNet.
    """
    if len(data) > _LARGEST_LIST:
        raise UsageError(f"{source} is too large to be a list of hosts. {_FORMS}.")
    entries: list[HostEntry] = []
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    for number, line in enumerate(lines, start=1):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if text := line.partition("#")[0].replace("\ufeff", "").strip().strip(","):
            try:
                entries += (_parse_host(item, colon_is_slots) for item in expand_list(text))
            except ValueError as error:
                raise UsageError(f"{source}, line {number}: {text[:80]!r}: {error}.") from None
        if len(entries) > _LARGEST_LIST:  # ranges multiply the lines
            raise UsageError(f"{source} lists too many hosts. Check its ranges.")
    hosts = merge_repeats(entries)
    if len(hosts) < len(entries) and not any(entry.slots for entry in entries):
        hosts = [replace(host, slots=host.slots or 1) for host in hosts]  # a line for each slot
    if len(hosts) > MOST_HOSTS:
        raise UsageError(f"{source} lists more than {MOST_HOSTS:,} hosts. Check its ranges.")
    return hosts


def _parse_host(text: str, colon_is_slots: bool) -> HostEntry:
    first, *words = re.sub(r"\s*=\s*", "=", text).split() or [""]
    if (host := _HOST.fullmatch(first)) is None:
        if first.count(":") > 1:
            raise ValueError("the engines need a name or an IPv4 address, with at most one colon")
        raise ValueError(f"this is not a host. {_FORMS}")
    settings = _parse_settings(words)
    slots, port = settings.get("slots", settings.get("max_slots")), settings.get("port")
    if host["number"]:
        number, login = int(host["number"]), first.rpartition(":")[0]
        if slots is None and (port is not None or (colon_is_slots and number <= _MOST_SLOTS)):
            slots = number
        elif port is None and (slots is not None or number > _MOST_SLOTS):
            port = number
        else:
            raise ValueError(
                f"{number} could be workers or ssh's port. "
                f"Write `{login} slots={number}` or `{login} port={number}`"
            )
    if slots == 0:
        raise ValueError("a host needs 1 or more slots. To leave it out, put # before it")
    if port is not None and not 0 < port < 1 << 16:
        raise ValueError("ssh's port is from 1 to 65535")
    return HostEntry(host["name"], host["user"], port, slots)


def _parse_settings(words: list[str]) -> dict[str, int]:
    settings: dict[str, int] = {}
    for word in words:
        if (setting := _SETTING.fullmatch(word)) is None:
            raise ValueError(f"{word[:40]!r} is not understood. {_FORMS}")
        if (key := setting[1].lower().replace("-", "_")) in settings:
            raise ValueError(f"give {key} once")
        settings[key] = int(setting[2])
    return settings


def merge_repeats(entries: Iterable[HostEntry]) -> list[HostEntry]:
    """Batch schedulers write a host once for each of its slots."""
    merged: dict[HostEntry, HostEntry] = {}
    for entry in entries:
        key = replace(entry, name=entry.name.lower(), slots=None)
        if earlier := merged.get(key):
            entry = replace(earlier, slots=(earlier.slots or 1) + (entry.slots or 1))
        merged[key] = entry
    return list(merged.values())
