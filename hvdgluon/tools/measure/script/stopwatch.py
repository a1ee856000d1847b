"""Timing a script's updates, with as little change to it as can be."""

import gc
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.comm.job import current_group
from hvdgluon.data.prefetch import Prefetcher
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.tensors.learners import Learner, devices_of
from hvdgluon.tensors.watching import FETCHES, parameters_of
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.laps import Recorder, memory_report
from hvdgluon.tools.measure.loop import straggle
from hvdgluon.tools.measure.script.watcher import Watcher, around
from hvdgluon.tools.measure.trainers import our_trainer, store_mode
from hvdgluon.trainers.batch_norm.convert import convert_layers_of


class Stopwatch(Watcher):
    """A script may never wait for its work, so a turn's timed steps lie between two waits.

    The part "data" runs from the request for a batch to the next forward pass. With a loader of
    the script's own making, it begins at the end of the step.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        orders, contender = self.orders, self.orders.contender
        self._compute_began = time.perf_counter()
        self._inferences, self._usual_inferences = 0, float("inf")
        self._evaluated_at = -2
        self._after_step = "data"
        self._is_warm = False
        is_last = 0 < self.connection.rank == contender.workers - 1
        self._slowdown = orders.straggler if is_last else 1
        self.on_order()
        for owner, name in (*FETCHES, (Prefetcher, "__next__")):
            around(owner, name, self._fetch)
        around(gluon.data.BatchSampler, "__iter__", self._sample)
        for kind in (gluon.Trainer, hg.Trainer, StockCompatibleTrainer):
            around(kind, "allreduce_grads", self._allreduce_grads)
        if not contender.stock and not orders.keeps_trainer and contender.mode != "sync":
            around(hg.Trainer, "__init__", self._build_in_mode)
            if not contender.is_synchronous:
                hg.init(kvstore=store_mode(contender))
        if contender.sync_batch_norm:
            around(hg.Trainer, "__init__", _build_with_sync_batch_norm)

    def on_order(self) -> None:
        self._recorder = Recorder(self.learners, self.order.get("split", False))
        self._recorder.part = self._after_step
        self._deadline = time.perf_counter() + self.order.get("seconds", 0)

    def on_training_pass(self) -> None:
        if self._recorder.part != "compute":
            if self._slowdown > 1:
                mx.nd.waitall()  # or what is left of the step before would be slowed too
            self._recorder.enter("compute")
            self._compute_began = time.perf_counter()

    def on_inference(self, net: Any) -> None:
        self.on_training_pass()
        self._inferences += 1
        if self._inferences > self._usual_inferences and self._evaluated_at != self.updates:
            self._evaluated_at = self.updates
            self._recorder.wait(charged=True)  # this lap will be left out

    def run_step(self, learner: Learner, count: Any, run: Callable[[], None]) -> None:
        self._enter_step()
        run()
        self._recorder.enter(self._after_step)

    def on_update(self, samples: float) -> bool:
        lead_in = self.order.get("lead_in", 0)
        if self.updates_in_turn == lead_in:
            self._recorder.wait()
        # In the step after an evaluation, the ranks may wait for one that took longer over it.
        is_plain = self.updates > self._evaluated_at + 2
        self._recorder.end_lap(samples, counts=is_plain and self.updates_in_turn > lead_in)
        # Some scripts run a net outside record() in every step, as a GAN may.
        self._usual_inferences = min(self._usual_inferences, self._inferences)
        self._inferences = 0
        has_steps = self.updates_in_turn >= lead_in + self.order["steps"]
        return has_steps and time.perf_counter() >= self._deadline

    def report(self) -> Message:
        self._recorder.wait(charged=True)
        report = self._recorder.report()
        if not self._is_warm:
            self._is_warm = True
            gc.collect()  # or its first pass over the imports stalls some step for 0.1 s
            report["memory"] = memory_report([c for own in self.learners for c in devices_of(own)])
        return report

    def _enter_step(self) -> None:
        if self._recorder.part == "compute":
            straggle(self._compute_began, self._slowdown)
        self._recorder.enter("step")

    def _allreduce_grads(self, allreduce: Any, trainer: gluon.Trainer) -> None:
        self._enter_step()
        allreduce(trainer)

    def _fetch(self, fetch: Any, iterator: Any) -> Any:
        self._after_step = "other"
        self._recorder.enter("data")
        return fetch(iterator)

    def _sample(self, start: Any, sampler: Any) -> Iterator[Any]:
        batches = start(sampler)
        while (batch := self._fetch(lambda own: next(own, None), batches)) is not None:
            yield batch

    def _build_in_mode(self, build: Any, trainer: Any, *args: Any, **options: Any) -> None:
        kind, changes = our_trainer(self.orders.contender)
        given = inspect.signature(build).bind(trainer, *args, **options).arguments
        del given["self"]
        if kind is hg.Trainer:
            exclusive = ("compression", "compression_params", "update_on_kvstore", "shared_memory")
            build(trainer, **given | dict.fromkeys(exclusive) | changes)
        else:
            trainer.__class__ = kind
            common = (given["params"], given["optimizer"], given.get("optimizer_params"))
            trainer.__init__(*common, **changes)


def _build_with_sync_batch_norm(build: Any, trainer: Any, *args: Any, **options: Any) -> None:
    build(trainer, *args, **options)
    convert_layers_of(current_group(), parameters_of(trainer))
