"""One named part of a Redis: its keys, its retries and its errors. No message shows a password."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

T = TypeVar("T")

SCHEMES = ("redis", "rediss", "unix")
_DEFAULT_NAME = "default"
_RETRY_SECONDS = 10.0
_FIRST_CONTACT_SECONDS = 1.0
_SOCKET_SECONDS = 30.0
# As scripts, transactions and blocked reads report that their server has become a replica.
_FAILOVER = re.compile("READONLY|read only replica|MASTER is down|UNBLOCKED")


class StoreError(OSError):
    """Redis is unreachable, full or evicting, or holds something else than expected."""


def is_url(target: object) -> bool:
    return isinstance(target, str) and target.startswith(tuple(f"{s}://" for s in SCHEMES))


class Connection:
    def __init__(self, url: str, name: str | None = None) -> None:
        """Without `name`, the URL's fragment gives it: redis://host:6379/0#name."""
        try:
            parts = urlsplit(url if is_url(url) else "")
            # An unescaped character in a password would make part of it look like the address.
            if not is_url(url) or "@" in parts.path + parts.query + parts.fragment:
                raise ValueError
            self.client = redis.Redis.from_url(
                url.partition("#")[0],
                socket_timeout=_SOCKET_SECONDS,
                socket_connect_timeout=5,
                protocol=2,
                retry=Retry(NoBackoff(), 0),  # only whole operations are safe to repeat
            )
        except (ValueError, TypeError, AttributeError):
            raise ValueError(
                "That is not a Redis URL. Write redis://[:PASSWORD@]HOST[:PORT][/DB][#NAME], or "
                "rediss:// for TLS, with any / # ? or @ in the password percent-encoded."
            ) from None
        pool = self.client.connection_pool
        pool.connection_kwargs["decode_responses"] = False  # the URL may be another program's too
        try:
            pool.connection_class(**pool.connection_kwargs)  # this does not connect yet
        except (TypeError, ValueError, redis.RedisError):
            raise ValueError(
                "redis-py does not accept the options after the Redis URL's ?. Check their "
                "spelling, and write rediss:// for the ssl_ ones."
            ) from None
        if name is not None and (not isinstance(name, str) or not name):
            raise ValueError('The store\'s name must be text, such as "resnet".')
        self.name = name if name is not None else unquote(parts.fragment) or _DEFAULT_NAME
        address = parts.netloc.rpartition("@")[2]
        self.label = f"{parts.scheme}://{address}{parts.path}#{self.name}"
        self._prefix = f"kvstore:{{{quote(self.name, safe='')}}}"
        self._has_answered = False
        self._keeps_keys = False

    def key(self, *parts: object) -> str:
        return ":".join([self._prefix, *map(str, parts)])

    def script(self, source: str, keys: Sequence[str | bytes], *arguments: Any) -> Any:
        """Run a Lua script that is safe to repeat."""
        return self.attempt(lambda: self.client.eval(source, len(keys), *keys, *arguments))

    def attempt(self, operation: Callable[[], T]) -> T:
        """Run an operation that is safe to repeat, again after a lost connection or a failover."""
        deadline = None
        while True:
            try:
                result = operation()
            except redis.AuthenticationError:
                raise StoreError(f"{self.label} refused the password. Check the URL.") from None
            except redis.RedisError as error:
                if _FAILOVER.search(str(error)[-300:]) or isinstance(error, redis.ReadOnlyError):
                    # A new connection may reach the new primary.
                    self.client.connection_pool.disconnect(inuse_connections=False)
                    problem = f"{self.label} is a read-only replica. Give the URL of the primary."
                elif isinstance(error, redis.ConnectionError | redis.TimeoutError):
                    problem = (
                        f"Cannot reach {self.label}: {error} Check that Redis runs there, and "
                        "whether it needs rediss://."
                    )
                else:
                    raise self._refusal(error) from None
                patience = _RETRY_SECONDS if self._has_answered else _FIRST_CONTACT_SECONDS
                deadline = deadline or time.monotonic() + patience
                if time.monotonic() > deadline:
                    raise StoreError(problem) from None
                time.sleep(0.1)
            else:
                self._has_answered = True
                return result

    def require_no_eviction(self) -> None:
        if self._keeps_keys:
            return

        def read_settings() -> Any:
            try:
                return self.client.info("memory")
            except redis.ResponseError:  # a managed service may not tell
                return {}

        memory = self.attempt(read_settings)
        policy = memory.get("maxmemory_policy", "")
        if memory.get("maxmemory") and policy.startswith("allkeys"):
            raise StoreError(
                f"{self.label} evicts keys when it is full ({policy}), so it could drop the model. "
                "Set its maxmemory-policy to noeviction."
            )
        self._keeps_keys = True

    def lost(self, what: str) -> StoreError:
        return StoreError(
            f"{self.label} has lost {what}: it evicted or flushed keys, or restarted without "
            "persistence. Give it more memory, and set its maxmemory-policy to noeviction."
        )

    def _refusal(self, error: redis.RedisError) -> StoreError:
        # A pipeline's error starts with the command, which may be half a megabyte of weights.
        reason = str(error).rpartition("caused error: ")[2][-300:]
        if "maxmemory" in reason:
            return StoreError(f"{self.label} is full. Raise its maxmemory, or delete other keys.")
        return StoreError(f"{self.label} refused a command: {reason}")
