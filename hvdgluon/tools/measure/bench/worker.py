"""One rank of a built-in contender. It carries out the orders of a `LiveJob`."""

import itertools
import time
from collections.abc import Callable
from functools import cache, partial

import mxnet as mx
import numpy as np

from hvdgluon.models import build_model, built_in
from hvdgluon.models.recommender import Recommender
from hvdgluon.tools.measure.connection import Connection, Message
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.loop import Loop
from hvdgluon.tools.measure.trainers import join
from hvdgluon.tools.measure.variants import model_for

# Inputs and labels cycle with different periods, so the model cannot learn them by heart. If it
# did, its gradients would shrink to subnormal numbers, which are slow.
_INPUT_BATCHES, _LABEL_BATCHES = 16, 17

Turn = Callable[[Message], Message]
"""Takes a "run" order, and returns its answer."""


def serve() -> None:
    connection, take_turn = Connection(), None
    for number in itertools.count():
        order = connection.receive()
        if order["do"] == "run":
            assert take_turn is not None
            connection.answer(**take_turn(order))
            continue
        take_turn = None  # so that two models are never held at once
        contender = Contender(**order["contender"])
        if order["do"] == "train":
            take_turn = prepare_training(order, contender)
        else:
            take_turn = prepare_message(order, contender, number)
        mx.nd.waitall()
        connection.answer()


def prepare_training(order: Message, contender: Contender) -> Turn:
    shape, classes, batch_size = tuple(order["shape"]), order["classes"], order["batch_size"]
    net = build_model(model_for(contender, order["model"]), shape, classes)
    optimizer = order["optimizer"], order["optimizer_params"]
    joined = join(contender, net, *optimizer, batch_size * contender.workers)
    loop = Loop(net, joined)
    random = np.random.default_rng(joined.rank)
    inputs = [mx.nd.array(_draw_inputs(order, random)) for _ in range(_INPUT_BATCHES)]
    labels = [mx.nd.array(random.integers(classes, size=batch_size)) for _ in range(_LABEL_BATCHES)]
    batches = zip(itertools.cycle(inputs), itertools.cycle(labels))
    is_last = joined.rank == contender.workers - 1
    return lambda turn: loop.take_turn(turn, batches, turn.get("straggler_seconds", 0) * is_last)


def _draw_inputs(order: Message, random: np.random.Generator) -> np.ndarray:
    model, batch_size, shape = built_in(order["model"]), order["batch_size"], order["shape"]
    if not isinstance(model, Recommender):
        return random.normal(size=(batch_size, *shape))
    # No id comes twice, so a batch touches exactly as many rows of a table as it has samples.
    repeats = batch_size > model.rows
    return np.stack([random.choice(model.rows, batch_size, repeats) for _ in range(shape[0])], 1)


def prepare_message(order: Message, contender: Contender, number: int) -> Turn:
    """A sum over the ranks by the engine's own call, with nothing of hvdgluon between."""
    values = mx.nd.zeros(order["bytes"] // 4)  # summed in place, so other values would overflow
    if contender.backend == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
        start = partial(hvd.allreduce_, values, op=hvd.Sum, name=str(number))
    else:
        _store().init(number, values)
        start = partial(_store().pushpull, number, values)

    def seconds_of_a_sum() -> float:
        began = time.perf_counter()
        start()
        mx.nd.waitall()
        return time.perf_counter() - began

    return lambda turn: {"seconds": [seconds_of_a_sum() for _ in range(turn["steps"])]}


@cache
def _store() -> mx.kv.KVStore:
    return mx.kv.create("dist_sync")  # a process can hold only one


if __name__ == "__main__":
    serve()
