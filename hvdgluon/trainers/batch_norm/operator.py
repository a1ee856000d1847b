"""MXNet's BatchNorm as a custom operator whose statistics are those of all ranks' batches.

Forward gathers each rank's mean and variance. Backward sums the two terms by which a sample's
gradient depends on the other samples. Like MXNet's CPU operator, it updates the running statistics
in backward, with the biased variance.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.comm.job import current_group
from hvdgluon.comm.operator_sums import Key, operators
from hvdgluon.errors import JobError
from hvdgluon.tensors import custom_op
from hvdgluon.tensors.arrays import classic
from hvdgluon.tensors.channels import Channels
from hvdgluon.tensors.parameters import is_initialized, set_weight

OP_TYPE = "hvdgluon_sync_batch_norm"
_FORWARD = 0
"""The `turn` of a forward sum. That of a backward sum is the number of its forward one."""

_means: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()
_variances: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()


def register_layer(layer: int, running_mean: Parameter, running_var: Parameter) -> None:
    """So that a rank without a batch keeps the same running statistics as the others."""
    _means[layer], _variances[layer] = running_mean, running_var
    current_group().operator_sums.on_absence = _follow


def layer_of(running_mean: Parameter | None) -> int | None:
    return next((layer for layer, known in _means.items() if known is running_mean), None)


def is_true(attribute: Any) -> bool:
    return str(attribute).lower() in ("true", "1")


class _Dependency:
    """An index that is equal to no number."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __index__(self) -> int:
        return self._index


@mx.operator.register(OP_TYPE)
class _Description(mx.operator.CustomOpProp):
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
    ) -> list["_Dependency"]:
        """MXNet keeps one set of these for all Python operators, that of the latest one.

        It fails on an operator that lacks one of them. So ours lacks none, and imposes none. The
        compiled operator fills in the unused ones itself, so that the output need not be kept.
        """
        unused = [] if custom_op.is_available() else [*in_data[1:], *out_data]
        return [_Dependency(index) for index in (*out_grad, in_data[0], *unused)]

    def create_operator(self, _: Any, in_shapes: list[list[int]], __: Any) -> "_BatchNorm":
        return _BatchNorm(self, len(in_shapes[0]))


class _BatchNorm(mx.operator.CustomOp):
    """One pass through one layer. The names are those of `y = (x - mean) * scale + beta`."""

    def __init__(self, description: _Description, ndim: int) -> None:
        super().__init__()
        self._options, self._ndim = description, ndim
        self._group = current_group()
        self._sums = self._group.operator_sums
        operators.add(self)

    def forward(
        self,
        is_train: bool,
        req: list[str],
        in_data: list[NDArray],
        out_data: list[NDArray],
        aux: list[NDArray],
    ) -> None:
        x, gamma, beta = _dense(in_data[0]), *in_data[1:]
        self._channels = channels = Channels.of(x, self._options.axis, self._ndim)
        self._is_train = is_train
        with np.errstate(all="ignore"):
            mean, self._variance = self._gather(x) if is_train else map(channels.read, aux)
            if is_train and self._options.fix_gamma:  # as MXNet's operator does
                channels.write(gamma, np.ones_like(mean))
            self._mean = mean.astype(np.promote_types(x.dtype, np.float32))
            self._inverse_std = 1 / np.sqrt(self._variance + self._options.eps)
            self._scale = self._inverse_std * (self._options.fix_gamma or channels.read(gamma))
            terms = np.array([self._mean, self._scale, np.zeros_like(mean), channels.read(beta)])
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
        x, dy = _dense(in_data[0]), _dense(out_grad[0])
        channels = Channels.of(x, self._options.axis, self._ndim)  # the layout may be another now
        with np.errstate(all="ignore"):
            own = channels.sums(dy, np.zeros_like(self._mean), x, self._mean)
            mean_dy, mean_dy_x = self._reduce(own, aux) if self._is_train else np.zeros_like(own)
            if req[0] != "null":
                slope = -self._scale * self._inverse_std**2 * mean_dy_x
                terms = np.array([self._mean, slope, self._scale, -self._scale * mean_dy])
                channels.affine(in_grad[0], req[0] == "add", x, dy, terms)
            # These stay this rank's own, because the trainer sums them.
            d_gamma = own[1] * (0 if self._options.fix_gamma else self._inverse_std)
            for array, how, values in zip(in_grad[1:], req[1:], (d_gamma, own[0]), strict=True):
                if how != "null":
                    channels.write(array, values + (channels.read(array) if how == "add" else 0))

    def _gather(self, x: NDArray) -> tuple[np.ndarray, np.ndarray]:
        """The global mean and variance. Summing squares would lose it beside a large mean."""
        group, channels = self._group, self._channels
        rows = np.zeros((group.size, 1 + 2 * channels.number), np.float32)
        rows[group.rank] = np.concatenate([[channels.count], *channels.moments(x)])
        key = Key(self._options.layer, _FORWARD, rows.size)
        self._turn = self._sums.sum(key, rows.reshape(-1))
        self._count = rows[:, 0].sum(dtype=np.float64)
        shares = rows[:, :1].astype(np.float64) / self._count
        means, variances = rows[:, 1:].reshape(group.size, 2, -1).swapaxes(0, 1)
        mean = (shares * means).sum(axis=0)
        return mean, (shares * (variances + (means - mean) ** 2)).sum(axis=0)

    def _reduce(self, own: np.ndarray, running: Sequence[NDArray]) -> np.ndarray:
        """The global means of the `own` sums. The running statistics' update travels with them."""
        share = self._channels.count / self._count
        update = [self._mean, self._variance, np.full_like(self._mean, self._options.momentum)]
        rows = np.array([*own / self._count, *np.multiply(update, share)], np.float32)
        values = np.append(rows, np.float32(share))
        key = Key(self._options.layer, self._turn, len(values))
        self._sums.sum(key, values, functools.partial(self._update_running, running))
        if values[-1] < 1 - 1e-4:
            self._sums.fail(
                JobError(
                    "Some rank ran a forward pass through synchronised batch norm, but not its "
                    "backward pass, which the other ranks' gradients need. Call backward() on "
                    "every rank that had a batch, even if its loss is zero."
                )
            )
        return values[:-1].reshape(rows.shape)[:2]

    def _update_running(self, running: Sequence[NDArray], total: np.ndarray) -> None:
        updated = _updated([self._channels.read(array) for array in running], total)
        for array, values in zip(running, updated, strict=True):
            self._channels.write(array, values)


def _dense_unless_known(stypes: list[str]) -> list[str]:
    return ["default" if stype == "undefined" else stype for stype in stypes]


def _dense(array: NDArray) -> NDArray:
    """MXNet's operator, too, works on a dense copy of a sparse array."""
    if classic(array).stype != "default":  # in backward, a sparse one has the dense class
        array = classic(array).tostype("default")
        array.wait_to_read()
    return array


def _updated(running: Sequence[np.ndarray], total: np.ndarray) -> np.ndarray:
    """The running mean and variance after a backward sum."""
    *batch, momentum = total[:-1].reshape(5, -1)[2:] / total[-1]
    if not np.isfinite(batch).all():  # it would spoil every rank's, leaving none to repair from
        return np.array(running)
    return momentum * np.array(running) + (1 - momentum) * np.array(batch)


def _follow(key: Key, total: np.ndarray) -> None:
    running = [known[key.subject] for known in (_means, _variances) if key.subject in known]
    if key.turn != _FORWARD and running and all(map(is_initialized, running)):
        updated = _updated([parameter.data().asnumpy() for parameter in running], total)
        for parameter, values in zip(running, updated, strict=True):
            set_weight(parameter, values)
