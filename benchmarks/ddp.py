"""PyTorch's DistributedDataParallel as a contender of `hvdgluon bench`. See README.md."""

import argparse
import datetime
import itertools
import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed, nn

DENSE_MODELS = {
    "mlp": ([256, 128, 100], nn.ReLU),
    "deep": ([64] * 50, nn.Tanh),
    "wide": ([2048] * 3, nn.ReLU),
    "huge": ([6880] * 3, nn.ReLU),
}
INPUT_BATCHES, LABEL_BATCHES = 16, 17  # as for the other contenders


class Residual(nn.Module):
    """GluonCV's CIFARBlockV1."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *convolution(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Sequential(*convolution(inputs, outputs, 1, 2) if stride > 1 else ())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.body(x) + self.shortcut(x))


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


def build_model(name: str, shape: list[int], classes: int) -> nn.Module:
    layers: list[nn.Module]
    if name == "cifar_resnet20_v1":
        widths = [16] * 4 + [32] * 3 + [64] * 3
        layers = convolution(shape[0], widths[0], 3, 1)
        layers += itertools.starmap(Residual, itertools.pairwise(widths))
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    elif name in DENSE_MODELS:
        widths, activation = DENSE_MODELS[name]
        layers = [nn.Flatten()]
        for inputs, outputs in itertools.pairwise([torch.Size(shape).numel(), *widths]):
            layers += [nn.Linear(inputs, outputs), activation()]
    else:
        raise SystemExit(f"No model {name!r}. Use {', '.join(DENSE_MODELS)} or cifar_resnet20_v1.")
    net = nn.Sequential(*layers, nn.Linear(widths[-1], classes))
    for layer in net.modules():
        # PyTorch's default would shrink deep's gradients towards subnormal numbers, which are slow.
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return net


def prepare(order: dict[str, Any], tuned: bool) -> Callable[[], None]:
    shape, classes, batch_size = order["shape"], order["classes"], order["batch_size"]
    torch.manual_seed(distributed.get_rank())
    net = nn.parallel.DistributedDataParallel(
        build_model(order["model"], shape, classes),
        broadcast_buffers=False,  # the other contenders do not share batch statistics either
        gradient_as_bucket_view=tuned,
        static_graph=tuned,
    )
    settings = dict(order["optimizer_params"])
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[order["optimizer"]]
    optimizer = kind(
        net.parameters(), settings.pop("learning_rate"), **settings, fused=tuned or None
    )
    inputs = [torch.randn(batch_size, *shape) for _ in range(INPUT_BATCHES)]
    labels = [torch.randint(classes, (batch_size,)) for _ in range(LABEL_BATCHES)]
    batches = zip(itertools.cycle(inputs), itertools.cycle(labels))

    def step() -> None:
        x, y = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()

    return step


def time_steps(step: Callable[[], None], steps: int, load_ms: float) -> list[float]:
    """On a CPU every call blocks, so the order's "wait" makes no difference."""
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        if load_ms:
            time.sleep(load_ms / 1000)
        step()
        seconds.append(time.perf_counter() - began)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tuned", action="store_true", help="fused optimizer, bucket views and a static graph"
    )
    tuned = parser.parse_args().tuned
    address = os.environ.get("HVDGLUON_BENCH_SOCKET")
    if address is None:
        parser.error("start it with: hvdgluon bench --external 'ddp=python benchmarks/ddp.py'")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("HOROVOD_GLOO_IFACE", "lo")
    distributed.init_process_group(
        "gloo",
        init_method=f"file://{address}.ddp",  # a TCP store would listen on every interface
        rank=int(os.environ["HOROVOD_RANK"]),
        world_size=int(os.environ["HOROVOD_SIZE"]),
        timeout=datetime.timedelta(days=7),  # the job is frozen between its turns
    )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        for order in map(json.loads, connection.makefile()):
            answer = {}
            if order["do"] == "train":
                step = prepare(order, tuned)
            else:
                answer["load_ms"] = order["load_ms"]
                answer["seconds"] = time_steps(step, order["steps"], order["load_ms"])
            connection.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
