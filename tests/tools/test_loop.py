"""The loop that bench and compare time, and its recorder, on a clock that the tests move."""

from types import SimpleNamespace

import mxnet as mx
import pytest

from hvdgluon.models import build_model
from hvdgluon.tools.measure import loop as loop_module
from hvdgluon.tools.measure.laps import Recorder
from hvdgluon.tools.measure.trainers import JoinedTrainer
from hvdgluon.trainers.stats import Stats


class QueueingTrainer:
    """Each step leaves 5 seconds of exchange, which the next step or a reader waits for."""

    def __init__(self):
        self._stats, self.now, self.queued = Stats(communicate_seconds=100), 0, 0

    @property
    def stats(self):
        self.now += self.queued
        self._stats.communicate_seconds += self.queued
        self.queued = 0
        return self._stats

    def step(self, _):
        self.stats.steps += 1
        self.queued = 5


@pytest.mark.parametrize(("charged", "last"), [(True, 10), (False, 5)])
def test_laps_cover_the_loading_and_the_work_that_a_step_leaves_behind(monkeypatch, charged, last):
    trainer = QueueingTrainer()
    monkeypatch.setattr(loop_module, "time", SimpleNamespace(perf_counter=lambda: trainer.now))
    loop = loop_module.Loop(build_model("mlp", (2,), 2), JoinedTrainer(0, trainer, trainer.step))
    for timed in (False, True):
        trainer.now += 50  # an evaluation
        loop.start(timed=timed)
        for _ in range(3):
            trainer.now += 2  # loading
            loop.step(mx.nd.ones((4, 2)), mx.nd.ones(4))
        loop.settle(charged=charged)
    laps = loop.recorder.laps()
    assert (laps.parts["data"], laps.parts["communicate"]) == ([2, 2, 2], [0, 5, last])
    assert laps.seconds == [2, 7, 2 + last]
    assert trainer.queued == 0


def test_a_lap_gets_what_all_trainers_count_during_it():
    first, second = (SimpleNamespace(_stats=Stats(update_seconds=n)) for n in (10, 20))
    recorder = Recorder()
    for trainer in (first, second, first):
        recorder.watch(trainer)
        trainer._stats.update_seconds += 1
    recorder.end_lap(9, 1)
    second._stats.update_seconds += 4
    recorder.end_lap(9, 1)
    assert recorder.laps().parts["update"] == [3, 4]
