"""Calibrate the planner on one bandwidth, and set its predictions beside runs on others.

It needs the network lab. Finished runs stay in --out, so it goes on after an interruption.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from hvdgluon.units import format_bandwidth

BATCH, STEPS = 96, 30
HVDGLUON = [sys.executable, "-m", "hvdgluon"]


def data() -> tuple[np.ndarray, np.ndarray]:
    """Noise of Fashion-MNIST's shape, which gives `mlp` a megabyte of weights."""
    samples = BATCH * STEPS * 5 // 4  # a fifth is held out
    return np.random.rand(samples, 784).astype("float32"), np.arange(samples) % 10


def measure(bandwidths: str, out: Path) -> Path:
    options = f"--workers 2,3,4 --servers 1,2,3 --no-stock --epochs 1 --batch-size {BATCH}"
    chosen = ["--data", f"{__file__}:data", "--bandwidth", bandwidths, "--out", str(out)]
    subprocess.run([*HVDGLUON, "compare", *options.split(), *chosen], check=True, stdout=sys.stderr)
    return out / "results.json"


def predict(calibration: Path, run: dict) -> dict:
    options = (
        f"--workers {run['workers']} --servers {run['servers'] or 1} --json "
        f"--batch-size {BATCH // run['workers']} --bandwidth {run['bandwidth']}bit"
    )
    command = [*HVDGLUON, "plan", "--from", str(calibration), *options.split()]
    allreduce, dedicated, _ = json.loads(subprocess.check_output(command))["predictions"]
    return dedicated if run["servers"] else allreduce


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibrate", default="100Mbit")
    parser.add_argument("--predict", default="40Mbit,250Mbit")
    parser.add_argument("--out", type=Path, default=Path("results/planner"))
    args = parser.parse_args()
    calibration = measure(args.calibrate, args.out / "calibration")
    _, *runs = json.loads(measure(args.predict, args.out / "others").read_text())["runs"]
    print("| Link | Engine | Workers | Servers | Predicted ms | Measured ms | Error | Bottleneck |")
    print("|---" * 8 + "|")
    errors = []
    for run in runs:
        prediction = predict(calibration, run)
        predicted, measured = 1000 * prediction["step_seconds"], run["step_ms"]
        errors.append(predicted / measured - 1)
        cells = [format_bandwidth(run["bandwidth"]), run["backend"], run["workers"], run["servers"]]
        cells += [f"{predicted:.0f}", f"{measured:.0f}", f"{errors[-1]:+.0%}"]
        print("|", " | ".join(map(str, [*cells, prediction["bottleneck"]])), "|")
    print(f"\n{sum(abs(error) <= 0.2 for error in errors)} of {len(errors)} are within 20%.")


if __name__ == "__main__":
    main()
