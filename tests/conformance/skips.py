"""A queued step with a NaN leaves no trace in a user's own optimizer, wherever its state is."""

import dataclasses
import warnings

import mxnet as mx
import numpy as np
from mxnet.contrib.amp.loss_scaler import LossScaler

from .optimizers import Relative
from .overlap import gated_backward, queues, small_messages
from .world import ADAM, PARITY, batches, mlp, weights


def train_with_a_skip(world, net, trainer, steps, skipped):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step, batch in enumerate(batches([12] * steps)):
            if not (step == skipped and world.is_reference):
                trainer.step(gated_backward(world, net, batch, np.nan if step == skipped else 1.0))
        return weights(net)


@PARITY.add(when=queues)
def queued_skip_of_an_optimizer_that_reads_arrays(world):
    net = world.initialize(mlp())
    with small_messages():
        trainer = world.trainer(net, (Relative(learning_rate=0.5), None))
    return train_with_a_skip(world, net, trainer, steps=5, skipped=2)


class Checking(mx.optimizer.SGD):
    def update_multi_precision(self, index, weight, grad, state):
        super().update_multi_precision(index, weight, grad, state)
        assert all(np.isfinite(each.asnumpy()).all() for each in grad)


class Delegating(mx.optimizer.Optimizer):
    def __init__(self):
        super().__init__()
        self.inner = mx.optimizer.get_updater(mx.optimizer.create(ADAM[0], **ADAM[1]))

    def update(self, index, weight, grad, state):
        self.inner(index, grad * self.rescale_grad, weight)


@dataclasses.dataclass(slots=True)
class Velocity:
    value: object = 0


class Slotted(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return Velocity()

    def update(self, index, weight, grad, state):
        state.value = 0.5 * state.value + grad * self.rescale_grad
        weight -= 0.1 * state.value


class StateOnParameters(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        own = vars(self.param_dict[index])
        own["velocity"] = 0.5 * own.get("velocity", 0) + grad * self.rescale_grad
        weight -= 0.1 * own["velocity"]


def skip_of_own_optimizer(world, kind, has_scaler):
    net = world.initialize(mlp())
    trainer = world.trainer(net, (kind(), None))
    if has_scaler and not world.is_reference:
        trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), trainer._scale
    return train_with_a_skip(world, net, trainer, steps=6, skipped=3)


def queues_on_workers(setting):
    return queues(setting) and not setting.options.get("update_on_kvstore")


for kind in (Checking, Delegating, Slotted, StateOnParameters):
    PARITY.add(
        lambda world, kind=kind: skip_of_own_optimizer(world, kind, kind is StateOnParameters),
        name=f"queued_skip_of_{kind.__name__}",
        when=queues_on_workers,
    )
