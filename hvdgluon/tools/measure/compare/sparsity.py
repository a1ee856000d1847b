"""How much of a model has sparse gradients, and how little of that a sample touches."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from hvdgluon.models import trained_parameters
from hvdgluon.tensors.parameters import storage_types


def measure_sparsity(net: gluon.Block, inputs: Iterable[np.ndarray]) -> dict[str, Any]:
    """Fields of `Results`, from a backward pass on each of the `inputs`."""
    tables = [param for param in trained_parameters(net) if storage_types(param)[1] == "row_sparse"]
    if not tables:
        return {}
    touched = []
    for sample in inputs:
        with autograd.record(train_mode=False):
            scores = net(mx.nd.array(sample[None]))
        scores.backward(train_mode=False)
        touched.append(sum(table.grad().data.asnumpy().nbytes for table in tables))
    sizes = (math.prod(table.shape) * np.dtype(table.dtype).itemsize for table in tables)
    return {"sparse_bytes": sum(sizes), "touched_bytes": round(statistics.fmean(touched))}
