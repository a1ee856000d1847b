"""`row_sparse` weights. The parameter's own arrays hold only the rows that were last asked for."""

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from hvdgluon.hooks import Hook
from hvdgluon.tensors.parameters import whole_weight
from kvstore.native import row_sparse


class Table(Hook):
    """Has the whole weight, here or on servers. Gluon takes it for the trainer that it asks."""

    method = "set_data"
    _kv_initialized = False

    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter)
        self.pull: Callable[[np.ndarray], np.ndarray] | None = None
        """Fetches rows from the servers. None while the weight is here."""
        self._whole: NDArray | None = None
        self._initialization: object = None

    def __call__(self, values: NDArray) -> None:
        if self.owner._data is None:
            self.call_original(values)
        else:
            self.owner.shape = values.shape
            self._keep(values)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the net gets a weight of its own."""
        whole = None if self.owner._data is None else self.whole()
        return vars(self) | {"pull": None, "_whole": whole}

    def whole(self) -> NDArray:
        """Dense. From the servers, it is a copy."""
        self._follow_gluon()
        if self._whole is not None:
            return self._whole
        return mx.nd.array(self._fetch(np.arange(self.owner.shape[0])), mx.cpu())

    def bring_here(self) -> NDArray:
        """The array that an optimizer in this process updates."""
        whole = self.whole()
        if self._whole is None:
            self._keep(whole)
        return self._whole

    def move_to_servers(self, pull: Callable[[np.ndarray], np.ndarray]) -> None:
        self._follow_gluon()
        self.pull, self._whole = pull, None

    def is_served_by(self, pull: Callable[[np.ndarray], np.ndarray]) -> bool:
        """False once the script has given the parameter other values."""
        self._follow_gluon()
        return self.pull == pull

    def _row_sparse_pull(
        self, parameter: Parameter, out: Any, row_id: NDArray, full_idx: bool = False
    ) -> None:
        self._follow_gluon()
        last = parameter.shape[0] - 1  # Embedding clips its indices too
        ids = np.unique(row_id.asnumpy().astype(np.int64).clip(0, last))
        with mx.autograd.pause():
            values = self._fetch(ids) if len(ids) else np.zeros(0, self._dtype)
            rows = row_sparse(ids, values, parameter.shape)
            for array in out if isinstance(out, list) else [out]:
                rows.copyto(array)

    def _fetch(self, ids: np.ndarray) -> np.ndarray:
        if self._whole is not None:
            return self._whole.take(mx.nd.array(ids, self._whole.context, "int64")).asnumpy()
        assert self.pull is not None
        return self.pull(ids)

    def _follow_gluon(self) -> None:
        """initialize and reset_ctx leave all rows in the parameter's arrays. cast does not."""
        parameter = self.owner
        if parameter._ctx_list is not self._initialization:
            self._keep(parameter._data[0])
        elif np.dtype(parameter.dtype) != self._dtype:
            ids = np.arange(parameter.shape[0])
            self._keep(mx.nd.array(self._fetch(ids), mx.cpu(), self._dtype))

    def _keep(self, values: NDArray) -> None:
        parameter = self.owner
        self._dtype = np.dtype(parameter.dtype)
        with mx.autograd.pause():
            dense = values.tostype("default").astype(self._dtype, copy=False)
            self._whole = dense.as_in_context(parameter._ctx_list[0])
        self.pull, self._initialization = None, parameter._ctx_list


def detach_table(parameter: Parameter) -> None:
    """Before a new trainer is built: Gluon allows such a weight only one."""
    if parameter._stype != "default":
        table = Table.of(parameter)
        if table is None:
            values = None if parameter._data is None else whole_weight(parameter)
            table = Table(parameter)
            if values is not None:
                table(values)
        parameter._trainer = None


def replace_trainer(parameter: Parameter) -> None:
    """Gluon's link serves only its own kvstore. It would put the trainer into a copy of the net."""
    parameter._trainer = Table.of(parameter)
