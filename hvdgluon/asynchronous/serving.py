"""`hvdgluon serve`: a primary's life, from taking the lease to its last checkpoint."""

import threading
import time
from contextlib import suppress

from hvdgluon.asynchronous import description
from hvdgluon.asynchronous.description import Description
from hvdgluon.asynchronous.flat_model import Snapshot
from hvdgluon.asynchronous.primary import POLL_SECONDS, Primary, Say
from hvdgluon.asynchronous.stored import register
from hvdgluon.checkpoints import files, independent
from hvdgluon.checkpoints.api import Target, open_target
from hvdgluon.errors import UsageError
from hvdgluon.state import archive
from hvdgluon.state.optimizer import describe_state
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
    if saved and saved[1].num_update > primary.num_update:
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


def _save(target: Target, described: Description, snapshot: Snapshot) -> None:
    order, trained = described["order"], {number for number, _ in described["trained"]}
    entries = [(n, described["names"][n], described["shapes"][n]) for n in order]
    optimizer = describe_state(snapshot.optimizer, None, entries, snapshot.counts, snapshot.states)
    multipliers = [snapshot.multipliers[number] for number in order]
    state = independent.state(optimizer, multipliers, [n not in trained for n in order])
    weights = files.weights_from({described["places"][n]: snapshot.weights[n] for n in order})
    packed = files.pack(weights, archive.flatten(state | {"served": described}))
    open_target(target).write(packed, _KEPT)


def _load(target: Target) -> tuple[Description, Snapshot] | None:
    try:
        label, found = open_target(target).read()
    except FileNotFoundError:
        return None
    weights, state = files.unpack(label, files.verify(label, found))
    if (described := state.get("served")) is None:
        raise UsageError(f"Another program saved {label}. Choose another --checkpoint.")
    entries = dict(zip(described["order"], state["optimizer"]["parameters"], strict=True))
    own = dict(zip(described["order"], state["trainer"]["parameters"], strict=True))
    return described, Snapshot(
        {number: weights[described["places"][number]].asnumpy() for number in entries},
        {number: entry["state"] for number, entry in entries.items() if "state" in entry},
        {number: entry["updates"] for number, entry in entries.items() if "updates" in entry},
        state["optimizer"]["optimizer"],
        [(own[number]["lr_mult"], own[number]["wd_mult"]) for number in sorted(own)],
    )
