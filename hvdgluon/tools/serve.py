"""`hvdgluon serve`: a primary's life, from taking the lease to its last checkpoint."""

import threading
import time
from contextlib import suppress

from hvdgluon.checkpoints import files
from hvdgluon.checkpoints.api import Target, open_target, read_checkpoint
from hvdgluon.comm.job import solo_group
from hvdgluon.errors import UsageError
from hvdgluon.optim.state import Snapshot, num_update_of
from hvdgluon.optim.stored import Named, by_index, to_stored
from hvdgluon.storage import archive
from hvdgluon.trainers.asynchronous import description
from hvdgluon.trainers.asynchronous.description import Description
from hvdgluon.trainers.asynchronous.primary import POLL_SECONDS, Primary, Say
from hvdgluon.trainers.asynchronous.stored import register
from hvdgluon.trainers.base import stored_trainer
from kvstore.redis.connection import StoreError
from kvstore.redis.queue import Queue

_KEPT = 3


def serve(
    queue: Queue,
    average: int,
    checkpoint: Target | None,
    checkpoint_seconds: float,
    stop: threading.Event,
    say: Say,
) -> None:
    """Until `stop` is set. The caller holds the lease."""
    saved = _load(checkpoint) if checkpoint else None
    if saved:
        registered = register(queue, *saved)
        description.check_same(saved[0], registered, "Unlike the --checkpoint, Redis")
    say(f"Serving {queue.connection.label}.")
    while (described := queue.description()) is None:
        if stop.wait(POLL_SECONDS):
            return
    primary = Primary(queue, described, average, say)
    if saved and num_update_of(saved[1]) > primary.num_update:
        primary.replace(saved[1])
    say(f"The model has {len(described['names'])} tensors, and {primary.num_update} updates.")
    saved_at, last_saved = time.monotonic(), None

    def save() -> None:
        nonlocal saved_at, last_saved
        if checkpoint and last_saved is not primary.committed:
            _save(checkpoint, described, primary.committed)
            saved_at, last_saved = time.monotonic(), primary.committed

    while not stop.is_set():
        try:
            primary.serve_once()
        except StoreError:
            with suppress(OSError):
                save()  # this may now be the only copy
            raise
        if time.monotonic() - saved_at >= checkpoint_seconds:
            save()
    save()
    say(f"Stopped after {primary.num_update} updates.")


def _save(target: Target, described: Description, state: Snapshot) -> None:
    order, trained = described["order"], {index for index, _ in described["trained"]}
    named = [Named(i, described["names"][i], described["shapes"][i]) for i in order]
    trainer = stored_trainer(
        [state["multipliers"][i] for i in order],
        ["write" if i in trained else "null" for i in order],
    )
    stored = {"ranks": 1, "loader": [None], "generators": [], "extra": None, "served": described}
    stored |= {"optimizer": to_stored(state, named), "trainer": trainer}
    weights = {described["places"][i]: state["weights"][i].view for i in order}
    packed = files.pack(weights, archive.flatten(stored))
    open_target(target).write(packed, _KEPT)


def _load(target: Target) -> tuple[Description, Snapshot] | None:
    try:
        label, state = read_checkpoint(target, solo_group())
    except FileNotFoundError:
        return None
    if (described := state.get("served")) is None:
        raise UsageError(f"Another program saved {label}. Choose another --checkpoint.")
    entries = dict(zip(described["order"], state["optimizer"]["parameters"], strict=True))
    own = dict(zip(described["order"], state["trainer"]["parameters"], strict=True))
    return described, Snapshot(
        weights={
            index: state["weights"][described["places"][index]].asnumpy() for index in entries
        },
        states=by_index(entries, "state"),
        counts=by_index(entries, "updates"),
        optimizer=state["optimizer"]["optimizer"],
        multipliers=[(own[index]["lr_mult"], own[index]["wd_mult"]) for index in sorted(own)],
    )
