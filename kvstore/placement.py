"""Which server holds which values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# ps-lite sends a key whole to server (key * 9973) % servers, computed in 32 bits.
_KEY_MULTIPLIER = 9973
_LAST_KEY = (2**31 - 1) // _KEY_MULTIPLIER
# Lower keys are left to a script that also uses the store directly.
_FIRST_KEY = 20_000

MAX_CHUNK = 1 << 18
"""Values in the largest message: 1 MiB of float32."""
_MIN_CHUNK = 1 << 12
_MAX_KEY_VALUES = 1 << 27  # a message must stay under 2 GiB, with 12 bytes for each row
_CHUNKS_IN_PIPELINE, _FEWEST_IN_FLIGHT = 32, 3
_CHUNK_SECONDS = 0.0013  # long enough to dwarf the cost of a message


class Chunk(NamedTuple):
    server: int
    start: int
    stop: int


def chunk_size(bytes_per_second: float) -> int:
    """A slow link wants many small chunks to keep both directions busy, a fast one few."""
    values = 2 ** round(math.log2(max(1.0, bytes_per_second * _CHUNK_SECONDS / 4)))
    return min(max(values, _MIN_CHUNK), MAX_CHUNK)


def chunks_in_flight(round_trip_seconds: float) -> int:
    """For each server. Fewer would leave a long link idle, and more let one worker run ahead."""
    return _FEWEST_IN_FLIGHT + 2 * int(round_trip_seconds / _CHUNK_SECONDS)


def equal_chunks(length: int, servers: Sequence[int], wanted: int = MAX_CHUNK) -> list[Chunk]:
    """Cut `length` values into equal chunks, the same number for each server, taken in turn.

    A server gets several, so that it sends back one while it still receives the next. They
    have the `wanted` size, or more if the pipeline is full anyway.
    """
    share = -(-length // len(servers))
    each = max(-(-share // MAX_CHUNK), min(_CHUNKS_IN_PIPELINE, round(share / wanted)))
    count = min(each * len(servers), length)
    return [
        Chunk(servers[i % len(servers)], length * i // count, length * (i + 1) // count)
        for i in range(count)
    ]


def split_rows(rows: int, width: int, servers: int) -> list[Chunk]:
    """Equal ranges of a table's rows, one for each server unless a key would be too large."""
    each = -(-rows * width // (servers * _MAX_KEY_VALUES))
    count = min(each * servers, rows)
    return [Chunk(i % servers, rows * i // count, rows * (i + 1) // count) for i in range(count)]


def balance(sizes: Sequence[int], servers: int) -> list[int]:
    """A server for each tensor that must stay whole: the largest first, to the emptiest."""
    loads = [0] * servers
    homes = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        homes[index] = loads.index(min(loads))
        loads[homes[index]] += sizes[index]
    return homes


def server_of(key: int, servers: int) -> int:
    return key * _KEY_MULTIPLIER % servers


class Keys:
    """Hands out unused keys that land on a chosen server. All workers must ask in one order."""

    def __init__(self, servers: int) -> None:
        self._servers = servers
        self._next = {
            server_of(key, servers): key for key in range(_FIRST_KEY, _FIRST_KEY + servers)
        }

    def take(self, server: int) -> int:
        key = self._next[server]
        if key > _LAST_KEY:
            raise RuntimeError(
                "The kvstore has run out of keys, which it never frees. "
                "Reuse trainers instead of building new ones, or split the work over several jobs."
            )
        self._next[server] += self._servers
        return key
