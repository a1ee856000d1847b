"""One rank of a built-in contender. All share one timed loop, so only the step differs."""

import itertools
import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

import hvdgluon as hg
from hvdgluon.bench.contenders import Contender
from hvdgluon.bench.live_job import ENGINE_TIMEOUT_SECONDS, SOCKET_VARIABLE, Message
from hvdgluon.compare.contenders import JoinedTrainer, join_hvdgluon, join_stock
from hvdgluon.models import build_model

# Inputs and labels cycle with different periods, so the model cannot learn them by heart. If it
# did, its gradients would shrink to subnormal numbers, which are slow.
_INPUT_BATCHES, _LABEL_BATCHES = 16, 17


@dataclass(frozen=True)
class Workload:
    step: Callable[[], None]
    path: Callable[[], str | None] = lambda: None


def serve() -> None:
    workload = None
    answer: Message
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        for number, line in enumerate(connection.makefile()):
            order = json.loads(line)
            if order["do"] == "run":
                assert workload is not None
                answer = {"seconds": time_steps(workload, order["steps"]), "path": workload.path()}
            else:
                workload = None  # so that two models are never held at once
                prepare = prepare_training if order["do"] == "train" else prepare_message
                workload = prepare(order, Contender(**order["contender"]), number)
                mx.nd.waitall()
                answer = {}
            connection.sendall(json.dumps(answer).encode() + b"\n")


def time_steps(workload: Workload, steps: int) -> list[float]:
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        workload.step()
        mx.nd.waitall()
        seconds.append(time.perf_counter() - began)
    return seconds


def prepare_training(order: Message, contender: Contender, number: int) -> Workload:
    shape, classes, batch_size = tuple(order["shape"]), order["classes"], order["batch_size"]
    net = build_model(order["model"], shape, classes)
    trainer = _trainer(order, contender, net.collect_params(), number)
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()
    loss_function.hybridize()
    random = np.random.default_rng(int(os.environ["HVDGLUON_RANK"]))
    inputs = [mx.nd.array(random.normal(size=(batch_size, *shape))) for _ in range(_INPUT_BATCHES)]
    labels = [mx.nd.array(random.integers(classes, size=batch_size)) for _ in range(_LABEL_BATCHES)]
    batches = zip(itertools.cycle(inputs), itertools.cycle(labels))

    def step() -> None:
        x, y = next(batches)
        with autograd.record():
            loss = loss_function(net(x), y)
        loss.backward()
        if trainer:
            trainer.step(batch_size)

    return Workload(step, lambda: trainer.stats().get("path") if trainer else None)


def _trainer(
    order: Message, contender: Contender, params: gluon.ParameterDict, number: int
) -> JoinedTrainer | None:
    if contender.kind == "floor":
        return None
    optimizer = order["optimizer"], order["optimizer_params"]
    if contender.kind == "hvdgluon":
        hg.init(ctx=mx.cpu(), timeout=ENGINE_TIMEOUT_SECONDS)
        return join_hvdgluon(params, *optimizer, **contender.options)
    options = dict(contender.options)
    if contender.backend == "horovod":
        options["prefix"] = f"{number}."  # Horovod caches by name, and the last model had others
    total_batch = order["batch_size"] * order["workers"]
    return join_stock(contender.backend, total_batch, params, *optimizer, **options)


def prepare_message(order: Message, contender: Contender, number: int) -> Workload:
    """A sum over the ranks by the engine's own call, with nothing of hvdgluon between."""
    values = mx.nd.zeros(order["bytes"] // 4)  # summed in place, so other values would overflow
    if contender.backend == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
        return Workload(lambda: hvd.allreduce_(values, op=hvd.Sum, name=str(number)))
    store = _store()
    store.init(number, values)
    return Workload(lambda: store.pushpull(number, values))


@cache
def _store() -> mx.kv.KVStore:
    return mx.kv.create("dist_sync")  # a process can hold only one


if __name__ == "__main__":
    serve()
