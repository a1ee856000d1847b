"""What one rank feeds its nets in an update: data, and random numbers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.ndarray import NDArray

from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tools.measure.check.digests import digest
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.watcher import around

_DRAWING = ("_random_", "_sample_", "_npi_normal", "_npi_uniform")
_NUMPY_NOISE = ("normal", "randn", "standard_normal", "uniform", "rand", "random", "laplace")
_MOST_DRAWS, _MOST_ROWS = 100, 512
_PROBE_VALUES = 256


class InputLog:
    def __init__(self, is_scripts_turn: Callable[[], bool]) -> None:
        self._is_scripts_turn = is_scripts_turn
        self._calls: list[Message] = []
        self._outputs: set[int] = set()
        self._draws: list[Message] = []
        self._draws_in_net = False
        self._ctx = mx.cpu()
        for name in _NUMPY_NOISE:
            around(np.random, name, self._draw_with_numpy)

    def note_input(self, inputs: Any) -> None:
        """Of a pass that trains."""
        if (first := next(arrays_in(inputs), None)) is not None:
            self._ctx, values = first.ctx, np.atleast_1d(first.asnumpy())
            self._calls.append(
                {
                    "at": sources.here(),
                    "shape": first.shape,
                    "digest": digest(values),
                    "is_output": digest(values) in self._outputs,
                    "rows": [digest(row) for row in values[:_MOST_ROWS]],
                }
            )

    def note_output(self, output: Any) -> None:
        self._outputs.update(map(digest, arrays_in(output)))

    def note_graph(self, operators: Iterable[tuple[str, Mapping[str, str]]]) -> None:
        """Of a net that trains."""
        self._draws_in_net |= any(_draws({name}, given) for name, given in operators)

    def note_operator(self, names: set[str], attributes: dict[str, Any], output: Any) -> None:
        if not _draws(names, attributes):
            return
        if names & {"Dropout", "RNN"}:
            self._draws_in_net |= autograd.is_recording() and (
                autograd.is_training() or attributes.get("mode") == "always"
            )
        elif isinstance(output, NDArray):
            self._note_draw("mx", output.asnumpy())

    def take(self, shapes_of_weights: set[tuple[int, ...]]) -> Message:
        """The report of an update. Only draws with a value for each sample count as noise."""
        shapes = {call["shape"] for call in self._calls}
        lengths, of_weights = {shape[:1] for shape in shapes}, shapes_of_weights - shapes
        draws = [
            d for d in self._draws if d["shape"][:1] in lengths and d["shape"] not in of_weights
        ]
        generator = self._probe_generator() if self._draws_in_net else None
        report = {"calls": self._calls, "draws": draws, "generator": generator}
        self._calls, self._draws, self._outputs = [], [], set()
        return report

    def _probe_generator(self) -> int:
        """Equal on two ranks if their next dropout masks and random numbers would be."""
        with autograd.pause():
            noise = mx.nd.random.uniform(shape=_PROBE_VALUES, ctx=self._ctx)
            return digest(mx.nd.Dropout(noise, mode="always"))

    def _note_draw(self, generator: str, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and values.size > 1 and len(self._draws) < _MOST_DRAWS:
            draw = {"generator": generator, "digest": digest(values.astype(np.float32))}
            self._draws.append(draw | {"shape": values.shape, "at": sources.here()})

    def _draw_with_numpy(self, draw: Any, *args: Any, **options: Any) -> Any:
        values = draw(*args, **options)
        if self._is_scripts_turn():
            self._note_draw("np", np.asarray(values))
        return values


def _draws(names: set[str], attributes: Mapping[str, Any]) -> bool:
    if names & {"Dropout", "RNN"}:
        return float(attributes.get("p", 0.5 if "Dropout" in names else 0)) > 0
    return any(name.startswith(_DRAWING) and "_pdf_" not in name for name in names)
