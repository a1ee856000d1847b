"""How a comparison turns the ranks' laps into rates and a step's time split."""

import pytest

from hvdgluon.tools.measure.compare.figures import block_rates, time_spent, without_evaluations
from hvdgluon.tools.measure.laps import Laps


def test_rank_0_times_a_synchronous_run_and_each_rank_its_own_part_of_another():
    def rank(*seconds):
        return Laps(list(seconds), [8] * len(seconds))

    assert block_rates([rank(1, 2), rank(9, 2)], synchronous=True) == [16, 8]
    assert block_rates([rank(1, 2), rank(8), rank()], synchronous=False) == [9, 5]


def test_the_time_of_the_last_rank_to_arrive_is_the_engines_and_not_a_wait():
    def rank(*waits):
        parts = {"wait": list(waits), "communicate": [0.001] * 2, "update": [0.002] * 2}
        return Laps([0.02] * 2, [8] * 2, parts, compute_seconds=0.005)

    spent = time_spent([rank(0.010, 0.004), rank(0.006, 0.009)], synchronous=True)
    expected = {"wait": 2, "communicate": 6, "update": 2, "compute": 5, "other": 5}
    assert spent == pytest.approx(expected)


def test_parts_that_overlap_shrink_alike_to_fit_the_step():
    parts = {"data": [0.3], "wait": [0.0], "communicate": [0.9], "update": [0.0]}
    spent = time_spent([Laps([0.9], [8], parts, compute_seconds=0.6)], synchronous=True)
    expected = {"data": 150, "compute": 300, "communicate": 450, "wait": 0, "update": 0, "other": 0}
    assert spent == pytest.approx(expected)


def test_steps_around_an_evaluation_are_left_out_on_all_ranks():
    ranks = [Laps([1, 9, 2, 3], [8] * 4, interrupted=[1]), Laps([1, 2, 9, 3], [8] * 4)]
    assert [laps.seconds for laps in without_evaluations(ranks)] == [[1, 3]] * 2
