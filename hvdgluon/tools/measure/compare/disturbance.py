"""Telling whether other programs have taken the cores during a turn."""

import os
import time

import psutil

_DISTURBING_SHARE = 0.1
_TICKS_SECONDS = 0.02  # the kernel counts in hundredths
_FIELDS = ["memory_info", "cpu_times", "cpu_num"]


class Disturbance:
    """Counts from when it is built."""

    def __init__(self) -> None:
        self._began, self._before = time.monotonic(), _seconds_of_others()

    def has_occurred(self) -> bool:
        cores, seconds = os.sched_getaffinity(0), time.monotonic() - self._began
        taken = sum(
            max(0, now - self._before.get(pid, (0, 0))[0])
            for pid, (now, core) in _seconds_of_others().items()
            if core in cores
        )
        return taken > _TICKS_SECONDS + _DISTURBING_SHARE * seconds * len(cores)


def _seconds_of_others() -> dict[int, tuple[float, int]]:
    """By process, its seconds and its latest core. The kernel's threads move our own packets."""
    own = psutil.Process()
    ours = {own.pid, *(child.pid for child in own.children(recursive=True))}
    return {
        process.pid: (sum(process.info["cpu_times"][:4]), process.info["cpu_num"])
        for process in psutil.process_iter(_FIELDS)
        if process.pid not in ours
        and process.info["cpu_times"]
        and process.info["memory_info"]
        and process.info["memory_info"].vms
    }
