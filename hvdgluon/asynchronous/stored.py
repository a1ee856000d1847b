"""The shared model as Redis holds it: the weights, and the optimizer's state beside them."""

import os
from typing import NamedTuple

import numpy as np

from hvdgluon.asynchronous.description import Description
from hvdgluon.asynchronous.flat_model import Snapshot
from hvdgluon.state import codec
from kvstore.redis import bundles, tensors
from kvstore.redis.connection import Connection
from kvstore.redis.queue import ModelUpload, Queue


class Published(NamedTuple):
    weights: dict[int, np.ndarray]
    version: int
    num_update: int


class StoredModel:
    def __init__(self, connection: Connection, described: Description) -> None:
        self._connection = connection
        self._names = {number: described["names"][number] for number in described["order"]}

    def weights(self) -> Published:
        bundle = bundles.download(self._connection, self._connection.key("weights"))
        if bundle is None:
            raise self._connection.lost("the weights")
        weights = dict(zip(self._names, tensors.decode(bundle).values(), strict=True))
        return Published(weights, bundle.version, bundle.about["num_update"])

    def load(self) -> tuple[Snapshot, int, str]:
        """The model, its version and its stamp, all from one moment."""
        connection = self._connection
        weights, state = bundles.download_all(connection, map(connection.key, ("weights", "state")))
        if weights is None or state is None:
            raise connection.lost("the model")
        arrays = dict(zip(self._names, tensors.decode(weights).values(), strict=True))
        snapshot = Snapshot(arrays, *codec.from_bytes(b"".join(state.items["state"])))
        return snapshot, weights.version, state.about["stamp"]

    def upload(self, snapshot: Snapshot) -> ModelUpload:
        stamp = os.urandom(12).hex()
        arrays = {name: snapshot.weights[number] for number, name in self._names.items()}
        state = {"state": codec.to_bytes(snapshot[1:])}
        return ModelUpload(
            tensors.upload(self._connection, arrays, num_update=snapshot.num_update),
            bundles.upload(self._connection, {"stamp": stamp}, state),
            stamp,
        )


def register(queue: Queue, described: Description, first: Snapshot) -> Description:
    """The description that Redis holds. If it has none yet, `first` becomes the model."""
    return queue.description() or queue.register(
        described, StoredModel(queue.connection, described).upload(first)
    )
