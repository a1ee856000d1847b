"""The update by the optimizer's own code, whose operators wait behind holds for the sums.

In a queued step they are queued before anyone knows whether the gradient is finite, and cannot be
taken back. If it is not, the weights and the state are copied just before they run, and put back
just after. An ordinary step pays nothing for that.
"""

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdgluon.optim.device import DeviceOptimizer
from hvdgluon.optim.undo import Undo
from hvdgluon.tensors.device import DeviceBuffer
from hvdgluon.tensors.holds import Hold, alias, overwrite, variable_of
from hvdgluon.tensors.parameters import gradient_arrays
from hvdgluon.trainers.synchronous.work.base import Plan
from hvdgluon.trainers.synchronous.work.summing import SummingWork
from kvstore.native import as_ndarray

if TYPE_CHECKING:
    from hvdgluon.trainers.synchronous.on_workers import WorkerStrategy


class OperatorUpdate(SummingWork):
    _strategy: "WorkerStrategy"
    _buffer: DeviceBuffer

    def __init__(self, strategy: "WorkerStrategy", plan: Plan, optimizer: DeviceOptimizer) -> None:
        super().__init__(strategy, plan)
        self._optimizer = optimizer
        # A sum of finite gradients may be too large for float16.
        self._by_bucket &= all(spec.dtype != "float16" for spec in optimizer.layout.specs)
        self._scalar = np.zeros(1, np.float32)
        """On the host: first a norm, and then the factor that clips."""
        self._lock = threading.Lock()
        self._decided = threading.Event()
        self._after: list[Hold] | None = None
        """Behind the optimizer's operators, if its call has ended before the decision."""
        self._saved: dict[int, NDArray] | None = None

    def queue(self) -> None:
        super().queue()
        buffer, optimizer, chosen = self._buffer, self._optimizer, self._plan.param_indices
        scalar = as_ndarray(self._scalar)
        if self._by_bucket and buffer.sources:
            squares = mx.nd.multi_sum_sq(*buffer.sources, num_arrays=len(buffer.sources))
            mx.nd.sum(squares).reshape((1,)).copyto(scalar)
        buffer.queue_return()
        if not self._by_bucket:
            optimizer.queue_norm(chosen).copyto(scalar)
        self._undo = Undo(optimizer.optimizer, optimizer.states)
        self._written = self._find_written()
        self._places = buffer.rows.reserve(self._summed_rows)
        written = [array for arrays in self._written for array in arrays]
        self._before = self._hold([scalar, *self._places.values(), *written])
        if self._clip_norm is not None:
            factor = scalar.copyto(buffer.ctx)
            for array in buffer.buckets:
                mx.nd.broadcast_mul(array, factor, out=array)

    def call_optimizer(self) -> None:
        try:
            with self._undo.recording():
                self._call(self._plan.scale)
        except Exception:
            self._decided.wait()
            if not self._saved:  # else it has only refused the gradient of a skipped step
                raise
        finally:
            with self._lock:
                if not self._decided.is_set():
                    self._after = list(map(self._hold, self._written))
            if self._after is None and self._saved is not None:
                self._put_back(list(map(Hold, self._written)))

    def close(self, error: BaseException | None = None) -> None:
        self._decide()
        super().close(error)

    def _find_written(self) -> list[list[NDArray]]:
        """Apart by bucket, so that a forward pass can begin with the first."""
        optimizer, chosen = self._optimizer, set(self._plan.param_indices)
        parts = [chosen.intersection(b.param_indices) for b in self._buckets if self._by_bucket]
        written = [optimizer.written_arrays(part) for part in (*parts, chosen.difference(*parts))]
        known = {id(array) for arrays in written for array in arrays}
        if others := [array for array in self._undo.arrays if id(array) not in known]:
            # An optimizer may keep a gradient, which is no state of its own.
            gradients = (g for p in self._context.parameters for g in gradient_arrays(p) or ())
            ours = set(map(variable_of, (*self._buffer.buckets, *gradients)))
            written[-1] += [array for array in others if variable_of(array) not in ours]
        return list(filter(None, written))

    def _call(self, scale: float) -> None:
        self._optimizer.noise_seed = self._context.noise_seed
        with self._strategy.counting():
            self._optimizer.queue_update(self._buffer.weights, self._plan.param_indices, scale)

    def _decide(self, saved: dict[int, NDArray] | None = None) -> list[Hold] | None:
        with self._lock:
            if not self._decided.is_set():
                self._saved = saved
                self._decided.set()
        return self._after

    def _is_dense_finite(self) -> bool:
        return self._before.wait() and math.isfinite(self._scalar[0])

    def _measure(self, addends: Sequence[np.ndarray]) -> float:
        if not self._plan.is_queued:
            return self._optimizer.measure(addends, self._plan.param_indices)
        for number, hold in enumerate(self.ready):
            self._buffer.take_sum(number, addends[0], ())
            hold.release()
        return float(self._scalar[0]) ** 2 if self._before.wait() else math.nan

    def _approve(self) -> None:
        if not self._plan.is_queued:
            self._call(self._scale)
            return
        self._let_operators_run(self._scale / self._plan.scale if self._plan.scale else 1)
        for hold in self._decide() or ():
            hold.release()

    def _let_operators_run(self, factor: float) -> None:
        self._scalar[0] = factor
        for index, place in self._places.items():
            overwrite(place, self._rows.array(index, mx.cpu(), factor))
        self._before.release()

    def _apply(self, number: int) -> None:
        if self._by_bucket:
            self._buffer.take_sum(number, self._total, ())

    def _finish(self) -> None:
        self._strategy.update_elsewhere(self._plan, self._rows, self._scale)

    def _restore(self) -> None:
        if not self._plan.is_queued:
            return
        saved = {}
        if self._before.wait():  # if not, the script gets an operator's error from the weights
            saved = {id(a): alias(a).copyto(mx.cpu()) for arrays in self._written for a in arrays}
            for copy in saved.values():
                copy.wait_to_read()
        # The script's thread puts them back if it is still in the optimizer, which may wait for us.
        after = self._decide(saved)
        self._let_operators_run(0)  # a factor of NaN would stay in the buckets' padding
        for hold in self.ready:
            hold.release()
        if after is not None:
            self._put_back(after)

    def _put_back(self, after: list[Hold]) -> None:
        for hold in after:
            for array in hold.arrays if hold.wait() and self._saved else ():
                overwrite(array, (self._saved or {})[id(array)])
            hold.release()
        self._undo.apply()
