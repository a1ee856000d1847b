"""Classify the held-out samples in one process, with what `train.py --checkpoint DIR` saved:

python experiments/predict.py DIR
"""

import argparse
import sys
from typing import Any

import numpy as np

import hvdgluon as hg
from hvdgluon.data.datasets import load_data
from hvdgluon.errors import HvdgluonError
from hvdgluon.models import build_model


def predict(args: argparse.Namespace) -> None:
    extra = hg.load_extra(args.checkpoint)
    saved = extra if isinstance(extra, dict) else {}
    model, source = (getattr(args, name) or saved_name(saved, name) for name in ("model", "data"))
    np.random.seed(saved.get("seed", 0))  # data that is drawn at random must be the training run's
    data = load_data(source)
    ctx = hg.init().ctx
    net = build_model(model, data.shape, data.classes, ctx=ctx)
    hg.load_checkpoint(args.checkpoint, net)

    answers: list[tuple[int, int]] = []
    for x, y in hg.DataLoader(data.test, batch_size=128, shard=False):
        predicted = net(x.as_in_context(ctx)).asnumpy().argmax(axis=1)
        answers += zip(predicted, y.asnumpy().astype(int).ravel(), strict=True)
    for index, (answer, label) in enumerate(answers[: args.show]):
        print(f"sample {index}: predicted {answer}, labelled {label}")
    print(f"held-out accuracy: {np.mean([answer == label for answer, label in answers]):.4f}")


def saved_name(saved: dict[str, Any], option: str) -> str:
    name = saved.get(option)
    if not isinstance(name, str):
        sys.exit(f"error: The checkpoint does not name its {option}. Pass --{option}.")
    if ":" in name and name.rpartition(":")[2].isidentifier():  # module:function
        sys.exit(
            f"error: The checkpoint's {option} is the code {name!r}, and a file may not choose "
            f"code to run. If you trust it, pass it as --{option}."
        )
    return name


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Classify held-out samples with a checkpoint.")
    parser.add_argument("checkpoint", metavar="DIR", help="train.py's --checkpoint")
    parser.add_argument("--model", help="as for train.py (default: the checkpoint's)")
    parser.add_argument("--data", help="as for train.py (default: the checkpoint's)")
    parser.add_argument("--show", type=int, default=10, help="samples to list (default: 10)")
    args = parser.parse_args()
    if args.show < 0:
        sys.exit(f"error: --show must be 0 or more, not {args.show}.")
    return args


if __name__ == "__main__":
    try:
        predict(parse_arguments())
    except FileNotFoundError as error:
        sys.exit(f"error: {error} Make one with train.py --checkpoint.")
    except (HvdgluonError, OSError) as error:
        sys.exit(f"error: {error}")
