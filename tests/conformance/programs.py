"""Seeded random programs. Each runs on gluon.Trainer and on the job, which must end alike.

PROGRAMS=1000 pytest tests/trainers/test_conformance.py -k random_programs
"""

import os
import random
import warnings

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import nn

import hvdgluon as hg

from .world import CHECKS, CLASSES, FEATURES, LOSS, World, weights

COUNT, FIRST = int(os.environ.get("PROGRAMS", 2)), int(os.environ.get("FIRST_PROGRAM", 0))
OPTIMIZERS = {
    "sgd": {"momentum": [0, 0.9]},
    "nag": {"momentum": [0, 0.9]},
    "adam": {"epsilon": [1e-2], "beta1": [0, 0.9]},
    "adagrad": {"eps": [1e-3]},
    "rmsprop": {"epsilon": [1e-2], "centered": [False, True], "clip_weights": [None, 0.4]},
    "adadelta": {},
    "nadam": {"epsilon": [1e-2]},
    "dcasgd": {},
    "own": {},
}
LOSS_SCALE = LossScaler().loss_scale
COMMON = {"wd": [0, 0.01], "clip_gradient": [None, 0.05], "rescale_grad": [1, 0.5]}


@mx.optimizer.register
class Own(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return nd.zeros_like(weight)

    def update(self, index, weight, grad, state):
        self._update_count(index)
        state[:] = 0.5 * state + self.rescale_grad * grad + self._get_wd(index) * weight
        weight -= self._get_lr(index) * state


class TwoHeads(gluon.Block):
    def __init__(self, widths):
        super().__init__(prefix="net_")
        with self.name_scope():
            self.body, self.heads = nn.HybridSequential(), nn.Sequential()
            for inputs, units in zip((FEATURES, *widths), widths, strict=False):
                self.body.add(nn.Dense(units, "tanh", in_units=inputs))
            self.heads.add(*(nn.Dense(CLASSES, in_units=widths[-1]) for _ in range(2)))


class Program:
    """Its choices depend on the seed alone, so the reference and all ranks make the same."""

    def __init__(self, seed, world):
        self.world, self.choices = world, random.Random(seed)
        self.folder = world.path(f"program-{seed}")
        self.data = np.random.RandomState(seed)
        self.widths = [self.pick(2, 5, 40) for _ in range(self.pick(1, 2, 3))]
        self.hybridized, self.log = self.pick(False, True), []
        self.kind = self.pick("plain", "plain", "loss scaler", "float16")
        self.net = self.build_net()
        self.samples = self.accumulate = 0
        self.pending = self.unsummed = self.adds = False

    def pick(self, *options):
        return self.choices.choice(options)

    def run(self):
        for _ in range(self.pick(1, 2, 3)):
            self.new_trainer()
            actions = [self.train] * 4 + [self.change_setting, self.resume, self.reload_states]
            if self.accumulate == 1:
                actions += [self.backward, self.backward, self.allreduce, self.allreduce, self.step]
                actions += [self.edit_gradients, self.edit_weights, self.freeze, self.switch_add]
            for action in self.choices.choices(actions, k=10):
                self.log.append(action.__name__)
                action()
        self.train()
        self.trainer.flush()
        return weights(self.net)

    def build_net(self):
        net = TwoHeads(self.widths)
        if self.kind == "float16":
            net.heads.cast("float16")
        self.world.initialize(net)
        net.body.hybridize(self.hybridized)
        return net

    def trained(self):
        return [p for p in self.net.collect_params().values() if p.grad_req != "null"]

    def new_trainer(self):
        if self.accumulate > 1:
            self.trainer.flush()
            for parameter in self.trained() if self.world.is_reference else ():
                parameter.grad_req = "write"
        self.name = self.pick(*(("sgd", "own") if self.kind == "float16" else OPTIMIZERS))
        options = OPTIMIZERS[self.name] | COMMON
        self.settings = {name: self.pick(*values) for name, values in options.items()}
        self.scheduled = self.pick(False, True)
        self.accumulate = 1 if self.pending or self.adds else self.pick(1, 1, 1, 2, 3)
        self.log.append((self.name, self.settings, self.scheduled, self.accumulate))
        self.trainer = self.build_trainer()

    def build_trainer(self):
        rate = {"learning_rate": 0.05}
        if self.scheduled:
            rate = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.8, base_lr=0.05)}
        optimizer = self.name, self.settings | rate
        trainer = self.world.trainer(self.net, optimizer, accumulate=self.accumulate)
        if self.kind == "loss scaler":  # what amp.init_trainer does
            trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), trainer._scale
            trainer._scale /= LOSS_SCALE  # as after scale_loss, which a rank may not reach
        return trainer

    def backward(self):
        """Some ranks may have no samples, and one head may be left out."""
        # A rank without samples runs no backward, so it could not overwrite its last gradient.
        size = self.pick(5, 12) if self.unsummed and not self.adds else self.pick(1, 5, 12)
        batch = self.data.randn(size, FEATURES), self.data.randint(CLASSES, size=size)
        heads = self.pick([0, 1], [0, 1], [0])
        x, y = self.world.share(batch)
        if len(x):
            with autograd.record():
                hidden = self.net.body(nd.array(x))
                loss = sum(LOSS(self.scores(head, hidden), nd.array(y)) for head in heads)
                loss = loss * LOSS_SCALE if self.kind == "loss scaler" else loss
            loss.backward()
        self.samples += len(x)
        self.pending = self.unsummed = True

    def scores(self, head, hidden):
        """The CPU has no float16 matrix product. The gradient of astype() ignores 'add'."""
        layer = self.net.heads[head]
        weight, bias = (nd.cast(p.data(), "float32") for p in (layer.weight, layer.bias))
        return nd.dot(hidden, weight, transpose_b=True) + bias

    def step(self):
        call = self.pick("step", "update") if self.accumulate == 1 else "step"
        if not self.pending:
            return
        if call == "update":
            self.trainer.allreduce_grads()
        getattr(self.trainer, call)(self.samples, ignore_stale_grad=True)
        # In gluon.Trainer, AdaDelta scales the gradient arrays themselves.
        if self.adds and (self.pick(True, True, False) or self.name == "adadelta"):
            self.net.collect_params().zero_grad()
        self.samples, self.pending, self.unsummed = 0, False, False

    def train(self):
        self.backward()
        self.step()

    def allreduce(self):
        self.trainer.allreduce_grads()
        self.unsummed = False
        if self.pick(False, True):  # only the global sum can be clipped
            for parameter in self.trained():
                parameter.grad()[:] = parameter.grad().clip(-0.3, 0.3)

    def edit_gradients(self):
        self.pick(*self.trained()).grad()[:] *= self.pick(-1, 0, 0.5)

    def edit_weights(self):
        parameter = self.pick(*self.net.collect_params().values())
        parameter.set_data(parameter.data() * 0.9)

    def freeze(self):
        for parameter in self.pick(*self.net.body).collect_params().values():
            thawed = "add" if self.adds else "write"
            parameter.grad_req = thawed if parameter.grad_req == "null" else "null"

    def switch_add(self):
        self.adds = not self.adds
        for parameter in self.trained():
            parameter.grad_req = "add" if self.adds else "write"

    def change_setting(self):
        optimizer, parameter = self.trainer.optimizer, self.pick(*self.trained())
        name = self.pick("rate", "wd", "clip_gradient", "momentum", "lr_mult", "wd_mult")
        if name == "rate" and not self.scheduled:
            self.trainer.set_learning_rate(self.pick(0, 0.02))
        elif name in ("wd", "clip_gradient"):
            setattr(optimizer, name, self.pick(*COMMON[name]))
        elif name == "momentum" and self.settings.get("momentum"):
            optimizer.momentum = self.pick(0, 0.5)
        elif name.endswith("_mult"):
            setattr(parameter, name, self.pick(0, 2))

    def resume(self):
        """The reference runs on. A gradient of grad_req='write' is no part of a checkpoint."""
        if not self.world.is_reference and (self.adds or not self.pending):
            hg.save_checkpoint(self.folder, self.net, self.trainer)
            self.net = self.build_net()
            self.trainer = self.build_trainer()
            hg.load_checkpoint(self.folder, self.net, self.trainer)

    def reload_states(self):
        if not self.world.is_reference:
            path = f"{self.folder}-{self.world.rank}.states"
            self.trainer.save_states(path)
            self.trainer.load_states(path)


def compare(seed, world):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = Program(seed, World(world.size, world.folder)).run()
        program = Program(seed, world)
        try:
            # Each rank rounds its own share of a float16 gradient, whose last place is 1e-3 of it.
            tolerance = 3e-3 if program.kind == "float16" else 2e-5
            for ours, theirs in zip(program.run(), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
        except Exception as error:
            raise AssertionError(f"program {seed}: {program.log}") from error


@CHECKS.add
def random_programs(world):
    first = FIRST + COUNT * world.size
    for seed in range(first, first + COUNT):
        compare(seed, world)
