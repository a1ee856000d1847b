"""What one rank feeds its nets in an update: data, and random numbers."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

import hvdgluon as hg
from hvdgluon.tensors.arrays import arrays_in
from hvdgluon.tensors.watching import hybridized_operators, untransformed_dataset
from hvdgluon.tools.measure.check.trainer_log import digest
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.watcher import around

_DRAWING = ("_random_", "_sample_", "_npi_normal", "_npi_uniform")
_NUMPY_NOISE = ("normal", "randn", "standard_normal", "uniform", "rand", "random", "laplace")
_MOST_DRAWS, _MOST_BATCHES = 100, 8
_PROBE_VALUES = 256


class InputLog:
    def __init__(self, is_scripts_turn: Callable[[], bool]) -> None:
        self.nets: list[gluon.Block] = []
        """Those that the script has called under record()."""
        self._is_scripts_turn = is_scripts_turn
        self._calls: list[dict[str, Any]] = []
        self._outputs: set[int] = set()
        self._draws: list[dict[str, Any]] = []
        self._draws_in_net = False
        self._ctx = mx.cpu()
        self._seeded: dict[str, dict[str, Any]] = {}
        self._loaders: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._looping: dict[str, Any] | None = None
        self._dataset: Any = None
        self._loader: dict[str, Any] | None = None
        for name in _NUMPY_NOISE:
            around(np.random, name, self._draw_with_numpy)
        around(mx.random, "seed", partial(self._seed, "mx"))
        around(np.random, "seed", partial(self._seed, "np"))
        for kind in (gluon.data.DataLoader, hg.DataLoader):
            around(kind, "__init__", self._build_loader)
            around(kind, "__iter__", self._start_loop)
        around(gluon.data.BatchSampler, "__iter__", self._sample)
        around(mx.io.DataIter, "__next__", self._next_batch)

    def note_call(self, net: gluon.Block, inputs: Any, output: Any) -> None:
        first = next(arrays_in(inputs), None)
        if autograd.is_recording() and first is not None:
            self._ctx, self._loader = first.ctx, self._loader or self._looping
            own = digest(first.asnumpy())
            call = {"digest": own, "shape": first.shape, "is_output": own in self._outputs}
            self._calls.append(call | sources.place_of_call())
            if net not in self.nets:
                self.nets.append(net)
                operators = hybridized_operators(net) if autograd.is_training() else ()
                self._draws_in_net |= any(_draws({name}, given) for name, given in operators)
        if net in self.nets or autograd.is_recording():
            self._outputs.update(digest(array.asnumpy()) for array in arrays_in(output))

    def note_operator(self, names: set[str], attributes: dict[str, Any], output: Any) -> None:
        if not _draws(names, attributes):
            return
        if names & {"Dropout", "RNN"}:
            self._draws_in_net |= autograd.is_recording() and (
                autograd.is_training() or attributes.get("mode") == "always"
            )
        elif isinstance(output, NDArray) and len(self._draws) < _MOST_DRAWS:
            self._note_draw("mx", output.asnumpy())

    def take(self, weights: Sequence[gluon.Parameter]) -> dict[str, Any]:
        """The report of an update. Only draws with a value for each sample count as noise."""
        shapes = {call["shape"] for call in self._calls}
        lengths, of_weights = {shape[:1] for shape in shapes}, {p.shape for p in weights} - shapes
        draws = [
            d for d in self._draws if d["shape"][:1] in lengths and d["shape"] not in of_weights
        ]
        report = {
            "calls": self._calls,
            "draws": draws,
            "generator": self._probe_generator() if self._draws_in_net else None,
            "seeded": self._seeded,
            "loader": self._loader,
        }
        self._calls, self._draws, self._outputs = [], [], set()
        return report

    def _probe_generator(self) -> int:
        """Equal on two ranks if their next dropout masks and random numbers would be."""
        with autograd.pause():
            noise = mx.nd.random.uniform(shape=_PROBE_VALUES, ctx=self._ctx)
            return digest(mx.nd.Dropout(noise, mode="always").asnumpy())

    def _note_draw(self, generator: str, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and values.size > 1:
            own = digest(values.astype(np.float32))
            draw = {"generator": generator, "digest": own, "shape": values.shape}
            self._draws.append(draw | sources.place_of_call())

    def _draw_with_numpy(self, draw: Any, *args: Any, **options: Any) -> Any:
        values = draw(*args, **options)
        if self._is_scripts_turn() and len(self._draws) < _MOST_DRAWS:
            self._note_draw("np", np.asarray(values))
        return values

    def _seed(self, generator: str, seed: Any, *args: Any, **options: Any) -> None:
        seed(*args, **options)
        if "function" in (place := sources.place_of_call("seed")):
            self._seeded[generator] = place

    def _build_loader(self, build: Any, loader: Any, *args: Any, **options: Any) -> None:
        build(loader, *args, **options)
        self._loaders[loader] = sources.place_of_call("DataLoader") | {"batches": []}

    def _start_loop(self, start: Any, loader: Any) -> Any:
        self._looping = self._loaders.get(loader)
        is_stock = not isinstance(loader, hg.DataLoader)
        self._dataset = untransformed_dataset(loader) if is_stock else None
        return start(loader)

    def _sample(self, start: Any, sampler: Any) -> Iterator[Any]:
        """Note each batch's first sample as it is stored: augmentation may hide equal batches."""
        dataset, noted = self._dataset, self._looping["batches"] if self._looping else []
        self._dataset = None
        for batch in start(sampler):
            if dataset is not None and len(noted) < _MOST_BATCHES:
                sample = dataset[batch[0]]
                first = sample[0] if isinstance(sample, tuple | list) else sample
                values = first.asnumpy() if isinstance(first, NDArray) else np.asarray(first)
                noted.append([len(batch), digest(values) if values.dtype.kind in "fiu" else None])
            yield batch

    def _next_batch(self, take: Any, iterator: Any) -> Any:
        batch = take(iterator)
        if iterator not in self._loaders:
            self._loaders[iterator] = {"at": sources.place_of_call()["at"], "batches": []}
        self._looping = self._loaders[iterator]
        first = next(arrays_in(getattr(batch, "data", ())), None)
        if first is not None and len(noted := self._looping["batches"]) < _MOST_BATCHES:
            noted.append([first.shape[0], digest(first.asnumpy()[0])])
        return batch


def _draws(names: set[str], attributes: Mapping[str, Any]) -> bool:
    if names & {"Dropout", "RNN"}:
        return float(attributes.get("p", 0.5 if "Dropout" in names else 0)) > 0
    return any(name.startswith(_DRAWING) and "_pdf_" not in name for name in names)
