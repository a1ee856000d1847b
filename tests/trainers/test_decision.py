"""What the ranks decide from a step's headers. No job is needed."""

import pytest

from hvdgluon.comm.headers import Flag, Header, unpack
from hvdgluon.errors import JobError
from hvdgluon.trainers.synchronous.decision import (
    Counting,
    CountingTotals,
    decide,
    total_samples,
)
from hvdgluon.trainers.synchronous.uneven import Report, combine


def header(flags=Flag.NONE, **fields):
    return Header("join" if flags & Flag.JOINED else "step", 1, flags, **fields)


def test_a_header_survives_packing():
    sent = header(Flag.SENT | Flag.STOP, fingerprint=2**32 - 1, sample_count=0.1, detail=2**40)
    assert unpack(sent.pack() * 2) == [sent, sent]


def test_ranks_that_are_alike_need_no_reports():
    decision = decide([header(Flag.SENT, sample_count=2), header(Flag.SENT, sample_count=6)])
    assert (decision.call, decision.active, decision.flags) == ("step", [0, 1], Flag.SENT)
    assert not (decision.is_uneven or decision.already_summed)


@pytest.mark.parametrize(
    "other",
    [
        *map(header, (Flag.JOINED, Flag.EMPTY, Flag.NEW_LAYOUT, Flag.HAS_OLD_SUMS, Flag.SUMMED)),
        header(detail=7),
        header(fingerprint=4),
        header(Flag.COMPARE_WEIGHTS),
    ],
)
def test_one_rank_that_differs_makes_all_report(other):
    assert decide([header(), other]).is_uneven
    assert decide([other, header()]).is_uneven


def test_nothing_travels_only_if_all_hold_the_same_sum():
    assert decide([header(Flag.SUMMED, detail=3)] * 2).already_summed
    assert not decide([header(Flag.SUMMED, detail=3), header(Flag.SUMMED)]).already_summed


def test_a_joined_rank_does_not_lead():
    decision = decide([header(Flag.JOINED), header(fingerprint=5), header(fingerprint=5)])
    assert (decision.call, decision.active) == ("step", [1, 2])


def test_without_any_batch_there_is_nothing_to_do():
    assert decide([header(Flag.EMPTY), header(Flag.JOINED)]) is None


def test_earlier_sums_count_once_unless_the_ranks_have_rewritten_them():
    reports = [Report([0], [1], {1: 9, 2: 4}, 1), Report([], [1], {1: 9, 2: 5}, 1)]
    assert combine(reports, [0, 1]) == ({0}, {0, 1}, {1}, {2})


def test_own_counts_add_up_and_totals_must_agree():
    headers = [header(), header(), header(Flag.JOINED)]
    assert total_samples(headers, [2, 6, 1], Counting()) == 9
    assert total_samples(headers, [8, 8, 1], CountingTotals()) == 8
    with pytest.raises(JobError, match="rank 0: 2, rank 1: 6"):
        total_samples(headers, [2, 6, 1], CountingTotals())
