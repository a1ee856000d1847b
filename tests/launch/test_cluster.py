"""Jobs across two network namespaces, each behind a real sshd with throwaway keys."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import scripts
from clusters import (
    FIRST,
    HUB,
    PIPES,
    RUN,
    SECOND,
    TRAIN,
    assert_promise_on_two_hosts,
    await_gone,
    finish,
    ssh_hosts,
)
from paths import TESTS
from traces import read_trace

pytestmark = [pytest.mark.system, pytest.mark.timeout(180)]

LAUNCH = [sys.executable, str(TESTS.parent / "launch.py")]
LAUNCHERS = pytest.mark.parametrize("launcher", ["ssh", "mpi"])


class Site:
    """Two hosts, and a hub from which the launcher runs."""

    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder
        self.hostfile = folder / "hosts"
        # Not in the order of their addresses, which is the order that ps-lite would choose.
        self.hostfile.write_text(f"root@{SECOND}:2222 slots=2\n{FIRST}:2222 slots=2\n")

    def start(self, *arguments, program=RUN, hosts=None, on=HUB, cwd=None):
        reach = ["-H", hosts or self.hostfile, "--ssh-options", f"-F {self.folder}/ssh_config"]
        root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        return self.lab.namespaces[on].call(
            lambda: subprocess.Popen(
                [*program, *reach, *arguments],
                env=os.environ | root,
                cwd=cwd or TESTS,
                **PIPES,
            )
        )

    def run(self, *arguments, **settings):
        return finish(self.start(*arguments, **settings))

    def listen(self, address, port):
        return self.lab.namespaces[address].call(lambda: socket.create_server(("", port)))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ssh_hosts(2, tmp_path_factory.mktemp("site")) as hosts:
        yield Site(hosts.lab, hosts.folder)


def by_rank(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line.partition("] ")[2]) for line in sorted(result.stdout.splitlines())]


def is_server(process):
    with contextlib.suppress(psutil.Error):
        is_keeper = any(word.endswith("keeper.py") for word in process.cmdline())
        return not is_keeper and process.environ().get("DMLC_ROLE") == "server"
    return False


def start_sleepers(site, *flags):
    """The launcher, and each worker's daemon in rank order."""
    launcher = site.start("-n", "4", *flags, "sh", "-c", "setsid sleep 170 & echo $!; wait")
    lines = sorted(launcher.stdout.readline() for _ in range(4))
    return launcher, [psutil.Process(int(line.split()[-1])) for line in lines]


@LAUNCHERS
def test_a_trace_has_every_span_of_every_host(site, tmp_path, launcher):
    code = "from kvstore import trace\nfor n in range(20000): trace.add('work', 'piece', n, n + 1)"
    path = tmp_path / "trace.json"
    result = site.run("-n", "4", "--launcher", launcher, "--trace", path, "python", "-c", code)
    assert result.returncode == 0, result.stderr
    counts = {name: len(rows["work"]) for name, rows in read_trace(path).items()}
    assert counts == {f"worker {rank}": 20000 for rank in range(4)}


@pytest.mark.parametrize(
    ("backend", "launcher"), [("horovod", "ssh"), ("kvstore", "ssh"), ("horovod", "mpi")]
)
def test_two_hosts_of_two_ranks_keep_the_promise(site, tmp_path, backend, launcher):
    flags = ["-n", "4", "--backend", backend, "--launcher", launcher]
    result = site.run(*flags, "python", "-c", TRAIN, tmp_path)
    assert result.returncode == 0, result.stderr
    assert_promise_on_two_hosts(tmp_path, site.lab.namespaces[SECOND], site.lab.namespaces[FIRST])


def test_dmlc_interface_chooses_the_network(site):
    for number, address in enumerate((FIRST, SECOND), start=1):
        commands = ["link add ib1 type bridge", f"address add 198.18.1.{number}/24 dev ib1"]
        site.lab.namespaces[address].configure("ip", commands)
    flags = ["-n", "3", "--backend", "kvstore", "--env", "DMLC_INTERFACE=ib1"]
    result = site.run(*flags, "sh", "-c", 'echo \\"$DMLC_NODE_HOST $DMLC_INTERFACE\\"')
    assert by_rank(result) == ["198.18.1.2 ib1", "198.18.1.2 ib1", "198.18.1.1 ib1"]


@LAUNCHERS
def test_arguments_and_variables_arrive_unchanged(site, launcher):
    words = ["a b", "$HOME", "`id`", "'\"", "", "-n", ":", "é\n\\", "*"]
    code = (
        "import json, os, sys; e = os.environ\n"
        "print(json.dumps([sys.argv[1:], e['A'], e['HOROVOD_HOSTNAME'], e['HOROVOD_GLOO_IFACE']]))"
    )
    flags = ["-n", "3", "--launcher", launcher, "--env", "A=$x 'y"]
    result = site.run(*flags, "python", "-c", code, *words)
    assert by_rank(result) == [[words, "$x 'y", host, "eth0"] for host in (SECOND, SECOND, FIRST)]


@LAUNCHERS
def test_the_secret_is_on_no_command_line_and_a_killed_server_is_named(site, launcher):
    script = "echo $KVSTORE_SECRET $$; sleep 170"
    flags = ["-n", "1", "-s", "1", "--launcher", launcher]
    running = site.start(*flags, "sh", "-c", script, program=LAUNCH)
    *_, secret, worker = running.stdout.readline().split()
    assert len(secret) == 64
    _keeper, agent, *_ = psutil.Process(int(worker)).parents()
    while not (servers := [p for p in agent.children(recursive=True) if is_server(p)]):
        time.sleep(0.05)
    commands = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
    assert any(script in command for command in commands)
    assert not any(secret in command for command in commands)
    servers[0].kill()
    assert f"server 0 on {SECOND}:2222 was killed by SIGKILL" in finish(running).stderr


@LAUNCHERS
def test_no_remote_process_outlives_a_killed_launcher(site, launcher):
    running, daemons = start_sleepers(site, "--launcher", launcher)
    transports = psutil.Process(running.pid).children(recursive=True)
    running.kill()
    finish(running)
    await_gone(daemons + transports)


@LAUNCHERS
def test_a_lost_host_is_named(site, launcher):
    running, daemons = start_sleepers(site, "--launcher", launcher)
    _shell, _keeper, agent, *_ = daemons[2].parents()
    agent.kill()
    assert f"worker 2 on {FIRST}:2222 was lost" in finish(running).stderr
    await_gone(daemons)


def test_a_remote_failure_restarts_the_job_and_sigterm_gives_time_to_save(site):
    script = """
        case $HVDGLUON_RESTART_COUNT$HVDGLUON_RANK in 02) exit 3;; 0?) sleep 170;; esac
        trap 'sleep 2.5; echo saved; exit' TERM; echo ready; sleep 170 & wait
    """
    running = site.start("-n", "3", "--max-restarts", "5", "sh", "-c", script)
    assert all("ready" in running.stdout.readline() for _ in range(3))
    running.terminate()
    result = finish(running)
    assert (result.returncode, result.stdout.count("saved")) == (143, 3)
    assert f"worker 2 on {FIRST}:2222 exited with status 3" in result.stderr
    assert result.stderr.count("Restart") == 1


def test_a_remote_worker_that_never_joins_is_named(site):
    code = """
import http.client, os, time
if os.environ["HOROVOD_RANK"] == "0":  # the first thing that hvd.init() does
    meeting = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
    store = http.client.HTTPConnection(":".join(meeting))
    store.request("PUT", "/global/0", b"address")
if os.environ["HOROVOD_RANK"] != "2":
    time.sleep(170)
"""
    result = site.run("-n", "3", "python", "-c", code)
    assert f"worker 2 on {FIRST}:2222 exited with status 0 while" in result.stderr


def test_the_job_runs_in_a_copy_of_the_working_folder(site, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "new" / "it's a $copy*"
    source.mkdir()
    (source / "train.py").write_text("import json, os; print(json.dumps(os.getcwd()))")
    result = site.run("-n", "3", "--sync-dst-dir", copy, "python", "train.py", cwd=source)
    assert by_rank(result) == [str(copy)] * 3


@pytest.mark.parametrize(
    ("lines", "flags", "words"),
    [
        (f"{FIRST} port=4", [], ["Connection refused", "`ssh -p 4 "]),
        (f"{SECOND}:2223", ["--launcher", "mpi"], [f"Could not start the job on {SECOND}:2223"]),
        (f"{FIRST}:2222", ["--remote-python", "/no/python"], ["/no/python", "--remote-python"]),
        (f"{FIRST}:2222", ["--port", "4000"], ["port 4000", "in use", "another --port"]),
        (f"localhost:2222\n{SECOND}:2222", [], ["localhost:2222 resolves to a loopback"]),
        (f"{FIRST}:2222\n{SECOND}:2222", ["--interface", "ib0"], ["'ib0'", "eth0 (198.18.0."]),
    ],
)
def test_a_host_that_cannot_take_part_is_named_with_the_cure(site, tmp_path, lines, flags, words):
    (tmp_path / "hosts").write_text(lines)
    with site.listen(FIRST, 4000):
        flags = ["-n", "2", "--max-restarts", "1", *flags]
        result = site.run(*flags, "true", hosts=tmp_path / "hosts", on=FIRST)
    assert result.returncode in (1, 2)
    assert all(word in result.stderr for word in words), result.stderr
    assert "Traceback" not in result.stderr
    assert "Restart" not in result.stderr


def test_a_script_is_checked_and_compared_on_the_hosts(site, tmp_path):
    apart = (
        "import os; assert len({*hvd.allgather_object(os.readlink('/proc/self/ns/net'))}) == size"
    )
    scripts.write(tmp_path, "horovod", before=apart, epochs=100)
    hosts = tmp_path / "hosts"
    hosts.write_text(f"{FIRST}:2222 slots=1\n{SECOND}:2222 slots=1\n")
    compare = [sys.executable, "-m", "hvdgluon", "compare"]
    done = site.run("--budget=0", "python", "train.py", program=compare, hosts=hosts, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results" / "results.json").read_text())
    names = ["reference", "stock-horovod", "hvdgluon-horovod", "hvdgluon-kvstore"]
    assert [(run["name"], run["error"]) for run in results["runs"]] == [(n, None) for n in names]
    assert (results["check"]["step_scale"], len(results["hosts"])) == (1, 2)
    assert f"-H {hosts}" in done.stdout.splitlines()[-1]
    assert "On your hosts" in done.stdout
