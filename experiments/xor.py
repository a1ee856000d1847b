"""Learn XOR with the weights on a parameter server, then use them in a fresh process:

python launch.py -n 2 -s 1 python experiments/xor.py train run/xor
python experiments/xor.py predict run/xor
"""

import argparse
import sys

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn

import hvdgluon as hg
from hvdgluon.errors import HvdgluonError

INPUTS = mx.nd.array([[0, 0], [0, 1], [1, 0], [1, 1]])
ANSWERS = mx.nd.array([0, 1, 1, 0])
EPOCHS = 100


def build_net() -> gluon.Block:
    net = nn.HybridSequential()
    net.add(nn.Dense(8, "tanh", in_units=2), nn.Dense(1, in_units=8))
    return net


def train(folder: str) -> None:
    job = hg.init(ctx=mx.cpu())
    if job.size > len(INPUTS):
        sys.exit(f"error: Four samples cannot feed {job.size} workers. Use fewer.")
    mx.random.seed(0)
    net = build_net()
    net.initialize(mx.init.Xavier())
    trainer = hg.Trainer(
        net.collect_params(), "adam", {"learning_rate": 0.1}, update_on_kvstore=True
    )
    loader = hg.DataLoader(gluon.data.ArrayDataset(INPUTS, ANSWERS), global_batch_size=4)
    loss_function = gluon.loss.SigmoidBinaryCrossEntropyLoss()
    for _ in range(EPOCHS):
        for x, y in loader:
            with autograd.record():
                loss = loss_function(net(x), y)
            loss.backward()
            trainer.step(len(x))
    hg.save_checkpoint(folder, net, trainer)
    if job.rank == 0:
        stats = trainer.stats
        print(f"saved in {folder} after {stats['steps']} steps by {stats['path']}")


def predict(folder: str) -> None:
    hg.init(ctx=mx.cpu())
    net = build_net()
    hg.load_checkpoint(folder, net)
    for (a, b), (score,) in zip(INPUTS.asnumpy(), net(INPUTS).asnumpy(), strict=True):
        print(f"{a:.0f} xor {b:.0f} = {int(score > 0)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="XOR on a parameter server.")
    parser.add_argument("action", choices=("train", "predict"))
    parser.add_argument("folder", help="where the checkpoint is")
    args = parser.parse_args()
    try:
        (train if args.action == "train" else predict)(args.folder)
    except (HvdgluonError, OSError) as error:
        sys.exit(f"error: {error}")
