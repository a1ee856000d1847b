"""Where each of MXNet's and GluonCV's metrics keeps its counts, and how they add up.

A metric's public face is its final value, and values cannot be combined: the counts behind them
are private. Classes are named as strings because importing GluonCV is slow and can fail.
"""

import dis
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdgluon.tensors import coco

State = dict[str, Any]

_INSTANCES = ("num_inst", "global_num_inst")
_SUMS = ("sum_metric", "global_sum_metric", *_INSTANCES)
_EVERY_METRIC_HAS = ("name", "output_names", "label_names", "_has_global_stats", "_kwargs", *_SUMS)
# Micro-averaged Pearson keeps only Welford's running moments.
_MOMENTS = ("_label_nums", "_pred_nums", "_mean_l", "_mean_p", "_sse_l", "_sse_p", "_conv")


def _export_attributes(metric: Any, names: tuple[str, ...]) -> State:
    return {name: getattr(metric, name) for name in names if hasattr(metric, name)}


def _add(target: Any, states: list[State]) -> None:
    for name in states[0]:
        setattr(target, name, sum(state[name] for state in states))


def _confusion(metric: Any) -> Any:
    # F1's four counts are public and MCC's are not.
    return metric.metrics if hasattr(metric, "metrics") else metric._metrics


def _export_binary(metric: Any, names: tuple[str, ...]) -> State:
    return {"sums": _export_attributes(metric, _SUMS), "confusion": dict(vars(_confusion(metric)))}


def _combine_binary(metric: Any, states: list[State]) -> None:
    _add(metric, [state["sums"] for state in states])
    _add(_confusion(metric), [state["confusion"] for state in states])


def _combine_f1(metric: Any, states: list[State]) -> None:
    _combine_binary(metric, states)
    if metric.average != "macro":
        metric.sum_metric = metric.metrics.fscore * metric.num_inst
        metric.global_sum_metric = metric.metrics.global_fscore * metric.global_num_inst


def _combine_mcc(metric: Any, states: list[State]) -> None:
    _combine_binary(metric, states)
    if metric._average != "macro":
        score = _confusion(metric).matthewscc
        metric.sum_metric = score() * metric.num_inst
        metric.global_sum_metric = score(use_global=True) * metric.global_num_inst


def _export_pcc(metric: Any, names: tuple[str, ...]) -> State:
    # Its sum_metric is a read-only property.
    return _export_attributes(metric, (*_INSTANCES, "lcm", "gcm"))


def _combine_pcc(metric: Any, states: list[State]) -> None:
    # Each rank's matrices have grown only to the largest class that it saw.
    metric.k = max(len(state["gcm"]) for state in states)
    for state in states:
        for name in ("lcm", "gcm"):
            state[name] = np.pad(state[name], (0, metric.k - len(state[name])))
    _add(metric, states)


def _combine_pearson(metric: Any, states: list[State]) -> None:
    _add(metric, states)
    if metric.average != "micro" or metric._label_nums == 0:
        return
    counts = np.array([state["_label_nums"] for state in states])
    labels = np.array([state["_mean_l"] for state in states])
    predictions = np.array([state["_mean_p"] for state in states])
    metric._mean_l = np.average(labels, weights=counts)
    metric._mean_p = np.average(predictions, weights=counts)
    # Each rank's moments are about its own means, so add the spread between the means.
    label_gaps, prediction_gaps = labels - metric._mean_l, predictions - metric._mean_p
    metric._sse_l += np.sum(counts * label_gaps**2)
    metric._sse_p += np.sum(counts * prediction_gaps**2)
    metric._conv += np.sum(counts * label_gaps * prediction_gaps)


def _export_voc(metric: Any, names: tuple[str, ...]) -> State:
    # Average precision ranks all detections together, so every one of them must travel.
    classes = [
        (
            int(label),
            int(positives),
            np.array(metric._score.get(label, [])),
            np.array(metric._match.get(label, []), dtype=np.int8),
        )
        for label, positives in metric._n_pos.items()
    ]
    return {"classes": classes}


def _combine_voc(metric: Any, states: list[State]) -> None:
    metric.reset()
    for state in states:
        for label, positives, scores, matches in state["classes"]:
            metric._n_pos[label] += positives
            metric._score[label].extend(scores)
            metric._match[label].extend(matches.tolist())


def _always(metric: Any) -> bool:
    return True


def _is_macro(metric: Any) -> bool:
    return (
        getattr(metric, "average", None) == "macro" or getattr(metric, "_average", None) == "macro"
    )


def _may_score_batches(metric: Any) -> bool:
    """Unless its function can be seen to return `(sum, count)`, which the metric does not note."""
    if not inspect.isfunction(function := getattr(metric._feval, "__func__", metric._feval)):
        return True
    function = inspect.getclosurevars(function).nonlocals.get("numpy_feval", function)
    code = list(dis.get_instructions(function)) if inspect.isfunction(function) else []
    endings = [code[at - 2 : at] for at, op in enumerate(code) if op.opname.startswith("RETURN_")]
    return not endings or not all(
        len(ending) == 2 and ending[1].opname == "BUILD_TUPLE" and ending[0].opname != "LOAD_CONST"
        for ending in endings
    )


@dataclass(frozen=True)
class MergeRule:
    """How to merge one class of metric."""

    settings: tuple[str, ...] = ()  # Attributes that all ranks must share.
    counts: tuple[str, ...] = ()  # Attributes that update() changes, besides the usual sums.
    others: tuple[str, ...] = ()  # Attributes that stay as they are on each rank.
    combine: Callable[[Any, list[State]], None] = _add
    exporter: Callable[[Any, tuple[str, ...]], State] = _export_attributes
    shared: tuple[str, ...] = ()  # Attributes too large to copy.
    is_per_batch: Callable[[Any], bool] = lambda metric: False  # It averages the batches' scores.

    @property
    def is_coco(self) -> bool:
        return self.combine is coco.combine

    def export(self, metric: Any, find_indices: coco.FindIndices) -> State:
        if self.is_coco:
            return coco.export(metric, find_indices)
        return self.exporter(metric, (*_SUMS, *self.counts))

    def unexplained(self, metric: Any) -> list[str]:
        """Attributes that a subclass added."""
        known = {*_EVERY_METRIC_HAS, *self.settings, *self.counts, *self.others, *self.shared}
        return sorted(vars(metric).keys() - known)


def _coco_rule(settings: tuple[str, ...], *others: str) -> MergeRule:
    others = ("_filename", "_cleanup", *others)
    shared = ("dataset", "_img_ids", "_results", "_coco_eval", "_cocomask")
    return MergeRule(settings, others=others, combine=coco.combine, shared=shared)


_MXNET = {
    "Accuracy": MergeRule(("axis",)),
    "CompositeEvalMetric": MergeRule(others=("metrics",)),
    "CrossEntropy": MergeRule(("eps",)),
    "CustomMetric": MergeRule(
        ("name",), others=("_feval", "_allow_extra_outputs"), is_per_batch=_may_score_batches
    ),
    "F1": MergeRule(
        ("average",),
        ("metrics",),
        combine=_combine_f1,
        exporter=_export_binary,
        is_per_batch=_is_macro,
    ),
    "Loss": MergeRule(),
    "MAE": MergeRule(is_per_batch=_always),
    "MCC": MergeRule(
        ("_average",),
        ("_metrics",),
        combine=_combine_mcc,
        exporter=_export_binary,
        is_per_batch=_is_macro,
    ),
    "MSE": MergeRule(is_per_batch=_always),
    "NegativeLogLikelihood": MergeRule(("eps",)),
    "PCC": MergeRule(counts=("k", "lcm", "gcm"), combine=_combine_pcc, exporter=_export_pcc),
    "PearsonCorrelation": MergeRule(
        ("average",), _MOMENTS, combine=_combine_pearson, is_per_batch=_is_macro
    ),
    "Perplexity": MergeRule(("ignore_label", "axis")),
    "RMSE": MergeRule(is_per_batch=_always),
    "TopKAccuracy": MergeRule(("top_k",)),
}
_GLUONCV = {
    "accuracy.Accuracy": MergeRule(("axis", "ignore_labels")),
    "coco_detection.COCODetectionMetric": _coco_rule(
        ("_score_thresh",), "_current_id", "_data_shape", "_post_affine"
    ),
    "coco_instance.COCOInstanceMetric": _coco_rule(
        ("_score_thresh", "_use_ext"),
        *("_current_id", "_starting_id", "_dump_to_file"),
        *("_bbox_result", "_segm_result", "_bbox_filename", "_segm_filename"),
    ),
    "coco_keypoints.COCOKeyPointsMetric": _coco_rule(
        ("_in_vis_thresh",), "_recorded_ids", "_data_shape"
    ),
    "heatmap_accuracy.HeatmapAccuracy": MergeRule(
        ("axis", "ignore_labels", "hm_type", "threshold"), is_per_batch=_always
    ),
    "rcnn.MaskAccMetric": MergeRule(),
    "rcnn.MaskFGAccMetric": MergeRule(),
    "rcnn.RCNNAccMetric": MergeRule(),
    "rcnn.RCNNL1LossMetric": MergeRule(),
    "rcnn.RPNAccMetric": MergeRule(),
    "rcnn.RPNL1LossMetric": MergeRule(),
    "segmentation.SegmentationMetric": MergeRule(
        ("nclass",), ("total_correct", "total_label", "total_inter", "total_union"), ("lock",)
    ),
    "voc_detection.VOCMApMetric": MergeRule(
        ("iou_thresh", "class_names", "num"),
        ("_n_pos", "_score", "_match"),
        combine=_combine_voc,
        exporter=_export_voc,
    ),
}
_RULES = {
    **{f"mxnet.metric.{name}": rule for name, rule in _MXNET.items()},
    **{f"gluoncv.utils.metrics.{name}": rule for name, rule in _GLUONCV.items()},
}


def rule_for(metric: Any) -> MergeRule | None:
    """The rule of the metric's nearest known class."""
    names = (f"{kind.__module__}.{kind.__qualname__}" for kind in type(metric).__mro__)
    return next((_RULES[name] for name in names if name in _RULES), None)


def is_per_batch(metric: Any) -> bool:
    """Whether its value depends on how the samples were batched, and so on the job's size."""
    rule = rule_for(metric)
    return rule is not None and rule.is_per_batch(metric)
