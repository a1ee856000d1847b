"""Making the generators that a script does not seed start equal on all ranks."""

import inspect
import os
import random
import sys
from collections import Counter
from typing import Any

from hvdgluon.hooks import replace, when_imported


class EqualGenerators:
    """`seed` is the same on all ranks, and stands in for the system's entropy."""

    def __init__(self, seed: str, seeds_mxnet: bool = True) -> None:
        self.is_on = True
        self.mxnet_seed = 0
        """The latest. MXNet's state cannot be read."""
        self._seed, self._pid = seed, os.getpid()
        self._requests: Counter[tuple[str, int]] = Counter()
        random.seed(f"{seed} python")
        replace(random.Random, "seed", self._seed_instance)
        replace(random, "seed", self._seed_python)
        when_imported("numpy", self._seed_numpy)
        if seeds_mxnet:
            when_imported("mxnet", self._seed_mxnet)

    def _entropy(self) -> int | None:
        """By the line that asks, since a library may ask on one rank alone."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") in (__name__, "hvdgluon.hooks", "random"):
            frame = frame.f_back
        if not frame or not self.is_on or os.getpid() != self._pid:
            return None
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in sys.stdlib_module_names:  # tempfile's names
            return None
        self._requests[place := (module, frame.f_lineno)] += 1
        return self._number(f"{place} {self._requests[place]}", 128)

    def _number(self, purpose: str, bits: int = 31) -> int:
        return random.Random(f"{self._seed} {purpose}").getrandbits(bits)

    def _seed_python(self, seed: Any, a: Any = None, version: int = 2) -> None:
        seed(self._entropy() if a is None else a, version)

    def _seed_instance(self, seed: Any, instance: Any, a: Any = None, version: int = 2) -> None:
        seed(instance, self._entropy() if a is None else a, version)

    def _seed_numpy(self) -> None:
        import numpy as np

        np.random.seed(self._number("numpy"))
        replace(np.random.bit_generator, "randbits", lambda real, n: self._entropy() or real(n))

    def _seed_mxnet(self) -> None:
        import mxnet as mx

        replace(mx.random, "seed", self._note_mxnet_seed)
        mx.random.seed(self._number("mxnet"))

    def _note_mxnet_seed(self, seed: Any, seed_state: int, ctx: Any = "all") -> None:
        seed(seed_state, ctx)
        if ctx == "all":
            self.mxnet_seed = int(seed_state)
