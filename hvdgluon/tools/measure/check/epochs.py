"""Which samples each epoch of one rank's loaders has.

A sampler only yields indices, so a whole epoch's are taken from it at once, when its loop begins.
"""

import inspect
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon.data import BatchSampler, DataLoader, Dataset, Sampler
from mxnet.ndarray import NDArray

import hvdgluon as hg
from hvdgluon.hooks import replace
from hvdgluon.tensors.randomness import seeded
from hvdgluon.tensors.watching import batch_sampler_of, columns_of, dataset_of, under_wrappers
from hvdgluon.tools.measure.check.digests import digest
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.script import sources
from hvdgluon.tools.measure.script.watcher import around
from hvdgluon.users_code import is_users

_REPORTED_EPOCHS = 2
_REPORTED_IDS = 4096
_MOST_ITEMS_WITHOUT_LENGTH = 100_000
_MOST_DRAINED_BATCHES, _MOST_DRAINED_VALUES = 20_000, 1e9
_FILE_PARTS = 1000
_SOURCE_ARGUMENTS = ("path_", "image", "imglist", "data_csv", "data_libsvm")


@dataclass
class _Iterator:
    """One of `mx.io`."""

    place: Message
    arguments: dict[str, Any]
    batches: int | None
    is_at_start: bool = True


class EpochLog:
    def __init__(self) -> None:
        self._epochs: list[Message] = []
        self._counts: Counter[str] = Counter()
        self._pulled: Counter[str] = Counter()
        self._trained_on: Counter[str] = Counter()
        self._places: weakref.WeakKeyDictionary[Any, Message] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, _Iterator] = weakref.WeakKeyDictionary()
        self._is_reading = False
        self._follow_sampler(Sampler)
        Sampler.__init_subclass__ = classmethod(self._follow_sampler)
        for kind in (BatchSampler, DataLoader, hg.DataLoader):
            around(kind, "__init__", self._build)
        around(hg.DataLoader, "__iter__", self._start_own_loader)
        for kind in (mx.io.NDArrayIter, mx.io.MXDataIter, mx.image.ImageIter):
            around(kind, "__init__", self._build_iterator)
            replace(kind, "next", self._next_batch)  # also in the thread of a PrefetchingIter
            replace(kind, "reset", self._reset)

    def note_pass(self, trains: bool) -> None:
        """The samples that were pulled since the last pass are for this one."""
        self._trained_on += self._pulled if trains else Counter()
        self._pulled = Counter()

    def take(self) -> Message:
        """Since the last call: the epochs that have begun, and by loader the samples trained on."""
        report = {"epochs": self._epochs, "pulled": self._trained_on}
        self._epochs, self._trained_on = [], Counter()
        return report

    def length_of(self, iterator: Any) -> int | None:
        if isinstance(iterator, mx.io.ResizeIter):
            return iterator.size
        if isinstance(iterator, mx.io.PrefetchingIter):
            iterator = iterator.iters[0]
        known = self._iterators.get(iterator) if isinstance(iterator, mx.io.DataIter) else None
        return known.batches if known else None

    def _follow_sampler(self, kind: Any) -> None:
        if "__iter__" in vars(kind) and kind is not Sampler:
            around(kind, "__iter__", self._start_sampler)
        for subclass in kind.__subclasses__():
            self._follow_sampler(subclass)

    def _build(self, build: Any, built: Any, *args: Any, **options: Any) -> None:
        if type(built) is DataLoader and isinstance(options.get("batch_sampler"), list):
            options["batch_sampler"] = _Batches(options["batch_sampler"])
        build(built, *args, **options)
        owner = batch_sampler_of(built) if type(built) is DataLoader else built
        if isinstance(owner, Sampler | hg.DataLoader):
            self._places[owner] = sources.place()

    def _start_sampler(self, start: Any, sampler: Any) -> Iterator[Any]:
        holder = None if self._is_reading else _dataset_in_use()
        if holder is None:
            return start(sampler)
        return self._sample(start, sampler, *holder, sources.here())

    def _sample(
        self, start: Any, sampler: Any, dataset: Any, is_certain: bool, loop: str
    ) -> Iterator[Any]:
        self._is_reading = True
        try:
            rest = iter(start(sampler))
            items = list(itertools.islice(rest, _most_items(sampler)))
        finally:
            self._is_reading = False
        batches = [item if isinstance(item, Iterable) else [item] for item in items]
        indices = [index for batch in batches for index in batch]
        are_numbers = bool(indices) and all(isinstance(i, int | np.integer) for i in indices)
        # A loader of the script's own may look the indices up in a table of the rank's samples.
        spans = are_numbers and 0.9 * len(dataset) < max(indices) + 1 <= len(dataset)
        place = self._places.get(sampler) or {"at": loop, "names": {}}
        loader = f"{place['at']} {loop}"
        if are_numbers and (is_certain or spans) and len(items) < _most_items(sampler):
            self._note_epoch(loader, place, len(items), dataset, indices)
        for item, batch in zip(items, batches, strict=True):
            self._pulled[loader] += len(batch)  # type: ignore[arg-type]
            yield item
        yield from rest

    def _start_own_loader(self, start: Any, loader: Any) -> Iterator[Any]:
        place, batches = self._places[loader], list(batch_sampler_of(loader))
        name, indices = f"{place['at']} {sources.here()}", [*itertools.chain(*batches)]
        self._note_epoch(name, place, len(batches), dataset_of(loader), indices)
        for number, batch in enumerate(start(loader)):
            self._pulled[name] += len(batches[number]) if number < len(batches) else 0
            yield batch

    def _build_iterator(self, build: Any, iterator: Any, *args: Any, **options: Any) -> None:
        build(iterator, *args, **options)
        arguments = inspect.signature(build).bind(iterator, *args, **options).arguments | options
        if isinstance(iterator, mx.io.MXDataIter):
            batches = _count_batches(iterator)
        else:
            samples = getattr(iterator, "num_data", 0) or len(getattr(iterator, "seq", ()) or ())
            rounded = math.ceil if iterator.last_batch_handle == "pad" else math.floor
            batches = rounded(samples / iterator.batch_size) or None
        self._iterators[iterator] = _Iterator(sources.place(), arguments, batches)

    def _next_batch(self, take: Any, iterator: Any) -> Any:
        batch = take(iterator)
        if known := self._iterators.get(iterator):
            if known.is_at_start:
                known.is_at_start = False
                self._note_epoch_of(iterator, known)
            self._pulled[known.place["at"]] += iterator.batch_size
        return batch

    def _reset(self, reset: Any, iterator: Any) -> None:
        reset(iterator)
        if known := self._iterators.get(iterator):
            known.is_at_start = True

    def _note_epoch_of(self, iterator: Any, known: _Iterator) -> None:
        head = known.place["at"], known.place, known.batches
        if isinstance(iterator, mx.io.NDArrayIter):
            if iterator.layout.find("N") == 0 and isinstance(iterator.data[0][1], NDArray):
                arrays = mx.gluon.data.ArrayDataset(*(a for _, a in iterator.data + iterator.label))
                self._note_epoch(*head, arrays, list(range(iterator.num_data)))
            return
        given = known.arguments
        source = [repr(given[name]) for name in sorted(given) if name.startswith(_SOURCE_ARGUMENTS)]
        # An iterator in C++ tells no indices, but its arguments tell which part of a file it reads.
        part, parts = int(given.get("part_index", 0)), int(given.get("num_parts", 1))
        of_file = range(part * _FILE_PARTS // parts, (part + 1) * _FILE_PARTS // parts)
        self._note_epoch(*head, digest(source), list(getattr(iterator, "seq", None) or of_file))

    def _note_epoch(
        self, loader: str, place: Message, batches: int | None, dataset: Any, indices: list[Any]
    ) -> None:
        self._counts[loader] += 1
        if self._counts[loader] <= _REPORTED_EPOCHS and indices:
            source, ids = _identify(dataset, indices)
            self._epochs.append(
                {
                    "loader": loader,
                    "place": place,
                    "batches": batches,
                    "source": source,
                    "count": len(ids),
                    "multiset": digest(np.sort(ids)),
                    "repeats": 1 - len(set(ids)) / len(ids),
                    "ids": sorted(set(ids))[:_REPORTED_IDS],  # digests, so a fair sample
                }
            )


class _Batches(Sampler):
    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def _identify(dataset: Any, indices: list[Any]) -> tuple[int, list[int]]:
    """A number for each sample. Two ranks' are comparable if the first result is equal."""
    if isinstance(dataset, int):
        return dataset, [digest(index) for index in indices]
    dataset, indices = under_wrappers(dataset, indices)
    if columns := columns_of(dataset):  # each rank may hold a slice, so the content identifies
        columns = [c.asnumpy() if isinstance(c, NDArray) else c for c in columns]
        return 0, [digest([column[index] for column in columns]) for index in indices]
    with seeded(0):  # it may augment
        some = [dataset[index] for index in (0, len(dataset) // 2, len(dataset) - 1)]
    return digest([len(dataset), *some]), [digest(int(index)) for index in indices]


def _dataset_in_use() -> tuple[Any, bool] | None:
    """That of the loader which is starting a sampler, and whether that is one of Gluon's kind."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module, own = frame.f_globals.get("__name__", ""), frame.f_locals.get("self")
        if module.startswith(("hvdgluon.data.", "mxnet.gluon.data.dataset")):
            return None  # they draw the order of all ranks, or build a data set
        if isinstance(own, DataLoader) and (dataset := dataset_of(own)) is not None:
            return dataset, True
        values = [*getattr(own, "__dict__", {}).values(), *frame.f_locals.values()]
        found = {id(value): value for value in values if isinstance(value, Dataset)}
        if found or is_users(frame):
            return (found.popitem()[1], False) if len(found) == 1 else None
    return None


def _most_items(sampler: Any) -> int:
    """More than an epoch has. A sampler may be endless."""
    try:
        return len(sampler) + 2
    except (TypeError, NotImplementedError):
        return _MOST_ITEMS_WITHOUT_LENGTH


def _count_batches(iterator: mx.io.MXDataIter) -> int | None:
    """None if reading them all would take long."""
    values = math.prod(iterator.provide_data[0].shape)
    most = min(_MOST_DRAINED_BATCHES, int(_MOST_DRAINED_VALUES // values))
    count = sum(1 for _ in itertools.islice(iterator, most))
    iterator.reset()
    return count if count < most else None
