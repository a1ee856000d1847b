"""Timing a script's updates, with as little change to it as can be."""

import gc
import inspect
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import mxnet as mx
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.comm.job import current_group
from hvdgluon.tensors.watching import parameters_of
from hvdgluon.tools.measure.laps import BLOCKS, Recorder
from hvdgluon.tools.measure.loop import straggle
from hvdgluon.tools.measure.script.watcher import Watcher, around
from hvdgluon.tools.measure.trainers import our_trainer, store_mode
from hvdgluon.trainers.batch_norm.convert import convert_layers_of


class Stopwatch(Watcher):
    """Waiting for data is the time from the end of a step to the next forward pass.

    A trainer may only queue its work. It is waited for at the ends of a few blocks of steps,
    since a wait in each step would take away its overlap with loading. Only the gap after such
    a wait is free of the step's own work, so it limits the gaps that follow.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        orders, contender = self.orders, self.orders.contender
        self._recorder = Recorder()
        self._lap_began = self._compute_began = time.perf_counter()
        self._idle_since: float | None = None
        self._engine_is_idle = False
        self._clean_gap = 0.0
        self._inferences, self._usual_inferences = 0, float("inf")
        self._interrupted = False
        lengths = (len(range(block, orders.steps, BLOCKS)) for block in range(BLOCKS))
        self._block_ends = {orders.warm_up}
        for length in lengths:
            self._block_ends.add(max(self._block_ends) + length)
        is_last = 0 < int(os.environ["HVDGLUON_RANK"]) == contender.workers - 1
        self._slowdown = orders.straggler if is_last else 1
        if not contender.stock and not orders.keeps_trainer and contender.mode != "sync":
            around(hg.Trainer, "__init__", self._build_in_mode)
            if not contender.is_synchronous:
                hg.init(kvstore=store_mode(contender))
        if contender.sync_batch_norm:
            around(hg.Trainer, "__init__", _build_with_sync_batch_norm)

    def on_record(self) -> None:
        if self._idle_since is not None:
            gap = time.perf_counter() - self._idle_since
            if self._slowdown > 1:
                mx.nd.waitall()  # or what is left of the step before would be slowed too
            self._compute_began = time.perf_counter()
            if self._engine_is_idle:
                self._clean_gap = gap
            self._recorder.add_data(min(gap, self._clean_gap))
            self._idle_since, self._engine_is_idle = None, False

    def on_inference(self) -> None:
        self.on_record()
        self._inferences += 1
        if self._inferences > self._usual_inferences and not self._interrupted:
            self._begin_evaluation()

    def run_step(self, trainer: gluon.Trainer, count: Any, run: Callable[[], None]) -> None:
        self._idle_since = None
        if self._slowdown > 1:
            straggle(self._compute_began, self._slowdown)
        self._recorder.watch(trainer)
        run()
        self._idle_since = time.perf_counter()

    def on_update(self, samples: float) -> bool:
        warm_up = self.orders.warm_up
        if self.updates in self._block_ends or self._interrupted:
            mx.nd.waitall()
            self._engine_is_idle = True
        if self.updates > warm_up:
            seconds = time.perf_counter() - self._lap_began
            self._recorder.end_lap(seconds, samples, self._interrupted)
        elif self.updates == warm_up:
            gc.collect()  # or its first pass over the imports stalls some step for 0.1 s
            self._recorder.drop_lap()
            self._recorder.start_traffic()
        # Some scripts run a net outside record() in every step, as a GAN may.
        self._usual_inferences = min(self._usual_inferences, self._inferences)
        self._inferences, self._interrupted = 0, False
        self._lap_began = self._idle_since = time.perf_counter()
        return self.updates >= warm_up + self.orders.steps

    def finish(self) -> str | None:
        orders = self.orders
        if self.updates < orders.warm_up + orders.steps:
            return (
                f"The script ended early, after {self.updates} of {orders.warm_up} + "
                f"{orders.steps} updates. Give it more epochs, or lower --steps or --warm-up."
            )
        self._recorder.stop_traffic()
        self.reporter.send("laps", laps=asdict(self._recorder.laps()))
        return None

    def _begin_evaluation(self) -> None:
        """This lap will be left out, so the work that is still queued goes to the one before."""
        self._interrupted, began = True, time.perf_counter()
        mx.nd.waitall()
        self._recorder.prolong_last_lap(time.perf_counter() - began)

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
