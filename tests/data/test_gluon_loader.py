"""What Gluon's and GluonCV's scripts expect of a loader."""

import gc
import multiprocessing
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mxnet.gluon import data as gdata
from mxnet.gluon.contrib.data import IntervalSampler
from test_loader import global_batches, loader_of, loaders_of

import hvdgluon as hg
from hvdgluon.errors import UsageError


def test_it_is_gluons_with_the_attributes_that_scripts_read():
    dataset = gdata.SimpleDataset(range(10))
    loader = loader_of(1, 2, dataset, 2, shuffle=True)
    assert isinstance(loader, gdata.DataLoader)
    assert loader._dataset is dataset
    assert loader._batch_sampler._batch_size == 2
    for _ in range(2):
        assert len(loader._batch_sampler) == len(loader) == 3
        assert list(loader._batch_sampler) == list(loader)


def test_refresh_drops_what_was_loaded_ahead():
    dataset = [1, 2]
    loader = loader_of(0, 1, dataset, 2, num_workers=1, thread_pool=True, auto_reload=True)
    dataset[:] = [3, 4]
    loader.refresh()
    assert list(loader) == [[3, 4]]
    dataset[:] = [5, 6]
    loader.clean()
    assert list(loader) == [[5, 6]]


def test_it_has_only_its_own_workers_and_goes_quietly(monkeypatch):
    complaints = []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    before = set(multiprocessing.active_children())
    loader = hg.DataLoader(range(4), 2, num_workers=1)
    assert len(set(multiprocessing.active_children()) - before) == 1
    assert len(loader._batch_sampler) == 2
    del loader
    assert set(multiprocessing.active_children()) <= before
    with pytest.raises(UsageError):
        hg.DataLoader(range(4), 0)
    gc.collect()
    assert not complaints


def streams(size, length, rows, interval):
    sampler = IntervalSampler(length, interval)
    return loaders_of(size, length, rows, sampler=sampler, last_batch="discard")


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 6), st.integers(0, 15))
def test_streams_are_laid_out_for_the_global_batch(size, rows, batches, extra):
    total = size * rows
    length = batches * total + extra % total
    # A script whose rows had no remainder gets none.
    used = length if length % rows else batches * total
    expected = list(gdata.BatchSampler(IntervalSampler(used, batches), total, "discard"))
    loaders = streams(size, length, rows, length // rows)
    assert global_batches(loaders) == global_batches(loaders) == expected
    if length % rows == 0:
        for rank, loader in enumerate(loaders):
            for row, stream in enumerate(zip(*loader, strict=True), rank * rows):
                assert list(stream) == list(range(row * batches, (row + 1) * batches))


@pytest.mark.parametrize("interval", [6, 2])
def test_other_intervals_stay(interval):
    expected = list(gdata.BatchSampler(IntervalSampler(24, interval), 4))
    assert global_batches(streams(2, 24, 2, interval)) == expected


def test_streams_that_cannot_be_laid_out_are_refused():
    class Backwards(IntervalSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    with pytest.raises(UsageError, match="Lower batch_size"):
        streams(2, 6, 4, 1)
    with pytest.raises(UsageError, match=r"from batch_size \* job.size"):
        loader_of(0, 2, 24, 2, sampler=Backwards(24, 12))
    assert list(loader_of(0, 2, 24, 2, sampler=Backwards(24, 6)))[:2] == [[23, 17], [22, 16]]
