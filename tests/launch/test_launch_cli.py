"""`hvdgluon run` and `launch.py`, as a user's shell starts them."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import psutil
import pytest
from clusters import SAVE_AT_EACH_SIGTERM
from paths import ROOT

from hvdgluon.launch.keeper import GRACE_SECONDS
from hvdgluon.launch.messages import SILENCE_SECONDS

pytestmark = pytest.mark.timeout(60)

HVDGLUON = [sys.executable, "-m", "hvdgluon"]
LAUNCH = [sys.executable, str(ROOT / "launch.py")]


def execute(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=50)


def test_help_lists_the_commands_without_importing_mxnet():
    result = execute(sys.executable, "-X", "importtime", "-m", "hvdgluon", "--help")
    assert {"run", "compare", "setup"} <= set(result.stdout.split())
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "mxnet" not in imported


def test_version():
    assert execute("hvdgluon", "--version").stdout == f"hvdgluon {version('hvdgluon')}\n"


def test_arguments_and_streams_reach_their_place_unchanged():
    words = ["-n", "--help", "a b", "$HOME", "[bold]*", "'\"", "", "--"]
    code = "import os, sys; print(sys.argv[1:]); print(os.environ['A'], file=sys.stderr)"
    result = execute(*HVDGLUON, "run", "-n", "1", "--env", "A=b=c", "python", "-c", code, *words)
    assert result.returncode == 0
    assert (result.stdout, result.stderr) == (f"[worker 0] {words}\n", "[worker 0] b=c\n")


def test_localhost_needs_no_ssh_and_a_clone_does_not_hide_the_agent(tmp_path, monkeypatch):
    (tmp_path / "hvdgluon.py").write_text("raise ImportError('not the installed package')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    result = execute("hvdgluon", "run", "-n", "2", "-H", "localhost:2", "/bin/echo", "here")
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["[worker 0] here", "[worker 1] here"]


def test_an_agent_leaves_when_its_launcher_falls_silent():
    assert SILENCE_SECONDS + GRACE_SECONDS < 10
    code = "from hvdgluon.launch.remote import agent; agent.SILENCE_SECONDS = 0.1; agent.main()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as agent:
        assert agent.wait(30) == 0


def test_launch_py_takes_mxnets_flags():
    script = 'echo "$DMLC_NUM_WORKER $DMLC_NUM_SERVER $A ${B-unset}"'
    flags = ["-n", "2", "--launcher", "local", "--env-worker", "A:x:y", "--env-server", "B:1"]
    result = execute(*LAUNCH, *flags, "--env", "PATH", "sh", "-c", script)
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [f"[worker {r}] 2 2 x:y unset" for r in (0, 1)]


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ([*HVDGLUON, "run", "-n", "1", "--", "false"], 1, "worker 0 exited with status 1"),
        ([*HVDGLUON, "run", "-n", "2", "-s", "1", "true"], 2, "has no servers"),
        ([*HVDGLUON, "run", "-n", "1", "--env", "[b]A", "true"], 2, "NAME=VALUE, not '[b]A'"),
        ([*LAUNCH, "-n", "1", "--launcher", "yarn", "true"], 2, "'yarn' is not supported"),
        ([*LAUNCH, "-n", "1", "--p3", "true"], 2, "--p3 is not supported"),
        ([*LAUNCH, "-n", "1", "--launcher", "ssh", "true"], 2, "Add -H"),
        ([*LAUNCH, "-n", "5", "-H", "a:2,b:2", "--dry-run", "true"], 2, "4 slots in all. Use -n 4"),
        ([*LAUNCH, "-n", "1", "--dry-run", "--grace", "-1", "true"], 2, "grace period"),
    ],
)
def test_errors_come_without_a_traceback(command, status, words):
    result = execute(*command)
    assert result.returncode == status
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_a_dry_run_hides_a_password():
    shown = execute(*LAUNCH, "-n", "1", "--dry-run", "true", "redis://:se@same@host").stdout
    assert "redis://:***@host" in shown


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_the_job_ends_with_its_launcher(number, status):
    script = "setsid sleep 60 & echo ready; wait"
    with subprocess.Popen(
        [*HVDGLUON, "run", "-n", "2", "sh", "-c", script], stdout=subprocess.PIPE
    ) as launcher:
        assert all(b"ready" in launcher.stdout.readline() for _ in range(2))
        job = psutil.Process(launcher.pid).children(recursive=True)
        assert len(job) == 6  # a keeper, a shell and its daemon, twice
        launcher.send_signal(number)
        assert launcher.wait(10) == status
    _, alive = psutil.wait_procs(job, timeout=3 if number == signal.SIGKILL else 0)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_the_servers_outlast_a_sigterm_so_that_workers_can_save():
    script = "trap 'echo saving; wait; echo saved; exit' TERM; echo ready; sleep 60 & wait"
    with subprocess.Popen(
        [*LAUNCH, "-n", "1", "sh", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as launcher:
        assert any(b"ready" in line for line in launcher.stdout)
        while len(job := psutil.Process(launcher.pid).children(recursive=True)) < 7:
            time.sleep(0.05)  # three keepers, the scheduler, the server, the shell and its sleep
        launcher.terminate()
        assert any(b"saving" in line for line in launcher.stdout)
        assert all(process.status() != psutil.STATUS_ZOMBIE for process in job)
        next(process for process in job if process.name() == "sleep").kill()
        rest = launcher.stdout.read()
    assert launcher.returncode == 143
    assert b"every worker has left" in rest.partition(b"saved")[2]


def test_a_stop_that_reaches_both_keeper_and_launcher_is_passed_on_once():
    command = [*HVDGLUON, "run", "-n", "1", *SAVE_AT_EACH_SIGTERM]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert b"ready" in launcher.stdout.readline()
        [keeper] = psutil.Process(launcher.pid).children()
        keeper.terminate()
        assert b"saved" in launcher.stdout.readline()
        launcher.terminate()
        assert launcher.stdout.read() == b""


def test_rank_zeros_bar_is_one_updating_line_on_a_terminal():
    code = """
import os, sys, time
print("tty", os.environ.get("HVDGLUON_TTY"))
for percent in (10, 50, 100):
    sys.stderr.write(f"\\r{percent}%")
    time.sleep(0.3)
sys.stderr.write("\\n")
"""
    screen, terminal = pty.openpty()
    command = [*HVDGLUON, "run", "-n", "2", "python", "-c", code]
    written = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal), open(screen, "rb", 0) as file:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how a terminal says that its writer has gone
            while data := file.read(4096):
                written += data
    text = written.decode()
    assert "[worker 0] 50%" in text
    assert "[worker 1] 50%" not in text
    left_on_screen = [line.rpartition("\r\x1b[2K")[2] for line in text.split("\r\n")]
    assert sorted(filter(None, left_on_screen)) == [
        "[worker 0] 100%",
        "[worker 0] tty 1",
        "[worker 1] 100%",
        "[worker 1] tty None",
    ]


def test_too_many_workers_are_refused():
    result = execute(*HVDGLUON, "run", "-n", "1000000000", "true")
    assert result.returncode == 2 and "4,096" in result.stderr


def test_ctrl_c_while_the_command_is_still_loading():
    code = """
import os, sys
sys.addaudithook(lambda e, a: e == "import" and a[0] == "typer" and os.kill(os.getpid(), 2))
from hvdgluon.cli import main
main()"""
    result = execute(sys.executable, "-c", code)
    assert (result.returncode, result.stderr) == (130, "")
