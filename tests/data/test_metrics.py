"""reduce_metric in real jobs of three ranks, against one process that saw every batch."""

import sys
from collections import Counter

import cloudpickle
import mxnet as mx
import numpy as np
import pytest
from mxnet import metric as m

import hvdgluon as hg
from hvdgluon.errors import HvdgluonError, UsageError

# Rank 0 sees nothing. The first batch of each rank comes before a reset_local().
EARLY, LATE = [[], [0], [1]], [[], [2, 3], [4]]


def scores(batch, classes):
    random = np.random.RandomState(batch)
    labels = random.randint(classes, size=9 + 4 * batch)
    logits = random.randn(len(labels), classes) + np.eye(classes)[labels]
    return [mx.nd.array(labels)], [mx.nd.array(logits).softmax()]


def binary(batch):
    return scores(batch, 2)


def growing(batch):
    return scores(batch, 3 + batch)


def values(batch):
    labels, noise = np.random.RandomState(batch).randn(2, 5 + batch)
    return [mx.nd.array(labels + batch)], [mx.nd.array(labels + noise - batch**2 / 4)]


def boxes(batch):
    random = np.random.RandomState(batch)
    corners = random.rand(3, 6, 2) * 100
    truth = np.concatenate([corners, corners + 30], axis=2)
    labels = random.randint(-1, 2 + batch % 2, size=(3, 6))
    found = truth + random.randn(3, 6, 4) * 5
    return found, labels, random.rand(3, 6), truth, labels, random.rand(3, 6) < 0.2


def pixels(batch):
    random = np.random.RandomState(batch)
    return mx.nd.array(random.randint(-1, 3, (2, 4, 4))), mx.nd.array(random.rand(2, 3, 4, 4))


def gluoncv():
    from gluoncv.utils import metrics

    return metrics


class Renamed(m.Accuracy):
    def __init__(self):
        super().__init__(name="renamed")


class LateState(m.Accuracy):
    def update(self, labels, preds):
        self.largest = labels[0].max().asscalar()


class Labels(m.EvalMetric):
    def __init__(self):
        super().__init__("labels")
        self.counts, self.seen, self.opaque = Counter(), set(), object()

    def update(self, labels, preds):
        self.counts.update(labels[0].asnumpy().tolist())
        self.seen.update(labels[0].asnumpy().tolist())

    def get(self):
        return self.name, self.counts[1] + 1000 * len(self.seen)

    get_global = get


def merge_labels(total, other):
    total.counts += other.counts
    total.seen |= other.seen


CASES = {
    "accuracy": (m.Accuracy, growing),
    "top_k": (lambda: m.TopKAccuracy(2), growing),
    "cross_entropy": (m.CrossEntropy, growing),
    "nll": (m.NegativeLogLikelihood, growing),
    "perplexity": (lambda: m.Perplexity(ignore_label=0), growing),
    "pcc": (m.PCC, growing),
    "loss": (m.Loss, values),
    "f1_micro": (lambda: m.F1(average="micro"), binary),
    "mcc_micro": (lambda: m.MCC(average="micro"), binary),
    "pearson_micro": (lambda: m.PearsonCorrelation(average="micro"), values),
    "custom": (lambda: m.np(lambda a, b: (abs(a - b).sum(), len(a))), values),
    "nested": (lambda: m.CompositeEvalMetric(["acc", ["ce", m.F1(average="micro")]]), binary),
    "subclass": (Renamed, growing),
    "voc": (lambda: gluoncv().VOCMApMetric(), boxes),
    "voc07": (lambda: gluoncv().VOC07MApMetric(class_names=["a", "b", "c"]), boxes),
    "segmentation": (lambda: gluoncv().SegmentationMetric(3), pixels),
    "own": (Labels, growing),
    "own_in_composite": (lambda: m.CompositeEvalMetric([m.Accuracy(), Labels()]), growing),
}


PER_BATCH = {
    **{
        name: (lambda name=name: m.create(name), values)
        for name in ("mae", "mse", "rmse", "pearsonr")
    },
    **{name: (lambda name=name: m.create(name), binary) for name in ("f1", "mcc")},
    "one_number": (lambda: m.np(lambda a, b: abs(a - b).max()), values),
    "member": (lambda: m.create(["acc", "f1"]), binary),
}


def per_batch(name, rank):
    """Rank 0 has no samples. Returns why the ranks' own counts are refused, and the exact value."""
    build, batch = PER_BATCH[name]
    own, exact = build(), build()
    for index in range(3):
        parts = [array[slice(3) if rank == 1 else slice(3, None)] for (array,) in batch(index)]
        if rank:
            own.update(*([part] for part in parts))
        exact.update(*([part] for part in hg.gather_batch(parts if rank else None)))
    return refusal(own), reading(exact)


def filled(name, early, late):
    build, batch = CASES[name]
    metric = build()
    for index in early:
        metric.update(*batch(index))
    if batch is not boxes:  # GluonCV's reset_local() breaks a VOC metric with class names.
        metric.reset_local()
    for index in late:
        metric.update(*batch(index))
    return metric


def reading(metric):
    return np.hstack([metric.get()[1], metric.get_global()[1]]).astype(float).tolist()


def refusal(metric, merge=None):
    try:
        hg.reduce_metric(metric, merge)
    except HvdgluonError as error:
        return str(error)
    return "accepted"


def reduce_every_case():
    rank = hg.init().rank
    results = {}
    for name, (_, batch) in CASES.items():
        metric = filled(name, EARLY[rank], LATE[rank])
        total = hg.reduce_metric(metric, merge_labels if name.startswith("own") else None)
        results[name] = {"total": reading(total)}
        total.update(*batch(5))
        results[name]["updated"] = reading(total)
        metric.update(*batch(6))
        results[name]["original"] = reading(metric)
    results["per batch"] = {name: per_batch(name, rank) for name in PER_BATCH}
    late_state = LateState()
    if rank == 2:
        late_state.update(*binary(0))
    results["refusals"] = {
        "class is unknown": refusal(Labels()),
        "adds largest": refusal(late_state),
        "rank 1: TopKAccuracy(top_k=3)": refusal(m.TopKAccuracy(2 + rank)),
        "Labels.opaque": refusal(Labels(), lambda total, other: other.opaque),
        "Only some ranks": refusal(m.Accuracy(), merge_labels if rank else None),
    }
    results["empty"] = reading(hg.reduce_metric(m.PearsonCorrelation(average="micro")))
    return results


@pytest.fixture(scope="module", params=["horovod", "kvstore"])
def ranks(request):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    servers = 1 if request.param == "kvstore" else None
    yield hg.spawn(reduce_every_case, 3, request.param, servers, timeout=180)
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.mark.parametrize("name", CASES)
def test_the_copy_has_the_single_process_value(ranks, name):
    expected = reading(filled(name, [0, 1], [2, 3, 4]))
    updated = reading(filled(name, [0, 1], [2, 3, 4, 5]))
    assert np.isfinite(expected).all()
    assert expected != updated
    for rank, results in enumerate(ranks):
        assert results[name]["total"] == ranks[0][name]["total"]
        np.testing.assert_allclose(results[name]["total"], expected, rtol=1e-9)
        np.testing.assert_allclose(results[name]["updated"], updated, rtol=1e-9)
        untouched = reading(filled(name, EARLY[rank], [*LATE[rank], 6]))
        np.testing.assert_allclose(results[name]["original"], untouched, rtol=1e-6)


@pytest.mark.parametrize("name", PER_BATCH)
def test_a_score_of_each_batch_needs_the_whole_batch(ranks, name):
    build, batch = PER_BATCH[name]
    expected = build()
    for index in range(3):
        expected.update(*batch(index))
    for results in ranks:
        message, exact = results["per batch"][name]
        assert "gather_batch" in message
        assert exact == reading(expected)


def test_all_ranks_refuse_together(ranks):
    for results in ranks:
        for cause, message in results["refusals"].items():
            assert cause in message


def test_no_samples_anywhere_is_nan(ranks):
    assert np.isnan([results["empty"] for results in ranks]).all()


def test_a_job_of_one_returns_a_copy():
    metric = filled("pcc", [0], [1])
    before = reading(metric)
    total = hg.reduce_metric(metric)
    assert reading(total) == before
    total.update(*growing(1))
    assert reading(metric) == before != reading(total)


def test_bad_arguments():
    with pytest.raises(UsageError, match="allgather"):
        hg.reduce_metric(0.5)
    with pytest.raises(UsageError, match="must be a function"):
        hg.reduce_metric(m.Accuracy(), merge="sum")
