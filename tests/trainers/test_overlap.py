"""The parts of a queued step that need no job. tests/conformance/overlap.py has the rest."""

import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from conformance.world import backward, batches, mlp, weights
from hypothesis import given
from hypothesis import strategies as st

import hvdgluon as hg
from hvdgluon.comm.link import Link
from hvdgluon.errors import JobError
from hvdgluon.optim.fused import FusedOptimizer
from hvdgluon.optim.undo import Undo
from hvdgluon.tensors.holds import Hold, alias
from hvdgluon.tensors.layout import Bucket, Message
from hvdgluon.trainers.synchronous.overlap.pace import gains_from_overlap
from hvdgluon.trainers.synchronous.overlap.schedule import (
    VERDICT,
    message_size,
    messages_in_flight,
    plan_order,
    with_last_together,
)


def equal_messages(count):
    return [Message(number, number, number + 1) for number in range(count)]


def test_the_first_layers_go_ahead_once_backward_has_reached_them():
    # Backward makes a bucket each second, and the link needs 1.6.
    order = plan_order(equal_messages(8), list(range(-7, 1)), 1.6)
    assert order == [0, 1, 3, 4, 6, VERDICT, 7, 5, 2]


def test_a_fast_link_takes_the_order_of_backward():
    assert plan_order(equal_messages(3), [-2, -1, 0], 0.1) == [0, 1, VERDICT, 2]


def test_urgency_follows_the_measured_times_and_not_the_layout():
    """As for a tied embedding, whose gradient is complete last wherever it was declared."""
    assert plan_order(equal_messages(3), [0, -2, -1], 5) == [1, VERDICT, 0, 2]


@given(st.lists(st.tuples(st.floats(-9, 0), st.integers(1, 4)), min_size=1), st.floats(0, 9))
def test_an_order_has_each_message_once_and_the_verdict_before_any_wait_for_it(buckets, rate):
    messages = [Message(n, 0, 1) for n, (_, count) in enumerate(buckets) for _ in range(count)]
    times = [time for time, _ in buckets]
    order = plan_order(messages, times, rate)
    assert sorted(order) == [VERDICT, *range(len(messages))]
    later = [times[messages[number].bucket] for number in order[order.index(VERDICT) + 1 :]]
    assert later == sorted(later, reverse=True) and later[0] == max(times)


def test_messages_grow_with_the_link_and_more_are_in_flight_on_a_long_one():
    slow, fast, far = Link(0.001, 1e-6), Link(0.001, 3e-8), Link(0.02, 1e-6)
    sizes = [message_size(10**5, link) for link in (slow, far, fast)]
    assert sizes == [1 << 13, 1 << 13, 1 << 18]
    assert message_size(10**7, slow) >= 10**7 / 70
    assert [messages_in_flight([Message(0, 0, 10**4)], link) for link in (slow, far)] == [4, 32]


def test_the_last_buckets_share_a_round_unless_their_bytes_take_longer_than_one():
    buckets, times = [Bucket(n, n + 1, ()) for n in range(4)], [-3, -1.5, -1, 0]
    assert with_last_together(buckets, times, Link(1, 0.1)) == [-3, 0, 0, 0]
    assert with_last_together(buckets, times, Link(1, 0.4)) == [-3, -1.5, 0, 0]


@pytest.mark.parametrize(
    ("step", "other_work", "link", "gains"),
    [
        (0.003, 0.3, None, False),
        (0.05, 0.0, None, False),
        (0.05, 0.02, None, True),
        (0.6, 0.0, None, True),
        (0.02, 0.0, Link(0.001, 1e-6), True),
        (0.07, 0.01, Link(0.06, 1e-6), False),
        (0.3, 0.2, Link(0.06, 1e-6), True),
    ],
)
def test_a_step_is_queued_only_with_something_to_hide(step, other_work, link, gains):
    assert gains_from_overlap(step, other_work, link) == gains


def test_undo_keeps_what_the_script_has_changed_since():
    scheduler = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=1)
    optimizer = mx.optimizer.Nadam(learning_rate=1, lr_scheduler=scheduler)
    update, weight = mx.optimizer.get_updater(optimizer), mx.nd.ones(2)
    update(0, mx.nd.ones(2), weight)
    before = optimizer.m_schedule
    undo = Undo(optimizer)
    with undo.recording():
        update([0, 1], [mx.nd.ones(2)] * 2, [weight, weight.copy()])
    optimizer.wd = 0.5
    undo.apply()
    assert (optimizer.num_update, optimizer._index_update_count) == (1, {0: 1})
    assert (optimizer.m_schedule, optimizer.learning_rate, optimizer.wd) == (before, 1, 0.5)


def test_a_hold_keeps_later_operators_waiting_for_what_is_written_meanwhile():
    array = mx.nd.ones(3)
    hold = Hold([array])
    doubled = array * 2
    assert hold.wait()
    same = alias(array)
    same[:] = np.arange(3)
    same.wait_to_read()
    hold.release()
    assert doubled.asnumpy().tolist() == [0, 2, 4]


def test_weights_of_a_step_that_fails_in_the_background_cannot_be_read(monkeypatch):
    monkeypatch.setenv("HVDGLUON_OVERLAP", "1")
    net = mlp()
    net.initialize()
    trainer = hg.Trainer(net.collect_params(), "sgd")

    def lose_peer(*_):
        raise JobError("Lost rank 1")

    for step, batch in enumerate(batches([4, 4])):
        if step:
            monkeypatch.setattr(FusedOptimizer, "update_bucket", lose_peer)
        backward(net, *batch)
        trainer.step(4)
    with pytest.raises(JobError, match="Lost rank 1"):
        weights(net)
    with pytest.raises(JobError, match="Lost rank 1"):
        trainer.step(4)


def test_a_wrong_overlap_setting_is_refused(monkeypatch):
    monkeypatch.setenv("HVDGLUON_OVERLAP", "yes")
    net = mlp()
    net.initialize()
    with pytest.raises(ValueError, match="HVDGLUON_OVERLAP must be 0, 1 or unset"):
        hg.Trainer(net.collect_params(), "sgd")


def test_a_script_may_end_while_its_last_step_is_under_way(monkeypatch):
    script = """
import atexit, hvdgluon as hg
from mxnet import autograd, gluon, nd
net = gluon.nn.Dense(2000, in_units=2000)
net.initialize()
trainer = hg.Trainer(net.collect_params(), "sgd")
atexit.register(lambda: print(trainer.stats["steps"]))
for _ in range(3):
    with autograd.record():
        loss = net(nd.ones((500, 2000)))
    loss.backward()
    trainer.step(1)
"""
    monkeypatch.setenv("HVDGLUON_OVERLAP", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # so that the update uses its thread pool
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "3\n", "")


def test_stats_count_the_wait_for_data_since_the_trainer_was_built():
    loader = hg.DataLoader(list(range(8)), batch_size=2)
    assert len(list(loader)) == 4
    net = mlp()
    net.initialize()
    trainer = hg.Trainer(net.collect_params(), "sgd")
    assert trainer.stats["data_seconds"] == 0
    assert len(list(loader)) == 4
    assert trainer.stats["data_seconds"] > 0
