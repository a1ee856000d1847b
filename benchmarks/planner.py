"""Set the planner's predictions beside steps that `hvdgluon bench` measures in the network lab.

The planner gets no calibration: only the weights, a worker's time alone, and the link. Finished
settings stay in --out, so it goes on after an interruption.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from hvdgluon.cores import usable_cores

HVDGLUON = [sys.executable, "-m", "hvdgluon"]
# Each model's weights, and its largest layer's share. `mlp` has next to no compute, and `paced`
# overlaps 600 ms of it with the exchange.
MODELS = {"mlp": (247_766, 0.81), "paced": (526_336, 0.125)}
# The model, workers, bandwidth, latency and milliseconds of loading.
SETTINGS = [
    ("mlp", 2, "60Mbit", "0", 0),
    ("mlp", 4, "50Mbit", "3ms", 0),
    ("mlp", 3, "80Mbit", "8ms", 0),
    ("mlp", 2, "150Mbit", "15ms", 0),
    ("mlp", 2, "500Mbit", "40ms", 0),
    ("mlp", 3, "300Mbit", "20ms", 0),
    ("mlp", 2, "100Mbit", "5ms", 200),
    ("mlp", 4, "1Gbit", "0", 0),
    ("paced", 2, "40Mbit", "2ms", 0),
    ("paced", 2, "60Mbit", "15ms", 300),
    ("paced", 3, "200Mbit", "10ms", 0),
]


def measure(setting: tuple, out: Path) -> list[dict]:
    model, workers, bandwidth, latency, load_ms = setting
    steps = 3 if model == "paced" else 10  # TCP takes some steps to reach its pace
    path = out / f"{'-'.join(map(str, setting))}.json"
    options = (
        f"--model {model} --workers {workers} --bandwidth {bandwidth} --latency {latency} "
        f"--load-ms {load_ms} --wait loss --servers 1,2 --rounds 1 "
        f"--steps {steps} --warm-up {steps} "
        "--contenders hvdgluon-horovod,hvdgluon-kvstore"
    )
    if not path.exists():
        command = [*HVDGLUON, "bench", *options.split(), "--json", str(path)]
        subprocess.run(command, check=True, capture_output=True)
    return json.loads(path.read_text())["cases"][0]["rows"]


def seconds_alone(model: str, out: Path) -> float:
    if not (path := out / f"{model}-alone.json").exists():
        options = f"--model {model} --workers 1 --contenders hvdgluon --rounds 3 --json {path}"
        subprocess.run([*HVDGLUON, "bench", *options.split()], check=True, capture_output=True)
    return json.loads(path.read_text())["cases"][0]["rows"][0]["step_ms"]["median"] / 1000


def predict(setting: tuple, servers: int, out: Path) -> dict:
    model, workers, bandwidth, latency, load_ms = setting
    options = (
        f"--params {MODELS[model][0]} --largest-layer {MODELS[model][1]} --workers {workers} "
        f"--step-time {seconds_alone(model, out)}s --data-time {load_ms}ms --json "
        f"--bandwidth {bandwidth} --latency {latency} --servers {servers or 1}"
    )
    options += f" --cores {usable_cores()}" * (model != "paced")  # which sleeps
    printed = subprocess.check_output([*HVDGLUON, "plan", *options.split()])
    return json.loads(printed)["predictions"][bool(servers)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/planner"))
    parser.add_argument("--setting", nargs=5, action="append", help="In place of the usual ones.")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    settings = args.setting or SETTINGS
    measured = {tuple(setting): measure(setting, args.out) for setting in settings}
    errors = []
    for setting, rows in measured.items():
        for row in rows:
            prediction, step = predict(setting, row["servers"], args.out), row["step_ms"]["median"]
            error = 1000 * prediction["step_seconds"] / step - 1
            errors += [error] * (not prediction["cores_are_the_limit"])
            limit = "the cores" if prediction["cores_are_the_limit"] else prediction["bottleneck"]
            print(*setting, row["name"], f"{step:.0f} ms, predicted {error:+.0%}, {limit}")
    close = sum(abs(error) <= 0.2 for error in errors)
    print(f"{close} of the {len(errors)} that the cores do not limit are within 20%.")


if __name__ == "__main__":
    main()
