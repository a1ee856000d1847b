"""The random number generators of MXNet, NumPy and Python, for each rank."""

import random
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from hvdgluon.randomness import derive_seed, draw_seed


def capture() -> dict[str, Any]:
    """MXNet's state cannot be read, so from here on its stream follows a seed that can."""
    seed = draw_seed()
    mx.random.seed(seed)
    version, words, gauss = random.getstate()
    python = (version, np.array(words, np.uint32), gauss)
    return {"mxnet": seed, "numpy": np.random.get_state(), "python": python}


def restore(saved: Sequence[dict[str, Any]], rank: int) -> None:
    """A rank that the saving job did not have keeps in step with the others, if they were."""
    own = saved[rank % len(saved)]
    mx.random.seed(own["mxnet"])
    np.random.set_state(own["numpy"])
    version, words, gauss = own["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if rank < len(saved):
        return
    seed = derive_seed(own["mxnet"], rank)
    for name, reseed in (
        ("mxnet", mx.random.seed),
        ("numpy", np.random.seed),
        ("python", random.seed),
    ):
        if len({_identity(state[name]) for state in saved}) > 1 or (name, len(saved)) == (
            "mxnet",
            1,
        ):
            reseed(seed)


def _identity(state: Any) -> Any:
    return state if isinstance(state, int) else state[1].tobytes()
