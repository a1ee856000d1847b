"""The sums that batch norm across ranks asks for, from MXNet's threads.

The engine runs those operators one at a time, in the order in which the script queued them. So the
n-th sum of one rank belongs to the same layer and the same pass as the n-th of another. Each sum
travels with headers, which check that. In shared memory, the compiled operator comes here only if
they differ.

A rank without a batch has gone on to its next collective call. From there it adds zeros to the
others' sums, and afterwards it takes over their running statistics.
"""

import atexit
import ctypes
import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import waitall

from hvdgluon.comm import background
from hvdgluon.comm.headers import Flag, Header, name_ranks
from hvdgluon.errors import JobError
from hvdgluon.tensors.batch_norm import LAYER_MARKS, MEETING, NOT_POSTED, Sum
from hvdgluon.tensors.parameters import is_initialized, set_weight, weight_arrays

if TYPE_CHECKING:
    from hvdgluon.comm.group import Group

_SUM, _END_OF_BATCH = "sync_batch_norm", "end of a batch"
_SAME_PASSES = "With sync_batch_norm, all ranks must make the same passes in training mode."


def wait_for_operators() -> None:
    if MEETING.passes:
        waitall()


atexit.register(wait_for_operators)
# At a fork MXNet waits for its operators with the interpreter locked, and these need it.
os.register_at_fork(
    before=wait_for_operators, after_in_child=lambda: setattr(MEETING, "is_direct", False)
)


class OperatorSums:
    def __init__(self, group: "Group") -> None:
        self.is_used = False
        self.keeps_contexts_apart = False
        """Each context's pass meets that of the other ranks, as a single process's would."""
        self._group = group
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._statistics: weakref.WeakValueDictionary[int, Parameter]
        self._statistics = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._turnouts: dict[int, set[frozenset[int]]] = defaultdict(set)
        """By layer, the sets of ranks that have run it since the last collective call."""
        self._error: Exception | None = None

    def connect(self) -> None:
        """Have the compiled operator meet this group's ranks."""
        group = self._group
        MEETING.rank, MEETING.size = group.rank, group.size
        MEETING.background_jobs = ctypes.addressof(background.open_jobs)
        MEETING.sum = Sum(self._sum_for_c)
        MEETING.header[:] = Header(_SUM, flags=Flag.SENT).pack()
        if group.is_in_shared_memory and group.sharing.header_group:
            group.sharing.header_group.open_to(MEETING)
        self._set_error(None)

    def register(self, statistics: Iterable[Parameter]) -> None:
        """The running statistics that a rank without a batch takes over. All ranks call it."""
        known = set(self._statistics.values())
        for parameter in statistics:
            self.is_used = True
            if parameter not in known:
                self._statistics[next(self._numbers)] = parameter

    def sum(
        self, layer: int, values: np.ndarray, ranks_in_forward: int = 0, missing: int = NOT_POSTED
    ) -> int:
        """Sum `values` in place, and return how many ranks took part. Backward passes that number.

        An operator cannot raise, so a failure leaves NaN in `values`, and the script's next
        collective call raises it.
        """
        if os.getpid() != self._pid:  # a loader's worker is no rank
            return 0
        flags, sent = Flag.NONE, None
        if values.dtype == np.float64:
            flags = Flag.FLOAT64
        elif len(values) <= self._group.header_exchange.room:
            flags, sent = Flag.SENT, values
        header = Header(_SUM, layer, flags, detail=len(values), row_count=ranks_in_forward)
        with self._lock:
            try:
                if self._error is None:
                    background.finish()
                    return self._sum(self._group.exchange_once(header, sent, missing), values)
            except Exception as error:
                self._set_error(error)
        values[:] = np.nan
        return 0

    def finish(self) -> None:
        """Wait for the operators, and raise what has failed in them."""
        wait_for_operators()
        if error := self._error:
            self._set_error(None)
            raise error

    def end_batch(self) -> None:
        """For a step that makes no collective call, so that no pass meets the next batch's."""
        self.finish()
        header = Header(_END_OF_BATCH)
        self.serve(header, self._group.exchange_once(header))

    def serve(self, own: Header, headers: list[Header]) -> list[Header]:
        """Repeat the header of a collective call until no rank is in an earlier batch."""
        while True:
            calls = {header.call for header in headers}
            if _SUM in calls:
                self._sum(headers, None)
            else:
                self._catch_up(headers)
                if own.call == _END_OF_BATCH or _END_OF_BATCH not in calls:
                    return headers
            headers = self._group.exchange_once(own)

    def _sum_for_c(self, layer: int, pointer: Any, count: int, ranks: int, missing: int) -> int:
        return self.sum(layer, np.ctypeslib.as_array(pointer, (count,)), ranks, missing)

    def _set_error(self, error: Exception | None) -> None:
        self._error = error
        MEETING.is_direct = self._group.is_in_shared_memory and error is None

    def _sum(self, headers: Sequence[Header], values: np.ndarray | None) -> int:
        present = frozenset(rank for rank, header in enumerate(headers) if header.call == _SUM)
        asked, *others = {headers[rank] for rank in present}
        if others:
            self._forget_turnouts()
            raise JobError(
                f"The ranks are in different batch-norm layers. {_SAME_PASSES} Run a pass of one "
                "rank alone outside autograd.record() and autograd.train_mode()."
            )
        if asked.row_count not in (0, len(present)):
            self._forget_turnouts()
            raise JobError(
                "Some rank ran a forward pass through synchronised batch norm, but not its "
                "backward pass, which the other ranks' gradients need. Call backward() on every "
                "rank that had a batch, even if its loss is zero."
            )
        self._turnouts[asked.subject].add(present)
        dtype = np.float64 if asked.flags & Flag.FLOAT64 else np.float32
        values = np.zeros(asked.detail, dtype) if values is None else values
        if asked.flags & Flag.SENT:
            self._group.header_exchange.read_sum(sorted(present), values)
        else:
            self._group.sum_in_place(values, _SUM)
            self._group.header_exchange.make_room(len(values) if dtype is np.float32 else 0)
        return len(present)

    def _forget_turnouts(self) -> None:
        self._turnouts = defaultdict(set)
        ctypes.memset(MEETING.all_took_part, 0, LAYER_MARKS)

    def _catch_up(self, headers: Sequence[Header]) -> None:
        for layer, of_layer in self._turnouts.items():
            if MEETING.all_took_part[layer % LAYER_MARKS]:
                of_layer.add(frozenset(range(len(headers))))
        by_layer = self._turnouts.values()
        self._forget_turnouts()
        turnouts = [ranks for of_layer in by_layer for ranks in of_layer]
        if all(len(ranks) == len(headers) for ranks in turnouts):
            return
        for of_layer in by_layer:
            some = frozenset.union(*of_layer) - frozenset.intersection(*of_layer)
            if unclear := sorted(rank for rank in some if not headers[rank].flags & Flag.JOINED):
                raise JobError(
                    f"On {name_ranks(unclear)}, the net made fewer passes than on the others, and "
                    f"nothing tells which batch was left out. {_SAME_PASSES} To accumulate with a "
                    "batch missing, pass the trainer accumulate=, and call step(0) for that batch."
                )
        # A rank that has left never comes back before the next call, so one has seen every sum.
        source = min(frozenset.intersection(*turnouts))
        known = dict(self._statistics)
        own = {n: weight_arrays(p)[0].asnumpy() for n, p in known.items() if is_initialized(p)}
        everyone = self._group.gather_at_once(own, _SUM)
        for number in known.keys() & everyone[source].keys():
            if not np.array_equal(own.get(number, ()), everyone[source][number]):
                set_weight(known[number], everyone[source][number])
