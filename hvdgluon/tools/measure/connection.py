"""A rank's end of the channel: it reads orders and writes answers, one JSON object a line."""

import json
import os
import socket
from typing import Any

from hvdgluon.launch.channel import SOCKET_VARIABLE
from hvdgluon.launch.exits import exit_now

Message = dict[str, Any]


class Connection:
    def __init__(self) -> None:
        self.rank = int(os.environ["HVDGLUON_RANK"])
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(os.environ[SOCKET_VARIABLE])
        self._lines = self._socket.makefile("rb")

    def receive(self) -> Message:
        """Ends the process once the tool has closed the channel."""
        if not (line := self._lines.readline()):
            exit_now(0)
        return json.loads(line)

    def answer(self, **fields: Any) -> None:
        """Once for each order. The job may then be frozen, so nothing may be in flight."""
        self._socket.sendall(json.dumps({"rank": self.rank, **fields}).encode() + b"\n")

    def tell(self, kind: str, **fields: Any) -> None:
        """News, at any time."""
        self.answer(kind=kind, **fields)
