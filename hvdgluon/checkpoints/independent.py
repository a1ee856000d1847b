"""The checkpoint that one worker, or the Redis primary, takes while the others train on."""

from collections.abc import Callable, Sequence
from typing import Any

from mxnet.gluon import Block

from hvdgluon.asynchronous.base import SharedProgress
from hvdgluon.checkpoints import files
from hvdgluon.errors import UsageError
from hvdgluon.internals.parameters import by_place


def capture(net: Block, progress: SharedProgress, position: Any) -> tuple[bytes, dict[str, Any]]:
    """The weights file and the state. The net itself is left as it is."""
    shared, optimizer, multipliers = progress.capture()
    weights = {
        place: shared[parameter] if parameter in shared else parameter.list_data()[0].asnumpy()
        for place, parameter in by_place(net).items()
    }
    parameters = progress.optimizer.parameters
    frozen = [parameters[number].grad_req == "null" for number in progress.optimizer.order]
    return files.weights_from(weights), state(optimizer, multipliers, frozen) | {
        "loader": [position]
    }


def state(
    optimizer: dict[str, Any], multipliers: Sequence[Sequence[float]], frozen: Sequence[bool]
) -> dict[str, Any]:
    """In a synchronous checkpoint's form, so that either kind of trainer can load it."""
    parameters = [
        {"lr_mult": lr, "wd_mult": wd, "frozen": is_frozen}
        for (lr, wd), is_frozen in zip(multipliers, frozen, strict=True)
    ]
    trainer: dict[str, Any] = {
        "batches": 0,
        "dropout_seed": None,
        "window": None,
        "ignore_stale_grad": False,
        "parameters": parameters,
        "compression": {},
    }
    # One worker's generators would make all the others draw its numbers.
    alone = {"ranks": 1, "loader": [None], "generators": [], "extra": None}
    return alone | {"optimizer": optimizer, "trainer": trainer}


def prepare(progress: SharedProgress, saved: dict[str, Any]) -> Callable[[], None]:
    """The function that shares the loaded model, once the net and the optimizer have it."""
    if saved["window"] and saved["window"]["batches"]:
        raise UsageError(
            "The checkpoint was saved inside an accumulation window, which only Trainer can "
            "finish. Load it there, call flush(), and save again."
        )

    def restore() -> None:
        for number, own in zip(progress.optimizer.order, saved["parameters"], strict=True):
            parameter = progress.optimizer.parameters[number]
            parameter.lr_mult, parameter.wd_mult = own["lr_mult"], own["wd_mult"]
        progress.resume()

    return restore
