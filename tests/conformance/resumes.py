"""Seeded random loops that are saved and resumed at any line, and must end as one process does.

PROGRAMS=1000 pytest tests/trainers/test_conformance.py -k "random_loops and shared-3"
"""

import copy
import random
import warnings

import mxnet as mx
import numpy as np
from mxnet import autograd, nd
from mxnet.gluon import nn

import hvdgluon as hg

from .programs import COUNT, FIRST
from .world import CHECKS, CLASSES, LOSS, World, weights

TOKENS, WIDTH, EPOCHS = 12, 4, 2
OPTIMIZERS = [("sgd", {"momentum": 0.9, "wd": 0.05}), ("adam", {"epsilon": 1e-2}), ("nag", {})]
GRAPHS = [None, {}, {"static_alloc": True}, {"static_alloc": True, "static_shape": True}]


class KilledError(Exception):
    pass


class Script:
    """Its choices depend on the seed alone, so the reference and all ranks make the same."""

    def __init__(self, seed, world):
        self.world, self.seed, self.folder = world, seed, world.path(f"loop-{seed}")
        choices = random.Random(seed)
        pick = choices.choice
        self.window, self.by_hand = pick([(1, False), (2, False), (3, False), (2, True)])
        self.is_sparse = not self.by_hand and pick([False, True])
        self.has_norm, self.has_teacher = pick([True, True, False]), pick([False, True])
        self.graph, self.passes, self.optimizer = pick(GRAPHS), pick([1, 2]), pick(OPTIMIZERS)
        self.length = pick([18, 24, 30])
        # Nothing would tell which batch of a script's own window a rank has left out.
        self.leaves_ranks_out = not self.by_hand and pick([False, True])
        self.kills = set() if world.is_reference else set(choices.sample(range(24), 3))
        self.lines, self.evaluations = 0, {}

    def build(self):
        body = nn.HybridSequential()
        for inputs in (2 * WIDTH, 5):
            body.add(nn.Dense(5, "tanh", in_units=inputs))
            body.add(*[nn.BatchNorm(momentum=0.6, epsilon=0.1, in_channels=5)] * self.has_norm)
        body.add(nn.Dense(CLASSES, in_units=5))
        self.net = net = nn.Sequential()
        net.add(nn.Embedding(TOKENS, WIDTH, sparse_grad=self.is_sparse), body)
        self.world.initialize(net)
        if not self.world.is_reference:
            hg.broadcast_parameters(hg.sync_batch_norm(net).collect_params())
        self.teacher = copy.deepcopy(body)
        if self.graph is not None:
            # With static shapes, MXNet's own layer does not keep two passes in order.
            for block in (body, self.teacher):
                block.hybridize(**{} if self.world.is_reference else self.graph)
        if self.by_hand:
            net.collect_params().setattr("grad_req", "add")
        name, settings = self.optimizer
        schedule = mx.lr_scheduler.CosineScheduler(12, base_lr=0.1)
        optimizer = name, settings | {"learning_rate": 0.1, "lr_scheduler": schedule}
        self.trainer = self.world.trainer(
            net, optimizer, accumulate=1 if self.by_hand else self.window
        )
        data = np.random.RandomState(self.seed).randint(TOKENS, size=(self.length, 4))
        self.loader = hg.DataLoader(data.astype("float32"), 6, shuffle=True, shard=False)
        self.added = self.samples = 0

    def run(self):
        self.build()
        while True:
            try:
                self.train()
                return [
                    *weights(self.net),
                    *(self.evaluations[k] for k in sorted(self.evaluations)),
                ]
            except KilledError:
                self.build()
                extra = hg.load_checkpoint(self.folder, self.net, self.trainer, self.loader)
                self.added, self.samples = extra[0], extra[1] * (self.world.rank == 0)

    def line(self):
        self.lines += 1
        if self.lines in self.kills:
            extra = self.added, sum(self.world.job.allgather(self.samples))
            hg.save_checkpoint(self.folder, self.net, self.trainer, self.loader, extra)
            if self.lines % 4:  # otherwise the run that saved goes on
                raise KilledError

    def train(self):
        self.step_by_hand()
        for epoch in range(self.loader.epoch, EPOCHS):
            self.line()
            for batch in self.loader:
                rows = batch.asnumpy()
                self.line()
                count = self.forward_and_backward(rows)
                if self.by_hand:
                    self.added, self.samples = self.added + 1, self.samples + count
                self.line()
                if self.by_hand:
                    self.step_by_hand()
                else:
                    self.trainer.step(count)
                    self.evaluations[epoch, rows.tobytes()] = self.evaluate()
                self.line()
        self.trainer.flush()

    def step_by_hand(self):
        if self.added == self.window:
            self.trainer.step(self.samples)
            self.added = self.samples = 0
            self.line()
            self.net.collect_params().zero_grad()

    def forward_and_backward(self, rows):
        is_rank_0s = self.leaves_ranks_out and rows[0, 3] % 2
        (own,) = self.world.share(
            [rows], [len(rows)] * (self.world.size - 1) if is_rank_0s else None
        )
        if len(own):
            x, y, mask = (
                nd.array(own[:, :2]),
                nd.array(own[:, 2] % CLASSES),
                nd.array(own[:, 3] > 2),
            )
            with autograd.record():
                hidden = self.net[0](x)
                scores = sum(self.net[1](hidden * (1 + n) + n) for n in range(self.passes))
                if self.has_teacher:
                    with autograd.pause(train_mode=True):
                        target = self.teacher(hidden + 1)
                    scores = scores - target
                loss = LOSS(scores, y) * (mask if not self.has_norm else 1)  # some rows get zeros
        self.line()
        if len(own):
            loss.backward()
        return len(own)

    def evaluate(self):
        """Inside a window, a rank that had no batch must hold the running statistics too."""
        body = copy.deepcopy(self.net[1]) if self.graph is None else self.net[1]
        return body(nd.ones((1, 2 * WIDTH))).asnumpy()


def compare(seed, world):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = Script(seed, World(world.size, world.folder)).run()
        script = Script(seed, world)
        try:
            for ours, theirs in zip(script.run(), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)
            assert script.lines > max(script.kills)
        except Exception as error:
            plain = {k: v for k, v in vars(script).items() if isinstance(v, int | set | tuple)}
            raise AssertionError(f"loop {seed}: {plain}, {script.graph}") from error


@CHECKS.add
def random_loops(world):
    first = FIRST + COUNT * world.size
    for seed in range(first, first + COUNT):
        compare(seed, world)
