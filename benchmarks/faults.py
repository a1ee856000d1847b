"""Kill a random process of a job at a random moment, or take a host away, again and again. Each
run must still end with the uninterrupted run's weights, and leave nothing behind.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from faults_hosts import KINDS, TOLERANCE, HostsRun, run_hosts
from faults_job import WORKER, CheckFailedError, WatchedJob
from ssh_lab import SSHD

LONGEST_END_SECONDS = 10
STEPS_A_KILL = 40
# Saves are short, so kills that aimed at no moment would seldom land in one.
MOMENTS = ("write", "step", "save", "step", "write", "save", "step", "start")


@dataclass(frozen=True)
class Setting:
    engine: str
    shared_memory: bool
    background: bool
    on_servers: bool = False

    def __str__(self) -> str:
        return (
            f"{self.engine}, shared memory {'on' if self.shared_memory else 'off'}, "
            f"{'background' if self.background else 'blocking'} saves, "
            f"updates on the {'servers' if self.on_servers else 'workers'}"
        )


SETTINGS = (
    Setting("horovod", shared_memory=True, background=True),
    Setting("horovod", shared_memory=False, background=False),
    Setting("horovod", shared_memory=True, background=False),
    Setting("horovod", shared_memory=False, background=True),
    Setting("kvstore", shared_memory=False, background=False, on_servers=True),
    Setting("kvstore", shared_memory=True, background=False),
    Setting("kvstore", shared_memory=False, background=True),
    Setting("kvstore", shared_memory=True, background=True, on_servers=True),
)


@dataclass(frozen=True)
class Kill:
    victim: str
    moment: str
    in_save: bool
    in_write: bool
    seconds_to_end: float
    blamed: str


@dataclass(frozen=True)
class Run:
    setting: Setting
    kills: list[Kill]
    resumed_at: list[int]
    initial_weights: str
    expected_weights: str
    final_weights: str


def start(setting: Setting, folder: Path, steps: int, kills: int) -> WatchedJob:
    command = [sys.executable, "-m", "hvdgluon", "run", "-n", "2", "--backend", setting.engine]
    command += ["--max-restarts", str(kills), "--", sys.executable, str(WORKER), str(folder)]
    command += ["--steps", str(steps), "--kills", str(kills)]
    command += ["--background"] * setting.background + ["--on-servers"] * setting.on_servers
    env = {"HVDGLUON_SHARED_MEMORY": str(int(setting.shared_memory))}
    env["PYTHONDONTWRITEBYTECODE"] = ""  # or every restart would compile the sources again
    return WatchedJob(command, env, mark=str(folder))


def is_being_written(folder: Path) -> bool:
    return any(folder.glob(".unfinished-*"))


def await_moment(job: WatchedJob, moment: str, folder: Path, draw: random.Random) -> None:
    steps, fraction = draw.randint(6, STEPS_A_KILL // 2), draw.random()
    if moment == "start":
        time.sleep(fraction)
        return
    for _ in range(steps):  # past one save, which also clears what an earlier kill left
        if job.wait_for("step", "idle").name == "idle":
            return
    if moment == "step":
        time.sleep(fraction * 0.01)
    elif job.wait_for("saving", "idle", after=time.monotonic()).name == "saving":
        deadline = time.monotonic() + 0.2
        while moment == "write" and not is_being_written(folder) and time.monotonic() < deadline:
            time.sleep(0.0001)
        time.sleep(fraction * (0.0005 if moment == "write" else 0.005))


def kill_one(job: WatchedJob, engine: str, moment: str, folder: Path, draw: random.Random) -> Kill:
    first_event = len(job.history)
    members = job.members(2 if engine == "horovod" else 4)
    victim = draw.choice(sorted(members))
    if moment != "start":
        job.wait_for("resumed")
    held = job.holdings()
    await_moment(job, moment, folder, draw)
    in_write = moment != "start" and is_being_written(folder)
    killed_at = time.monotonic()
    members[victim].kill()
    ended = job.wait_for("failed")
    check_nothing_left(job, held.leftovers())
    before = [event.name for event in job.history[first_event:] if event.time < killed_at]
    in_save = in_write or before[-1:] == ["saving"]
    return Kill(victim, moment, in_save, in_write, ended.time - killed_at, ended.detail)


def finish(job: WatchedJob) -> str:
    """The digests of the ranks' final weights."""
    job.wait_for("resumed")
    held = job.holdings()
    weights = job.wait_for("final").detail
    if (status := job.wait_for("exit").detail) != "0":
        raise job.failure(f"The launcher exited with status {status}.")
    check_nothing_left(job, held.leftovers() + job.orphans())
    return weights


def check_nothing_left(job: WatchedJob, leftovers: list[str]) -> None:
    if leftovers:
        raise job.failure(f"The job left behind: {', '.join(leftovers)}.")


def run_setting(setting: Setting, count: int, seed: int) -> Run:
    draw = random.Random(f"{seed} {setting}")
    moments = [MOMENTS[index % len(MOMENTS)] for index in range(count)]
    draw.shuffle(moments)
    steps = STEPS_A_KILL * (count + 1)
    with tempfile.TemporaryDirectory(prefix="hvdgluon-faults-") as name:
        with closing(start(setting, Path(name, "uninterrupted"), steps, kills=0)) as job:
            expected = finish(job)
        folder = Path(name, "interrupted")
        with closing(start(setting, folder, steps, count)) as job:
            kills = [kill_one(job, setting.engine, moment, folder, draw) for moment in moments]
            final = finish(job)
    resumed_at = [int(event.detail) for event in job.history if event.name == "resumed"]
    initial = next(event.detail for event in job.history if event.name == "initial")
    return Run(setting, kills, resumed_at, initial, expected, final)


def run_engine(engine: str, kills: int, seed: int) -> list[Run]:
    """A run costs two starts besides its kills, so it gets at least two."""
    settings = [setting for setting in SETTINGS if setting.engine == engine]
    settings = settings[: max(1, kills // 2) if kills else 0]
    runs = []
    for index, setting in enumerate(settings):
        try:
            runs.append(run_setting(setting, len(range(index, kills, len(settings))), seed))
        except CheckFailedError as error:
            raise CheckFailedError(f"{setting}: {error}") from None
        verdict = "; ".join(problems(runs[-1])) or "the same weights, nothing left"
        print(f"{setting}: {len(runs[-1].kills)} kills, {verdict}", flush=True)
    return runs


def names_the_victim(kill: Kill) -> bool:
    return kill.blamed == f"{kill.victim} was killed by SIGKILL"


def problems(run: Run) -> list[str]:
    found = []
    if run.final_weights != run.expected_weights or len(set(run.final_weights.split(","))) > 1:
        found.append(f"the weights are {run.final_weights}, not {run.expected_weights}")
    if run.initial_weights in run.final_weights:
        found.append("the weights never moved")
    if not any(run.resumed_at):
        found.append("no attempt resumed from a checkpoint")
    for kill in run.kills:
        if not names_the_victim(kill):
            found.append(f"killed {kill.victim}, but the launcher said: {kill.blamed}")
        if kill.seconds_to_end >= LONGEST_END_SECONDS:
            found.append(f"the job outlived {kill.victim} by {kill.seconds_to_end:.1f} s")
    return found


def summarize(engine: str, runs: list[Run]) -> str:
    kills = [kill for run in runs for kill in run.kills]
    roles = Counter(kill.victim.split()[0] for kill in kills)
    seconds = [kill.seconds_to_end for kill in kills]
    return (
        f"{engine}: {len(kills)} kills ({', '.join(f'{n} {role}' for role, n in roles.items())})\n"
        f"  inside a save: {sum(kill.in_save for kill in kills)}, "
        f"of which while files were being written: {sum(kill.in_write for kill in kills)}\n"
        f"  culprit named: {sum(map(names_the_victim, kills))}\n"
        f"  from kill to end: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"
    )


def summarize_hosts(run: HostsRun) -> str:
    firsts = sum(loss.was_first_host for loss in run.losses)
    times = {
        f"from a {kind} to the next step": [x.seconds_to_step for x in run.losses if x.kind == kind]
        for kind in KINDS
    }
    times["from listing a host to its first step"] = [x.seconds_to_return for x in run.losses]
    return (
        f"{run.engine}: {len(run.losses)} lost hosts, of which {firsts} were the first host\n"
        f"  after {run.steps} steps the weights had moved by {run.moved:.2g}, "
        f"and were {run.weight_error:.1e} from one process's"
    ) + "".join(
        f"\n  {what}: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"
        for what, seconds in times.items()
        if seconds
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each engine (default: 50)")
    parser.add_argument(
        "--lost-hosts", type=int, help="for each engine (default: a quarter of the kills, as root)"
    )
    parser.add_argument("--seed", type=int, default=0, help="picks victims and moments")
    parser.add_argument("--engine", choices=("horovod", "kvstore"), help="default: both")
    parser.add_argument("--json", type=argparse.FileType("w"), help="write every fault here")
    args = parser.parse_args()
    has_hosts = bool(SSHD) and os.getuid() == 0
    if args.lost_hosts is None:
        args.lost_hosts = args.kills // 4 if has_hosts else 0
    if min(args.kills, args.lost_hosts) < 0 or args.kills + args.lost_hosts < 1:
        parser.error("--kills must be 1 or more, or else 0 with --lost-hosts")
    if args.lost_hosts and not has_hosts:
        parser.error("--lost-hosts needs root and openssh-server")
    return args


def main() -> None:
    args = parse_arguments()
    engines = [args.engine] if args.engine else ["horovod", "kvstore"]
    # Side by side: much of a restart is spent waiting.
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda name: run_engine(name, args.kills, args.seed), engines))
    if args.kills:
        print("\n".join(map(summarize, engines, results)), flush=True)
    # One at a time, because their times are figures of the manual.
    host_runs = [run_hosts(name, args.lost_hosts, args.seed) for name in engines if args.lost_hosts]
    for host_run in host_runs:
        print(summarize_hosts(host_run))
    runs = [run for result in results for run in result]
    if args.json:
        with args.json:
            json.dump([asdict(run) for run in (*runs, *host_runs)], args.json, indent=1)
    is_exact = all(run.weight_error < TOLERANCE < run.moved / 100 for run in host_runs)
    if any(map(problems, runs)) or not is_exact:
        sys.exit("Failed: see the runs above.")


if __name__ == "__main__":
    try:
        main()
    except CheckFailedError as failure:
        sys.exit(f"Failed: {failure}")
