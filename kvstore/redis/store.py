"""`RedisStore`: the newest version of a model's weights."""

from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, ParameterDict

from kvstore.matching import match_by_name, shapes_fit
from kvstore.native import as_ndarray
from kvstore.redis import bundles, tensors
from kvstore.redis.connection import Connection

# The receipt makes it safe to repeat after a dropped connection.
_PUBLISH = (
    bundles.PLACE
    + """
local upload, weights, counter, model, receipt = unpack(KEYS)
if redis.call('EXISTS', model) == 1 then return 'served' end
if redis.call('EXISTS', receipt) == 1 then return tonumber(redis.call('GET', receipt)) end
if not is_whole(upload, ARGV[1]) then return false end
local version = redis.call('INCR', counter)
redis.call('HSET', upload, 'version', version)
place(upload, weights)
redis.call('SET', receipt, version, 'EX', 60)
return version
"""
)


class RedisStore:
    """Shares weights through Redis. A reader always gets one whole version.

    `params` is a dict or a list of Parameters, NDArrays or NumPy arrays.

    Args:
        url: such as "redis://host:6379/0" or "rediss://:password@host:6380".
        name: keeps this model apart from others. By default the URL's #fragment, or "default".
    """

    def __init__(self, url: str, name: str | None = None) -> None:
        self._connection = Connection(url, name)

    def __repr__(self) -> str:
        return f"RedisStore({self._connection.label!r})"

    def publish(self, params: Any) -> int:
        """Replace the stored weights. Returns the new version, counted from 1."""
        connection = self._connection
        mx.nd.waitall()  # a running oneDNN operator may be rearranging a weight in place
        upload = tensors.upload(connection, {name: _values(item) for name, item in _named(params)})
        keys = [upload.key, *map(connection.key, ("weights", "version", "model"))]
        version = connection.script(_PUBLISH, [*keys, f"{upload.key}:receipt"], upload.fields)
        if version == b"served":
            raise ValueError(
                f"Workers train the model in {connection.label}, so only its primary may publish "
                "there. Use another name."
            )
        if version is None:
            raise connection.lost("part of an upload")
        return version

    def fetch(self, params: Any) -> int:
        """Load the newest weights into `params`, and return their version.

        Raises FileNotFoundError if nothing has been published, and ValueError if the weights are
        another model's. In no case does it change only some of them.
        """
        connection = self._connection
        published = connection.attempt(lambda: connection.client.exists(connection.key("version")))
        bundle = bundles.download(connection, connection.key("weights"))
        if bundle is None and published:
            raise connection.lost("the weights")
        if bundle is None:
            raise FileNotFoundError(f"Nothing has been published to {connection.label} yet.")
        for item, values in _match(_named(params), tensors.decode(bundle)):
            _assign(item, values)
        return bundle.version


def connection_of(store: RedisStore) -> Connection:
    return store._connection  # noqa: SLF001 (our own attribute, kept out of the public API)


def _named(params: Any) -> list[tuple[str, Any]]:
    if isinstance(params, Mapping | ParameterDict):
        pairs = [(str(name), item) for name, item in params.items()]
    else:
        listed = params if isinstance(params, list | tuple) else []
        pairs = [(str(i), item) for i, item in enumerate(listed)]
    if not pairs or not all(
        isinstance(item, Parameter | mx.nd.NDArray | np.ndarray) for _, item in pairs
    ):
        raise ValueError(
            "params must be a dict or a list of Parameters or arrays, such as net.collect_params()."
        )
    return pairs


def _values(item: Any) -> np.ndarray:
    array = item.list_data()[0] if isinstance(item, Parameter) else item
    return array if isinstance(array, np.ndarray) else array.asnumpy()


def _assign(item: Any, values: np.ndarray) -> None:
    if isinstance(item, np.ndarray):
        item[...] = values
        return
    view = (
        as_ndarray(values)
        if values.size and values.ndim
        else mx.nd.array(values, dtype=values.dtype)
    )
    with mx.autograd.pause():
        if isinstance(item, Parameter):
            item.set_data(view.as_np_ndarray() if mx.util.is_np_array() else view)
        else:
            view.copyto(item.as_nd_ndarray())
    view.wait_to_read()


def _match(pairs: list[tuple[str, Any]], arrays: dict[str, np.ndarray]) -> list[tuple[Any, Any]]:
    if len(pairs) != len(arrays):
        raise _other_model(f"it has {len(arrays)} tensors, not {len(pairs)}")
    offered = list(arrays.values())
    stored = [offered[i] for i in match_by_name([name for name, _ in pairs], list(arrays))]
    for (name, item), values in zip(pairs, stored, strict=True):
        shape, may_be_deferred = item.shape, isinstance(item, Parameter)
        fits = shapes_fit(shape, values.shape) if may_be_deferred else shape == values.shape
        if not fits or np.dtype(item.dtype) != values.dtype:
            raise _other_model(
                f"{name} is {values.dtype} {values.shape} there "
                f"and {np.dtype(item.dtype)} {shape} here"
            )
    return [(item, values) for (_, item), values in zip(pairs, stored, strict=True)]


def _other_model(difference: str) -> ValueError:
    return ValueError(f"The store holds another model: {difference}. Check the store's name.")
