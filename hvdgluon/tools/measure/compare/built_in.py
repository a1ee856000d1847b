"""Comparing on `--model` and `--data`: all runs start from one set of weights."""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hvdgluon.data.datasets import load_data
from hvdgluon.data.datasets.splits import Samples
from hvdgluon.data.datasets.user_code import names_a_function
from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch.trace.timeline import Trace
from hvdgluon.tools.measure.bench.turns import STEPS_TO_FILL
from hvdgluon.tools.measure.compare.figures import staleness_of
from hvdgluon.tools.measure.compare.results import EpochResult, Results
from hvdgluon.tools.measure.compare.settings import CHECKED_STEPS, Training
from hvdgluon.tools.measure.compare.workload import ProgressListener, Workload
from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.contenders import (
    REFERENCE,
    SYNC_BN_SUFFIX,
    Contender,
    own_module,
)
from hvdgluon.tools.measure.live_job import LiveJob

_INSPECTED_SAMPLES = 64


def defaults_of(model: str | None) -> dict[str, Any]:
    """The fields of `Training` in which this model's defaults differ from the usual ones."""
    if model is None or names_a_function(model) or model.partition("-")[0] != "recommender":
        return {}
    # Momentum moves every row after a dense gradient, but only the touched rows after a sparse
    # one. Without it both take the same steps, so stock Horovod can match the reference.
    return {"data": "ratings", "learning_rate": 0.3, "momentum": 0.0}


class BuiltInWorkload(Workload):
    fewest_steps, lead_in = 4, STEPS_TO_FILL

    def __init__(self, training: Training, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._training = training
        self._reference_weights: np.ndarray | None = None

    def validate(self, scratch: Path) -> None:
        """Load the data and the model here, so that bad input fails before any run starts."""
        training = self._training
        if training.batch_size < self.most_workers:
            raise UsageError(
                f"A batch of {training.batch_size} cannot be split over {self.most_workers} "
                "workers. Raise --batch-size, which counts the samples of all workers."
            )
        np.random.seed(training.seed)  # as the workers do
        data = load_data(training.data)
        self._data_summary = data.summary()
        if len(data.train) < training.batch_size:
            raise UsageError(
                f"{training.data} has {len(data.train)} training samples, fewer than one batch of "
                f"{training.batch_size}. Lower --batch-size."
            )
        # MXNet is slow to import, so it waits until the quick checks have passed.
        from hvdgluon.models import build_model, built_in, rank_dependent_layers, trained_parameters
        from hvdgluon.models.recommender import Recommender
        from hvdgluon.tools.measure.compare.sparsity import measure_sparsity
        from hvdgluon.tools.measure.variants import model_for

        name, model = training.model, built_in(training.model)
        if isinstance(model, Recommender) and model.storage == "row-sparse":
            name = model.name_with(None)  # the same weights, which can be read without a trainer
        net = build_model(name, data.shape, data.classes, seed=training.seed)
        if isinstance(model, Recommender):
            model.check_ids(np.stack(list(_some_inputs(data.train))), training.data)
        net.save_parameters(str(saved := scratch / "initial.params"))
        self._initial_weights = base64.b64encode(saved.read_bytes()).decode()
        variants = {run.family: model_for(run, training.model) for run in self.runs}
        notes = [
            f"{family} cannot train {training.model}, so it gets the same weights as {variant}."
            for family, variant in variants.items()
            if variant != training.model
        ]
        notes += self._layer_notes(rank_dependent_layers(net))
        steps = training.epochs * (len(data.train) // training.batch_size)
        notes += self.notes()
        weights = [param.data().asnumpy() for param in trained_parameters(net)]
        self._planned = Results(
            training,
            parameters=sum(values.size for values in weights),
            checked_steps=min(CHECKED_STEPS, steps),
            fingerprint=_fingerprint(weights, data.train),
            notes=notes,
            **measure_sparsity(net, _some_inputs(data.train)),
            **self.machine(),
        )

    def _layer_notes(self, layers: list[str]) -> list[str]:
        """`layers` are the kinds that depend on how a batch is split."""
        model, is_synced = self._training.model, any(run.sync_batch_norm for run in self.runs)
        if is_synced and "batch norm" not in layers:
            raise UsageError(f"{model} has no batch norm. Leave out --sync-batch-norm.")
        if not layers:
            return []
        outcome = "No distributed run can match the reference's weights."
        if layers == ["batch norm"]:
            runs = f"{SYNC_BN_SUFFIX} runs" if is_synced else "runs that --sync-batch-norm adds"
            outcome = f"Only the {runs} can match the reference's weights."
        return [
            f"{model} has {' and '.join(layers)}, which each rank applies to its own share of a "
            f"batch. {outcome}"
        ]

    def plan(self, observer: ProgressListener) -> Results:
        observer.say(self._data_summary)
        return self._planned

    def launch(self, run: Contender, trace: Trace | None) -> LiveJob:
        command, env = own_module("compare.worker", self.cluster), self.env_of(run)
        return LiveJob(run, command, self.timeout, env=env, cluster=self.cluster, trace=trace)

    def warm_up(
        self, job: LiveJob, observer: ProgressListener, learns: bool
    ) -> tuple[list[Message], dict[str, Any]]:
        run, training, claims = job.contender, self._training, Counter[int]()

        def listen(news: Message) -> Message | None:
            if news["kind"] == "claim":
                claims[news["stretch"]] += 1
                return {"share": claims[news["stretch"]] - 1}
            observer.end_epoch()
            return None

        order = {"do": "learn", "training": asdict(training), "weights": self._initial_weights}
        answers = job.ask(order | {"to_the_end": learns}, listen)
        weights = [np.frombuffer(base64.b64decode(own["weights"]), np.float32) for own in answers]
        if run.backend == "local":
            self._reference_weights = weights[0]
        if not learns:
            return answers, {}
        history = _history(training, run, answers)
        diverged = next((epoch.epoch for epoch in history if epoch.loss is None), None)
        return answers, {
            "accuracy": history[-1].accuracy,
            "history": history,
            "staleness": staleness_of(answers),
            "max_weight_error": self._distance(weights),
            "error": f"The loss was not finite in epoch {diverged}. Lower --lr."
            if diverged
            else None,
        }

    def _distance(self, weights: list[np.ndarray]) -> float | None:
        """Over every rank, so that replicas that have parted cannot hide behind rank 0."""
        if self._reference_weights is None:  # its result is kept from earlier, or it has failed
            with suppress(JobError), closing(self.launch(REFERENCE, None)) as job:
                self.warm_up(job, ProgressListener(), learns=False)
        if (expected := self._reference_weights) is None:
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            errors = [np.abs(own - expected).max() for own in weights]
        return float(max(errors)) if np.isfinite(errors).all() else None


def _history(training: Training, run: Contender, answers: list[Message]) -> list[EpochResult]:
    root = next(own for own in answers if own["accuracies"])
    clocks = [own["seconds"] for own in ([root] if run.is_synchronous else answers)]
    elapsed = np.max(clocks, axis=0).cumsum().tolist()
    history = []
    for index, (start, stop) in enumerate(pairwise([0, *root["marks"]])):
        total = sum(own["loss_sums"][index] for own in answers)
        loss = total / (stop - start) / training.batch_size
        history.append(
            EpochResult(
                epoch=start * training.epochs // root["marks"][-1] + 1,
                samples=stop * training.batch_size,
                elapsed_seconds=elapsed[index],
                loss=loss if math.isfinite(loss) else None,
                accuracy=root["accuracies"][index],
            )
        )
    return history


def _inspected(samples: Samples) -> np.ndarray:
    return np.linspace(0, len(samples) - 1, _INSPECTED_SAMPLES).astype(int)


def _some_inputs(samples: Samples) -> Iterator[np.ndarray]:
    return (samples[index][0] for index in _inspected(samples))


def _fingerprint(weights: list[np.ndarray], samples: Samples) -> str:
    """Changes when a file or function of the same name holds another model or other data."""
    digest = hashlib.sha256(str(len(samples)).encode())
    for values in weights:
        digest.update(values.tobytes())
    for index in _inspected(samples):
        for part in samples[index]:
            digest.update(np.asarray(part).tobytes())
    return digest.hexdigest()[:16]
