"""What one rank reports of each step and update, for `check` to judge."""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

import hvdgluon as hg
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.watching import listen_to_operators, parameters_of
from hvdgluon.tools.measure.check.inputs import InputLog
from hvdgluon.tools.measure.check.loss_terms import LossTracer
from hvdgluon.tools.measure.check.trainer_log import Pass, TrainerLog, weight_digests
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.watcher import Watcher, around, is_accumulating

_MOST_STEPS = 200


class Observer(Watcher):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._tracer, self._inputs = LossTracer(), InputLog(lambda: not self.in_step)
        self._logs: dict[gluon.Trainer, TrainerLog] = {}
        self._multipliers: weakref.WeakKeyDictionary[Any, dict[str, str]]
        self._multipliers = weakref.WeakKeyDictionary()
        self._last_passes: list[Pass] = []
        self._deadline = 0.0
        listen_to_operators(self._on_operator)
        around(gluon.Block, "__call__", self._call_block)
        around(autograd, "backward", self._run_backward)
        around(NDArray, "backward", self._run_backward)
        around(gluon.Trainer, "__init__", self._build)
        around(mx.optimizer.Optimizer, "set_learning_rate", self._set_learning_rate)
        around(gluon.Parameter, "__setattr__", self._set_attribute)
        for kind in (gluon.Trainer, hg.Trainer):
            around(kind, "allreduce_grads", self._allreduce_grads)

    def run_step(self, trainer: gluon.Trainer, count: Any, run: Callable[[], None]) -> None:
        log = self._logs[trainer]
        number = list(self._logs).index(trainer)
        log.begin_step(count, self._last_passes)
        if log.is_at_first_update:
            self.reporter.send("start", trainer=number, **log.start())
        run()
        if not is_accumulating(trainer):
            self.reporter.send("step", trainer=number, **log.end_update(self._multipliers))
        if not self.is_recording:
            self._tracer.forget()

    def on_update(self, samples: float) -> bool:
        if self.updates == 1:
            self._deadline = time.monotonic() + self.orders.seconds
        weights = [p for trainer in self._logs for p in parameters_of(trainer)]
        self.reporter.send("update", samples=samples, **self._inputs.take(weights))
        has_time = time.monotonic() < self._deadline and self.updates < _MOST_STEPS
        return self.updates >= self.orders.steps and not has_time

    def finish(self) -> str | None:
        trained = {p for trainer in self._logs for p in parameters_of(trainer)}
        used = dict.fromkeys(p for net in self._inputs.nets for p in net.collect_params().values())
        others = [p for p in used if p not in trained]
        self.reporter.send("untrained", weights=weight_digests(others))
        return None

    def _on_operator(self, names: set[str], inputs: Any, attributes: Any, output: Any) -> None:
        if not self.in_step:
            self._inputs.note_operator(names, attributes, output)
            if self.is_recording:
                self._tracer.note_operator(names, inputs, attributes, output)

    def _run_backward(self, backward: Any, heads: Any, *args: Any, **options: Any) -> None:
        weights = args[0] if args else options.get("head_grads", options.get("out_grad"))
        run, heads = partial(backward, heads, *args, **options), list(arrays_in(heads))
        given = list(arrays_in(weights))
        given = given if len(given) == len(heads) else [None] * len(heads)
        self._last_passes = [
            Pass.of(head, self._tracer.terms_of(head), weight)
            for head, weight in zip(heads, given, strict=True)
        ]
        before = {log: log.gradient_size() for log in self._logs.values()}
        run()
        for log, size in before.items():
            log.note_backward(self._last_passes, size)

    def _call_block(self, call: Any, block: gluon.Block, *inputs: Any) -> Any:
        output = call(block, *inputs)
        if self.is_recording:
            self._tracer.note_block(block, inputs, output)
        if not self.in_block and not isinstance(block, gluon.loss.Loss):
            self._inputs.note_call(block, inputs, output)
        return output

    def _build(self, build: Any, trainer: gluon.Trainer, *args: Any, **options: Any) -> None:
        build(trainer, *args, **options)
        self._logs.setdefault(trainer, TrainerLog(trainer))

    def _set_learning_rate(self, set_rate: Any, optimizer: Any, lr: float) -> None:
        set_rate(optimizer, lr)
        for trainer, log in self._logs.items():
            if trainer.optimizer is optimizer:
                log.rate_set_at = sources.place_of_call()["at"]

    def _set_attribute(self, assign: Any, parameter: Any, name: str, value: Any) -> None:
        assign(parameter, name, value)
        if name in ("lr_mult", "wd_mult") and value != 1:
            self._multipliers.setdefault(parameter, {})[name] = sources.place_of_call()["at"]

    def _allreduce_grads(self, allreduce: Any, trainer: gluon.Trainer) -> None:
        with self._logs[trainer].summing():
            allreduce(trainer)
