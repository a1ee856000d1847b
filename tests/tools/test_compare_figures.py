"""How a comparison turns the ranks' answers into speeds, ranges and a step's parts."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdgluon.tools.measure.compare.disturbance import Disturbance
from hvdgluon.tools.measure.compare.figures import rate_of, speed_figures, time_spent
from hvdgluon.tools.measure.contenders import CONTENDERS

OURS = replace(CONTENDERS["hvdgluon-horovod"], workers=2)


def rank(*seconds):
    return {"seconds": list(seconds), "samples": [8] * len(seconds)}


def test_the_slowest_rank_times_a_synchronous_run_and_each_its_own_part_of_another():
    assert rate_of(OURS, [rank(1, 1), rank(1, 3)]) == 8
    assert rate_of(replace(OURS, mode="async"), [rank(1, 1), rank(8), rank()]) == 9


def test_a_wait_for_a_rank_that_evaluates_does_not_count():
    assert rate_of(OURS, [rank(1), rank(1, 9, 1)]) == 16
    assert rate_of(OURS, [rank(), rank(9)]) is None


def test_the_time_of_the_last_rank_to_arrive_is_the_exchange_and_not_a_wait():
    def parts(*steps):
        each = {"data": 0.003, "compute": 0.005, "update": 0.002}
        return {"parts": [each | {"step": seconds} for seconds in steps]}

    turn = [parts(0.010, 0.006), parts(0.006, 0.009)]
    common = {"data": 3, "compute": 5, "wait": 2, "other": 0}
    assert time_spent(OURS, turn, False) == pytest.approx(common | {"communicate": 4, "update": 2})
    stock = replace(OURS, stock=True)
    assert time_spent(stock, turn, False) == pytest.approx(common | {"communicate": 6})
    assert time_spent(OURS, turn, True) == pytest.approx(common | {"update": 6})


@given(st.lists(st.floats(1, 1e6), max_size=40), st.lists(st.floats(1, 1e6), min_size=1))
def test_only_five_quiet_turns_give_a_range_and_it_holds_the_median(quiet, disturbed):
    found = speed_figures(quiet, disturbed, 8)
    if len(quiet) < 5:
        assert found["samples_per_second_range"] is None
    else:
        low, high = found["samples_per_second_range"]
        assert min(quiet) <= low <= found["samples_per_second"] <= high <= max(quiet)


def test_more_turns_narrow_the_range():
    ranges = [
        speed_figures([*range(1, n + 1)], [], 8)["samples_per_second_range"] for n in (7, 8, 11)
    ]
    assert ranges == [[1, 7], [2, 7], [3, 9]]


def test_another_programs_work_is_a_disturbance():
    """The measuring process is a child, so that the work of this one is not its own."""
    code = f"from {Disturbance.__module__} import Disturbance\nd = Disturbance()\n"
    command = [sys.executable, "-c", f"{code}input('.')\nprint(d.has_occurred())"]
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.read(1)
            until = time.process_time() + 0.3
            while time.process_time() < until:
                pass
            assert child.communicate(b"\n")[0] == b"True\n"
    finally:
        os.sched_setaffinity(0, cores)
