"""A parameter-server runtime on the ps-lite inside MXNet, and a store of weights in Redis.

`RedisStore` is the whole public API.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvstore.redis.store import RedisStore

__all__ = ["RedisStore"]


def __getattr__(name: str) -> Any:
    # Loaded on first use: a server process must choose when MXNet is imported.
    if name != "RedisStore":
        raise AttributeError(f"module 'kvstore' has no attribute {name!r}")
    from kvstore.redis.store import RedisStore

    return RedisStore
