"""Updates on the workers: the ranks sum their gradients, and all take the same step."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from hvdgluon.comm.headers import Flag
from hvdgluon.optim.device import DeviceOptimizer
from hvdgluon.optim.fused import FusedOptimizer
from hvdgluon.optim.settings import is_built_in
from hvdgluon.optim.state import Snapshot, States, snapshot_of
from hvdgluon.optim.undo import Undo
from hvdgluon.tensors.optimizers import loss_scaler
from hvdgluon.tensors.rows import SparseGradients
from hvdgluon.trainers.base import TrainerContext
from hvdgluon.trainers.synchronous.overlap.stream import Stream, open_stream
from hvdgluon.trainers.synchronous.reducers import Reducer
from hvdgluon.trainers.synchronous.strategy import UpdateStrategy
from hvdgluon.trainers.synchronous.work.base import Plan, Work
from hvdgluon.trainers.synchronous.work.fused import FusedUpdate
from hvdgluon.trainers.synchronous.work.operators import OperatorUpdate


class WorkerStrategy(UpdateStrategy):
    def __init__(
        self,
        context: TrainerContext,
        reducer: Reducer,
        optimizer: FusedOptimizer | DeviceOptimizer,
        clip_norm: float | None,
    ) -> None:
        super().__init__(context, reducer.buffer, clip_norm)
        self.name = reducer.name + optimizer.suffix
        self.transfer = reducer.transfer
        self.optimizer = optimizer
        self._reducer, self._stream = reducer, open_stream(context.group, reducer)

    def summing(self) -> tuple[Reducer, Stream | None]:
        return self._reducer, self._stream

    def begin(
        self, param_indices: Collection[int], updates: bool, may_send: bool
    ) -> tuple[int, int]:
        sent = Flag.SENT if self._reducer.begin(may_send) else Flag.NONE
        flags, row_count = self.inspect_rows(self.buffer.rows, param_indices, updates)
        return flags | sent, row_count

    def discard(self) -> None:
        self._reducer.discard()

    def update(self, plan: Plan) -> Work:
        if isinstance(self.optimizer, FusedOptimizer):
            return FusedUpdate(self, plan, self.optimizer)
        return OperatorUpdate(self, plan, self.optimizer)

    def can_queue(self) -> bool:
        """Only if a skipped update can be taken back."""
        if isinstance(self.optimizer, FusedOptimizer):
            return True
        optimizer = self.context.optimizer
        # A loss scaler overflows on purpose, and a user's optimizer may keep state anywhere.
        # Stock's step waits for the scaler's verdict too.
        if loss_scaler(self.context.trainer) and not is_built_in(optimizer):
            return False
        return Undo(optimizer, self.optimizer.states).is_complete

    def counting(self) -> AbstractContextManager[None]:
        """Around the call in which the optimizer counts an update."""
        return nullcontext()

    def update_elsewhere(self, plan: Plan, rows: SparseGradients, scale: float) -> None:
        """The weights that this worker does not hold."""

    def snapshot(self) -> Snapshot:
        context = self.context
        return snapshot_of(
            context.optimizer, len(context.parameters), self.optimizer.export_states()
        )

    def import_states(self, states: States) -> None:
        self.optimizer.import_states(states)
