"""The files through which a comparison and the ranks of one run talk."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from hvdgluon.compare.settings import Run, Training


@dataclass(frozen=True)
class RankReport:
    step_seconds: list[float]
    epoch_seconds: list[float]
    loss_sums: list[float]
    accuracies: list[float]  # rank 0 alone measures these
    path: str | None = None


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @property
    def initial_weights(self) -> Path:
        """Shared by the runs of a comparison, whose folders are siblings."""
        return initial_weights_file(self.folder.parent)

    def write_orders(self, training: Training, run: Run) -> None:
        self.folder.mkdir()
        orders = {"training": asdict(training), "run": asdict(run)}
        (self.folder / "orders.json").write_text(json.dumps(orders))

    def read_orders(self) -> tuple[Training, Run]:
        orders = json.loads((self.folder / "orders.json").read_text())
        return Training(**orders["training"]), Run(**orders["run"])

    def write_report(self, rank: int, report: RankReport) -> None:
        (self.folder / f"report-{rank}.json").write_text(json.dumps(asdict(report)))

    def read_report(self, rank: int) -> RankReport:
        return RankReport(**json.loads((self.folder / f"report-{rank}.json").read_text()))

    def write_weights(self, rank: int, weights: np.ndarray) -> None:
        np.save(self.folder / f"weights-{rank}.npy", weights)

    def read_weights(self, rank: int) -> np.ndarray:
        return np.load(self.folder / f"weights-{rank}.npy")


def initial_weights_file(comparison_folder: Path) -> Path:
    return comparison_folder / "initial.params"
