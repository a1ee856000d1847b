"""The launcher on plain processes. conftest.py fails any test here that leaves one behind."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hvdgluon.errors import UsageError
from hvdgluon.launch import JobSpec, JobStoppedError, JobTimeoutError, ProcessFailedError, run_job
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.hostfile import HostEntry
from hvdgluon.launch.messages import SILENCE_SECONDS
from hvdgluon.launch.output import LineSplitter, Output
from hvdgluon.launch.placement import place
from hvdgluon.launch.remote.connections import ProgramConnection
from hvdgluon.launch.remote.link import AgentLink

pytestmark = pytest.mark.timeout(60)


def python(code):
    prelude = "import json, os, signal, sys, time; rank = int(os.environ['HVDGLUON_RANK'])\n"
    return [sys.executable, "-c", prelude + code]


def lines_of(spec):
    lines = []
    run_job(spec, output=lines.append, timeout=30)
    return lines


def values_by_rank(expression, workers, **settings):
    lines = lines_of(JobSpec(python(f"print(json.dumps({expression}))"), workers, **settings))
    return [json.loads(line.partition("] ")[2]) for line in sorted(lines) if "[worker" in line]


def test_lines_stay_whole_and_name_their_rank():
    code = "for i in range(2000): os.write(1, b'%d ' % rank); os.write(1, b'%d\\n' % i)\n"
    lines = lines_of(JobSpec(python(code + "os.write(1, b'bad \\xff, no newline')"), 3))
    for rank in range(3):
        prefix = f"[worker {rank}] "
        expected = [f"{rank} {i}" for i in range(2000)] + ["bad \ufffd, no newline"]
        assert [line.removeprefix(prefix) for line in lines if prefix in line] == expected


@pytest.mark.parametrize("chunk", [1, 2, 3, 100])
def test_splitting_does_not_depend_on_where_reads_end(chunk):
    data = "é\r\n\n\r\x1b[2K10%\r\x1b[2K\x1b[32m100%\r\nlast\r".encode()
    splitter = LineSplitter()
    lines = [x for i in range(0, len(data), chunk) for x in splitter.feed(data[i : i + chunk])]
    assert lines + splitter.finish() == ["é", "", "\x1b[32m100%", "last"]


def test_jobs_run_side_by_side_from_threads():
    with ThreadPoolExecutor() as pool:
        port = "os.environ['HOROVOD_GLOO_RENDEZVOUS_PORT']"
        jobs = [pool.submit(values_by_rank, f"(time.sleep(0.5) or {port})", 2) for _ in range(2)]
        first, second = (job.result() for job in jobs)
    assert first[0] == first[1] != second[0] == second[1]


def test_an_outer_job_does_not_leak_in(monkeypatch):
    outer = ["PORT", "HOROVOD_RANK", "DMLC_LOCAL", "KVSTORE_SECRET", "HVDGLUON_TTY"]
    for name in [*outer, "HOROVOD_CYCLE_TIME"]:
        monkeypatch.setenv(name, "7")
    [env] = values_by_rank("dict(os.environ)", 1, backend="kvstore", stock_servers=True)
    assert not env.keys() & outer
    assert env["HOROVOD_CYCLE_TIME"] == "7"


def test_each_kvstore_job_has_its_own_secret():
    first, second = (
        values_by_rank("os.environ['KVSTORE_SECRET']", 2, backend="kvstore") for _ in range(2)
    )
    assert first[0] == first[1] != second[0]
    assert len(first[0]) == 64


@pytest.mark.parametrize(
    ("workers", "settings", "quota", "cores", "threads"),
    [
        (2, {}, None, [(2, 3), (4, 6)], 2),
        (5, {}, None, [(2,), (3,), (4,), (6,), (7,)], 1),
        (6, {}, None, [()] * 6, 1),
        (2, {"pin_cores": False}, None, [(), ()], 2),
        (1, {}, 2, [(2, 3, 4, 6, 7)], 2),
    ],
)
def test_division_of_cores(workers, settings, quota, cores, threads):
    slots = place(JobSpec(["true"], workers, **settings), [2, 3, 4, 6, 7], quota)
    assert [(slot.cores, slot.threads) for slot in slots] == [(own, threads) for own in cores]


def test_ranks_are_pinned_unless_the_user_wants_more_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    allowed = sorted(os.sched_getaffinity(0))
    workers = min(2, len(allowed))
    report = "[sorted(os.sched_getaffinity(0)), int(os.environ['OMP_NUM_THREADS'])]"

    ranks = values_by_rank(report, workers)
    used = [core for cores, _ in ranks for core in cores]
    assert len(set(used) & set(allowed)) == len(used) == len(allowed) // workers * workers
    assert all(1 <= threads <= len(cores) for cores, threads in ranks)

    ranks = values_by_rank(report, workers, env={"OMP_NUM_THREADS": "4096"})
    assert ranks == [[allowed, 4096]] * workers


@pytest.mark.parametrize(
    ("death", "status", "words"),
    [
        ("sys.exit(3)", 3, "worker 1 exited with status 3"),
        ("os.kill(os.getpid(), 9)", -9, "worker 1 was killed by SIGKILL"),
        ("os.kill(os.getppid(), 9)", -9, "worker 1 was killed by SIGKILL"),  # its keeper
    ],
)
def test_one_death_ends_the_job(death, status, words):
    code = f"if rank == 1: print('[red]last words', end=''); {death}\ntime.sleep(60)"
    with pytest.raises(ProcessFailedError, match=words) as caught:
        lines_of(JobSpec(python(code), 3))
    assert (caught.value.role, caught.value.rank, caught.value.status) == ("worker", 1, status)
    assert str(caught.value).endswith("[red]last words")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_slurms_signal_to_a_keeper_that_is_starting_stops_the_job(monkeypatch, number):
    stop = threading.Event()

    class SignalledAtOnce(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.send_signal(number)
            stop.set()

    with monkeypatch.context() as patch, pytest.raises(JobStoppedError, match="has left"):
        patch.setenv("SLURM_JOB_ID", "1")
        patch.setattr(subprocess, "Popen", SignalledAtOnce)
        run_job(JobSpec(["sleep", "60"], 2), stop=stop)


@pytest.mark.parametrize(
    ("words", "headline"),
    [
        ("The script ended on rank 2 while the others waited for it", "worker 2 ended while"),
        ("Timed out: rank 0 has waited 2 s in step() for ranks 1, 2. Look", "worker 1 stalled"),
    ],
)
def test_the_rank_that_kept_the_others_waiting_is_the_culprit(words, headline):
    code = f"if rank == 0: sys.exit({words!r})\ntime.sleep(60)"
    with pytest.raises(ProcessFailedError, match=f"^The job failed: {headline}.* of worker 0"):
        lines_of(JobSpec(python(code), 3))


def test_a_failed_job_restarts_with_a_new_secret_until_the_limit():
    script = "echo $HVDGLUON_RESTART_COUNT $KVSTORE_SECRET; false"
    lines = []
    with pytest.raises(ProcessFailedError, match="worker 0 exited with status 1"):
        run_job(JobSpec(["sh", "-c", script], 1, "kvstore", max_restarts=2), output=lines.append)
    attempts = [line.split()[2:] for line in lines if line.startswith("[worker 0]")]
    assert [count for count, _ in attempts] == ["0", "1", "2"]
    assert len({secret for _, secret in attempts}) == 3
    assert "[launcher] Restart 2 of 2." in lines


def test_the_grace_period_has_an_end():
    code = (
        "def note(number, _): print('asked'); signal.signal(number, signal.SIG_DFL)\n"
        "signal.signal(signal.SIGTERM, note)\n"
        "print('grace', os.environ['HVDGLUON_GRACE_SECONDS']); time.sleep(60)"
    )
    stop, lines = threading.Event(), []
    spec = JobSpec(python(code), 1, "local", grace_seconds=0.5, max_restarts=1)
    with pytest.raises(JobStoppedError, match=r"by force: worker 0\. .*--grace"):
        run_job(spec, output=lambda line: (lines.append(line), stop.set()), stop=stop)
    assert lines == ["[worker 0] grace 0.5", "[worker 0] asked"]


def test_a_daemon_that_ignores_sigterm_ends_with_the_job():
    code = (
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "if pid := os.fork(): print(pid)\n"
        "else: os.setsid(); time.sleep(60)"
    )
    [line] = lines_of(JobSpec(python(code), 1, "local"))
    assert not psutil.pid_exists(int(line.split()[-1]))


def test_a_timeout_names_who_was_running():
    with pytest.raises(JobTimeoutError, match=r"Still running: worker 1\.(.|\n)*stuck"):
        run_job(JobSpec(python("if rank: print('stuck'); time.sleep(60)"), 2), timeout=2)


def test_an_output_function_that_raises_ends_the_job():
    def refuse(line):
        raise KeyError(int(line.split()[-1]))

    with pytest.raises(KeyError) as caught:
        run_job(JobSpec(python("print(os.getpid()); time.sleep(60)"), 2), output=refuse)
    assert not psutil.pid_exists(caught.value.args[0])


def test_a_job_leaves_no_descriptor_or_thread():
    lines_of(JobSpec(["true"], 1))
    me = psutil.Process()
    before = me.num_fds(), me.num_threads()
    lines_of(JobSpec(["true"], 4))
    time.sleep(0.1)  # a joined thread lingers in /proc for a moment
    assert me.num_fds() <= before[0]
    assert me.num_threads() <= before[1]


def test_a_file_that_cannot_be_executed_is_named(tmp_path):
    script = tmp_path / "train"
    script.write_text("print('no first line names an interpreter')")
    script.chmod(0o755)
    with pytest.raises(ProcessFailedError, match=r"Cannot run .*train"):
        lines_of(JobSpec([script], 1))


def test_commands_start_with_default_signal_handling():
    with pytest.raises(ProcessFailedError) as caught:
        lines_of(JobSpec(["sh", "-c", "kill -PIPE $$"], 1))
    assert caught.value.status == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command": "python train.py"}, "list of strings"),
        ({"command": []}, "no command"),
        ({"command": ["train.py"]}, "python train.py"),
        ({"command": ["python train.py"]}, "separate words"),
        ({"workers": 0}, "1 or more"),
        ({"backend": "mpi"}, "horovod, kvstore, local"),
        ({"backend": "local"}, "one process"),
        ({"servers": 2}, "use the kvstore"),
        ({"backend": "kvstore", "servers": 0}, "servers must be"),
        ({"env": {"SEED": 1}}, "pass '1'"),
        ({"env": {"HOROVOD_RANK": "0"}}, "sets HOROVOD_RANK"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cure(settings, words):
    with pytest.raises(UsageError, match=words):
        run_job(JobSpec(**{"command": ["true"], "workers": 2, **settings}))


def test_an_agent_leaves_by_itself_while_a_fork_holds_its_input():
    host = HostEntry("localhost")
    connection = ProgramConnection(Cluster([host]), host)
    with open(os.dup(connection._stdin.fileno()), "wb"):
        AgentLink(connection, Output(None), threading.Event()).end()
        assert connection._process.wait(SILENCE_SECONDS - 2) == 0
    connection.close(had_processes=False, is_finished=True)
