"""Gradients on their way from workers to one primary, and the model on its way back.

Every script is safe to repeat, so a dropped connection never pushes or applies anything twice.
"""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import redis

from kvstore.redis.bundles import ABANDONED_SECONDS, PLACE, Upload
from kvstore.redis.connection import Connection, StoreError

LEASE_SECONDS = 5.0
"""How long a worker or the primary counts as alive after its last heartbeat."""
MAX_IN_FLIGHT = 4
"""One worker's pushes that may await their answers."""
MAX_AVERAGE = 64
"""The queue takes this many gradients, and as many more that are their workers' only ones."""

_NOW = "local time = redis.call('TIME')\nlocal now = time[1] + time[2] / 1e6\n"
_MODEL_KEYS = ("weights", "state", "version", "stamp")
# The stamp names what was published last, so a primary can tell whether that is still its own.
_PUBLISH = (
    PLACE
    + """
local new_weights, new_state, weights, state, counter, stamp = unpack(KEYS, 1, 6)
local function publish(version)
  if not (is_whole(new_weights, ARGV[1]) and is_whole(new_state, ARGV[2])) then return false end
  redis.call('HSET', new_weights, 'version', version)
  redis.call('SET', counter, version)
  redis.call('SET', stamp, ARGV[3])
  place(new_weights, weights)
  place(new_state, state)
  return true
end
"""
)
_REGISTER = (
    _PUBLISH
    + """
if redis.call('EXISTS', KEYS[7]) == 0 then
  if not publish((redis.call('GET', counter) or 0) + 1) then return false end
  redis.call('SET', KEYS[7], ARGV[4])
end
redis.call('UNLINK', new_weights, new_state)
return redis.call('GET', KEYS[7])
"""
)
_ENROL = """
redis.call('HSETNX', KEYS[1], ARGV[1], redis.call('HLEN', KEYS[1]))
return tonumber(redis.call('HGET', KEYS[1], ARGV[1]))
"""
_BEAT = _NOW + "redis.call('ZADD', KEYS[1], now, ARGV[1])"
_CENSUS = (
    _NOW
    + """
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[1])
return {redis.call('ZRANGE', KEYS[1], 0, -1), redis.call('HLEN', KEYS[2])}
"""
)
_PUSH = (
    PLACE
    + """
local upload, stream, pushed, model = unpack(KEYS)
local fields, worker, sequence, limit, entry, expiry = unpack(ARGV)
local before = tonumber(redis.call('HGET', pushed, worker) or 0)
if before >= tonumber(sequence) then return 'queued' end
if before < sequence - 1 or redis.call('EXISTS', model) == 0 then return 'lost' end
if not is_whole(upload, fields) then return 'lost' end
if redis.call('XLEN', stream) >= tonumber(limit) then
  redis.call('EXPIRE', upload, expiry)
  return 'full'
end
redis.call('XADD', stream, '*', 'entry', entry)
redis.call('PERSIST', upload)
redis.call('HSET', pushed, worker, sequence)
return 'queued'
"""
)
_LEAD = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return redis.call('PTTL', KEYS[1]) end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return false
"""
_RESIGN = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
_COMMIT = (
    _PUBLISH
    + """
local found = redis.call('GET', stamp)
if found == ARGV[3] then return 'done' end
if found ~= ARGV[4] then return 'changed' end
if not publish(ARGV[5]) then return 'lost' end
for i = 0, (#KEYS - 7) / 2 - 1 do
  local id, sequence, answer = unpack(ARGV, 7 + 3 * i, 9 + 3 * i)
  redis.call('XDEL', KEYS[7], id)
  redis.call('UNLINK', KEYS[8 + 2 * i])
  redis.call('XADD', KEYS[9 + 2 * i], 'MAXLEN', ARGV[6], sequence .. '-0', 'answer', answer)
end
return 'done'
"""
)


class ModelUpload(NamedTuple):
    weights: Upload
    state: Upload
    stamp: str


class Queued(NamedTuple):
    id: bytes
    worker: int
    sequence: int
    payload: str
    """The key of its bundle."""


class Queue:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._client: Any = connection.client
        self._key = connection.key
        self._token = os.urandom(12).hex()

    def description(self) -> Any:
        """What the first worker registered, or None."""
        found = self.connection.attempt(lambda: self._client.get(self._key("model")))
        return found and json.loads(found)

    # A worker's side.

    def register(self, description: Any, model: ModelUpload) -> Any:
        """The first caller's description, whose upload is now the model."""
        found = self._publish(_REGISTER, model, [self._key("model")], [json.dumps(description)])
        if found is None:
            raise self.connection.lost("part of an upload")
        return json.loads(found)

    def enrol(self) -> int:
        """A worker id that no other has had, counted from 0."""
        return self.connection.script(_ENROL, [self._key("enrolled")], self._token)

    def beat(self, worker: int) -> None:
        self.connection.script(_BEAT, [self._key("alive")], worker)

    def leave(self, worker: int) -> None:
        self.connection.attempt(lambda: self._client.zrem(self._key("alive"), worker))
        self.connection.attempt(lambda: self._client.unlink(self._key("answers", worker)))

    def push(self, worker: int, sequence: int, payload: Upload, only_one: bool) -> bool:
        """False while the queue is full. A worker numbers its pushes from 1."""
        keys = [payload.key, *map(self._key, ("gradients", "pushed", "model"))]
        entry = json.dumps([worker, sequence, payload.key])
        # Or a few workers could fill the queue while the primary waits for the others.
        limit = 2 * MAX_AVERAGE if only_one else MAX_AVERAGE
        arguments = (payload.fields, worker, sequence, limit, entry, ABANDONED_SECONDS)
        outcome = self.connection.script(_PUSH, keys, *arguments)
        if outcome == b"lost":
            raise self.connection.lost("the model or a gradient")
        return outcome == b"queued"

    def check_holds(self, worker: int, pushes: int) -> None:
        found = self.connection.attempt(lambda: self._client.hget(self._key("pushed"), worker))
        if int(found or 0) < pushes:
            raise self.connection.lost("a queued gradient")

    def answers(self, worker: int, after: int, seconds: float) -> list[Any]:
        """The primary's answers to the pushes that follow `after`, waiting a while for one."""
        entries = self._read(self._key("answers", worker), f"{after}-0", seconds)
        return [json.loads(fields[b"answer"]) for _, fields in entries]

    def has_primary(self) -> bool:
        return bool(self.connection.attempt(lambda: self._client.exists(self._key("primary"))))

    # The primary's side.

    def lead(self) -> int | None:
        """Take or renew the primary's lease. If another holds it, its milliseconds left."""
        milliseconds = int(LEASE_SECONDS * 1000)
        return self.connection.script(_LEAD, [self._key("primary")], self._token, milliseconds)

    def take_lease(self) -> None:
        """A primary that was just killed still holds it, but no longer renews it."""
        before = None
        while (left := self.lead()) is not None:
            if left < 0 or (before is not None and left > before):
                raise StoreError(
                    f"Another primary is already serving {self.connection.label}. Stop it first, "
                    "or use a new name (#name at the end of the URL)."
                )
            before = left
            time.sleep(0.1)

    def resign(self) -> None:
        """One try: the lease runs out anyway."""
        with suppress(redis.RedisError):
            self._client.eval(_RESIGN, 1, self._key("primary"), self._token)

    def census(self) -> tuple[set[int], int]:
        """The workers that are alive, and how many there have ever been."""
        keys = [self._key("alive"), self._key("enrolled")]
        alive, enrolled = self.connection.script(_CENSUS, keys, LEASE_SECONDS)
        return set(map(int, alive)), enrolled

    def take(self, after: bytes, seconds: float) -> list[Queued]:
        """Entries stay queued until `commit`, so a new primary starts after b"0"."""
        entries = self._read(self._key("gradients"), after, seconds)
        return [Queued(entry_id, *json.loads(fields[b"entry"])) for entry_id, fields in entries]

    def commit(
        self, model: ModelUpload, after: str, version: int, answered: Sequence[tuple[Queued, Any]]
    ) -> None:
        """Replace the model stamped `after`, and acknowledge the gradients in it, all at once."""
        keys = [self._key("gradients")]
        arguments: list[Any] = [after, version, MAX_IN_FLIGHT]
        for queued, answer in answered:
            keys += [queued.payload, self._key("answers", queued.worker)]
            arguments += [queued.id, queued.sequence, json.dumps(answer)]
        outcome = self._publish(_COMMIT, model, keys, arguments)
        if outcome != b"done":
            self.check_stamp(after)
            raise self.connection.lost("part of an upload")

    def check_stamp(self, stamp: str) -> None:
        found = self.connection.attempt(lambda: self._client.get(self._key("stamp")))
        if found is None:
            raise self.connection.lost("the model")
        if found.decode() != stamp:
            raise StoreError(
                f"The model in {self.connection.label} is no longer this primary's: another has "
                "taken over, or Redis has gone back to an earlier state. Unless another is "
                "running, start it again."
            )

    def _publish(
        self, script: str, model: ModelUpload, keys: Sequence[str], arguments: Sequence[Any]
    ) -> Any:
        own_keys = [model.weights.key, model.state.key, *map(self._key, _MODEL_KEYS)]
        own_arguments = (model.weights.fields, model.state.fields, model.stamp)
        return self.connection.script(script, [*own_keys, *keys], *own_arguments, *arguments)

    def _read(self, stream: str, after: bytes | str, seconds: float) -> list[Any]:
        block = int(seconds * 1000) or None
        found = self.connection.attempt(lambda: self._client.xread({stream: after}, block=block))
        return found[0][1] if found else []
