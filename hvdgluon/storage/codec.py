"""Python values as strict JSON plus named arrays, and as bytes. Reading runs no code."""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from hvdgluon.errors import UsageError

_LENGTH = struct.Struct("<Q")


class Labelled(NamedTuple):
    """Is read back as a plain pair. Errors name places in `value` as if it had been sent alone."""

    value: Any
    labels: list[str]


def read(array: mx.nd.NDArray) -> np.ndarray:
    """A copy of an array that may be a weight.

    oneDNN's operators rearrange weights in place while the engine lists them only as readers, so
    asnumpy() alone can see one half rearranged.
    """
    mx.nd.waitall()
    return array.asnumpy()


class Uncopied(dict[str, Any]):
    """For `flatten`, which then leaves the arrays as they are. `values_of` reads one."""


def values_of(array: np.ndarray | mx.nd.NDArray) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else read(array)


def flatten(value: Any, arrays: dict[str, np.ndarray], path: str = "value") -> Any:
    """The JSON form of `value`. Its arrays go into `arrays`, named after their place in it.

    A JSON object with a "$" key stands for what JSON lacks; any other is a plain dict.
    """
    if isinstance(value, np.ndarray | np.generic | mx.nd.NDArray | bytes):
        return _flatten_array(value, arrays, path)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if isinstance(value, Labelled):
        return {"$": "tuple", "items": [flatten(value.value, arrays, path), value.labels]}
    if isinstance(value, list | tuple):
        items = [flatten(item, arrays, f"{path}/{i}") for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"$": "tuple", "items": items}
    if isinstance(value, Mapping):
        if all(type(key) is str and key != "$" for key in value):
            return {key: flatten(item, arrays, f"{path}/{key}") for key, item in value.items()}
        pairs = [flatten(list(pair), arrays, f"{path}/{i}") for i, pair in enumerate(value.items())]
        return {"$": "dict", "items": pairs}
    raise _unsupported(path, type(value).__name__)


def _flatten_array(value: Any, arrays: dict[str, np.ndarray], path: str) -> dict[str, str]:
    # Users' keys may hold anything, and a name must suit an archive member.
    name = "".join(c if c.isascii() and (c.isalnum() or c in "/_-") else "_" for c in path)[:200]
    if name in arrays:
        name += f".{len(arrays)}"
    if isinstance(value, mx.nd.NDArray):
        arrays[name] = value if isinstance(arrays, Uncopied) else read(value)
        kind = {"numpy_mode": "yes"} if isinstance(value, mx.np.ndarray) else {}
        return {"$": "ndarray", "array": name, "stype": value.stype, **kind}
    if isinstance(value, bytes):
        arrays[name] = np.frombuffer(value, np.uint8)
        return {"$": "bytes", "array": name}
    if value.dtype.kind in "OV":
        raise _unsupported(path, f"NumPy array of dtype {value.dtype}")
    arrays[name] = np.array(value, copy=not isinstance(arrays, Uncopied))
    return {"$": "numpy" if isinstance(value, np.ndarray) else "scalar", "array": name}


def _unsupported(path: str, kind: str) -> UsageError:
    return UsageError(
        f"{path} is a {kind}, which cannot be sent or stored without a pickle. Use None, "
        "numbers, strings, bytes, lists, tuples, dicts and arrays."
    )


def unflatten(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(tree, list):
        return [unflatten(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    match tree.get("$"):
        case None:
            return {key: unflatten(item, arrays) for key, item in tree.items()}
        case "float":
            return float(tree["value"])
        case "tuple":
            return tuple(unflatten(tree["items"], arrays))
        case "dict":
            return dict(unflatten(tree["items"], arrays))
        case "bytes":
            return arrays[tree["array"]].tobytes()
        case "numpy":
            return np.array(arrays[tree["array"]])
        case "scalar":
            return arrays[tree["array"]][()]
        case "ndarray":
            array = arrays[tree["array"]]
            if "numpy_mode" in tree:
                return mx.np.array(array, ctx=mx.cpu(), dtype=array.dtype)
            dense = mx.nd.array(array, ctx=mx.cpu(), dtype=array.dtype)
            return dense if tree["stype"] == "default" else dense.tostype(tree["stype"])
    raise ValueError(f"unknown kind of value {tree['$']!r}")


def to_bytes(value: Any) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    tree = flatten(value, arrays)
    index = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = json.dumps([tree, index]).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *(a.tobytes() for a in arrays.values())])


def from_bytes(data: bytes | memoryview) -> Any:
    offset = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    tree, index = json.loads(bytes(data[_LENGTH.size : offset]))
    arrays = {}
    for name, dtype, shape in index:
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes
    return unflatten(tree, arrays)
