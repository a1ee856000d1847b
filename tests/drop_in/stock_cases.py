"""Programs that are right on stock Horovod, at two ranks. Each that passes prints its name."""

import itertools
import sys

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

hvd.init()
rank, numbers, cases = hvd.rank(), itertools.count(), []
case = cases.append
UPDATERS = "_updaters"  # as a library reads it: a script that names it keeps Gluon's update


def after_backward(kind=hvd.DistributedTrainer, optimizer=None, dtype="float32"):
    """The weight is 1. Its gradient is 10 on rank 0, and 20 on rank 1."""
    weight = gluon.Parameter(f"w{next(numbers)}", shape=(1,), dtype=dtype)
    weight.initialize(init="ones")
    optimizer = optimizer or mx.optimizer.SGD(learning_rate=1.0)
    trainer = kind({weight.name: weight}, optimizer, prefix=weight.name)
    backward(weight)
    return weight, trainer


def backward(weight, factor=10):
    with autograd.record():
        loss = weight.data() * factor * (rank + 1)
    loss.backward()


def expect(array, expected):
    np.testing.assert_allclose(array.asnumpy(), expected, rtol=1e-5)


@case
def a_subclass_edits_the_sum():
    class Clipping(hvd.DistributedTrainer):
        def _allreduce_grads(self):
            super()._allreduce_grads()
            for parameter in self._params:
                parameter.grad()[:] = parameter.grad().clip(-1, 1)

    weight, trainer = after_backward(Clipping)
    trainer.step(1)
    expect(weight.data(), 0.5)


@case
def a_subclass_wraps_the_update():
    class Bounded(hvd.DistributedTrainer):
        def _update(self, ignore_stale_grad=False):
            super()._update(ignore_stale_grad)
            self._params[0].data()[:] = self._params[0].data().clip(-3, 3)

    weight, trainer = after_backward(Bounded)
    trainer.step(1)
    expect(weight.data(), -3)


@case
def the_script_sums_the_gradient_itself():
    weight, trainer = after_backward()
    hvd.allreduce_(weight.grad(), average=False, name="own sum")
    trainer.update(1)
    expect(weight.data(), -14)


@case
def one_rank_updates_alone():
    weight, trainer = after_backward()
    if rank:
        trainer.update(1)
    expect(weight.data(), [1, -9][rank])


@case
def the_momentum_goes_on_through_update_and_a_file():
    optimizer = mx.optimizer.SGD(0.5, learning_rate=1.0)
    weight, trainer = after_backward(optimizer=optimizer)
    trainer.step(1)
    expect(getattr(trainer, UPDATERS)[0].states[0], -15)
    for _ in range(2):
        backward(weight)
        trainer.allreduce_grads()
        trainer.update(1)
        trainer.save_states(f"states-{rank}")
        trainer.load_states(f"states-{rank}")
    backward(weight)
    trainer.step(1)
    expect(weight.data(), 1 - 15 - 22.5 - 26.25 - 28.125)


@case
def the_gradient_after_a_step_is_the_sum():
    weight, trainer = after_backward()
    held = weight.grad()
    for number in range(4):
        trainer.step(1)
        if rank or number == 3:
            expect(held, 30)
        backward(weight)


@case
def calls_are_matched_by_name():
    values = {"loss": 1.0, "accuracy": 100.0, "count": 7.0}
    for _ in range(3):
        order = sorted(values, reverse=bool(rank))
        means = {name: hvd.allreduce(nd.array([values[name]]), name=name) * 2 for name in order}
        expect(nd.concat(*map(means.get, values), dim=0), [2, 200, 14])


@case
def one_rank_waits_for_a_call_that_the_other_makes_second():
    arrays = {name: nd.array([rank + value]) for name, value in (("a", 1), ("b", 5))}
    for name in sorted(arrays, reverse=bool(rank)):
        hvd.allreduce_(arrays[name], average=False, name=name)
        if not rank:
            arrays[name].wait_to_read()
    expect(nd.concat(*arrays.values(), dim=0), [3, 11])


@case
def an_overflow_skips_the_update():
    """As GluonNLP's float16 trainer does."""

    class Skipping(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            if self.rescale_grad:
                weight -= self.rescale_grad * grad

    weight, trainer = after_backward(optimizer=Skipping(), dtype="float16")
    for factor, count, expected in ((40000, float("inf"), 1), (10, 1, -14)):
        backward(weight, factor)
        trainer.allreduce_grads()
        trainer.update(count)
        expect(weight.data(), expected)


@case
def an_optimizer_of_its_own_leaves_the_generators_alone():
    class Plain(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            weight -= self.rescale_grad * grad

    _, trainer = after_backward(optimizer=Plain())
    mx.random.seed(1)
    expected = nd.random.uniform(shape=3).asnumpy()
    mx.random.seed(1)
    trainer.step(1)
    expect(nd.random.uniform(shape=3), expected)


@case
def the_other_collective_calls():
    own = nd.arange(4) + 10 * rank
    expect(hvd.alltoall(own), [[0, 1, 10, 11], [2, 3, 12, 13]][rank])
    received, lengths = hvd.alltoall(own, [1, 3])
    expect(received, [[0, 10], [1, 2, 3, 11, 12, 13]][rank])
    expect(lengths, [[1, 1], [3, 3]][rank])
    expect(hvd.reducescatter(own[:3], hvd.Sum), [[10, 12], [14]][rank])
    expect(hvd.grouped_reducescatter([own, -own], name="g")[1], [[-5, -6], [-7, -8]][rank])
    expect(hvd.grouped_allgather([own[:1], own[1:2]], "h")[1], [1, 11])
    assert hvd.gloo_built() and hvd.gloo_enabled() and not (hvd.nccl_built() or hvd.cuda_built())


if __name__ == "__main__":
    for function in cases:
        function()
        sys.stdout.write(f"passed {function.__name__}\n")
