"""The files through which a comparison and the processes of one run talk."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from hvdgluon.compare.settings import Run, Training

EPOCH_DONE = "hvdgluon compare: epoch done"
"""The line that rank 0 prints after each epoch."""


@dataclass(frozen=True)
class Orders:
    training: Training
    run: Run
    only_weights: bool = False
    """Stop once the weights have been written."""


@dataclass
class RankReport:
    """The figures from `step_seconds` on leave out the warm-up."""

    marks: list[int]
    """The steps after which the net is evaluated. The next three have a value up to each."""
    seconds: list[float]
    loss_sums: list[float]
    accuracies: list[float] = field(default_factory=list)  # rank 0 alone measures these
    compute_seconds: float = 0  # and this
    path: str | None = None
    staleness: dict[str, int] = field(default_factory=dict)
    step_seconds: list[float] = field(default_factory=list)
    step_samples: list[int] = field(default_factory=list)
    trainer_seconds: dict[str, float] = field(default_factory=dict)
    sent_to: dict[str, float] = field(default_factory=dict)
    received_from: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @property
    def initial_weights(self) -> Path:
        """Shared by the runs of a comparison, whose folders are siblings."""
        return initial_weights_file(self.folder.parent)

    def write_orders(self, orders: Orders) -> None:
        self.folder.mkdir()
        (self.folder / "orders.json").write_text(json.dumps(asdict(orders)))

    def read_orders(self) -> Orders:
        found = json.loads((self.folder / "orders.json").read_text())
        return Orders(Training(**found["training"]), Run(**found["run"]), found["only_weights"])

    def write_report(self, rank: int, report: RankReport) -> None:
        (self.folder / f"report-{rank}.json").write_text(json.dumps(asdict(report)))

    def read_report(self, rank: int) -> RankReport:
        return RankReport(**json.loads((self.folder / f"report-{rank}.json").read_text()))

    def write_weights(self, rank: int, weights: np.ndarray) -> None:
        np.save(self.folder / f"weights-{rank}.npy", weights)

    def read_weights(self, rank: int) -> np.ndarray:
        return np.load(self.folder / f"weights-{rank}.npy")

    def write_redis_url(self, url: str) -> None:
        (self.folder / "url.partial").write_text(url)
        (self.folder / "url.partial").replace(self.folder / "url")

    def await_redis_url(self) -> str:
        """If the process that writes it fails, the launcher ends this one."""
        while not (self.folder / "url").exists():
            time.sleep(0.05)
        return (self.folder / "url").read_text()

    def claim(self, queue: int, count: int) -> Iterator[int]:
        """Numbers below `count`, each given to one of the ranks that ask of this `queue`."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        descriptor = os.open(self.folder / f"claims-{queue}", flags, 0o600)
        try:
            while True:
                # An append is atomic, and leaves this process's offset just after its own byte.
                os.write(descriptor, b".")
                if (number := os.lseek(descriptor, 0, os.SEEK_CUR) - 1) >= count:
                    return
                yield number
        finally:
            os.close(descriptor)


def initial_weights_file(comparison_folder: Path) -> Path:
    return comparison_folder / "initial.params"
