"""A step of an unchanged script under `--drop-in`, over that of its port with `sync_batch_norm`.

The two jobs of two workers take turns.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("drop_in_script.py")
MODELS = "cifar_resnet20_v1,mobilenet1.0,language-model"


def seconds(model: str, form: str, options: argparse.Namespace) -> float:
    flags = ["--drop-in"] if form == "plain" else []
    flags += ["--bandwidth", options.bandwidth] if options.bandwidth else []
    launcher = [sys.executable, "-m", "hvdgluon", "run", "-n", "2", *flags, "--"]
    command = [*launcher, sys.executable, str(SCRIPT), model, form, str(options.steps)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    if "Whole on each" in done.stderr:
        sys.exit(done.stderr)
    return float(re.findall(r"SECONDS (\S+)", done.stdout)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--bandwidth", help="such as 1Gbit; it needs root")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    for model in options.models.split(","):
        orders = (("plain", "ported")[:: -1 if n % 2 else 1] for n in range(options.rounds))
        pairs = [{form: seconds(model, form, options) for form in order} for order in orders]
        ratios = [pair["plain"] / pair["ported"] for pair in pairs]
        step = 1000 * statistics.median(pair["ported"] for pair in pairs)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{model}: port {step:.0f} ms, ratio {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
