"""DataLoader. It never communicates, so most tests build every rank's loader in one process."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from inspect import signature
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon import data as gdata

import hvdgluon as hg
from hvdgluon.comm.job import current_group
from hvdgluon.errors import JobError, UsageError

quick = settings(max_examples=120, derandomize=True, deadline=None, database=None)
last_batches = st.sampled_from(["keep", "discard", "rollover"])


def loader_of(rank, size, dataset, *args, **options):
    place = SimpleNamespace(rank=rank, size=size, local_rank=rank, ctx=mx.gpu(rank + 2))
    dataset = range(dataset) if isinstance(dataset, int) else dataset
    with mock.patch("hvdgluon.data.loader.current_job", return_value=place):
        return hg.DataLoader(dataset, *args, **{"batchify_fn": list, **options})


def loaders_of(size, *args, **options):
    return [loader_of(rank, size, *args, **options) for rank in range(size)]


def global_batches(loaders):
    lengths = [len(loader) for loader in loaders]
    ranks = [list(loader) for loader in loaders]
    assert lengths == [len(batches) for batches in ranks]
    return [flat(step) for step in zip(*filter(None, ranks), strict=True)]


def flat(batches):
    return [sample for batch in batches for sample in batch]


def mapped(function, length=8):
    return gdata.SimpleDataset(range(length)).transform(function)


def test_arguments_are_gluons_in_gluons_order():
    theirs = list(signature(gdata.DataLoader).parameters)
    assert list(signature(hg.DataLoader).parameters)[: len(theirs)] == theirs


@quick
@given(st.integers(0, 40), st.integers(1, 5), st.integers(0, 6), last_batches, st.booleans())
def test_global_batches_are_gluons_but_for_a_tiny_tail(length, size, extra, last_batch, sampled):
    sampler = gdata.SequentialSampler(length)
    stock = gdata.BatchSampler(sampler, size + extra, last_batch)
    options = {"global_batch_size": size + extra, "last_batch": last_batch}
    loaders = loaders_of(size, length, sampler=sampler if sampled else None, **options)
    for _ in range(4):
        expected = list(stock)
        if len(expected) > 1 and len(expected[-1]) < size:
            expected[-2:] = [expected[-2] + expected[-1]]
        assert global_batches(loaders) == expected


@quick
@given(st.integers(6, 40), st.integers(1, 4), st.integers(1, 4), last_batches, st.data())
def test_a_position_resumes_at_any_size(length, before, after, last_batch, data):
    options = {"shuffle": True, "global_batch_size": 6, "last_batch": last_batch, "seed": 3}
    reference = loader_of(0, 1, length, **options)
    epochs = [flat(reference) for _ in range(4)]
    savers = loaders_of(before, length, **options)
    for saver in savers:
        saver.set_epoch(2)
    steps = data.draw(st.integers(0, len(savers[0])))
    loops = [iter(saver) for saver in savers]
    seen = flat(flat([next(loop) for loop in loops] for _ in range(steps)))
    state = json.loads(json.dumps(savers[0].state_dict()))
    assert all(saver.state_dict() == state for saver in savers)

    loaders = loaders_of(after, length, **options)
    for loader in loaders:
        loader.load_state_dict(state)
        loader.set_epoch(2)
    assert loaders[0].state_dict() == state
    rest = epochs[2][len(seen) :]
    assert seen + rest == epochs[2]
    assert flat(global_batches(loaders)) == rest
    assert flat(global_batches(loaders)) == epochs[3]


def test_each_epoch_is_a_new_shuffle_of_every_sample():
    loaders = loaders_of(3, 50, 4, True)
    first, second = global_batches(loaders), global_batches(loaders)
    assert first[:3] == list(loader_of(0, 1, 50, 12, True))[:3]
    assert len(first[3]) == 14
    assert flat(first) != flat(second)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(50))
    assert flat(loader_of(2, 3, 50, 4, True, shard=False)) == flat(first)
    assert flat(loader_of(0, 1, 50, 4, True, seed=1)) != flat(first)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "auto_reload": True},
        {"num_workers": 1, "prefetch": 0},
        {"num_workers": 2, "thread_pool": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:This loop repeats")
def test_peeks_and_breaks_change_nothing_that_later_loops_see(options):
    reference = loader_of(1, 2, 45, 4, True, last_batch="rollover")
    loader = loader_of(1, 2, 45, 4, True, last_batch="rollover", **options)
    for epoch in range(2):
        next(iter(loader))
        assert loader.state_dict()["position"] == 8
        assert len(list(islice(loader, 3))) == 3
        assert (loader.epoch, loader.state_dict()["position"]) == (epoch, 24)
        seen = []
        for batch in loader:
            seen.append(batch)
            next(iter(loader))
            assert (loader.epoch, loader.state_dict()["position"]) == (epoch, 8 * len(seen))
        assert seen == list(reference)
    loader.set_epoch(7)
    reference.set_epoch(7)
    assert list(loader) == list(reference)


class Buckets:
    """Random batches of uneven sizes, as a bucketing sampler gives."""

    def __len__(self):
        return 5

    def __iter__(self):
        batches = np.split(np.random.permutation(20), [1, 7, 9, 16])
        random.shuffle(batches)
        return iter(batches)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "sampler": gdata.RandomSampler(20)},
        {"batch_sampler": gdata.BatchSampler(gdata.RandomSampler(20), 7)},
        {"batch_sampler": Buckets()},
    ],
)
def test_random_samplers_agree_across_ranks_and_leave_the_generators_alone(options):
    np.random.seed(5)
    loaders = loaders_of(3, 20, **options)
    first, second = flat(global_batches(loaders)), flat(global_batches(loaders))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert np.random.rand() == np.random.RandomState(5).rand()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of batch_size"),
        ({"batch_size": 2, "global_batch_size": 4}, "exactly one of batch_size"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 8 / 2}, "whole number"),
        ({"global_batch_size": 1}, "each of 2 ranks"),
        ({"batch_size": 2, "last_batch": "pad"}, "'rollover'"),
        ({"batch_size": 2, "timeout": 0}, "timeout"),
        ({"batch_size": 2, "shuffle": True, "sampler": [1]}, "Leave out shuffle"),
        ({"batch_size": 2, "batch_sampler": [[1]]}, "Leave out batch_size"),
        ({"batch_size": 2, "sampler": iter([1])}, "__len__"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        loader_of(0, 2, 30, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 31}, "length was 31"),
        ({"seed": 1}, "seed was 1"),
        ({"order": "shuffled"}, "order was"),
        ({"format": 3}, "newer"),
        ({"position": 31}, "past the end"),
        ({"position": -1}, "at least 0"),
    ],
)
def test_another_loaders_state_is_refused(change, message):
    loader = loader_of(0, 1, 30, 4)
    state = loader.state_dict()
    with pytest.raises(UsageError, match=message):
        loader.load_state_dict({**state, "epoch": 3, **change})
    assert loader.state_dict() == state


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned_for_the_jobs_device(workers):
    dataset = gdata.ArrayDataset(mx.nd.arange(8).reshape(4, 2), np.arange(4))
    options = {"batchify_fn": None, "pin_memory": True, "num_workers": workers}
    x, y = next(iter(loader_of(1, 2, dataset, 2, **options)))
    assert x.context == y.context == mx.cpu_pinned(3)
    assert x.asnumpy().tolist() == [[4, 5], [6, 7]]
    x, _ = next(iter(loader_of(1, 2, dataset, 2, pin_device_id=0, **options)))
    assert x.context == mx.cpu_pinned(0)


def test_only_the_wait_for_a_batch_counts_as_data_time():
    dataset = gdata.SimpleDataset(range(4)).transform(lambda _: time.sleep(0.02))
    loader, before, in_body = loader_of(0, 1, dataset, 2), current_group().loading.seconds, 0.1
    began = time.perf_counter()
    for count, _ in enumerate(loader, 1):
        assert current_group().loading.seconds - before >= 0.04 * count
        time.sleep(in_body)
    assert current_group().loading.seconds - before <= time.perf_counter() - began - 2 * in_body


def test_augmentation_differs_everywhere_and_repeats_with_any_number_of_workers():
    dataset = mapped(
        lambda _: (random.random(), np.random.rand(), mx.nd.uniform(shape=1).asscalar())
    )
    loaders = loaders_of(2, dataset, 2, num_workers=2)
    first, second = global_batches(loaders), global_batches(loaders)
    assert len(set(flat(flat(first + second)))) == 2 * 8 * 3
    assert global_batches(loaders_of(2, dataset, 2, num_workers=1)) == first


def test_two_loaders_in_the_callers_process_augment_differently():
    one, other = (loader_of(1, 2, mapped(lambda _: np.random.rand()), 2) for _ in range(2))
    assert len(set(flat(flat(zip(one, other, strict=True))))) == 8


def test_a_shuffle_that_would_repeat_is_reported():
    loader = loader_of(0, 1, 20, 2, shuffle=True)
    first = list(islice(loader, 3))
    with pytest.warns(RuntimeWarning, match="set_epoch"):
        assert list(islice(loader, 3)) == first


def test_a_sampler_with_state_in_a_closure_resumes_or_is_refused():
    def build(seed=0):
        generator = np.random.RandomState(seed)

        class Hidden(gdata.SequentialSampler):
            def __iter__(self):
                return iter(generator.permutation(len(self)))

        return loader_of(0, 1, 20, 2, sampler=Hidden(20))

    saver = build()
    list(saver), list(saver), list(islice(saver, 2))
    with pytest.raises(UsageError, match=r"another order for epoch 2.*set_epoch"):
        build(seed=1).load_state_dict(saver.state_dict())
    resumed, whole = build(), build()
    resumed.load_state_dict(saver.state_dict())
    assert list(resumed) == [list(whole) for _ in range(3)][2][2:]


def test_a_state_of_format_1_loads():
    loader = loader_of(0, 1, 10, 4)
    identity = {"length": 10, "seed": 0, "order": "sequential", "rollover_batch": None}
    loader.load_state_dict({"format": 1, "epoch": 2, "position": 4, **identity})
    assert (loader.epoch, list(loader)) == (2, [[4, 5, 6, 7], [8, 9]])


@pytest.mark.parametrize(
    ("transform", "options", "error", "message"),
    [
        (lambda i: {}[i], {}, KeyError, "0"),
        (lambda i: next(iter([])), {}, RuntimeError, "StopIteration"),
        (lambda i: os._exit(7), {}, JobError, "exit code 7"),
        (lambda i: time.sleep(60), {"timeout": 0.1}, JobError, "raise timeout"),
        (lambda i: time.sleep(0.3), {"timeout": 0.1, "thread_pool": True}, JobError, "0.1 s"),
    ],
)
def test_a_failing_worker_raises_in_the_loop(transform, options, error, message):
    loader = loader_of(0, 1, mapped(transform), 1, num_workers=1, **options)
    with pytest.raises(error, match=message):
        list(loader)
    assert loader.epoch == 0


def test_workers_end_with_the_loader():
    before = set(multiprocessing.active_children())
    loader = loader_of(0, 1, 100, 2, num_workers=2)
    next(iter(loader))
    workers = set(multiprocessing.active_children()) - before
    del loader
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_workers_end_when_their_rank_is_killed():
    script = (
        "import os, hvdgluon as hg\n"
        "loader = hg.DataLoader(range(99), 2, num_workers=2, batchify_fn=list)\n"
        "print(next(iter(loader)), flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    # The workers inherit the pipe, so this returns only when they have gone.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"[0, 1]\n")


@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
def test_in_a_job_with_forked_workers(backend):
    def rank_main():
        job = hg.init()
        job.barrier()
        dataset = gdata.SimpleDataset(mx.nd.arange(21)).transform(lambda x: x * 2)
        loader = hg.DataLoader(dataset, 2, shuffle=True, num_workers=2)
        sums = [job.allreduce(x.sum()).asscalar().item() for _ in range(2) for x in loader]
        return sums, list(hg.SplitSampler(5)), len(hg.DataLoader([0], 1))

    servers = 1 if backend == "kvstore" else None
    sums, shares, lengths = zip(*hg.spawn(rank_main, 2, backend, servers, timeout=120), strict=True)
    reference = loaders_of(2, 21, 2, True)
    expected = [2 * sum(batch) for _ in range(2) for batch in global_batches(reference)]
    assert list(sums) == [expected, expected]
    assert sorted(flat(shares)) == list(range(5))
    assert lengths == (1, 0)


def test_a_peek_at_the_only_batch_does_not_end_the_epoch():
    loader = loader_of(0, 1, 4, 4)
    next(iter(loader))
    assert loader.epoch == 0
    for _ in islice(loader, 1):
        pass
    assert loader.epoch == 1


def test_the_second_loader_of_a_zip_is_shuffled_anew():
    first, second = (hg.DataLoader(np.arange(20), 5, shuffle=True) for _ in range(2))
    epochs = [[b.asnumpy().tolist() for _, b in zip(first, second, strict=False)] for _ in range(2)]
    assert epochs[0] != epochs[1]


class ShufflesInPlace(gdata.Sampler):
    def __init__(self):
        self.batches = [list(range(i, i + 4)) for i in range(0, 24, 4)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        np.random.shuffle(self.batches)
        return iter(self.batches)


class KeepsAGenerator(ShufflesInPlace):
    def __init__(self):
        super().__init__()
        self.generator = np.random.RandomState(3)

    def __iter__(self):
        return (self.batches[i] for i in self.generator.permutation(len(self)))


@pytest.mark.parametrize("kind", [ShufflesInPlace, KeepsAGenerator])
def test_a_sampler_with_state_works_at_any_size_and_resumes(kind):
    def job_of(size):
        return [loader_of(rank, size, 24, batch_sampler=kind()) for rank in range(size)]

    alone, pair = job_of(1), job_of(2)
    epochs = [global_batches(alone) for _ in range(5)]
    assert [global_batches(pair) for _ in range(5)] == epochs
    assert epochs[0] != epochs[1] and sorted(flat(epochs[4])) == list(range(24))
    for loaders in (job_of(2), pair):
        for epoch in (3, 0):
            for loader in loaders:
                loader.load_state_dict(loader.state_dict() | {"epoch": epoch, "position": 8})
            assert global_batches(loaders) == epochs[epoch][2:]
            assert global_batches(loaders) == epochs[epoch + 1]


def until_an_error(loader, count):
    with contextlib.suppress(KeyError):
        for number, batch in enumerate(loader):
            if number == count:
                raise KeyError
            yield batch


WAYS_TO_LEAVE = [
    islice,
    until_an_error,
    lambda loader, count: (batch for batch, _ in zip(loader, range(count), strict=False)),
    lambda loader, count: (batch for _, batch in zip(range(count), loader, strict=False)),
]


@quick
@given(st.integers(1, 20), st.integers(1, 5), st.sampled_from(WAYS_TO_LEAVE))
def test_a_resume_loses_and_repeats_nothing_however_the_loop_was_left(length, count, leave):
    whole, left, resumed = (loader_of(0, 1, length, 4, shuffle=True) for _ in range(3))
    expected, seen = list(whole) + list(whole), []
    for batch in leave(left, count):
        seen.append(batch)
        used_until = time.monotonic()
    resumed.load_state_dict(left.state_dict(left.first_yield_after(used_until)))
    while resumed.epoch < 2:
        assert len(resumed)
        seen += resumed
    assert seen == expected


def test_the_length_needs_no_list_of_the_batches():
    assert len(loader_of(1, 2, 10**15 + 1, 32, shuffle=True)) == 10**15 // 64


def test_a_samplers_other_attributes_stay_the_scripts_own():
    sampler = KeepsAGenerator()
    batches, sampler.shared_value = sampler.batches, multiprocessing.Value("i")
    loader = loader_of(0, 2, 24, batch_sampler=sampler)
    list(loader)
    batches[:] = [[7, 7]] * 6
    assert flat(loader) == [7] * 6
