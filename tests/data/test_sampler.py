"""The index arithmetic, and SplitSampler. Parts are given by hand, so no job is needed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.data.batching import rank_batches, regular_ends, shuffled
from hvdgluon.errors import UsageError

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@quick
@given(st.integers(0, 60), st.integers(1, 7), st.booleans())
def test_parts_hold_each_index_once_in_every_epoch(length, parts, shuffle):
    samplers = [hg.SplitSampler(length, parts, i, shuffle=shuffle) for i in range(parts)]
    for _ in range(2):
        shares = [list(sampler) for sampler in samplers]
        assert sorted(i for share in shares for i in share) == list(range(length))
        assert [len(share) for share in shares] == [len(sampler) for sampler in samplers]
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_each_epoch_of_a_stock_loader_has_new_samples_and_a_peek_changes_nothing():
    sampler = hg.SplitSampler(40, 2, 1)
    loader = gluon.data.DataLoader(list(range(40)), 4, sampler=sampler)
    peeked = next(iter(loader)).asnumpy().tolist()
    first, second = ([i for batch in loader for i in batch.asnumpy()] for _ in range(2))
    assert first[:4] == peeked
    assert set(first) != set(second)
    assert sampler.epoch == 2
    sampler.set_epoch(0)
    assert list(sampler) == first
    assert list(hg.SplitSampler(40, 2, 1, seed=1)) not in (first, second)


def test_the_shuffle_never_changes():
    """Saved positions point into it."""
    assert shuffled(10, seed=0, epoch=0).tolist() == [3, 4, 9, 5, 1, 7, 0, 6, 8, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], 2, 0), r"len\(dataset\)"),
        ((-1, 2, 0), "at least 0"),
        ((10, 0, 0), "num_parts must be at least 1"),
        ((10, 2, 2), "below num_parts"),
        ((10, 2, 0.5), "whole number"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        hg.SplitSampler(*arguments)


@quick
@given(st.lists(st.integers(1, 9), max_size=8), st.integers(1, 6))
def test_any_global_batches_split_into_equal_step_counts(sizes, size):
    ends = [sum(sizes[: i + 1]) for i in range(len(sizes))]
    total = sum(sizes)
    ranks = [rank_batches(0, ends, rank, size) for rank in range(size)]
    assert all(run.stop > run.start for batches in ranks for run, _ in batches)
    busy = [batches for batches in ranks if batches]
    assert len(busy) == min(size, total)
    steps = list(zip(*busy, strict=True))
    assert all(len({end for _, end in step}) == 1 for step in steps)
    assert [i for step in steps for run, _ in step for i in range(total)[run]] == list(range(total))


@quick
@given(st.integers(0, 80), st.integers(1, 6), st.integers(0, 9))
def test_only_a_tail_smaller_than_the_job_changes_the_global_batches(length, size, extra):
    batch = size + extra
    alone = regular_ends(0, length, batch, keep_tail=True)
    expected = list(alone)
    if length > batch and 0 < length % batch < size:
        del expected[-2]
    assert [end for _, end in rank_batches(0, alone, 0, size)] == expected
