"""Following a script's forward passes and updates, whichever trainer or Module it uses."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

import hvdgluon as hg
from hvdgluon.comm.job import has_joined
from hvdgluon.drop_in.replacements import DropIn
from hvdgluon.hooks import replace
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.tensors.learners import Learner, devices_of, given_optimizer, weights_of
from hvdgluon.tools.measure.connection import Connection, Message
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.protocol import About, Orders
from hvdgluon.tools.measure.script.samples import SampleCount
from hvdgluon.trainers.base import BaseTrainer
from hvdgluon.users_code import users_files


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls from the main thread become `wrapper(original, *arguments)`."""
    main_thread = threading.main_thread().ident

    def in_main_thread(original: Any, *args: Any, **options: Any) -> Any:
        if threading.get_ident() != main_thread:
            return original(*args, **options)
        return wrapper(original, *args, **options)

    replace(owner, name, in_main_thread)


class Watcher(ABC):
    """With several learners, an update ends at each step of the one that steps most often."""

    def __init__(self, orders: Orders, connection: Connection, drop_in: DropIn) -> None:
        self.orders, self.connection, self.drop_in = orders, connection, drop_in
        self.order: Message = {"steps": orders.steps}
        self.updates = self.updates_in_turn = 0
        self.samples = SampleCount()
        self.learners: list[Learner] = []
        """Those that have stepped, in that order."""
        self.in_step = self.in_block = self.is_recording = False
        self._lead: Learner = None
        self._since_lead: list[Learner] = []
        self._modules: dict[int, mx.mod.Module] = {}
        around(gluon.Block, "__call__", self._note_block)
        around(autograd, "set_recording", self._set_recording)
        around(autograd, "backward", self._backward)
        around(NDArray, "backward", self._backward)
        around(mx.mod.Module, "forward", self._forward_module)
        around(mx.mod.Module, "update", self._update_module)
        for kind in (gluon.Trainer, StockCompatibleTrainer):
            around(kind, "update", self._step_trainer)
        for kind in (gluon.Trainer, BaseTrainer):
            around(kind, "step", self._step_trainer)

    @abstractmethod
    def run_step(self, learner: Learner, count: Any, run: Callable[[], None]) -> None:
        """`count` is the argument of step(). A Module has None."""

    @abstractmethod
    def report(self) -> Message:
        """The answer to the order."""

    def on_update(self, samples: float) -> bool:
        """True once the order is carried out."""
        return self.updates_in_turn >= self.order["steps"]

    def on_order(self) -> None:  # noqa: B027 (optional)
        """A new `order` has come."""

    def on_training_pass(self) -> None:  # noqa: B027 (optional)
        """The script is about to enter autograd.record(), or to run a Module for training."""

    def on_inference(self, net: Any) -> None:  # noqa: B027 (optional)
        """The script is about to run a net in any other way."""

    def end_turn(self) -> None:
        self.connection.answer(**self.report())

    def describe(self) -> None:
        ours = [learner for learner in self.learners if isinstance(learner, BaseTrainer)]
        written_for = self.drop_in.engine
        if any(not _is_stand_in(trainer) for trainer in ours) or (has_joined() and not written_for):
            written_for = "hvdgluon"
        modes = {hg.AsyncTrainer: "async", hg.ElasticTrainer: "easgd"}
        mode = next((m for k, m in modes.items() if any(isinstance(t, k) for t in ours)), "sync")
        weights = (weight for learner in self.learners for weight in weights_of(learner))
        trained = {weight.name: math.prod(weight.shape) for weight in weights if weight.gradients}
        devices = {str(ctx) for learner in self.learners for ctx in devices_of(learner)}
        about = About(
            written_for or ("one process" if self.learners else None),
            mode,
            needs_servers=mode != "sync" or any(map(_updates_on_our_servers, ours)),
            parameters=sum(trained.values()),
            device=", ".join(sorted(devices)) or None,
            counting=self.samples.rule if self.learners else None,
            has_module=bool(self._modules),
            sources=sources.digest_of_files(users_files()),
        )
        self.connection.tell("about", about=asdict(about))

    def _note_block(self, call: Any, block: gluon.Block, *inputs: Any) -> Any:
        if self.in_block:
            return call(block, *inputs)
        if not isinstance(block, gluon.loss.Loss):
            if self.is_recording:
                self.samples.note_input(inputs)
            elif not _is_transform(block):
                self.on_inference(block)
        self.in_block = True
        try:
            return call(block, *inputs)
        finally:
            self.in_block = False

    def _set_recording(self, set_recording: Callable[[bool], bool], is_recording: bool) -> bool:
        was_recording, self.is_recording = self.is_recording, is_recording
        if is_recording and not was_recording and not self.in_block and not self.in_step:
            self.on_training_pass()
        return set_recording(is_recording)

    def _backward(
        self, backward: Callable[..., None], heads: Any, *args: Any, **options: Any
    ) -> None:
        self.samples.note_backward(heads)
        backward(heads, *args, **options)

    def _forward_module(self, forward: Any, module: Any, batch: Any, is_train: Any = None) -> None:
        if module.for_training if is_train is None else is_train:
            self.on_training_pass()
            self.samples.note_batch(batch, module.data_shapes)
        else:
            self.on_inference(module)
        forward(module, batch, is_train)

    def _update_module(self, update: Any, module: mx.mod.Module) -> None:
        first = self._modules.setdefault(id(given_optimizer(module)), module)
        self._step(first, None, lambda: update(module))

    def _step_trainer(
        self, step: Any, trainer: Any, batch_size: Any, *args: Any, **options: Any
    ) -> None:
        self._step(trainer, batch_size, lambda: step(trainer, batch_size, *args, **options))

    def _step(self, learner: Learner, count: Any, run: Callable[[], None]) -> None:
        if self.in_step:
            run()
            return
        self.in_step = True
        try:
            self.run_step(learner, count, run)
            if learner not in self.learners:
                self.learners.append(learner)
                self.samples.note_devices(len(devices_of(learner)))
                self.describe()
            if not is_accumulating(learner):
                self._count_update(learner)
        finally:
            self.in_step = False

    def _count_update(self, learner: Learner) -> None:
        samples = self.samples.take()
        if self._lead not in (None, learner) and learner not in self._since_lead:
            self._since_lead.append(learner)
            return
        self._lead, self._since_lead = learner, []
        self.updates += 1
        self.updates_in_turn += 1
        if self.on_update(samples):
            self.end_turn()
            self.order, self.updates_in_turn = self.connection.receive(), 0
            self.on_order()


def is_accumulating(learner: Learner) -> bool:
    return getattr(learner, "has_open_window", False)


def _is_transform(block: gluon.Block) -> bool:
    """A loader without workers calls its transforms, which are blocks too, in the main thread."""
    return ".data." in type(block).__module__


def _is_stand_in(trainer: gluon.Trainer) -> bool:
    return any(kind.__module__.startswith("hvdgluon.drop_in.") for kind in type(trainer).__mro__)


def _updates_on_our_servers(trainer: Any) -> bool:
    return isinstance(trainer, hg.Trainer) and trainer._options.update_on_kvstore  # noqa: SLF001
