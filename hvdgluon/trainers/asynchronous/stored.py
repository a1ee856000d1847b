"""The shared model as Redis holds it: the weights, and the optimizer's state beside them."""

import os
from typing import NamedTuple

import numpy as np

from hvdgluon.optim.state import Snapshot, num_update_of, snapshot_from_values, values_of
from hvdgluon.storage import codec
from hvdgluon.trainers.asynchronous.description import Description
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
        self._names = {index: described["names"][index] for index in described["order"]}

    def weights(self) -> Published:
        bundle = bundles.download(self._connection, self._connection.key("weights"))
        if bundle is None:
            raise self._connection.lost("the weights")
        weights = dict(zip(self._names, tensors.decode(bundle).values(), strict=True))
        return Published(weights, bundle.version, bundle.about["num_update"])

    def load(self) -> tuple[Snapshot, int, str]:
        """The model, its version and its stamp, all from one moment."""
        connection = self._connection
        weights, rest = bundles.download_all(connection, map(connection.key, ("weights", "state")))
        if weights is None or rest is None:
            raise connection.lost("the model")
        arrays = dict(zip(self._names, tensors.decode(weights).values(), strict=True))
        state = snapshot_from_values(arrays, *codec.from_bytes(b"".join(rest.items["state"])))
        return state, weights.version, rest.about["stamp"]

    def upload(self, state: Snapshot) -> ModelUpload:
        stamp = os.urandom(12).hex()
        arrays = {name: state["weights"][index] for index, name in self._names.items()}
        rest = {"state": codec.to_bytes(values_of(state)[1:])}
        return ModelUpload(
            tensors.upload(self._connection, arrays, num_update=num_update_of(state)),
            bundles.upload(self._connection, {"stamp": stamp}, rest),
            stamp,
        )


def register(queue: Queue, described: Description, first: Snapshot) -> Description:
    """The description that Redis holds. If it has none yet, `first` becomes the model."""
    return queue.description() or queue.register(
        described, StoredModel(queue.connection, described).upload(first)
    )
