"""Where a rank that has waited long leaves a note. The ranks without one have stalled."""

import os
from contextlib import closing
from http.client import HTTPConnection

from kvstore.client import Client

_TIMEOUT_SECONDS = 2


class StallLog:
    """This base is for a job that has no such place."""

    def post(self, rank: int, call_number: int) -> None:
        """Note that `rank` is waiting in the job's collective call of that number."""

    def read(self) -> dict[int, int | None] | None:
        """Each rank's latest note."""
        return None


class RendezvousStallLog(StallLog):
    """In the HTTP store through which Horovod's ranks find each other, so it works before init."""

    def post(self, rank: int, call_number: int) -> None:
        self._request("PUT", rank, str(call_number))

    def read(self) -> dict[int, int | None]:
        notes = (self._request("GET", rank) for rank in range(int(os.environ["HOROVOD_SIZE"])))
        return {rank: int(note) if note else None for rank, note in enumerate(notes)}

    def _request(self, method: str, rank: int, body: str | None = None) -> bytes:
        address, port = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
        with closing(HTTPConnection(address, int(port), _TIMEOUT_SECONDS)) as connection:
            connection.request(method, f"/hvdgluon-waiting/{rank}", body)
            return connection.getresponse().read()


class ServerStallLog(StallLog):
    def __init__(self, client: Client) -> None:
        self._client = client

    def post(self, rank: int, call_number: int) -> None:
        self._client.leave_note(rank, call_number)

    def read(self) -> dict[int, int | None]:
        notes = self._client.read_notes()
        return {rank: notes.get(rank) for rank in range(self._client.workers)}
