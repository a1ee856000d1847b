"""What a job's launcher, agents and ranks say to each other: one JSON object a line."""

import json
from typing import Any

from hvdgluon.launch.placement import Host, Slot

Message = dict[str, Any]

HEARTBEAT_SECONDS = 1.0
# A launcher whose machine has lost power closes no connection. With the keepers' grace, the job
# still ends within 10 seconds. ssh gives up on a silent host sooner than this.
SILENCE_SECONDS = 7.0

VERSION = 6
"""It changes whenever the messages do."""
_MARK = f"hvdgluon-agent-{VERSION} ".encode()  # login scripts print to the same stream


def encode(kind: str, **fields: Any) -> bytes:
    return _MARK + json.dumps({"kind": kind, **fields}).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    """None for a line that somebody else wrote."""
    _, found, body = line.partition(_MARK)
    try:
        return json.loads(body) if found else None
    except ValueError:  # cut short by the sender's death
        return None


def slot_from(fields: Message) -> Slot:
    """The reverse of `dataclasses.asdict`."""
    return Slot(**{**fields, "cores": tuple(fields["cores"]), "host": Host(**fields["host"])})
