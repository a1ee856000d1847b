"""Sums by Horovod's allreduce."""

import math
import os
from types import ModuleType

import numpy as np

from hvdgluon.backends.base import Backend, Channel
from hvdgluon.errors import JobError
from kvstore.native import as_ndarray


class _Allreduce(Channel):
    def __init__(self, hvd: ModuleType, values: np.ndarray, name: str) -> None:
        self.values = values
        self._hvd = hvd
        self._tensor = as_ndarray(values)
        self._name = name

    def start(self) -> None:
        self._hvd.allreduce_(self._tensor, op=self._hvd.Sum, name=self._name)

    def wait(self) -> None:
        self._tensor.wait_to_read()


class HorovodBackend(Backend):
    name = "horovod"

    def __init__(self, timeout: float) -> None:
        try:
            import horovod.mxnet as hvd
        except ImportError as error:
            raise JobError(
                f"Horovod is not built for this MXNet ({error}). Run `hvdgluon setup`."
            ) from None
        if "HOROVOD_RANK" not in os.environ and not hvd.mpi_built():
            raise JobError(
                "This process was started by MPI, but Horovod is built on Gloo, so each process "
                "would train alone. Launch with `hvdgluon run` or `horovodrun`."
            )
        # Gloo would give a rank that starts late 30 seconds. Stalls are the watchdog's to report.
        os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(math.ceil(timeout) + 30))
        os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")
        hvd.init()
        self._hvd = hvd
        self._channels = 0
        self.rank = hvd.rank()
        self.size = hvd.size()
        self.host_label = os.environ.get("HOROVOD_HOSTNAME", "")

    def open(self, values: np.ndarray) -> Channel:
        self._channels += 1
        return _Allreduce(self._hvd, values, f"hvdgluon.{self._channels}")

    def close(self) -> None:
        self._hvd.shutdown()
