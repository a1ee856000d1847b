"""The sums that batch norm across ranks asks for, from MXNet's threads.

The engine runs those operators one at a time, in the order in which the script queued them. So the
n-th sum of one rank belongs to the same layer and the same pass as the n-th of another. Each sum
begins with headers, which check that.

A rank without a batch has gone on to its next collective call. From there it adds zeros to the
others' sums, and afterwards it takes over their running statistics.
"""

import atexit
import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import waitall

from hvdgluon.comm import background
from hvdgluon.comm.headers import Flag, Header, name_ranks
from hvdgluon.errors import JobError
from hvdgluon.tensors.parameters import is_initialized, set_weight, weight_arrays

_SUM, _END_OF_BATCH = "sync_batch_norm", "end of a batch"
_SAME_PASSES = "With sync_batch_norm, all ranks must make the same passes in training mode."

operators: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that exist, and so may be queued. Each adds itself."""


def wait_for_operators() -> None:
    if operators:
        waitall()


atexit.register(wait_for_operators)
# At a fork MXNet waits for its operators with the interpreter locked, and these need it.
os.register_at_fork(before=wait_for_operators)


class OperatorSums:
    def __init__(
        self,
        exchange: Callable[[Header], list[Header]],
        sum_in_place: Callable[[np.ndarray, str], None],
        allgather: Callable[[Any, str], list[Any]],
    ) -> None:
        self.is_used = False
        self.keeps_contexts_apart = False
        """Each context's pass meets that of the other ranks, as a single process's would."""
        self._exchange, self._sum_in_place, self._allgather = exchange, sum_in_place, allgather
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._statistics: weakref.WeakValueDictionary[int, Parameter]
        self._statistics = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._turnouts: dict[int, set[frozenset[int]]] = defaultdict(set)
        """By layer, the sets of ranks that have run it since the last collective call."""
        self._error: Exception | None = None

    def register(self, statistics: Iterable[Parameter]) -> None:
        """The running statistics that a rank without a batch takes over. All ranks call it."""
        known = set(self._statistics.values())
        for parameter in statistics:
            self.is_used = True
            if parameter not in known:
                self._statistics[next(self._numbers)] = parameter

    def sum(self, layer: int, values: np.ndarray, ranks_in_forward: int = 0) -> int:
        """Sum `values` in place, and return how many ranks took part. Backward passes that number.

        An operator cannot raise, so a failure leaves NaN in `values`, and the script's next
        collective call raises it.
        """
        if os.getpid() != self._pid:  # a loader's worker is no rank
            return 0
        flags = Flag.FLOAT64 if values.dtype == np.float64 else Flag.NONE
        header = Header(_SUM, layer, flags, detail=len(values), row_count=ranks_in_forward)
        with self._lock:
            try:
                if self._error is None:
                    background.finish()
                    return self._sum(self._exchange(header), values)
            except Exception as error:
                self._error = error
        values[:] = np.nan
        return 0

    def finish(self) -> None:
        """Wait for the operators, and raise what has failed in them."""
        wait_for_operators()
        if error := self._error:
            self._error = None
            raise error

    def end_batch(self) -> None:
        """For a step that makes no collective call, so that no pass meets the next batch's."""
        self.finish()
        header = Header(_END_OF_BATCH)
        self.serve(header, self._exchange(header))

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
            headers = self._exchange(own)

    def _sum(self, headers: Sequence[Header], values: np.ndarray | None) -> int:
        present = frozenset(rank for rank, header in enumerate(headers) if header.call == _SUM)
        asked, *others = {headers[rank] for rank in present}
        if others:
            self._turnouts.clear()
            raise JobError(
                f"The ranks are in different batch-norm layers. {_SAME_PASSES} Run a pass of one "
                "rank alone outside autograd.record() and autograd.train_mode()."
            )
        if asked.row_count not in (0, len(present)):
            self._turnouts.clear()
            raise JobError(
                "Some rank ran a forward pass through synchronised batch norm, but not its "
                "backward pass, which the other ranks' gradients need. Call backward() on every "
                "rank that had a batch, even if its loss is zero."
            )
        self._turnouts[asked.subject].add(present)
        if values is None:
            values = np.zeros(asked.detail, np.float64 if asked.flags else np.float32)
        self._sum_in_place(values, _SUM)
        return len(present)

    def _catch_up(self, headers: Sequence[Header]) -> None:
        by_layer, self._turnouts = self._turnouts.values(), defaultdict(set)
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
        everyone = self._allgather(own, _SUM)
        for number in known.keys() & everyone[source].keys():
            if not np.array_equal(own.get(number, ()), everyone[source][number]):
                set_weight(known[number], everyone[source][number])
