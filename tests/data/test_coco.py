"""GluonCV's COCO metrics in a job of three, against one process, with real pycocotools."""

import gc
import json
import textwrap
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

import hvdgluon as hg
from hvdgluon.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:Recorded")

INPUT = (50, 80)
KINDS = ["detection", "scaled", "affine", "instance", "keypoints"]
# For each way to load: the images in the data set, those that get scored, and the loader.
LOADERS = {
    "keep": (11, 11, lambda n: hg.DataLoader(range(n), 2)),
    "discard": (11, 6, lambda n: hg.DataLoader(range(n), 2, last_batch="discard")),
    "shuffled": (11, 11, lambda n: hg.DataLoader(range(n), 1, shuffle=True)),
    "unsharded": (11, 11, lambda n: gluon.data.DataLoader(range(n), 4)),
    "empty shard": (2, 2, lambda n: hg.DataLoader(range(n), 1)),
    "split": (11, 11, lambda n: gluon.data.DataLoader(range(n), 3, sampler=hg.SplitSampler(n))),
}
CASES = [(kind, way) for kind in KINDS for way in LOADERS]


def size_of(index):
    return 100 + 10 * index, 220 - 10 * index


def box_of(index):
    return np.array([5.0 + 3 * index, 10, 55 + 4 * index, 50 + 3 * index])


def points_of(box):
    return np.linspace(box[:2], box[2:], 17)


def mask_of(index, box):
    mask = np.zeros(size_of(index), np.uint8)
    x1, y1, x2, y2 = box.clip(0).astype(int)
    mask[y1:y2, x1:x2] = 1
    return mask


class Shapes:
    """What the metrics need of a COCO data set: an object in each image, and sizes that differ."""

    def __init__(self, length, classes):
        from pycocotools.coco import COCO

        self.classes = ["a", "b"][:classes]
        self.contiguous_id_to_json = {label: label + 1 for label in range(classes)}
        images, annotations = [], []
        for index in range(length):
            (height, width), (x1, y1, x2, y2) = size_of(index), box_of(index).tolist()
            images.append({"id": 7 + 3 * index, "height": height, "width": width})
            points = np.c_[points_of(box_of(index)), [2] * 17].ravel().tolist()
            annotations.append(
                {"id": index + 1, "image_id": 7 + 3 * index, "category_id": index % classes + 1}
                | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
                | {"segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
                | {"keypoints": points, "num_keypoints": 17}
            )
        categories = [{"id": label + 1} for label in range(classes)]
        self.coco = COCO()
        self.coco.dataset = {"images": images, "annotations": annotations, "categories": categories}
        self.coco.dataset["info"] = {}
        self.coco.createIndex()


def padded(width, height, input_width, input_height):
    return np.array([[width / input_width, 0, -width / 50], [0, height / input_height, 0]])


def build(kind, length, prefix, base=None, **options):
    from gluoncv.utils.metrics import coco_detection, coco_instance, coco_keypoints

    options = {"use_time": False, **options}
    if kind == "keypoints":
        return coco_keypoints.COCOKeyPointsMetric(Shapes(length, 1), str(prefix), **options)
    if kind == "instance":
        return coco_instance.COCOInstanceMetric(Shapes(length, 2), str(prefix), **options)
    options["data_shape"] = None if kind == "detection" else INPUT
    options["post_affine"] = padded if kind == "affine" else None
    return (base or coco_detection.COCODetectionMetric)(Shapes(length, 2), str(prefix), **options)


def update(metric, kind, indices):
    for index in map(int, indices):
        random = np.random.RandomState(index)
        boxes = box_of(index) + random.randn(2, 4) * [[1.5], [6]]
        labels, scores = np.full(2, index % 2), random.rand(2) * 0.9 + 0.1
        if kind == "keypoints":
            arrays = [points_of(boxes[index % 2])], np.ones((1, 17, 1)), scores[:1], [7 + 3 * index]
            metric.update(*map(mx.nd.array, arrays))
        elif kind == "instance":
            metric.update(boxes, labels, scores, np.array([mask_of(index, box) for box in boxes]))
        else:
            if kind != "detection":
                boxes *= np.tile(np.divide(INPUT, size_of(index))[::-1], 2)
            metric.update(boxes[None], labels[None], scores[None])
    return metric


def alone(kind, length, seen, prefix):
    return update(build(kind, length, prefix), kind, range(seen)).get()


def refusal(metric, **options):
    with pytest.raises(UsageError) as caught:
        hg.reduce_metric(metric, **options)
    return str(caught.value)


def suggested_merge(metric):
    lines = refusal(metric).split("such as:\n")[1].splitlines()[:-1]
    exec(textwrap.dedent("\n".join(lines)), names := {})
    return names["merge"]


def run_loop(metric, kind, loader):
    metric.reset()
    for batch in loader:
        update(metric, kind, batch.asnumpy())
    return metric


def reduce_every_case(folder):
    from gluoncv.utils.metrics.coco_detection import COCODetectionMetric

    job, results = hg.init(), {}
    for kind, way in CASES:
        length, _, make_loader = LOADERS[way]
        metric, loader = build(kind, length, folder / f"{kind}-{way}"), make_loader(length)
        totals = [hg.reduce_metric(run_loop(metric, kind, loader)) for _ in range(2)]
        # Evaluating is slow, so most cases score only the second epoch, on one rank.
        if way == "shuffled":
            results[kind, way] = [total.get() for total in totals]
        elif job.rank == KINDS.index(kind) % job.size:
            results[kind, way] = [totals[1].get()]

    # Epoch 0 leaves images 6 to 10 over. Epoch 1 sees them, and then 0 to 6.
    metric = build("scaled", 11, folder / "rollover")
    loader = hg.DataLoader(range(11), 2, last_batch="rollover")
    results["rollover"] = [
        hg.reduce_metric(run_loop(metric, "scaled", loader)).get() for _ in range(2)
    ]

    own = range(job.rank, 12, job.size)
    metric = update(build("scaled", 12, folder / "strided"), "scaled", own)
    results["refusals"] = {
        "pass indices=": refusal(metric),
        "Or pass": refusal(metric, merge=lambda total, other: None),
        "Rank 1 passed 3 indices": refusal(metric, indices=own[job.rank == 1 :]),
        "outside": refusal(metric, indices=[0, 1, 2, 12]),
    }
    results["indices"] = hg.reduce_metric(metric, indices=own).get()

    metric = build("instance", 12, folder / "runs", starting_id=4 * job.rank, cleanup=True)
    update(metric, "instance", range(4 * job.rank, 4 * job.rank + 4))
    results["starting_id"] = hg.reduce_metric(metric).get()

    class Counting(COCODetectionMetric):
        def update(self, *args):
            super().update(*args)
            self.updates += 1

    metric = build("scaled", 11, folder / f"subclass-{job.rank}", Counting, cleanup=True)
    metric.updates = 0
    run_loop(metric, "scaled", hg.DataLoader(range(11), 2))
    total = hg.reduce_metric(metric, suggested_merge(metric))
    results["subclass"] = total.get(), total.updates
    own_file = Path(total._filename)
    del total
    gc.collect()
    results["files"] = own_file.exists(), Path(metric._filename).exists()
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("coco")


@pytest.fixture(scope="module")
def ranks(folder):
    return hg.spawn(reduce_every_case, 3, args=(folder,), timeout=180)


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_the_single_process_value(ranks, kind, tmp_path):
    for way, (length, seen, _) in LOADERS.items():
        expected = alone(kind, length, seen, tmp_path / "alone")
        assert 0 < (100 * expected[1] if kind == "keypoints" else float(expected[1][-1])) < 100
        values = [value for results in ranks for value in results.get((kind, way), [])]
        assert values == [expected] * (6 if way == "shuffled" else 1), way


def test_other_ways_to_split_the_images(ranks, tmp_path):
    prefix = tmp_path / "alone"
    for results in ranks:
        assert results["rollover"] == [alone("scaled", 11, seen, prefix) for seen in (6, 11)]
        assert results["indices"] == alone("scaled", 12, 12, prefix)
        assert results["starting_id"] == alone("instance", 12, 12, prefix)
        assert results["subclass"] == (alone("scaled", 11, 11, prefix), 11)


def test_all_ranks_refuse_together(ranks):
    for results in ranks:
        for cause, message in results["refusals"].items():
            assert cause in message


def test_the_metrics_file_holds_all_results_and_copies_leave_none(ranks, folder, tmp_path):
    alone("instance", 11, 11, tmp_path / "alone")
    expected = json.loads((tmp_path / "alone.json").read_text())
    assert json.loads((folder / "instance-shuffled.json").read_text()) == expected
    assert [results["files"] for results in ranks] == [(False, True)] * 3


def test_a_training_loop_is_not_taken_for_the_metrics(tmp_path):
    net = mx.gluon.nn.Dense(1, in_units=1)
    net.initialize()
    trainer = hg.Trainer(net.collect_params(), "sgd")
    for _ in hg.DataLoader(range(13), 13, shuffle=True):
        trainer.step(0)
    metric = update(build("scaled", 13, tmp_path / "own"), "scaled", range(13))
    assert hg.reduce_metric(metric).get() == metric.get()


def test_the_suggested_merge_fits_a_metric_without_the_usual_sums():
    class Total(mx.metric.EvalMetric):
        def reset(self):
            self.num_inst = 1

    metric = Total("total")
    suggested_merge(metric)(metric, Total("total"))
    assert metric.num_inst == 2
