"""What one rank records of a turn."""

import time
from collections import defaultdict
from typing import Any

import mxnet as mx
import psutil

from hvdgluon.tools.measure.connection import Message
from hvdgluon.tools.measure.traffic import read_traffic


class Recorder:
    """A lap runs from the end of one step to the end of the next, so the laps leave nothing out.

    MXNet only queues its work, which then shows up in whichever line waits next. So a turn that
    `splits` its laps into parts waits at the end of each part. Such a turn tells no speed.
    """

    def __init__(self, trainers: list[Any], splits: bool = False) -> None:
        self.part = "other"
        self._trainers, self._splits = trainers, splits
        self._seconds: list[float] = []
        self._samples: list[float] = []
        self._parts: list[dict[str, float]] = []
        self._open_parts: dict[str, float] = defaultdict(float)
        self._traffic, self._steps = read_traffic(), 0
        self._update_seconds = self._counted("update_seconds") if splits else 0.0
        self._lap_began = self._part_began = time.perf_counter()

    def enter(self, part: str) -> None:
        """The parts are "data", "compute", "step" and "other"."""
        if self._splits and part != self.part:
            self.wait()
            began, self._part_began = self._part_began, time.perf_counter()
            self._open_parts[self.part] += self._part_began - began
        self.part = part

    def end_lap(self, samples: float, counts: bool = True) -> None:
        began, self._lap_began = self._lap_began, time.perf_counter()
        self._steps += 1
        if self._splits:
            before, self._update_seconds = self._update_seconds, self._counted("update_seconds")
            self._open_parts["update"] = self._update_seconds - before
        if counts:
            self._seconds.append(self._lap_began - began)
            self._samples.append(samples)
            self._parts += [self._open_parts] * self._splits
        self._open_parts = defaultdict(float)

    def wait(self, charged: bool = False) -> None:
        """Until nothing is in flight. If `charged`, that time is part of the last lap."""
        began = time.perf_counter()
        mx.nd.waitall()
        self._counted("steps")  # waits for the trainers' own threads
        if charged and self._seconds:
            self._seconds[-1] += time.perf_counter() - began

    def report(self) -> Message:
        """The traffic is that of all `steps`, also of those whose laps do not count."""
        sent, received = (new - old for old, new in zip(self._traffic, read_traffic(), strict=True))
        stats: Message = next((t.stats for t in self._trainers if hasattr(t, "stats")), {})
        return {
            "seconds": self._seconds,
            "samples": self._samples,
            "parts": self._parts,
            "steps": self._steps,
            "sent_to": sent,
            "bytes_sent": sent.total(),
            "bytes_received": received.total(),
            "path": stats.get("path"),
            "staleness": stats.get("staleness", {}),
        }

    def _counted(self, name: str) -> float:
        return sum(getattr(trainer, "stats", {}).get(name, 0) for trainer in self._trainers)


def memory_report(contexts: list[mx.Context]) -> Message:
    """Bytes: those of this rank and its loader's processes, and those still free."""
    own = psutil.Process()
    gpus = [mx.context.gpu_memory_info(c.device_id) for c in contexts if c.device_type == "gpu"]
    return {
        "used": sum(p.memory_full_info().uss for p in (own, *own.children(recursive=True))),
        "free": psutil.virtual_memory().available,
        "gpu_share": max((1 - free / total for free, total in gpus), default=0),
    }
