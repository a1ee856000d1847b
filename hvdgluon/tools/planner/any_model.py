"""Building a model of any kind, far enough to count its weights and to time it."""

import inspect
import math
import re
import statistics
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon import Block
from mxnet.gluon.utils import shape_is_known
from mxnet.ndarray import NDArray

from hvdgluon import models
from hvdgluon.data.datasets.user_code import names_a_function
from hvdgluon.errors import UsageError
from hvdgluon.models import USUAL_CLASSES, Shape
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.parameters import storage_types
from hvdgluon.zoo import load_zoo

_TIMING_SECONDS = 1
_TOKENS = (35,)
_IMAGES = ((3, 32, 32), (3, 224, 224), (3, 512, 512))
_CLIPS = ((3, 32, 224, 224), (3, 36, 224, 224), (3, 40, 224, 224), (3, 16, 112, 112))


class Built(NamedTuple):
    net: Block
    sample: Shape
    weights: int
    note: str
    trainer: mx.gluon.Trainer | None = None
    """Keep it while the net runs: a `row_sparse` weight gets its rows through a trainer."""


def build_any(name: str, shape: Shape | None) -> Built:
    """`shape` is a sample's. Without it, the usual ones are tried."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about values and types, which a count does not need
        return _build(name, shape)


def _build(name: str, shape: Shape | None) -> Built:
    if names_a_function(name):
        samples = [shape] if shape else [models.usual_shape(name), *_IMAGES, _TOKENS]
        return _settle(name, samples, lambda s: models.user_model(name, s, USUAL_CLASSES))
    if models.is_built_in(name) or models.is_zoo_classifier(name) or not _is_in_zoo(name):
        sample = shape or models.usual_shape(name)
        net = models.build_model(name, sample, USUAL_CLASSES)
        note = f"{name} was built for samples of shape {sample} and {USUAL_CLASSES} classes."
        return Built(net, sample, _count(net), note, _trainer_of_rows(net))
    side = re.match(r"ssd_(\d+)", name.lower())
    images = [(3, int(side[1]), int(side[1]))] if side else _IMAGES[1:]
    return _settle(name, [shape] if shape else [*images, *_CLIPS], lambda _: _from_zoo(name))


def run_forward(net: Block, batch: NDArray) -> list[NDArray]:
    """Its outputs. A recurrent net that needs a state gets its own or its layer's."""
    arguments, blocks = [batch], [net]
    net.apply(blocks.append)
    recurrent = next((block for block in blocks if hasattr(block, "begin_state")), None)
    if recurrent is not None and _required_inputs(net) > 1:
        arguments = [batch.swapaxes(0, 1)]  # Gluon's recurrent layers are time-major
        arguments.append(recurrent.begin_state(batch_size=len(batch), func=mx.nd.zeros))
    return list(arrays_in(net(*arguments)))


def time_compute(name: str, net: Block, batch_shape: Shape) -> float:
    """The median seconds of forward and backward, after a first pass."""
    seconds: list[float] = []
    try:
        batch = mx.nd.random.uniform(shape=batch_shape)
        while len(seconds) < 3 or sum(seconds[1:]) < _TIMING_SECONDS:
            began = time.perf_counter()
            with mx.autograd.record():
                losses = [output.sum() for output in run_forward(net, batch)]
                loss = mx.nd.add_n(*losses)
            loss.backward()
            mx.nd.waitall()
            seconds.append(time.perf_counter() - began)
    except Exception as error:  # a user's forward pass can raise anything
        raise UsageError(
            f"Cannot time {name} on {batch_shape[0]:,} samples: "
            f"{models.reason_of(error).rstrip('.')}. Give --step-time, or a smaller --batch-size."
        ) from error
    return statistics.median(seconds[1:])


def _settle(name: str, samples: list[Shape], build: Any) -> Built:
    """A forward pass settles deferred shapes. One that fails after that is good enough."""
    failures, counted = [], None
    for sample in samples:
        net = build(sample)
        trainer = None
        try:
            net.initialize(ctx=mx.cpu())
            trainer = _trainer_of_rows(net)
            for mode in (mx.autograd.predict_mode, mx.autograd.train_mode):
                with mode():  # an auxiliary head may run only in training
                    run_forward(net, mx.nd.zeros((1, *sample)))
                    mx.nd.waitall()
                if _is_settled(net):
                    break
            ran = True
        except Exception as error:  # a user's forward pass can raise anything
            failures.append(models.reason_of(error))
            ran = False
            with suppress(mx.MXNetError):
                mx.nd.waitall()
        if _is_settled(net) and (ran or not counted):
            note = f"{name} was built for samples of shape {sample}."
            counted = Built(net, sample, _count(net), note, trainer)
            if ran or not names_a_function(name):
                break
    if counted is None or not counted.weights:
        reason = (
            f"on samples of shape {samples[0]}: {failures[0]}" if failures else "that it trains"
        )
        raise UsageError(
            f"Cannot count the weights of {name} {reason.rstrip('.')}. Give --shape or --params, "
            "or plan --from the results of `hvdgluon compare -- python train.py`."
        )
    return counted


def _trainer_of_rows(net: Block) -> mx.gluon.Trainer | None:
    sparse = [p for p in net.collect_params().values() if storage_types(p)[0] == "row_sparse"]
    return mx.gluon.Trainer(sparse, "sgd") if sparse else None


def _is_in_zoo(name: str) -> bool:
    return name.lower() in load_zoo().get_model_list()


def _from_zoo(name: str) -> Block:
    """Without downloads: the count does not depend on the values."""
    try:
        try:
            return load_zoo().get_model(name, pretrained_base=False)
        except TypeError:  # it has no backbone, or needs its classes
            return load_zoo().get_model(name)
    except Exception as error:
        raise UsageError(
            f"GluonCV cannot build {name} from its name alone: {models.reason_of(error)}. "
            "Build it in a function, and give --model file.py:function."
        ) from error


def _is_settled(net: Block) -> bool:
    return all(shape_is_known(p.shape) for p in models.trained_parameters(net))


def _count(net: Block) -> int:
    return sum(math.prod(parameter.shape) for parameter in models.trained_parameters(net))


def _required_inputs(net: Block) -> int:
    hybrid = isinstance(net, mx.gluon.HybridBlock)
    parameters = inspect.signature(net.hybrid_forward if hybrid else net.forward).parameters
    needed = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return sum(p.default is p.empty for p in needed) - hybrid
