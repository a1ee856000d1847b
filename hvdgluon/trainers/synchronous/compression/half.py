"""float16 on the wire, with a scale for each piece."""

from collections.abc import Collection

import numpy as np

from hvdgluon.tensors.layout import Layout
from hvdgluon.trainers.synchronous.transfers import Peers, Transfer, Wait

_TOP_EXPONENT = 15  # sums stay under 2**15, half of what float16 holds
_LARGEST_SHIFT = 126  # float32 holds the scale and its inverse


class Half(Transfer):
    """A small first round sums each piece's largest magnitude, which bounds every partial sum.

    Scaling that bound to the top of float16's range keeps large gradients from overflowing and
    tiny ones from vanishing.
    """

    def __init__(self, peers: Peers, layout: Layout, flat: np.ndarray) -> None:
        super().__init__(peers, layout, flat)
        self._pieces = [slice(start, stop) for _, start, stop in layout.pieces()]
        self._bounds = self._open(np.zeros(len(self._pieces), np.float32))
        self._halves = self._open(np.zeros(layout.length, np.float16))

    def send(self, wait: Wait) -> None:
        wait(len(self.flat))
        self._bounds.values[:] = [np.abs(self.flat[piece]).max() for piece in self._pieces]
        self._bounds.start()

    def receive(self, param_indices: Collection[int]) -> None:
        _, exponents = np.frexp(self._complete(self._bounds))
        shifts = np.minimum(_TOP_EXPONENT - exponents, _LARGEST_SHIFT)
        scales = np.ldexp(np.float32(1), shifts)
        halves = self._halves.values
        with np.errstate(all="ignore"):  # what is not finite stays so, and the step reports it
            for piece, scale in zip(self._pieces, scales, strict=True):
                halves[piece] = self.flat[piece] * scale
            self._halves.start()
            self._complete(self._halves)
            for piece, scale in zip(self._pieces, scales, strict=True):
                self.flat[piece] = halves[piece]
                self.flat[piece] /= scale
