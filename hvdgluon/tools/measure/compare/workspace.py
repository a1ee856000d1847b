"""The files through which a comparison and the processes of one run talk."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from hvdgluon.tools.measure.compare.settings import Training
from hvdgluon.tools.measure.contenders import Contender
from hvdgluon.tools.measure.laps import Laps

EPOCH_DONE = "hvdgluon compare: epoch done"
"""The line that rank 0 prints after each epoch."""


@dataclass(frozen=True)
class TrainingOrders:
    training: Training
    run: Contender
    only_weights: bool = False
    """Stop once the weights have been written."""


@dataclass
class RankReport:
    marks: list[int]
    """The steps after which the net is evaluated. The next three have a value up to each."""
    seconds: list[float]
    loss_sums: list[float]
    accuracies: list[float] = field(default_factory=list)  # rank 0 alone measures these
    laps: Laps = field(default_factory=Laps)
    """Without the warm-up."""


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @property
    def initial_weights(self) -> Path:
        """Shared by the runs of a comparison, whose folders are siblings."""
        return initial_weights_file(self.folder.parent)

    def write_orders(self, orders: TrainingOrders) -> None:
        (self.folder / "orders.json").write_text(json.dumps(asdict(orders)))

    def read_orders(self) -> TrainingOrders:
        found = json.loads((self.folder / "orders.json").read_text())
        return TrainingOrders(
            Training(**found["training"]), Contender(**found["run"]), found["only_weights"]
        )

    def write_report(self, rank: int, report: RankReport) -> None:
        (self.folder / f"report-{rank}.json").write_text(json.dumps(asdict(report)))

    def read_report(self, rank: int) -> RankReport:
        found = json.loads((self.folder / f"report-{rank}.json").read_text())
        return RankReport(**found | {"laps": Laps(**found["laps"])})

    def write_weights(self, rank: int, weights: np.ndarray) -> None:
        np.save(self.folder / f"weights-{rank}.npy", weights)

    def read_weights(self, rank: int) -> np.ndarray:
        return np.load(self.folder / f"weights-{rank}.npy")

    def is_complete(self, orders: TrainingOrders) -> bool:
        """Whether every rank has written the last file that the orders ask for."""
        last = "weights-*.npy" if orders.only_weights else "report-*.json"
        return len(list(self.folder.glob(last))) == orders.run.workers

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
