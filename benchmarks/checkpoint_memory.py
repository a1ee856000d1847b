"""The resident memory of training, saving and resuming with Adam, in multiples of the model.

    python benchmarks/checkpoint_memory.py save FOLDER
    python benchmarks/checkpoint_memory.py resume FOLDER

It also runs under `hvdgluon run`.
"""

import argparse
import re
from pathlib import Path

from mxnet import autograd, gluon, nd

import hvdgluon as hg

LAYERS, WIDTH = 8, 2500


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("save", "resume"))
    parser.add_argument("folder")
    options = parser.parse_args()
    job, empty = hg.init(), resident("VmRSS")
    net = gluon.nn.HybridSequential()
    net.add(*(gluon.nn.Dense(WIDTH, in_units=WIDTH) for _ in range(LAYERS)))
    net.initialize()
    trainer = hg.Trainer(net.collect_params(), "adam")

    def train() -> None:
        for _ in range(3):
            with autograd.record():
                loss = net(nd.ones((2, WIDTH))).square()
            loss.backward()
            trainer.step(2)
        nd.waitall()

    def report(what: str) -> None:
        peak, now = ((resident(f) - empty) / (4 * LAYERS * WIDTH**2) for f in ("VmHWM", "VmRSS"))
        print(f"rank {job.rank}, {what}: peak {peak:.1f}, afterwards {now:.1f}")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak

    if options.action == "resume":
        hg.load_checkpoint(options.folder, net, trainer)
        train()
        report("resuming")
    else:
        train()
        report("training")
        hg.save_checkpoint(options.folder, net, trainer)
        train()
        report("saving")


if __name__ == "__main__":
    main()
