"""How the results of GluonCV's COCO metrics are merged.

The detection and instance metrics take the n-th image that they see for the n-th of the data set.
A rank sees only some images, so its results are renumbered, from the samples that it loaded.
"""

import json
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvdgluon.errors import UsageError
from hvdgluon.storage.atomic import replacing

State = dict[str, Any]
FindIndices = Callable[[int, Collection[int]], Sequence[int] | None]
"""Takes a number of samples and the data set's possible lengths, and says which samples."""

# pycocotools adds other fields to the results that it reads.
_FIELDS = ("image_id", "category_id", "bbox", "score", "segmentation", "keypoints")
_PLACEHOLDER = {"category_id": 0, "bbox": [0, 0, 0, 0], "score": 0}
"""What get() adds to a detection metric that has no results."""


def export(metric: Any, find_indices: FindIndices) -> State:
    """The results of each sample, in the order of arrival, and the samples' indices if known."""
    results = [
        {name: result[name] for name in _FIELDS if name in result}
        for result in metric._results
        if any(result.get(name) != value for name, value in _PLACEHOLDER.items())
    ]
    start = int(getattr(metric, "_starting_id", 0))
    if _is_given_image_ids(metric):
        samples = [(result["image_id"], [result]) for result in results]
    else:
        by_image: dict[int, list[State]] = {
            image: [] for image in metric._img_ids[start : int(metric._current_id)]
        }
        for result in results:
            by_image[result["image_id"]].append(result)
        samples = list(by_image.items())
    lengths = {len(metric._img_ids)}
    if hasattr(metric.dataset, "__len__"):
        lengths.add(len(metric.dataset))
    indices = find_indices(len(samples), lengths)
    return {
        # Text travels much faster than half a million small dicts.
        "samples": json.dumps(samples, default=np.generic.item),
        "count": len(samples),
        "indices": None if indices is None else np.array(indices, np.int64),
        "limit": max(lengths) if _is_given_image_ids(metric) else len(metric._img_ids),
        "start": start,
        "images": zlib.crc32(repr(metric._img_ids).encode()),
    }


def refusal(metric: Any, states: list[State]) -> str | None:
    """Why the ranks' results cannot be merged, if so."""
    name = type(metric).__name__
    if getattr(metric, "_use_ext", False):
        return f"reduce_metric cannot merge a {name} with use_ext=True. Leave that out."
    for rank, state in enumerate(states):
        indices, count, limit = state["indices"], state["count"], state["limit"]
        if indices is not None and len(indices) != count:
            return (
                f"Rank {rank} passed {len(indices)} indices, but its {name} has seen {count} "
                "samples. Pass one for each, and reset() the metric before each loop."
            )
        if indices is not None and not ((indices >= 0) & (indices < limit)).all():
            return f"Rank {rank} passed indices outside the data set's {limit} samples."
    is_numbered_by_script = len({(s["start"], s["images"]) for s in states}) == len(states)
    all_saw_everything = all(state["count"] in (0, state["limit"]) for state in states)
    if _can_renumber(states) or is_numbered_by_script or all_saw_everything:
        return None
    if _is_given_image_ids(metric):
        return None
    return (
        f"{name} numbers images as they arrive, and reduce_metric cannot tell which ones the ranks "
        f"saw (their counts are {[state['count'] for state in states]}). Call reset(), then update "
        "it with every batch of one loop over an hvdgluon.DataLoader of the whole data set. Or "
        "pass indices=, the data set's index of each image that this rank saw, in order."
    )


def combine(total: Any, states: list[State]) -> None:
    """A sample that was seen twice, or by two ranks, counts once."""
    if problem := refusal(total, states):
        raise UsageError(problem)
    has_ids, has_indices = _is_given_image_ids(total), _can_renumber(states)
    merged: dict[Any, list[State]] = {}
    for state in states:
        for arrival, (image, results) in enumerate(json.loads(state["samples"])):
            if not has_indices:
                merged.setdefault(repr(results) if has_ids else image, results)
            elif (index := int(state["indices"][arrival])) not in merged:
                merged[index] = results
                if not has_ids:
                    _move(total, results, image, total._img_ids[index])
    keys = sorted(merged) if has_indices else merged
    total._results = [result for key in keys for result in merged[key]]
    if has_ids:
        total._recorded_ids = {result["image_id"]: True for result in total._results}
    else:
        total._current_id = len(merged)


def keep_results(metric: Any, total: Any) -> None:
    """Write all ranks' results to the file in which one process would leave them."""
    if getattr(metric, "_dump_to_file", None) or not getattr(metric, "_cleanup", True):
        with replacing(Path(metric._filename)) as temporary:
            temporary.write_text(json.dumps(total._results, default=np.generic.item))


def give_own_file(copy: Any) -> None:
    """get() writes a file and reads it back, and __del__ may remove it. Ranks must not share it."""
    path = Path(tempfile.gettempdir(), f"hvdgluon-coco-{uuid.uuid4().hex}.json")
    copy._filename = str(path)
    if hasattr(copy, "_cleanup"):
        copy._cleanup = False
    weakref.finalize(copy, path.unlink, missing_ok=True)


def _is_given_image_ids(metric: Any) -> bool:
    return hasattr(metric, "_recorded_ids")


def _can_renumber(states: list[State]) -> bool:
    return all(s["indices"] is not None and s["images"] == states[0]["images"] for s in states)


def _move(metric: Any, results: list[State], assumed_image: int, image: int) -> None:
    for result in results:
        result["image_id"] = image
    if image == assumed_image or getattr(metric, "_data_shape", None) is None:
        return
    # update() has scaled the boxes to the size of the image that it assumed.
    correction = _to_image(metric, image) @ np.linalg.inv(_to_image(metric, assumed_image))
    for result in results:
        x, y, width, height = result["bbox"]
        corners = np.array([[x, y, 1], [x + width - 1, y + height - 1, 1]])
        first, last = corners @ correction[:2].T
        result["bbox"] = [*first.tolist(), *(last - first + 1).tolist()]


def _to_image(metric: Any, image: int) -> np.ndarray:
    """The affine map from the net's input to the image's own pixels."""
    (entry,) = metric.dataset.coco.loadImgs(image)
    height, width = metric._data_shape
    if metric._post_affine is None:
        return np.diag([entry["width"] / width, entry["height"] / height, 1])
    matrix = metric._post_affine(entry["width"], entry["height"], width, height)
    return np.vstack([matrix, [0, 0, 1]])
