"""MXNet's optimizers on a `row_sparse` weight, of which we keep a dense copy."""

from mxnet.ndarray import NDArray
from mxnet.optimizer import Ftrl, Updater

from hvdgluon.optim.state import map_arrays
from hvdgluon.tensors.optimizers import count_update


def needs_sparse_weight(updater: Updater) -> bool:
    """The other lazy optimizers are lazy with a dense weight too. Ftrl would zero unused rows."""
    return isinstance(updater.optimizer, Ftrl)


def update_table(updater: Updater, index: int, gradient: NDArray, weight: NDArray) -> None:
    if not needs_sparse_weight(updater):
        updater(index, gradient, weight)
        return
    optimizer, ids = updater.optimizer, gradient.indices
    if index not in updater.states:
        updater.states[index] = optimizer.create_state_multi_precision(index, weight)
    if not ids.shape[0]:
        count_update(optimizer, [index])
        return
    whole = (weight, updater.states[index])
    own_weight, own_state = rows = map_arrays(lambda array: array.take(ids), whole)
    optimizer.update_multi_precision(index, own_weight, gradient.data, own_state)
    map_arrays(lambda array, part: array.__setitem__(ids, part), whole, rows)
