"""Following a script's forward passes and updates, whichever trainer it uses."""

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
from hvdgluon.launch.exits import exit_now
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.tensors.parameters import is_initialized
from hvdgluon.tensors.watching import parameters_of
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.protocol import About, Enough, Orders, Reporter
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
    """With several trainers, an update ends at each step of the one that steps most often."""

    def __init__(self, orders: Orders, reporter: Reporter, drop_in: DropIn) -> None:
        self.orders, self.reporter = orders, reporter
        self.updates = 0
        self.samples = SampleCount()
        self.trainers: list[gluon.Trainer] = []
        """Those that have stepped, in that order."""
        self.in_step = False
        self._drop_in = drop_in
        self.is_recording = False
        self.in_block = False
        self._lead: gluon.Trainer | None = None
        self._since_lead: list[gluon.Trainer] = []
        self._finished = False
        around(gluon.Block, "__call__", self._note_block)
        around(autograd, "set_recording", self._set_recording)
        around(autograd, "backward", self._backward)
        around(NDArray, "backward", self._backward)
        around(mx.mod.Module, "update", self._refuse_module)
        for kind in (gluon.Trainer, StockCompatibleTrainer):
            around(kind, "update", self._step)
        for kind in (gluon.Trainer, BaseTrainer):
            around(kind, "step", self._step)

    @abstractmethod
    def run_step(self, trainer: gluon.Trainer, count: Any, run: Callable[[], None]) -> None: ...

    @abstractmethod
    def on_update(self, samples: float) -> bool:
        """True once it has seen enough."""

    @abstractmethod
    def finish(self) -> str | None:
        """Send what is left to report. Returns why it is too little, if it is."""

    def on_record(self) -> None:  # noqa: B027 (optional)
        """The script has entered autograd.record()."""

    def on_inference(self) -> None:  # noqa: B027 (optional)
        """The script is about to call a net outside autograd.record()."""

    def script_has_ended(self) -> None:
        never = (
            "The script ended without a step of a gluon.Trainer or of one of hvdgluon's trainers. "
            "Pass it the arguments that make it train."
        )
        if not self._finished:
            self._end(None if self.updates else never, early=True)

    def describe(self) -> None:
        ours = [trainer for trainer in self.trainers if isinstance(trainer, BaseTrainer)]
        written_for = self._drop_in.engine
        if any(not _is_stand_in(trainer) for trainer in ours) or (has_joined() and not written_for):
            written_for = "hvdgluon"
        modes = {hg.AsyncTrainer: "async", hg.ElasticTrainer: "easgd"}
        mode = next((m for k, m in modes.items() if any(isinstance(t, k) for t in ours)), "sync")
        trained = {p for t in self.trainers for p in parameters_of(t) if p.grad_req != "null"}
        weights = list(filter(is_initialized, trained))
        files = users_files()
        about = About(
            written_for or ("one process" if self.trainers else None),
            mode,
            needs_servers=mode != "sync" or any(map(_updates_on_our_servers, ours)),
            parameters=sum(math.prod(weight.shape) for weight in weights),
            device=", ".join(sorted({str(ctx) for weight in weights for ctx in weight.list_ctx()}))
            or None,
            counting=self.samples.rule if self.trainers else None,
            sources=sources.digest_of_files(files),
            rate_changes=list(sources.calls_of("set_learning_rate", files)),
        )
        self.reporter.send("about", **asdict(about))

    def _note_block(self, call: Any, block: gluon.Block, *inputs: Any) -> Any:
        if self.in_block:
            return call(block, *inputs)
        if not isinstance(block, gluon.loss.Loss):
            if self.is_recording:
                self.samples.note_input(inputs)
            else:
                self.on_inference()
        self.in_block = True
        try:
            return call(block, *inputs)
        finally:
            self.in_block = False

    def _set_recording(self, set_recording: Callable[[bool], bool], is_recording: bool) -> bool:
        self.is_recording = is_recording
        if is_recording and not self.in_block and not self.in_step:
            self.on_record()
        return set_recording(is_recording)

    def _backward(
        self, backward: Callable[..., None], heads: Any, *args: Any, **options: Any
    ) -> None:
        self.samples.note_backward(heads)
        backward(heads, *args, **options)

    def _refuse_module(self, *_: Any) -> None:
        self._end("The script trains a Module, and only Gluon's trainers can be watched.", True)
        raise Enough

    def _step(self, step: Any, trainer: Any, batch_size: Any, *args: Any, **options: Any) -> None:
        if self._finished:  # the script has caught Enough
            exit_now(0)
        if self.in_step:
            return step(trainer, batch_size, *args, **options)
        self.in_step = True
        try:
            self.run_step(trainer, batch_size, lambda: step(trainer, batch_size, *args, **options))
            if trainer not in self.trainers:
                self.trainers.append(trainer)
                self.samples.note_devices(len(parameters_of(trainer)[0].list_ctx()))
                self.describe()
            if not is_accumulating(trainer):
                self._count_update(trainer)
        finally:
            self.in_step = False
        return None

    def _count_update(self, trainer: gluon.Trainer) -> None:
        samples = self.samples.take()
        if self._lead not in (None, trainer) and trainer not in self._since_lead:
            self._since_lead.append(trainer)
            return
        self._lead, self._since_lead = trainer, []
        self.updates += 1
        if self.on_update(samples):
            self._end(None, early=False)
            raise Enough

    def _end(self, problem: str | None, early: bool) -> None:
        self._finished = True
        self.describe()
        self.reporter.send("end", problem=problem or self.finish(), early=early)


def is_accumulating(trainer: Any) -> bool:
    return getattr(trainer, "has_open_window", False)


def _is_stand_in(trainer: gluon.Trainer) -> bool:
    return any(kind.__module__.startswith("hvdgluon.drop_in.") for kind in type(trainer).__mro__)


def _updates_on_our_servers(trainer: Any) -> bool:
    return isinstance(trainer, hg.Trainer) and trainer._options.update_on_kvstore  # noqa: SLF001
