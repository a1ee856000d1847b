"""The loops of language models, on a slow link: stock Horovod's step time over ours.

    hvdgluon run -n 2 --bandwidth 28Mbit -- python benchmarks/loops.py --load-ms 300

The model is `paced`, whose layers sleep. The two trainers take turns in this one job.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import horovod.mxnet as hvd
import mxnet as mx
from mxnet import autograd, gluon, nd
from mxnet.contrib import amp
from mxnet.contrib.amp.loss_scaler import LossScaler

import hvdgluon as hg
from hvdgluon.models.paced import Paced

LOOPS = ("plain", "own-optimizer", "clip-by-hand", "sparse", "loss-scaler")
BATCH, WIDTH, LEAD_IN = 4, 256, 2


class Own(mx.optimizer.Optimizer):
    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: None) -> None:
        self._update_count(index)
        weight -= self._get_lr(index) * self.rescale_grad * grad


def build(loop: str, is_ours: bool) -> Callable[[], None]:
    """Returns a function that takes one step, and waits for its loss as a metric would."""
    net = gluon.nn.HybridSequential()
    if loop == "sparse":  # stock Horovod can only sum the whole table
        net.add(gluon.nn.Embedding(64, WIDTH, sparse_grad=is_ours))
    net.add(Paced.parse("paced").build((WIDTH,), WIDTH))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    x = nd.arange(BATCH) if loop == "sparse" else nd.random.uniform(shape=(BATCH, WIDTH))
    net(x)
    params = net.collect_params()
    optimizer = Own() if loop == "own-optimizer" else mx.optimizer.SGD(momentum=0.9)
    if is_ours:
        trainer = hg.Trainer(params, optimizer)
    else:
        trainer = hvd.DistributedTrainer(params, optimizer, prefix=net.prefix)
    if loop == "loss-scaler":  # what amp.init_trainer does, without AMP's casts
        vars(trainer)["_amp_original_scale"] = vars(trainer)["_scale"]
        setattr(trainer, "_amp_loss_scaler", LossScaler())  # noqa: B010

    def step() -> None:
        with autograd.record():
            loss = net(x).sum()
            if loop == "loss-scaler":
                with amp.scale_loss(loss, trainer) as scaled:
                    loss = scaled
        loss.backward()
        if loop == "clip-by-hand":
            trainer.allreduce_grads()
            gradients = [parameter.grad() for parameter in params.values()]
            gluon.utils.clip_global_norm(gradients, 1.0, check_isfinite=False)
            trainer.update(BATCH)
        else:
            trainer.step(BATCH)
        loss.asnumpy()

    return step


def seconds_a_step(step: Callable[[], None], count: int, loading: float) -> float:
    """The timed steps inherit as much queued work as they leave behind."""
    ends = []
    for _ in range(LEAD_IN + count):
        time.sleep(loading)
        step()
        ends.append(time.perf_counter())
    nd.waitall()
    return (ends[-1] - ends[LEAD_IN - 1]) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=LOOPS)
    parser.add_argument("--load-ms", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    job, loading = hg.init(), options.load_ms / 1000
    for loop in options.loops:
        stock, ours = (build(loop, is_ours) for is_ours in (False, True))
        seconds_a_step(ours, 1, loading)  # it measures its first steps, and plans from them
        rounds = [
            [seconds_a_step(step, options.steps, loading) for step in (stock, ours)]
            for _ in range(options.rounds)
        ]
        ratios = [theirs / own for theirs, own in rounds]
        theirs, own = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        if job.rank == 0:
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            ratio = f"ratio {statistics.median(ratios):.2f} ({spread})"
            print(f"{loop}: stock {theirs:.0f} ms, ours {own:.0f} ms, {ratio}", flush=True)


if __name__ == "__main__":
    main()
