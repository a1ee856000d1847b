"""A stock Module script of 20 dense layers: its step on each engine, over that under --drop-in.

The two jobs of two workers take turns.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time

LAYERS, WIDTH, BATCH, WARM_UP = 20, 128, 32, 30


def train(engine: str, steps: int) -> None:
    import mxnet as mx

    net = mx.sym.Variable("data")
    for _ in range(LAYERS):
        net = mx.sym.relu(mx.sym.FullyConnected(net, num_hidden=WIDTH))
    module = mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"))
    module.bind([("data", (BATCH, WIDTH))], [("softmax_label", (BATCH,))])
    module.init_params(mx.init.Xavier(magnitude=6))
    optimizer = mx.optimizer.SGD(learning_rate=0.001, momentum=0.9, rescale_grad=0.5 / BATCH)
    if engine == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
        module.init_optimizer(kvstore=None, optimizer=hvd.DistributedOptimizer(optimizer))
    else:
        module.init_optimizer(kvstore="dist_sync", optimizer=optimizer)
    batch = mx.io.DataBatch([mx.nd.random.normal(shape=(BATCH, WIDTH))], [mx.nd.zeros(BATCH)])
    for count in (WARM_UP, steps):
        started = time.perf_counter()
        for _ in range(count):
            module.forward_backward(batch)
            module.update()
            module.get_outputs()[0].asnumpy()  # as a metric does
        mx.nd.waitall()
    print("SECONDS", (time.perf_counter() - started) / steps)


def seconds(engine: str, drop_in: bool, steps: int) -> float:
    flags = ["--drop-in"] if drop_in else ["--stock-servers"] * (engine == "kvstore")
    launcher = [sys.executable, "-m", "hvdgluon", "run", "-n", "2", "--backend", engine, *flags]
    command = [*launcher, "--", sys.executable, __file__, "--train", engine, f"--steps={steps}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return float(re.findall(r"SECONDS (\S+)", done.stdout)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train, options.steps)
        return
    for engine in ("horovod", "kvstore"):
        rounds = [
            [seconds(engine, drop_in, options.steps) for drop_in in (False, True)]
            for _ in range(options.rounds)
        ]
        ratios = [stock / ours for stock, ours in rounds]
        stock, ours = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{engine}: stock {stock:.1f} ms, ours {ours:.1f} ms, {ratio}")


if __name__ == "__main__":
    main()
