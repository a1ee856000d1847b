"""The built-in networks that have one name each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mxnet.gluon import Block, nn, rnn

from hvdgluon.errors import UsageError

Shape = tuple[int, ...]

FLAT_SHAPE = (784,)


@dataclass(frozen=True)
class Network:
    build: Callable[[Shape, int], Block]
    """Takes a sample's shape and the number of classes."""
    usual_shape: Shape = FLAT_SHAPE


def _dense(widths: list[int], activation: str) -> Callable[[Shape, int], Block]:
    def build(shape: Shape, classes: int) -> Block:
        net = nn.HybridSequential()
        with net.name_scope():
            net.add(*(nn.Dense(width, activation=activation) for width in widths))
            net.add(nn.Dense(classes))
        return net

    return build


def _cnn(shape: Shape, classes: int) -> Block:
    """No batch norm and no dropout, so that the result is the same on any number of ranks."""
    image = image_shape("cnn", shape)
    stages = max(2, math.ceil(math.log2(max(image[1:]) / 8)))  # until at most 8 x 8 is left
    net = nn.HybridSequential()
    with net.name_scope():
        net.add(AsImage(image))
        for channels in [32] + [64] * (stages - 1):
            net.add(nn.Conv2D(channels, 3, padding=1))
            # Pooling before the ReLU gives the same values for a quarter of the work.
            net.add(nn.MaxPool2D(2, ceil_mode=True), nn.Activation("relu"))
        net.add(nn.Dense(128, activation="relu"), nn.Dense(classes))
    return net


def _lstm(shape: Shape, classes: int) -> Block:
    """An image is read row by row. Samples with two axes are (time, features)."""
    image = (1, *shape) if len(shape) == 2 else image_shape("lstm", shape)
    channels, rows, columns = image

    def time_major(F: Any, images: Any) -> Any:
        return F.reshape(F.transpose(images, (2, 0, 1, 3)), (rows, -1, channels * columns))

    def last_output(F: Any, outputs: Any) -> Any:
        # Not SequenceLast, whose backward pass crashes when it is given no lengths.
        return F.squeeze(F.slice_axis(outputs, axis=0, begin=-1, end=None), axis=0)

    net = nn.HybridSequential()
    with net.name_scope():
        net.add(AsImage(image), nn.HybridLambda(time_major))
        net.add(rnn.LSTM(256, num_layers=2, input_size=channels * columns))
        net.add(nn.HybridLambda(last_output), nn.Dense(classes))
    return net


NETWORKS = {
    "mlp": Network(_dense([256, 128, 100], "relu")),
    "cnn": Network(_cnn),
    "deep": Network(_dense([64] * 50, "tanh")),
    "wide": Network(_dense([2048] * 3, "relu")),
    "huge": Network(_dense([6880] * 3, "relu")),  # ten times the weights of wide
    "lstm": Network(_lstm),
}


def image_shape(name: str, shape: Shape) -> Shape:
    if len(shape) == 3:
        return shape
    side = math.isqrt(shape[0])
    if len(shape) == 1 and side * side == shape[0]:
        return (1, side, side)
    raise UsageError(
        f"Model {name} needs images, but the samples have shape {shape}. "
        "Save them as (samples, height, width, channels), or use mlp."
    )


class AsImage(nn.HybridBlock):
    """Folds flat samples into images; on request, repeats grey as colour and resizes."""

    def __init__(self, image: Shape, *, colour: bool = False, side: int | None = None) -> None:
        super().__init__()
        self.image = image
        self.repeats_grey = colour and image[0] == 1
        self.side = side

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        x = F.reshape(x, (-1, *self.image))
        if self.side:
            x = F.contrib.BilinearResize2D(x, height=self.side, width=self.side)
        return F.tile(x, (1, 3, 1, 1)) if self.repeats_grey else x
