"""Named byte strings under one key, so that they appear, and vanish, all at once.

A bundle is a hash: `index` (JSON), and each item's chunks as `ITEM.CHUNK`. It is uploaded under a
key that expires, and a script then gives it its place.
"""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import redis

from kvstore.redis.connection import Connection, StoreError

FORMAT = 1
_CHUNK_BYTES = 1 << 19  # half of the smallest bulk limit that Redis allows
_CHUNKS_IN_FLIGHT = 16
ABANDONED_SECONDS = 300

PLACE = """
local function is_whole(upload, fields) return redis.call('HLEN', upload) == tonumber(fields) end
local function place(upload, key)
  redis.call('UNLINK', key)
  redis.call('RENAME', upload, key)
  redis.call('PERSIST', key)
end
"""
"""For the scripts that finish an upload."""


class Upload(NamedTuple):
    key: str
    fields: int


class Bundle(NamedTuple):
    about: Any
    items: dict[str, list[bytes]]
    """Each item's chunks."""
    version: int


def upload(connection: Connection, about: Any, items: Mapping[str, Any]) -> Upload:
    """`items` are bytes or contiguous arrays, and `about` is any JSON value."""
    connection.require_no_eviction()
    fields: list[tuple[str, Any]] = []
    counts = []
    for number, (name, item) in enumerate(items.items()):
        view = memoryview(item).cast("B") if len(item) else memoryview(b"")
        starts = range(0, len(view), _CHUNK_BYTES)
        fields += [(f"{number}.{i}", view[at : at + _CHUNK_BYTES]) for i, at in enumerate(starts)]
        counts.append((name, len(starts)))
    fields.append(("index", json.dumps({"format": FORMAT, "about": about, "items": counts})))
    key = connection.key("upload", os.urandom(12).hex())

    def send(batch: list[tuple[str, Any]]) -> None:
        # A transaction, so that the key never exists without its expiry.
        pipeline = connection.client.pipeline(transaction=True)
        pipeline.hset(key, mapping=dict(batch))
        pipeline.expire(key, ABANDONED_SECONDS)
        pipeline.execute()

    try:
        for start in range(0, len(fields), _CHUNKS_IN_FLIGHT):
            batch = fields[start : start + _CHUNKS_IN_FLIGHT]
            connection.attempt(partial(send, batch))
    except StoreError:
        with suppress(redis.RedisError):
            connection.client.delete(key)
        raise
    return Upload(key, len(fields))


def download(connection: Connection, key: Any) -> Bundle | None:
    """One command, so the result is one whole version. None if there is no such key."""
    return _decode(connection, key, connection.attempt(lambda: connection.client.hgetall(key)))


def download_all(connection: Connection, keys: Iterable[str]) -> list[Bundle | None]:
    """From one moment."""
    listed = list(keys)

    def read() -> list[Any]:
        pipeline = connection.client.pipeline(transaction=True)
        for key in listed:
            pipeline.hgetall(key)
        return pipeline.execute()

    found = zip(listed, connection.attempt(read), strict=True)
    return [_decode(connection, key, fields) for key, fields in found]


def _decode(connection: Connection, key: str, fields: Any) -> Bundle | None:
    if not fields:
        return None
    try:
        index = json.loads(fields[b"index"])
        if index["format"] > FORMAT:
            raise StoreError(
                f"{connection.label} holds format {index['format']}, and this version reads up to "
                f"{FORMAT}. Upgrade hvdgluon."
            )
        items = {
            name: [fields[b"%d.%d" % (number, i)] for i in range(count)]
            for number, (name, count) in enumerate(index["items"])
        }
        return Bundle(index["about"], items, int(fields.get(b"version", 0)))
    except (KeyError, TypeError, ValueError):
        raise StoreError(f"The key {key} of {connection.label} is damaged. Delete it.") from None
