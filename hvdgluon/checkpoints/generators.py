"""The random number generators of MXNet, NumPy and Python, for each rank."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvdgluon.tensors.randomness import DETECTOR, derive_seed


def capture() -> dict[str, Any]:
    """MXNet's state cannot be read, so from here on its stream follows a seed that can."""
    seed = DETECTOR.look()
    DETECTOR.seed(seed)
    version, words, gauss = random.getstate()
    python = (version, np.array(words, np.uint32), gauss)
    return {"mxnet": seed, "numpy": np.random.get_state(), "python": python}


def restore(saved: Sequence[dict[str, Any]], rank: int) -> None:
    """A new rank draws the same numbers as the saved ranks, unless theirs differed."""
    own = saved[rank % len(saved)]
    DETECTOR.seed(own["mxnet"])
    np.random.set_state(own["numpy"])
    version, words, gauss = own["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if rank < len(saved):
        return
    seed = derive_seed(own["mxnet"], rank)
    reseeds: dict[str, Any] = {
        "mxnet": DETECTOR.seed,
        "numpy": np.random.seed,
        "python": random.seed,
    }
    for name, reseed in reseeds.items():
        differed = len({_identity(state[name]) for state in saved}) > 1
        if differed or (name == "mxnet" and len(saved) == 1):
            reseed(seed)


def _identity(state: Any) -> Any:
    return state if isinstance(state, int) else state[1].tobytes()
