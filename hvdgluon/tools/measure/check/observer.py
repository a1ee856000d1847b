"""What one rank reports of each step and update, for `check` to judge."""

import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.lr_scheduler import LRScheduler
from mxnet.ndarray import NDArray

import hvdgluon as hg
from hvdgluon.stock import StockCompatibleTrainer
from hvdgluon.tensors import learners
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.learners import Learner, gluon_weights, weights_of
from hvdgluon.tensors.watching import hybridized_operators, listen_to_operators, operators_of
from hvdgluon.tools.measure.check import collectives
from hvdgluon.tools.measure.check.digests import weight_digests
from hvdgluon.tools.measure.check.epochs import EpochLog
from hvdgluon.tools.measure.check.inputs import InputLog
from hvdgluon.tools.measure.check.learner_log import LearnerLog
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.watcher import Watcher, around, is_accumulating
from hvdgluon.users_code import users_files

_MEANS = {"mean", "_npi_mean"}
_BY_ARRAY = {"broadcast_div", "elemwise_div", "_npi_true_divide"}
_BY_NUMBER = {"_div_scalar", "_npi_true_divide_scalar"}
_TIMES_NUMBER = {"_mul_scalar", "_npi_multiply_scalar"}
_LEAST_DIVISOR = 2.5  # a half is more often that of a squared error
_OPERATORS_OF_A_LOSS = 8
_MOST_SOURCE_BYTES = 1 << 20


class Observer(Watcher):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._phase = "after the step"
        self._inputs, self._epochs = InputLog(lambda: not self.in_step), EpochLog()
        self.collectives = collectives.CollectiveLog(lambda: None if self.in_step else self._phase)
        self._logs: dict[Any, LearnerLog] = {}
        self._nets: list[Any] = []
        self._multipliers: weakref.WeakKeyDictionary[Any, dict[str, str]]
        self._multipliers = weakref.WeakKeyDictionary()
        self._schedules: list[tuple[LRScheduler, Message]] = []
        self._rates_set_at: set[str] = set()
        self._has_called_a_net = self._is_loss_divided = self._has_sent_sources = False
        listen_to_operators(self._on_operator)
        around(gluon.Block, "__call__", self._call_block)
        around(mx.mod.Module, "forward", self._call_module)
        for owner in (autograd, NDArray, mx.mod.Module):
            around(owner, "backward", self._run_backward)
        around(gluon.Trainer, "__init__", self._build)
        around(mx.mod.Module, "init_optimizer", self._build)
        around(gluon.Trainer, "_init_params", self._copy_first_weights)
        around(LRScheduler, "__init__", self._build_schedule)
        around(mx.optimizer.Optimizer, "set_learning_rate", self._set_learning_rate)
        around(gluon.Parameter, "__setattr__", self._set_attribute)
        for kind in (gluon.Trainer, hg.Trainer, StockCompatibleTrainer):
            around(kind, "allreduce_grads", self._allreduce_grads)
        if self.orders.holds_weights:
            around(gluon.utils, "clip_global_norm", _leave_unclipped)

    def on_training_pass(self) -> None:
        self._epochs.note_pass(trains=True)
        self._phase, self._has_called_a_net = "in the pass", False
        for log in self._logs.values():
            log.before_pass()

    def on_inference(self, net: Any) -> None:
        if net in self._nets:
            self._epochs.note_pass(trains=False)

    def run_step(self, learner: Learner, count: Any, run: Callable[[], None]) -> None:
        log, tell = self._log_of(learner), self.connection.tell
        number = list(self._logs.values()).index(log)
        tell("entering")
        if start := log.before_step(count):
            loops = sources.loops_around(self._epochs.length_of)
            tell("start", learner=number, loops=loops, schedule=self._schedule_of(learner), **start)
        run()
        if not is_accumulating(learner):
            report = log.end_update(self._multipliers)
            tell("step", learner=number, is_loss_divided=self._is_loss_divided, **report)
        self._phase = "after the step"

    def on_update(self, samples: float) -> bool:
        shapes = {weight.shape for own in self.learners for weight in weights_of(own)}
        seen = self._inputs.take(shapes) | self._epochs.take() | self.collectives.take()
        self.connection.tell("update", samples=samples, **seen)
        if not self._has_sent_sources:
            self._has_sent_sources = True
            paths = (path for path in map(Path, users_files()) if path.is_file())
            small = (path for path in paths if path.stat().st_size < _MOST_SOURCE_BYTES)
            files = {sources.shown(str(p)): p.read_bytes().decode("latin-1") for p in small}
            self.connection.tell("sources", files=files, broadcast=[*self.collectives.broadcast])
        return super().on_update(samples)

    def report(self) -> Message:
        trained = {w.parameter for log in self._logs.values() for w in weights_of(log.learner)}
        blocks = (net for net in self._nets if isinstance(net, gluon.Block))
        used = dict.fromkeys(p for net in blocks for p in net.collect_params().values())
        others = gluon_weights([parameter for parameter in used if parameter not in trained])
        return {
            "untrained": [*zip((w.name for w in others), weight_digests(others), strict=True)],
            "unreached_rates": _unreached(("set_learning_rate",), self._rates_set_at),
            "unreached_calls": _unreached(collectives.NAMES, self.collectives.lines),
            **self.collectives.take(),
        }

    def _log_of(self, learner: Learner) -> LearnerLog:
        return self._logs[_key(learner)]

    def _build(self, build: Any, learner: Learner, *args: Any, **options: Any) -> None:
        build(learner, *args, **options)
        self._logs.setdefault(_key(learner), LearnerLog(learner, self.orders.holds_weights))

    def _copy_first_weights(self, copy: Any, trainer: gluon.Trainer) -> None:
        """In its first step, the stock kvstore gives all ranks the weights of rank 0."""
        copy(trainer)
        if trainer not in self.learners and trainer in self._logs:
            self._logs[trainer].keep_initial_weights()

    def _call_block(self, call: Any, block: gluon.Block, *inputs: Any) -> Any:
        if self.in_block:
            return call(block, *inputs)
        is_loss, trains = isinstance(block, gluon.loss.Loss), autograd.is_recording()
        if trains and not is_loss:
            self._inputs.note_input(inputs)
        output = call(block, *inputs)
        if trains and (block not in self._nets or not self.updates):
            self._nets += [block] * (block not in self._nets)
            operators = list(hybridized_operators(block))
            self._inputs.note_graph(operators if autograd.is_training() else ())
            ends_in_loss = is_loss or any(array.ndim <= 1 for array in arrays_in(output))
            self._is_loss_divided |= ends_in_loss and _ends_in_division(operators)
        if block in self._nets and not is_loss:
            self._inputs.note_output(output)
        self._has_called_a_net |= trains
        return output

    def _call_module(self, forward: Any, module: Any, batch: Any, is_train: Any = None) -> None:
        forward(module, batch, is_train)
        if module.for_training if is_train is None else is_train:
            self._inputs.note_input((batch[0] if isinstance(batch, list) else batch).data)
            if module not in self._nets:
                self._nets.append(module)
                self._inputs.note_graph(operators := list(operators_of(module.symbol)))
                self._is_loss_divided |= _ends_in_division(operators)

    def _on_operator(self, names: set[str], inputs: Any, attributes: Any, output: Any) -> None:
        if self.in_step:
            return
        self._inputs.note_operator(names, attributes, output)
        if self.is_recording and isinstance(output, NDArray):
            is_after_net = self._has_called_a_net and not self.in_block
            by_count = names & _BY_ARRAY and math.prod(inputs[1].shape) == 1
            to_number = names & _MEANS and math.prod(output.shape) == 1 < math.prod(inputs[0].shape)
            may_be_loss = is_after_net or output.ndim <= 1
            divides = may_be_loss and not names & _BY_ARRAY and _divides(names, attributes)
            self._is_loss_divided |= bool(by_count or to_number or divides)

    def _run_backward(self, backward: Any, *args: Any, **options: Any) -> None:
        backward(*args, **options)
        self._phase = "before the step"
        for log in self._logs.values():
            log.after_backward()

    def _build_schedule(self, build: Any, schedule: Any, *args: Any, **options: Any) -> None:
        build(schedule, *args, **options)
        self._schedules.append((schedule, sources.place()))

    def _schedule_of(self, learner: Learner) -> Message | None:
        """The optimizer's, or else one that the script may ask by hand."""
        own = learners.optimizer_of(learner).lr_scheduler
        known = [pair for pair in self._schedules if own is None or pair[0] is own]
        if not known:
            return None
        schedule, place = known[0 if own else -1]
        steps = getattr(schedule, "step", None)
        if isinstance(steps, list) and steps and not hasattr(schedule, "niters"):
            return {"place": place, "length": max(steps), "has_end": False}
        names = ("count",) if hasattr(schedule, "schedulers") else ("max_update", "niters")
        length = max(getattr(schedule, name, 0) for name in names)
        length *= getattr(getattr(learner, "_options", None), "accumulate", 1)
        return {"place": place, "length": length, "has_end": True} if length else None

    def _set_learning_rate(self, set_rate: Any, optimizer: Any, lr: float) -> None:
        set_rate(optimizer, lr)
        for log in self._logs.values():
            if learners.optimizer_of(log.learner) is optimizer:
                log.rate_set_at = sources.here()
        self._rates_set_at.add(sources.here())

    def _set_attribute(self, assign: Any, parameter: Any, name: str, value: Any) -> None:
        assign(parameter, name, value)
        if name in ("lr_mult", "wd_mult") and value != 1:
            self._multipliers.setdefault(parameter, {})[name] = sources.here()

    def _allreduce_grads(self, allreduce: Any, trainer: gluon.Trainer) -> None:
        was_in_step, self.in_step = self.in_step, True
        try:
            allreduce(trainer)
        finally:
            self.in_step = was_in_step
        self._logs[trainer].is_summed = not was_in_step


def _key(learner: Learner) -> Any:
    return learner if isinstance(learner, gluon.Trainer) else id(learners.given_optimizer(learner))


def _leave_unclipped(clip: Any, *args: Any, **options: Any) -> Any:
    """Clipping would hide the gradient's scale."""
    given = inspect.signature(clip).bind(*args, **options).arguments
    return clip(**given | {"max_norm": 1e30})


def _divides(names: set[str], attributes: Mapping[str, Any]) -> bool:
    """Whether the operator may divide a loss by its number of samples."""
    if names & _MEANS:
        is_of_others = str(attributes.get("exclude")) in ("True", "1")
        return str(attributes.get("axis")) in ("None", "()", "0", "(0,)") and not is_of_others
    if names & _BY_NUMBER:
        return abs(float(attributes["scalar"])) >= _LEAST_DIVISOR
    if names & _TIMES_NUMBER:
        return 0 < abs(float(attributes["scalar"])) <= 1 / _LEAST_DIVISOR
    return bool(names & _BY_ARRAY) or attributes.get("normalization") in ("batch", "valid")


def _ends_in_division(operators: Iterable[tuple[str, Mapping[str, str]]]) -> bool:
    last = [pair for pair in operators if pair[0] != "null"][-_OPERATORS_OF_A_LOSS:]
    return any(_divides({name}, attributes) for name, attributes in last)


def _unreached(methods: tuple[str, ...], reached: set[str]) -> list[str]:
    return [lines[0] for lines in sources.calls_of(methods) if reached.isdisjoint(lines)]
