"""Arrays that a thread will sum over the ranks, and the engine keeps from the script until then."""

import ctypes
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.tensors.arrays import addresses_of
from hvdgluon.tensors.holds import Hold

Use = Callable[[Sequence[int], Sequence[int]], None]
"""Gets the address of each sum, and those of the other held arrays."""


class HeldAddends:
    def __init__(
        self,
        arrays: Sequence[NDArray],
        factor: float = 1,
        overwrites: bool = True,
        others: Sequence[NDArray] = (),
        use: Use | None = None,
    ) -> None:
        """All are dense float32 arrays on a CPU. The sums are scaled by `factor`."""
        self.sizes = [array.size for array in arrays]
        self.hold = Hold([*arrays, *others])
        self._factor, self._overwrites, self._use = factor, overwrites, use

    def copy_to(self, flat: np.ndarray) -> None:
        if not self.hold.wait():  # this rank's script gets the operator's error
            flat[:] = np.nan
            return
        self.hold.to_default_layout()
        self._addresses = addresses_of(self.hold.arrays)
        for place, address, size in zip(
            self._places(flat), self._addresses, self.sizes, strict=False
        ):
            ctypes.memmove(place, address, 4 * size)

    def take_sum(self, flat: np.ndarray) -> None:
        if not self.hold.wait():
            return
        if self._factor != 1:
            flat *= np.float32(self._factor)
        places = self._places(flat)
        for place, address, size in zip(places, self._addresses, self.sizes, strict=False):
            if self._overwrites:
                ctypes.memmove(address, place, 4 * size)
        if self._use:
            self._use(places, self._addresses[len(places) :])

    def _places(self, flat: np.ndarray) -> list[int]:
        return list(
            itertools.accumulate((4 * size for size in self.sizes[:-1]), initial=flat.ctypes.data)
        )
