"""Checkpoints in Redis: a bundle for each, and a list of the last few."""

import io
from contextlib import ExitStack

from hvdgluon.checkpoints.folder import Files, Writers
from hvdgluon.trainers.asynchronous.in_redis import connect
from kvstore.redis import bundles

_ADD = (
    bundles.PLACE
    + """
local upload, list, key = unpack(KEYS)
if redis.call('EXISTS', key) == 1 then return 1 end
if not is_whole(upload, ARGV[1]) then return 0 end
place(upload, key)
redis.call('LPUSH', list, key)
return 1
"""
)
_RETIRE = "redis.call('LREM', KEYS[1], 0, KEYS[2]) redis.call('UNLINK', KEYS[2])"


class RedisCheckpoints:
    def __init__(self, url: str) -> None:
        self._connection = connect(url)
        self._list = self._connection.key("checkpoints")

    def write(self, files: Writers, keep: int, least_number: int = 1) -> None:
        """A list keeps the order here, so they have no numbers."""
        connection, contents = self._connection, {name: io.BytesIO() for name in files}
        for name, write in files.items():
            write(contents[name])
        upload = bundles.upload(connection, None, {n: c.getbuffer() for n, c in contents.items()})
        key = connection.key("checkpoint", upload.key.rpartition(":")[2])
        if not connection.script(_ADD, [upload.key, self._list, key], upload.fields):
            raise connection.lost("part of an upload")
        # A script may touch only the keys that it is given, so the old ones are looked up first.
        for old in connection.attempt(lambda: connection.client.lrange(self._list, int(keep), -1)):
            connection.script(_RETIRE, [self._list, old])

    def read(self, stack: ExitStack) -> tuple[str, Files]:
        connection, missing = self._connection, None
        while True:
            key = connection.attempt(lambda: connection.client.lindex(self._list, 0))
            if key is None:
                raise FileNotFoundError(f"There is no checkpoint in {connection.label} yet.")
            if key == missing:  # so it was not just replaced by a newer one
                raise connection.lost("the newest checkpoint")
            if bundle := bundles.download(connection, key):
                items = bundle.items
                return connection.label, {n: io.BytesIO(b"".join(items.pop(n))) for n in [*items]}
            missing = key
