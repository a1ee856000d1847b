"""The loop that bench and compare time, and its recorder, on a clock that the tests move."""

from types import SimpleNamespace

import mxnet as mx

from hvdgluon.models import build_model
from hvdgluon.tools.measure import laps
from hvdgluon.tools.measure.loop import Loop
from hvdgluon.tools.measure.trainers import JoinedTrainer


class QueueingTrainer:
    """Each step leaves 5 seconds of exchange, which the next step or a reader waits for."""

    def __init__(self):
        self.now = self.queued = 0

    @property
    def stats(self):
        self.now, self.queued = self.now + self.queued, 0
        return {}

    def step(self, _):
        assert not self.stats
        self.queued = 5


def take_turn(monkeypatch, **order):
    trainer = QueueingTrainer()
    monkeypatch.setattr(laps, "time", SimpleNamespace(perf_counter=lambda: trainer.now))

    def batches():
        while True:
            trainer.now += 2
            yield mx.nd.ones((4, 2)), mx.nd.ones(4)

    loop = Loop(build_model("mlp", (2,), 2), JoinedTrainer(0, trainer, trainer.step))
    answer = loop.take_turn({"steps": 3, "lead_in": 1, "wait": "loss", **order}, batches())
    assert trainer.queued == 0
    return answer


def test_laps_cover_the_loading_and_the_work_that_the_step_before_left(monkeypatch):
    answer = take_turn(monkeypatch)
    assert (answer["seconds"], answer["samples"], answer["steps"]) == ([7] * 3, [4] * 3, 4)


def test_a_part_gets_the_work_that_it_queued_and_no_other(monkeypatch):
    for parts in take_turn(monkeypatch, split=True)["parts"]:
        assert (parts["data"], parts["compute"], parts["step"]) == (2, 0, 5)
