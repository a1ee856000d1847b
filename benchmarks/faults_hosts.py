"""The lost hosts of `faults.py`. A job of four workers on two hosts with disks of their own loses
one, goes on with two, and gets the host back from its discovery script, again and again.
"""

import json
import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from faults_job import WORKER, WatchedJob
from ssh_lab import SshLab, ssh_lab

KINDS = ("power cut", "crash", "withdrawal")
"""After a power cut nothing answers. A crash closes the host's connections."""
TOLERANCE = 1e-5  # jobs of other sizes add their gradients in another order
_LEAVING_SECONDS = 15


@dataclass(frozen=True)
class Loss:
    kind: str
    was_first_host: bool
    seconds_to_step: float
    seconds_to_return: float
    """From listing the host again to the first step with it."""


@dataclass(frozen=True)
class HostsRun:
    engine: str
    losses: list[Loss]
    steps: int
    weight_error: float
    moved: float


class _Hosts:
    """What the discovery script prints."""

    def __init__(self, site: SshLab) -> None:
        self.listed = list(site.addresses)
        self.script, self._file = site.folder / "discover", site.folder / "listed"
        self.script.write_text(f"#!/bin/sh\ncat {self._file}\n")
        self.script.chmod(0o755)
        self.publish()

    def publish(self) -> None:
        new = self._file.with_suffix(".new")
        new.write_text("".join(f"{address}:2\n" for address in self.listed))
        new.replace(self._file)


def run_hosts(engine: str, count: int, seed: int) -> HostsRun:
    draw = random.Random(f"{seed} {engine}")
    with tempfile.TemporaryDirectory(prefix="hvdgluon-faults-") as name:
        folder = Path(name)
        env = {key: os.environ[key] for key in ("HVDGLUON_TEST_RUN",) if key in os.environ}
        with ssh_lab(2, folder, env | {"XDG_CACHE_HOME": str(Path.home() / ".cache")}) as site:
            hosts = _Hosts(site)
            with closing(site.hub.call(lambda: _start(engine, site, hosts))) as job:
                _await_steps(job, 4)
                kinds = (KINDS[index % len(KINDS)] for index in range(count))
                losses = [_lose_one(job, site, hosts, kind, draw) for kind in kinds]
                job.stop()
                steps, weights = json.loads(job.wait_for("final").detail)
                job.wait_for("exit")
                _check_nothing_left(job, site)
        command = [sys.executable, str(WORKER), str(folder / "alone"), "--any-size"]
        command = [
            sys.executable,
            "-m",
            "hvdgluon",
            "run",
            "-n",
            "1",
            "--backend",
            "local",
            *command,
        ]
        with closing(WatchedJob([*command, "--steps", str(steps)], {}, name)) as alone:
            initial = json.loads(alone.wait_for("initial").detail)
            expected = json.loads(alone.wait_for("final").detail)[1]
    error, moved = (float(np.abs(np.subtract(w, expected)).max()) for w in (weights, initial))
    return HostsRun(engine, losses, steps, error, moved)


def _start(engine: str, site: SshLab, hosts: _Hosts) -> WatchedJob:
    command = [sys.executable, "-m", "hvdgluon", "run", "-n", "4", "--backend", engine]
    command += ["--min-workers", "2", "--host-discovery-script", str(hosts.script)]
    command += ["--max-restarts", "0", "--ssh-options", site.options, "--"]
    command += [sys.executable, str(WORKER), str(site.disks.path / "checkpoints"), "--any-size"]
    return WatchedJob([*command, "--pause", "0.02"], {}, mark=str(site.folder))


def _lose_one(job: WatchedJob, site: SshLab, hosts: _Hosts, kind: str, draw: random.Random) -> Loss:
    victim = draw.choice(hosts.listed)
    was_first = victim == hosts.listed[0]
    time.sleep(0.2 * draw.random())
    if kind == "power cut":
        site.set_link(victim, "down")
    lost_at = time.monotonic()
    if kind != "withdrawal":
        site.kill_processes(victim)
        shutil.rmtree(site.disks.of(victim) / "checkpoints")
        if victim not in (blamed := job.wait_for("failed").detail) or "was lost" not in blamed:
            raise job.failure(f"Lost {victim}, but the launcher said: {blamed}")
    hosts.listed.remove(victim)
    hosts.publish()
    stepped_at = _await_steps(job, 2, loses_none=kind == "withdrawal")
    site.set_link(victim, "up")
    hosts.listed.append(victim)
    hosts.publish()
    listed_at = time.monotonic()
    returned_at = _await_steps(job, 4, loses_none=True)
    return Loss(kind, was_first, stepped_at - lost_at, returned_at - listed_at)


def _await_steps(job: WatchedJob, workers: int, loses_none: bool = False) -> float:
    """The time of the next attempt's first step. It returns after that attempt's first save."""
    if (size := int(job.wait_for("size").detail)) != workers:
        raise job.failure(f"Expected {workers} workers, but got {size}.")
    last = next((event.detail for event in reversed(job.history) if event.name == "step"), "0")
    if (resumed := job.wait_for("resumed").detail) != last and loses_none:
        raise job.failure(f"The job stopped after step {last}, but resumed after step {resumed}.")
    first = job.wait_for("step")
    job.wait_for("saved")
    return first.time


def _check_nothing_left(job: WatchedJob, site: SshLab) -> None:
    deadline = time.monotonic() + _LEAVING_SECONDS
    while left := [
        process.pid for address in site.addresses for process in site.processes(address)
    ]:
        if time.monotonic() > deadline:
            raise job.failure(f"The job left behind processes {left}.")
        time.sleep(0.1)
