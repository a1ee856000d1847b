"""MXNet's BatchNorm as a custom operator whose statistics are those of all ranks' batches.

Forward gathers each rank's mean and variance. Backward sums the two terms by which a sample's
gradient depends on the other samples. Like MXNet's CPU operator, it updates the running statistics
in backward, with the biased variance.

This is the plain reference. float32 on a CPU runs `tensors/batch_norm.c` in its place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.comm.job import current_group
from hvdgluon.tensors.arrays import classic
from hvdgluon.tensors.batch_norm import MEETING, ChooseMoments
from hvdgluon.tensors.channels import Channels, write
from hvdgluon.tensors.custom_op import BATCH_NORM


def is_true(attribute: Any) -> bool:
    return str(attribute).lower() in ("true", "1")


@contextmanager
def inferring_with(choose: Callable[[np.ndarray], np.ndarray]) -> Iterator[None]:
    """Inside, inference takes `choose(the batch's means and variances)` for the running ones."""

    def overwrite(pointer: Any, channels: int) -> None:
        moments = np.ctypeslib.as_array(pointer, (2, channels))
        moments[:] = choose(moments.copy())

    mx.nd.waitall()
    MEETING.choose_moments = ChooseMoments(overwrite)
    try:
        yield
    finally:
        MEETING.choose_moments = ChooseMoments()


class _OpaqueIndex:
    """MXNet can pass it to C as a number, but does not find it when it searches a list."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __index__(self) -> int:
        return self._index


@mx.operator.register(BATCH_NORM)
class Description(mx.operator.CustomOpProp):
    """It takes BatchNorm's attributes, as text, and has its defaults."""

    def __init__(
        self,
        layer: str,
        axis: str = "1",
        eps: str = "0.001",
        momentum: str = "0.9",
        fix_gamma: str = "True",
        **_: str,
    ) -> None:
        super().__init__()
        self.layer, self.axis, self.fix_gamma = int(layer), int(axis), is_true(fix_gamma)
        self.eps, self.momentum = float(eps), float(momentum)

    def list_arguments(self) -> list[str]:
        return ["data", "gamma", "beta"]

    def list_auxiliary_states(self) -> list[str]:
        return ["moving_mean", "moving_var"]

    def infer_shape(self, in_shape: list[list[int]]) -> tuple[list, list, list]:
        data = in_shape[0]
        vector = [data[self.axis]] if data else in_shape[1]
        return [data, vector, vector], [data], [vector, vector]

    def infer_type(self, in_type: list[Any]) -> tuple[list, list, list]:
        data = in_type[0]
        vector = np.float32 if data == np.float16 else data
        return [data, vector, vector], [data], [vector, vector]

    def infer_storage_type(self, in_stype: list[str]) -> tuple[list, list, list]:
        return _dense_unless_known(in_stype), ["default"], ["default"] * 2

    def infer_storage_type_backward(self, *stypes: list[str]) -> list[list[str]]:
        return list(map(_dense_unless_known, stypes))

    def declare_backward_dependency(
        self, out_grad: list[int], in_data: list[int], out_data: list[int]
    ) -> list[_OpaqueIndex]:
        """Backward needs the gradient and the data.

        MXNet adds these indices to one set that all Python operators share, and then expects
        those inputs of every one of them. Opaque indices keep ours from affecting the others.
        """
        return [_OpaqueIndex(index) for index in (*out_grad, in_data[0])]

    def create_operator(self, *_: Any) -> mx.operator.CustomOp:
        return BatchNormPass(self)


class BatchNormPass(mx.operator.CustomOp):
    """One pass through one layer. The names are those of `y = (x - mean) * scale + beta`."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self._options = description
        self._group = current_group()

    def forward(
        self,
        is_train: bool,
        req: list[str],
        in_data: list[NDArray],
        out_data: list[NDArray],
        aux: list[NDArray],
    ) -> None:
        x, gamma, beta = _dense(in_data[0]), *in_data[1:]
        self._channels = channels = Channels(x, self._options.axis)
        self._is_train, self._dtype = is_train, np.promote_types(x.dtype, np.float32)
        with np.errstate(all="ignore"):
            mean, self._variance = self._gather(x) if is_train else self._known_moments(x, aux)
            if is_train and self._options.fix_gamma:  # as MXNet's operator does
                write(gamma, np.ones_like(mean))
            self._mean = mean.astype(self._dtype)
            self._inverse_std = 1 / np.sqrt(self._variance + self._options.eps)
            self._scale = self._inverse_std * (self._options.fix_gamma or gamma.asnumpy())
            terms = np.array([self._mean, self._scale, np.zeros_like(mean), beta.asnumpy()])
            channels.affine(out_data[0], req[0] == "add", x, None, terms)

    def backward(
        self,
        req: list[str],
        out_grad: list[NDArray],
        in_data: list[NDArray],
        out_data: list[NDArray],
        in_grad: list[NDArray],
        aux: list[NDArray],
    ) -> None:
        x, dy, channels = _dense(in_data[0]), _dense(out_grad[0]), self._channels
        with np.errstate(all="ignore"):
            own = channels.sums(dy, np.zeros_like(self._mean), x, self._mean)
            mean_dy, mean_dy_x = self._reduce(own) if self._is_train else np.zeros_like(own)
            if self._is_train:
                self._update_running(aux)
            if req[0] != "null":
                slope = -self._scale * self._inverse_std**2 * mean_dy_x
                terms = np.array([self._mean, slope, self._scale, -self._scale * mean_dy])
                channels.affine(in_grad[0], req[0] == "add", x, dy, terms)
            # These stay this rank's own, because the trainer sums them.
            d_gamma = own[1] * (0 if self._options.fix_gamma else self._inverse_std)
            for array, how, values in zip(in_grad[1:], req[1:], (d_gamma, own[0]), strict=True):
                if how != "null":
                    write(array, values + (array.asnumpy() if how == "add" else 0))

    def _known_moments(self, x: NDArray, running: Sequence[NDArray]) -> list[np.ndarray]:
        if not MEETING.choose_moments:
            return [array.asnumpy() for array in running]
        moments = self._channels.moments(x)
        MEETING.choose_moments(np.ctypeslib.as_ctypes(moments.reshape(-1)), self._channels.number)
        return list(moments)

    def _gather(self, x: NDArray) -> tuple[np.ndarray, np.ndarray]:
        """The global mean and variance. Summing squares would lose it beside a large mean."""
        group, channels = self._group, self._channels
        rows = np.zeros((group.size, 1 + 2 * channels.number), self._dtype)
        rows[group.rank] = np.concatenate([[channels.count], *channels.moments(x)])
        self._ranks = group.operator_sums.sum(self._options.layer, rows.reshape(-1))
        self._count = rows[:, 0].sum(dtype=np.float64)
        shares = rows[:, :1].astype(np.float64) / self._count
        means, variances = rows[:, 1:].reshape(group.size, 2, -1).swapaxes(0, 1)
        mean = (shares * means).sum(axis=0)
        return mean, (shares * (variances + (means - mean) ** 2)).sum(axis=0)

    def _reduce(self, own: np.ndarray) -> np.ndarray:
        """The global means of the `own` sums."""
        rows = (own / self._count).astype(self._dtype)
        self._group.operator_sums.sum(self._options.layer, rows.reshape(-1), self._ranks)
        return rows

    def _update_running(self, running: Sequence[NDArray]) -> None:
        momentum, batch = self._options.momentum, (self._mean, self._variance)
        if np.isfinite(batch).all():  # or every rank's would be spoiled for good
            for array, values in zip(running, batch, strict=True):
                write(array, momentum * array.asnumpy() + (1 - momentum) * values)


def _dense_unless_known(stypes: list[str]) -> list[str]:
    return ["default" if stype == "undefined" else stype for stype in stypes]


def _dense(array: NDArray) -> NDArray:
    """MXNet's operator, too, works on a dense copy of a sparse array."""
    if classic(array).stype != "default":  # in backward, a sparse one has the dense class
        array = classic(array).tostype("default")
        array.wait_to_read()
    return array
