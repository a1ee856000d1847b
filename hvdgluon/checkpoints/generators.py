"""The random number generators of MXNet, NumPy and Python, for each rank."""

import random
from typing import Any

import mxnet as mx
import numpy as np

from hvdgluon.comm.group import Group
from hvdgluon.tensors.randomness import derive_seed, draw_seed, seed_mxnet


class Generators:
    """A resumed run draws what the run that saved went on to draw."""

    def __init__(self, group: Group, ctx: mx.Context) -> None:
        self._group, self._ctx = group, ctx

    def state_dict(self) -> dict[str, Any]:
        seed = draw_seed()  # MXNet's state cannot be read, so it goes on from a seed that can
        seed_mxnet(seed, self._ctx)
        version, words, gauss = random.getstate()
        python = (version, np.array(words, np.uint32), gauss)
        own = {"mxnet": seed, "numpy": np.random.get_state(), "python": python}
        return {"generators": self._group.allgather(own, "save_checkpoint")}

    def check_state_dict(self, state: dict[str, Any]) -> None:
        """Any job can take them over."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A rank that is new gets its own numbers from MXNet, and wherever the saved ranks had."""
        if not (saved := state["generators"]):
            return
        rank, own = self._group.rank, saved[self._group.rank % len(saved)]
        seed = own["mxnet"] if rank < len(saved) else derive_seed(own["mxnet"], rank)
        seed_mxnet(seed, self._ctx)
        np.random.set_state(own["numpy"])
        version, words, gauss = own["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        for name, reseed in (("numpy", np.random.seed), ("python", random.seed)):
            if rank >= len(saved) and len({other[name][1].tobytes() for other in saved}) > 1:
                reseed(seed)
