"""A step that returns at once: what the script does next must not reach it."""

import os
import threading
import warnings
from contextlib import contextmanager

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.contrib import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import nn

from hvdgluon.trainers.synchronous.overlap import schedule

from .world import ADAM, CHECKS, CLASSES, FEATURES, LOSS, PARITY, SGD, batches, mlp, weights

GATE = threading.Event()
GATE.set()


class Gate(mx.operator.CustomOp):
    """Backward gets past it only while GATE is set."""

    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        assert GATE.wait(30), "something has waited for backward"
        self.assign(in_grad[0], req[0], out_grad[0])


@mx.operator.register("test_gate")
class GateProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Gate()


@mx.optimizer.register
class Remembering(mx.optimizer.Optimizer):
    """A user's own, with state in arrays, a list and NumPy, in its attributes too."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.indices, self.calls, self.mean = [], np.zeros(1), nd.zeros(1)

    def create_state(self, index, weight):
        return {"velocity": nd.zeros_like(weight)}

    def update(self, index, weight, grad, state):
        self._update_count(index)
        self.indices.append(index)
        self.calls += 1
        self.mean += 0.01 * self.rescale_grad * grad.mean()
        state["velocity"] = 0.5 * state["velocity"] + grad * self.rescale_grad
        rate = self._get_lr(index) * (1 + 1 / len(self.indices) + 1 / self.calls.item())
        weight -= rate * (state["velocity"] + self.mean)


def queues(setting):
    return setting.env.get("HVDGLUON_OVERLAP") == "1"


@contextmanager
def held_backward(world):
    """Only where step() is queued: any other would wait for ever."""
    if not world.is_reference and os.environ.get("HVDGLUON_OVERLAP") == "1":
        GATE.clear()
    try:
        yield
    finally:
        GATE.set()


@contextmanager
def small_messages():
    """So that a small net has several buckets, and a bucket several messages."""
    usual = schedule._SMALLEST_ON_ONE_HOST, schedule._LARGEST
    schedule._SMALLEST_ON_ONE_HOST = schedule._LARGEST = 32
    try:
        yield
    finally:
        schedule._SMALLEST_ON_ONE_HOST, schedule._LARGEST = usual


def gated_backward(world, net, batch, factor=1.0):
    x, y = world.share(batch)
    with autograd.record():
        loss = LOSS(nd.Custom(net(nd.array(x)), op_type="test_gate"), nd.array(y)) * factor
    loss.backward()
    return len(x)


def skip_and_edits(world, optimizer, **extra):
    """All edits are made while backward is still stuck, and so is the skipped step's successor."""
    net = world.initialize(mlp())
    scheduler = mx.lr_scheduler.FactorScheduler(1, 0.9, base_lr=optimizer[1]["learning_rate"])
    optimizer = mx.optimizer.create(optimizer[0], **optimizer[1], lr_scheduler=scheduler)
    with small_messages():
        trainer = world.trainer(net, (optimizer,), **extra)
    data, copies = batches([12] * 15), []
    # Edited weights are compared at the 1st, 2nd, 4th and 8th step, which then waits.
    world.train(net, trainer, data[:9], lambda step: net[0].weight.data().__imul__(0.95))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, batch in enumerate(data[9:]):
            is_bad = step == 2 and world.rank == world.size - 1
            with held_backward(world) if step != 3 else small_messages():
                if not (step == 2 and world.is_reference):
                    trainer.step(gated_backward(world, net, batch, np.nan if is_bad else 1.0))
                optimizer.wd = 0.01 * step
                net[1].weight.lr_mult = 1 + step % 3
                copies.append(net[2].weight.data().copy())
                net[0].weight.data().__imul__(0.95)
            nd.waitall()
    assert sum("non-finite" in str(w.message) for w in caught) == (not world.is_reference)
    counts = np.array([trainer.optimizer.num_update, trainer.learning_rate])
    return [*weights(net), *(copy.asnumpy() for copy in copies), counts]


for name, optimizer, extra in [
    ("sgd", SGD, {}),
    ("adam", ADAM, {}),
    ("clipped", SGD, {"clip_norm": 0.1}),
    ("nadam", ("nadam", ADAM[1]), {}),
    ("own", ("remembering", {"learning_rate": 0.1}), {}),
]:
    PARITY.add(
        lambda world, optimizer=optimizer, extra=extra: skip_and_edits(world, optimizer, **extra),
        name=f"queued_skip_and_edits_{name}",
        when=queues,
    )


def on_device(setting):
    return "HVDGLUON_CPU_AS_DEVICE" in setting.env


@PARITY.add(when=queues)
def queued_skip_and_edit_after_steps_with_neither(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net, ADAM)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step, batch in enumerate(batches([12] * 10)):
            if step == 7:  # in a way that only a look at the values shows
                nd.multiply(net[0].weight.data(), 0.5).copyto(net[0].weight.data())
            if not (step == 3 and world.is_reference):
                trainer.step(gated_backward(world, net, batch, np.nan if step == 3 else 1.0))
        return weights(net)


def with_table(world, optimizer, by_hand):
    table = nn.Embedding(40, FEATURES, sparse_grad=True)
    net = nn.HybridSequential()
    net.add(table, mlp())
    with small_messages():
        trainer = world.trainer(world.initialize(net), optimizer)
    for step, (_, y) in enumerate(batches([12] * 4)):
        with held_backward(world) if step else small_messages():
            count = gated_backward(world, net, ((y * 5 + np.arange(12) + step) % 40, y))
            if by_hand:
                trainer.allreduce_grads()
                gradients = [p.grad() for p in net[1].collect_params().values()]
                gluon.utils.clip_global_norm(gradients, 0.5, check_isfinite=False)
                trainer.update(count)
            else:
                trainer.step(count)
        nd.waitall()
    return weights(net)


for name, optimizer in {"": SGD, "_unfused": ("ftrl", {})}.items():
    for kind, by_hand in {"sum_clip_and_update": True, "sparse": False}.items():
        PARITY.add(
            lambda world, o=optimizer, by_hand=by_hand: with_table(world, o, by_hand),
            name=f"queued_{kind}{name}",
            when=queues,
        )


@PARITY.add(when=queues)
def queued_steps_of_two_trainers_with_a_loss_scaler(world):
    net = world.initialize(mlp())
    trainer, other = world.trainer(net[1:]), world.trainer(net[0], ("sgd", {"learning_rate": 1e-6}))
    trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), trainer._scale
    for step, (x, y) in enumerate(map(world.share, batches())):
        with held_backward(world) if step else small_messages():
            with autograd.record():
                loss = LOSS(nd.Custom(net(nd.array(x)), op_type="test_gate"), nd.array(y))
                with amp.scale_loss(loss, trainer) as scaled:
                    scaled.backward()
            trainer.step(len(x))
            other.step(len(x))
        nd.waitall()
    return weights(net)


@PARITY.add(when=queues)
def queued_steps_without_a_wait_in_the_loop(world):
    net = world.initialize(mlp())
    with small_messages():
        trainer = world.trainer(net, ADAM)
    return world.train(net, trainer, batches([12] * 12))


@CHECKS.add(when=queues)
def queued_step_returns_before_backward_ends(world):
    net = nn.HybridSequential()
    net.add(nn.BatchNorm(in_channels=FEATURES), nn.Dense(CLASSES, in_units=FEATURES))
    net.initialize()
    trainer = world.trainer(net)
    world.train(net, trainer)
    x, y = batches()[0]
    with pytest.warns(RuntimeWarning, match="non-finite"):
        with held_backward(world):
            trainer.step(gated_backward(world, net, (x * (1 if world.rank else np.nan), y)))
            trainer.set_learning_rate(0.5)
            assert trainer.learning_rate == 0.5
            scores = net(nd.array(x))
        assert np.isfinite(scores.asnumpy()).all()
    assert not net[1].weight.grad().asnumpy().any()
    assert (trainer.stats["steps"], trainer.stats["skipped"]) == (4, 1)


@CHECKS.add(when=queues)
def queued_step_survives_a_fork(world):
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    world.train(net, trainer)
    with held_backward(world):
        trainer.step(gated_backward(world, net, batches()[0]))
        threading.Timer(0.1, GATE.set).start()
        if not (child := os.fork()):
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert trainer.stats["steps"] == 5


def failed_operator(world, **extra):
    net = world.initialize(mlp())
    trainer = world.trainer(net, **extra)
    before = world.train(net, trainer)
    x, y = world.share(batches()[0])
    with autograd.record():
        spread = -1.0 if world.rank == 0 else 0.1
        loss = LOSS(net(nd.array(x) + nd.random.normal(0, spread, x.shape)), nd.array(y))
    loss.backward()
    with pytest.warns(RuntimeWarning, match="non-finite"):
        trainer.step(len(x))
        assert trainer.stats["skipped"] == 1
    if world.rank == 0:
        with pytest.raises(mx.MXNetError, match="scale"):
            nd.waitall()
    assert all(map(np.array_equal, before, weights(net)))
    world.train(net, trainer)
    assert trainer.stats["steps"] == 8


@CHECKS.add(when=queues)
def queued_step_after_a_failed_operator_changes_nothing(world):
    failed_operator(world)
    failed_operator(world, clip_norm=1.0)


@CHECKS.add(when=on_device)
def copies_and_waits_of_a_step_on_a_device(world):
    net = world.initialize(mlp())
    with small_messages():
        trainer = world.trainer(net, clip_norm=1.0)
    world.train(net, trainer, batches([12] * 8))
    buffer = trainer._layouts.strategy.buffer
    wires = {id(wire) for wire in buffer.wires} if buffer.through_host else set()
    calls = []

    def spy(patch, owner, name, describe):
        original = getattr(owner, name)

        def call(*args, **options):
            calls.append((describe(*args), threading.current_thread() is threading.main_thread()))
            return original(*args, **options)

        patch.setattr(owner, name, call)

    def direction(source, target):
        return "to host" if id(target) in wires else "back" if id(source) in wires else "copy"

    def count(queued):
        calls.clear()
        trainer._step._pace.overlaps = queued
        samples = world.backward(net, batches()[0])
        with pytest.MonkeyPatch.context() as patch:
            spy(patch, mx.nd, "waitall", lambda: "waitall")
            spy(patch, nd.NDArray, "asnumpy", lambda array: f"read {array.size}")
            spy(patch, nd.NDArray, "wait_to_read", lambda a: "wait" if id(a) in wires else "engine")
            spy(patch, nd.NDArray, "copyto", direction)
            trainer.step(samples)
            assert trainer.stats["skipped"] == 0
        return {kind: calls.count((kind, True)) for kind, _ in calls if kind != "engine"}

    assert len(buffer.buckets) > 2 or trainer.stats["path"].startswith("shared-memory")
    assert bool(wires) == (world.size > 1 and os.environ["HVDGLUON_CPU_AS_DEVICE"] == "pinned")
    trips = {"to host": len(wires), "back": len(wires)} if wires else {}
    # One copy a parameter into its bucket, the norm to the host, and the clipping factor back.
    assert count(queued=True) == {"copy": 6 + 2} | trips
    waits = {"wait": len(wires)} if wires else {}
    assert count(queued=False) == {"copy": 6, "read 1": 1} | trips | waits
