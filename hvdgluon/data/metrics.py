"""Metrics with the value that one process would have had from all the ranks' samples."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import mxnet as mx
import numpy as np

from hvdgluon.comm.job import array_like, current_group
from hvdgluon.data.batching import whole_number
from hvdgluon.errors import JobError, UsageError
from hvdgluon.tensors import coco
from hvdgluon.tensors.metrics import State, is_per_batch, rule_for

Metric = TypeVar("Metric")
Merge = Callable[[Any, Any], Any]


def reduce_metric(
    metric: Metric, merge: Merge | None = None, *, indices: Iterable[int] | None = None
) -> Metric:
    """A copy of `metric` that holds every rank's counts. All ranks must call this together.

    For a class of your own, `merge(total, other)` adds one more rank's metric, `other`, into
    `total`. In a `CompositeEvalMetric`, it is used for the members that have no built-in rule.

    GluonCV's COCO metrics need the data set's index of each sample that this rank saw. `indices`
    gives them, in order, if the samples did not come from a `DataLoader` or a `SplitSampler`.
    """
    if not isinstance(metric, mx.metric.EvalMetric):
        raise UsageError(
            f"reduce_metric takes an mx.metric.EvalMetric, not {type(metric).__name__}. "
            "For plain values, use job.allgather() or job.allreduce()."
        )
    if merge is not None and not callable(merge):
        raise UsageError(f"merge must be a function, merge(total, other), not {merge!r}.")
    if indices is not None and not isinstance(indices, Iterable):
        raise UsageError(f"indices must be a list of whole numbers, not {indices!r}.")
    given = None if indices is None else [whole_number("Each index", each) for each in indices]
    find_indices = (
        current_group().loading.indices if given is None else lambda count, lengths: given
    )
    # Judged after the exchange, so that all ranks raise together: a subclass may have added its
    # state only where it saw samples.
    snapshot = _snapshot(
        metric, find_indices, prefer_merge=merge is not None and not _members(metric)
    )
    snapshots = current_group().allgather(snapshot, call="reduce_metric")
    return _merged(metric, snapshots, merge)


def gather_batch(arrays: Any, axis: int = 0) -> Any:
    """The global batch, on every rank: all ranks' arrays joined on `axis`, in rank order.

    `arrays` is an NDArray or a list of them, and so is the result. All ranks call it together. One
    without a batch passes None.
    """
    is_list = isinstance(arrays, list | tuple)
    own = list(arrays) if is_list else [] if arrays is None else [arrays]
    if not all(isinstance(array, mx.nd.NDArray) for array in own):
        raise UsageError("gather_batch takes an NDArray or a list of them. Use job.allgather().")
    everyone = current_group().allgather((is_list, [a.asnumpy() for a in own]), "gather_batch")
    if not (sent := [(was_list, parts) for was_list, parts in everyone if parts]):
        return None
    try:
        whole = [np.concatenate(each, axis) for each in zip(*(p for _, p in sent), strict=True)]
    except ValueError as error:
        raise JobError(
            f"gather_batch needs arrays that differ only on axis {axis}: {error}"
        ) from None
    models = own or [mx.nd.empty(1)] * len(whole)
    gathered = list(map(array_like, models, whole))
    return gathered if sent[0][0] else gathered[0]


def _members(metric: Any) -> list[Any]:
    return metric.metrics if isinstance(metric, mx.metric.CompositeEvalMetric) else []


def _snapshot(metric: Any, find_indices: coco.FindIndices, prefer_merge: bool) -> State:
    rule = rule_for(metric)
    added = rule.unexplained(metric) if rule else []
    settings = [f"{name}={getattr(metric, name)!r}" for name in rule.settings] if rule else []
    members = [type(member).__name__ for member in _members(metric)]
    snapshot: State = {
        "kind": f"{type(metric).__name__}({', '.join(settings + members)})",
        "members": [_snapshot(member, find_indices, False) for member in _members(metric)],
        "added": added,
        "prefers_merge": prefer_merge,
        "has_batch_scores": is_per_batch(metric) and metric.global_num_inst + metric.num_inst > 0,
        "counts": None,
        "attributes": None,
    }
    needs_merge = not rule or added or prefer_merge
    if rule and (rule.is_coco or not needs_merge):
        snapshot["counts"] = rule.export(metric, find_indices)
    # Another rank's copy of a subclass may need merge= even if this one does not seem to.
    if needs_merge or not type(metric).__module__.startswith(("mxnet.", "gluoncv.")):
        snapshot["attributes"] = {}
        for name, value in vars(metric).items():
            with suppress(TypeError):
                snapshot["attributes"][name] = _pack(value)
    return snapshot


def _merged(metric: Any, snapshots: list[State], merge: Merge | None) -> Any:
    if len({snapshot["kind"] for snapshot in snapshots}) > 1:
        kinds = ", ".join(f"rank {rank}: {each['kind']}" for rank, each in enumerate(snapshots))
        raise JobError(
            f"The ranks passed different metrics to reduce_metric: {kinds}. Build the same metrics "
            "on every rank, and reduce them in the same order."
        )
    if sum(each["has_batch_scores"] and not each["prefers_merge"] for each in snapshots) > 1:
        raise UsageError(
            f"{type(metric).__name__} averages a score of each batch, so the ranks' values do not "
            "add up to one process's. Give it whole batches, and leave reduce_metric out:\n"
            "    metric.update(*hvdgluon.gather_batch([label, output]))"
        )
    rule = rule_for(metric)
    counts = [snapshot["counts"] for snapshot in snapshots]
    added = sorted({name for snapshot in snapshots for name in snapshot["added"]})
    sent = [snapshot["attributes"] for snapshot in snapshots]
    if rule and not added and not any(snapshot["prefers_merge"] for snapshot in snapshots):
        total = _copy(metric)
        rule.combine(total, copy.deepcopy(counts))
    elif any(attributes is None for attributes in sent):
        raise JobError(
            "Only some ranks passed merge= to reduce_metric, or gave the metric attributes of "
            "their own. Pass merge= on all of them."
        )
    elif merge is None:
        why = f"it adds {', '.join(added)} to its base class" if added else "its class is unknown"
        lines = _merge_lines(sent, added if rule and rule.is_coco else None)
        raise UsageError(
            f"reduce_metric cannot tell how to merge a {type(metric).__name__}: {why}. Pass a "
            "function that adds one rank's metric into the total, such as:\n"
            "    def merge(total, other):\n"
            + "".join(f"        {line}\n" for line in lines)
            + "    reduce_metric(metric, merge=merge)"
        )
    else:
        total = _fold(metric, sent, merge)
        # A merge cannot know which images a rank saw, so the rule has the last word on results.
        if rule and rule.is_coco and not coco.refusal(total, counts):
            rule.combine(total, counts)
        elif rule and rule.is_coco and _pack(vars(total)["_results"]) == sent[0]["_results"]:
            raise UsageError(coco.refusal(total, counts))
    if rule and rule.is_coco and current_group().rank == 0:
        coco.keep_results(metric, total)
    if members := _members(metric):
        total.metrics = [
            _merged(member, [snapshot["members"][i] for snapshot in snapshots], merge)
            for i, member in enumerate(members)
        ]
    return total


def _merge_lines(sent: list[State], names: list[str] | None) -> list[str]:
    """The body of a merge for the sums, and for whatever else differs between the ranks."""
    lines = []
    for name in sorted(set(sent[0]).intersection(*sent, sent[0] if names is None else names)):
        kind, value = sent[0][name]
        is_sum = name.endswith(("sum_metric", "num_inst")) and kind == "value"
        if not is_sum and len({repr(attributes[name]) for attributes in sent}) == 1:
            continue
        if kind in ("list", "tuple") or isinstance(value, _ADDABLE):
            lines.append(f"total.{name} += other.{name}")
        elif kind in ("set", "frozenset"):
            lines.append(f"total.{name} |= other.{name}")
        else:
            lines.append(f"...  # Combine total.{name} with other.{name}.")
    return lines or ["...  # Add other's counts to total's."]


def _fold(metric: Any, sent: list[State], merge: Merge) -> Any:
    travelled = {name for each in sent for name in each}
    total = _copy(metric)
    for name in travelled - sent[0].keys():
        vars(total).pop(name, None)
    _restore(total, sent[0], metric)
    _detach_from_files(total)
    for each in sent[1:]:
        # What cannot travel is left out. Standing in this rank's value would count it many times.
        other = object.__new__(type(metric))
        _restore(other, each, metric)
        _detach_from_files(other)
        try:
            result = merge(total, other)
        except AttributeError as error:
            if error.obj is not other or error.name not in vars(metric).keys() - travelled:
                raise
            raise UsageError(
                f"merge read {type(metric).__name__}.{error.name}, which cannot be sent between "
                "ranks. Keep counts in numbers, strings, arrays, lists, tuples, sets and dicts."
            ) from None
        total = total if result is None else result
    return total


def _restore(target: Any, attributes: State, ours: Any) -> None:
    for name, packed in attributes.items():
        value, like = _unpack(packed), vars(ours).get(name)
        if isinstance(value, dict) and isinstance(like, dict) and type(like) is not dict:
            # A Counter or a defaultdict stays one.
            typed = type(like)(like.default_factory) if type(like) is defaultdict else type(like)()
            typed.update(value)
            value = typed
        vars(target)[name] = value


def _copy(metric: Any) -> Any:
    """A copy that shares only what cannot be copied, such as a lock, and functions."""
    duplicate, rule = object.__new__(type(metric)), rule_for(metric)
    for name, value in vars(metric).items():
        vars(duplicate)[name] = value
        if rule and name in rule.shared:
            continue
        # Copying a bound method would copy its object, which may be a whole network.
        if not callable(value) and not _holds_function(value) and value is not _members(metric):
            with suppress(TypeError):
                vars(duplicate)[name] = copy.deepcopy(value)
    _detach_from_files(duplicate)
    return duplicate


def _detach_from_files(duplicate: Any) -> None:
    if (rule := rule_for(duplicate)) and rule.is_coco:
        coco.give_own_file(duplicate)


def _holds_function(value: Any) -> bool:
    return isinstance(value, dict) and any(map(callable, value.values()))


_ADDABLE = (int, float, np.number, np.ndarray, mx.nd.NDArray)
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}


def _pack(value: Any) -> tuple[str, Any]:
    """`value` in the types that ranks can exchange, or `TypeError`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "value", value
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str | bytes | mx.nd.NDArray):
        return "value", value
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            items: Any = value.items() if isinstance(value, dict) else value
            return name, [_pack(item) for item in items]
    raise TypeError(type(value).__name__)


def _unpack(packed: tuple[str, Any]) -> Any:
    name, content = packed
    if name == "value":
        return copy.deepcopy(content)  # A job of one may hand back the original's own arrays.
    return _CONTAINERS[name](map(_unpack, content))
