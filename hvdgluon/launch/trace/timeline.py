"""From the spans of a job's processes to the events of a trace."""

import json
import time
from array import array
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from hvdgluon.launch.placement import Slot, place
from hvdgluon.launch.spec import JobSpec
from hvdgluon.launch.trace.file import TraceFile

_CUT_MARK_BYTES = 200
_ORIGIN = time.perf_counter()

_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder(parse_constant=str).decode  # strict JSON has no NaN


@dataclass(frozen=True)
class Trace:
    """Where a job's spans go. `name` tells it from the file's other jobs, and `jobs_left`, which
    counts it too, is how many share the room that the file still has.
    """

    file: TraceFile
    name: str = ""
    jobs_left: int = 1


class Timeline:
    """One attempt at a job. Each process gets an equal part of the room, for its first spans."""

    def __init__(self, trace: Trace, spec: JobSpec) -> None:
        slots = [slot for slot in place(spec, cores=[]) if slot.role != "scheduler"]
        may_restart = spec.restart_count < spec.max_restarts or (
            spec.cluster and spec.cluster.is_elastic
        )
        parts = trace.jobs_left * len(slots) * (2 if may_restart else 1)
        self.bytes_per_process = trace.file.room // parts
        prefix = f"{trace.name}: " if trace.name else ""
        suffix = f" (restart {spec.restart_count})" if spec.restart_count else ""
        self._processes = {
            slot.name: _Process(trace.file, prefix + slot.name + suffix, self.bytes_per_process)
            for slot in slots
        }

    def add(self, slot: Slot, lines: list[str], clock_offset: float) -> None:
        """`clock_offset` is the seconds by which the process's clock is ahead of ours."""
        if slot.name in self._processes:
            self._processes[slot.name].add(lines, round((_ORIGIN + clock_offset) * 1e6))


class _Row:
    """Spans that do not overlap. Of two that overlap in a row, Perfetto may drop one."""

    def __init__(self, tid: int) -> None:
        self.tid = tid
        self._starts, self._stops = array("q"), array("q")

    def take(self, start: int, stop: int) -> bool:
        index = bisect_right(self._stops, start)
        if index < len(self._starts) and self._starts[index] < stop:
            return False
        self._starts.insert(index, start)
        self._stops.insert(index, stop)
        return True


class _Process:
    def __init__(self, file: TraceFile, name: str, room: int) -> None:
        self._file, self._name, self._room = file, name, room - _CUT_MARK_BYTES
        self._pid = next(file.ids)
        self._rows: dict[str, list[_Row]] = {}
        self._is_cut = False

    def add(self, lines: list[str], origin: int) -> None:
        """Times are in whole microseconds, so that rounding cannot make spans overlap."""
        written: list[str] = []
        for line in lines:
            if self._is_cut:
                break
            try:
                track, name, start, stop, details = _decode(line)
            except ValueError:  # cut short by a full disk
                continue
            start, stop = start - origin, max(start, stop) - origin
            events = list(map(_encode, self._events(track, name, start, stop, details)))
            size = sum(len(event) + len(",\n") for event in events)
            if size <= self._room:
                self._room -= size
                self._file.spans += 1
                written += events
            else:
                written += self._cut(start)
        self._file.write(written)

    def _events(self, track: str, name: str, start: int, stop: int, details: Any) -> list[dict]:
        """The span's event, after those that name its process and its row if they are new."""
        events = []
        if not self._rows:
            events.append(self._event("M", "process_name", args={"name": self._name}))
            events.append(self._event("M", "process_sort_index", args={"sort_index": self._pid}))
        rows = self._rows.setdefault(track, [])
        row = next((row for row in rows if row.take(start, stop)), None)
        if row is None:
            rows.append(row := _Row(next(self._file.ids)))
            row.take(start, stop)
            title = track if len(rows) == 1 else f"{track} ({len(rows)})"
            events.append(self._event("M", "thread_name", tid=row.tid, args={"name": title}))
        timing = {"tid": row.tid, "ts": start, "dur": stop - start}
        return [*events, self._event("X", name, cat=track, **timing, args=details)]

    def _cut(self, when: int) -> list[str]:
        self._is_cut = True
        self._file.cut_processes += 1
        if self._room < 0:
            return []
        return [_encode(self._event("i", "trace limit reached", tid=self._pid, ts=when, s="p"))]

    def _event(self, phase: str, name: str, **fields: Any) -> dict[str, Any]:
        return {"ph": phase, "name": name, "pid": self._pid, **fields}
