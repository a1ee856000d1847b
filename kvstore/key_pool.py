"""Reusing keys. ps-lite never frees one, nor its buffers on the worker and the server."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvstore.placement import Keys


class Form(NamedTuple):
    """What cannot change once a key has been initialised."""

    server: int
    length: int
    kind: str


class KeyPool:
    """All workers must call `lease` and `recycle` in one order, with the same arguments."""

    def __init__(self, servers: int) -> None:
        self._new = Keys(servers)
        self._forms: dict[int, Form] = {}
        self._free: defaultdict[Form, list[int]] = defaultdict(list)
        self._unused: set[int] = set()

    def lease(self, owner: object, forms: Sequence[Form]) -> tuple[list[int], list[int]]:
        """Keys for as long as `owner` lives, and the positions of those that need `init`."""
        keys, new = [], []
        for position, form in enumerate(forms):
            if not self._free[form]:
                self._free[form].append(self._new.take(form.server))
                new.append(position)
            keys.append(self._free[form].pop())
        self._forms.update(zip(keys, forms, strict=True))
        weakref.finalize(owner, self._unused.update, keys)
        return keys, new

    def unused(self) -> list[int]:
        """Those whose owner is gone on this worker. Another worker's may be collected later."""
        return sorted(self._unused.copy())

    def recycle(self, keys: Iterable[int]) -> None:
        """For keys that are unused on every worker."""
        for key in keys:
            self._unused.remove(key)
            self._free[self._forms[key]].append(key)
