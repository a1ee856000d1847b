"""Reading the hosts that a user lists, in a file or on the command line."""

import codecs
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hvdgluon.errors import UsageError
from hvdgluon.launch.host_ranges import expand, expand_list

_LARGEST_FILE = 1 << 20
# Neither name may start with a hyphen, which ssh would read as an option.
_HOST = re.compile(
    r"(?:(?P<user>\w[\w.@\\$-]*)@)?(?P<name>\w[\w.-]*)(?::(?P<number>\d{1,9}))?", re.ASCII
)
_SETTING = re.compile(r"(slots|max[_-]slots)=(\d{1,9})", re.ASCII | re.IGNORECASE)
_FORMS = "Write one host a line, as host, host slots=4, host:port or user@host"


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
    """The value of -H: a hostfile if there is one of that name, or else Horovod's list."""
    if not os.path.exists(argument) and "/" not in argument and re.search(r"[:,\[]", argument):
        try:
            return _merge_repeats(parse_list(argument))
        except ValueError as error:
            raise UsageError(
                f"-H {argument!r} is no file, and {error}. "
                "Give a hostfile, or a list such as host1:4,host2:4 or gpu[01-04]."
            ) from None
    try:
        with open(argument, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the hostfile {argument!r}: {error.strerror}. "
            "Give -H a file with one host a line, or a list such as host1:4,host2:4."
        ) from None
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{argument!r} is too large to be a hostfile. {_FORMS}.")
    return parse_hostfile(data, argument)


def parse_hostfile(data: bytes, file_name: str) -> list[HostEntry]:
    entries: list[HostEntry] = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _decode(data)), start=1):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if text := line.partition("#")[0].replace("\ufeff", "").strip():
            try:
                entries += map(_parse_line, expand(text))
            except ValueError as error:
                raise UsageError(f"{file_name}, line {number}: {text[:80]!r}: {error}.") from None
        if len(entries) > _LARGEST_FILE:  # ranges multiply a file's lines
            raise UsageError(f"{file_name} lists too many hosts. Check its ranges.")
    if not entries:
        raise UsageError(f"{file_name} lists no hosts. {_FORMS}.")
    return _merge_repeats(entries)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's default
        return data.decode("utf-16", "replace")
    # Names are ASCII, so only comments can be in another encoding. Ctrl-Z ends old DOS files.
    return data.decode("utf-8", "replace").rstrip("\x1a")


def _parse_line(text: str) -> HostEntry:
    first, *words = re.sub(r"\s*=\s*", "=", text).split()
    host = _HOST.fullmatch(first)
    if host is None:
        if first.count(":") > 1:
            raise ValueError("the engines need a name or an IPv4 address, with at most one :port")
        raise ValueError(f"this is not a host. {_FORMS}")
    port = None if host["number"] is None else int(host["number"])
    if port is not None and not 0 < port < 1 << 16:
        raise ValueError("the number after a colon is ssh's port, from 1 to 65535")
    counts: dict[str, int] = {}
    for word in words:
        setting = _SETTING.fullmatch(word)
        if setting is None:
            raise ValueError(f"{word[:40]!r} is not understood. {_FORMS}")
        key = setting[1].lower().replace("-", "_")
        if key in counts or int(setting[2]) < 1:
            raise ValueError(f"give {key} once, as 1 or more. To leave a host out, put # before it")
        counts[key] = int(setting[2])
    return HostEntry(host["name"], host["user"], port, counts.get("slots", counts.get("max_slots")))


def parse_list(text: str) -> list[HostEntry]:
    """Horovod's HOST:SLOTS,HOST:SLOTS. Raises `ValueError` with the cause."""
    entries = []
    for item in expand_list(text.strip(", ")):
        host = _HOST.fullmatch(item)
        if host is None or int(host["number"] or 1) < 1:
            raise ValueError(f"{item[:80]!r} is not HOST:SLOTS with 1 or more slots")
        slots = int(host["number"]) if host["number"] else None
        entries.append(HostEntry(host["name"], host["user"], slots=slots))
    return entries


def _merge_repeats(entries: Iterable[HostEntry]) -> list[HostEntry]:
    """Batch schedulers write a host once for each of its slots."""
    merged: dict[HostEntry, HostEntry] = {}
    for entry in entries:
        key = replace(entry, name=entry.name.lower(), slots=None)
        if earlier := merged.get(key):
            entry = replace(earlier, slots=(earlier.slots or 1) + (entry.slots or 1))
        merged[key] = entry
    return list(merged.values())
