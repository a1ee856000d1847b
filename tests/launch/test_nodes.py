"""`--nodes`: each of two network namespaces starts its own share."""

import contextlib
import os
import select
import subprocess

import psutil
import pytest
from clusters import (
    FIRST,
    PIPES,
    RUN,
    SAVE_AT_EACH_SIGTERM,
    SECOND,
    TRAIN,
    assert_promise_on_two_hosts,
    await_gone,
    finish,
    read_until,
)
from needs import need_lab
from paths import TESTS
from traces import read_trace

from hvdgluon.launch.lab.network import Lab

pytestmark = [pytest.mark.system, pytest.mark.timeout(180)]

SECRET = {"HVDGLUON_SECRET": "0123456789abcdef"}
SLEEP = ["sh", "-c", "echo $$; exec sleep 170"]


@pytest.fixture
def lab():
    need_lab()
    with contextlib.closing(Lab(2)) as lab:
        yield lab


def start(lab, rank, *arguments, env=SECRET, workers=2, nodes=2):
    flags = ["-n", str(workers), "--nodes", str(nodes), "--node-rank", str(rank)]
    command = [*RUN, *flags, "--master", f"{FIRST}:29400", *arguments]
    host = lab.namespaces[SECOND if rank else FIRST]
    return host.call(lambda: subprocess.Popen(command, env=os.environ | env, cwd=TESTS, **PIPES))


def both(lab, *arguments, **options):
    """Node 1 starts first."""
    return [start(lab, rank, *arguments, **options) for rank in (1, 0)][::-1]


def sleeper_of(node):
    return psutil.Process(int(node.stdout.readline().split()[-1]))


@pytest.mark.parametrize(("backend", "on_servers"), [("horovod", False), ("kvstore", True)])
def test_two_nodes_keep_the_promise(lab, tmp_path, backend, on_servers):
    command = ["--backend", backend, "python", "-c", TRAIN, tmp_path, *["yes"] * on_servers]
    for result in map(finish, both(lab, *command, workers=4)):
        assert result.returncode == 0, result.stderr
    assert_promise_on_two_hosts(tmp_path, lab.namespaces[FIRST], lab.namespaces[SECOND])


def test_each_node_runs_its_own_command_and_restarts_with_a_new_secret(lab):
    script = (
        'echo "$0 $KVSTORE_SECRET$HVDGLUON_SECRET"; sleep 0.5; [ $0$HVDGLUON_RESTART_COUNT != b0 ]'
    )
    nodes = [start(lab, r, "--max-restarts", "1", "sh", "-c", script, "ab"[r]) for r in (0, 1)]
    first, second = map(finish, nodes)
    assert (first.returncode, second.returncode) == (0, 0)
    assert "worker 1 on node 1 exited with status 1" in first.stderr
    secrets = first.stdout.split()[3::4]
    assert [len(secret) for secret in set(secrets)] == [64, 64]
    assert first.stdout == "".join(f"[worker 0] a {secret}\n" for secret in secrets)
    assert second.stdout == "".join(f"[worker 1] b {secret}\n" for secret in secrets)


def test_a_failure_fails_every_node(lab):
    script = "[ $HVDGLUON_RANK = 0 ] && exit 3; sleep 170"
    for result in map(finish, both(lab, "sh", "-c", script)):
        assert result.returncode == 1
        assert "worker 0 on node 0 exited with status 3" in result.stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_sigterm_on_any_node_lets_all_save_once(lab, rank):
    nodes = both(lab, *SAVE_AT_EACH_SIGTERM)
    assert all("ready" in node.stdout.readline() for node in nodes)
    nodes[rank].terminate()
    for result in map(finish, nodes):
        assert (result.returncode, result.stdout.count("saved")) == (143, 1), result.stderr


def test_nodes_that_stop_hearing_each_other_end(lab):
    nodes = both(lab, *SLEEP)
    sleepers = list(map(sleeper_of, nodes))
    lab.namespaces[lab.hub.address].configure("ip", ["link set port1 down"])
    first, second = map(finish, nodes)
    assert (first.returncode, second.returncode) == (1, 1)
    assert "worker 1 on node 1 was lost" in first.stderr
    assert "Lost the connection to node 0" in second.stderr
    await_gone(sleepers)


@pytest.mark.parametrize(("flag", "size"), [("--min-workers", 1), ("--max-restarts", 2)])
def test_a_lost_node_is_left_out_or_waited_for(lab, flag, size):
    script = "echo $HOROVOD_SIZE; [ $HVDGLUON_RESTART_COUNT = 1 ] || sleep 170"
    first, second = both(lab, flag, "1", "sh", "-c", script)
    assert all(node.stdout.readline() for node in (first, second))
    second.kill()
    finish(second)
    if size == 2:
        assert finish(start(lab, 1, "sh", "-c", script)).returncode == 0
    result = finish(first)
    assert (result.returncode, result.stdout) == (0, f"[worker 0] {size}\n"), result.stderr


def test_an_elastic_job_waits_for_no_lost_node(lab):
    command = ["--min-workers", "1", "sh", "-c", "echo up; [ $HOROVOD_SIZE = 1 ] || sleep 170"]
    first, *others = (start(lab, rank, *command, workers=3, nodes=3) for rank in range(3))
    assert all(node.stdout.readline() for node in (first, *others))
    for node in others:
        node.kill()
    assert [finish(node).returncode for node in (first, *others)] == [0, -9, -9]


def test_sigterm_on_a_waiting_node_stops_the_others(lab):
    first = start(lab, 0, "true", workers=3, nodes=3)
    twins = [start(lab, 1, "true", workers=3, nodes=3) for _ in range(2)]
    # Once one is refused, the other is known to have joined.
    [refused], _, _ = select.select([twin.stderr for twin in twins], [], [])
    stranger, second = sorted(twins, key=lambda twin: twin.stderr is not refused)
    assert "already has a node 1" in finish(stranger).stderr
    second.terminate()
    assert [finish(node).returncode for node in (first, second)] == [143, 143]


@pytest.mark.parametrize("rank", [0, 1])
def test_no_node_starts_without_a_secret(lab, rank):
    result = finish(start(lab, rank, *SLEEP, env={}))
    assert (result.returncode, result.stdout) == (2, "")
    assert "openssl rand -hex 32" in result.stderr


def test_a_stranger_is_refused_and_the_job_still_starts(lab):
    first = start(lab, 0, *SLEEP)
    stranger = finish(start(lab, 1, *SLEEP, env={"HVDGLUON_SECRET": "x" * 16}))
    assert (stranger.returncode, stranger.stdout) == (2, "")
    assert "has another secret" in stranger.stderr
    read_until(first.stderr, f"Refused {SECOND}")
    second = start(lab, 1, *SLEEP)
    sleeper_of(second)
    assert "already has a node 1" in finish(start(lab, 1, *SLEEP)).stderr
    first.terminate()
    assert [finish(node).returncode for node in (first, second)] == [143, 143]


def test_nodes_with_other_options_both_fail(lab):
    for result in map(finish, [start(lab, 0, "true"), start(lab, 1, "true", workers=4)]):
        assert result.returncode == 2
        assert "--workers is 4 on node 1, and 2 on node 0" in result.stderr


@pytest.mark.parametrize(("rank", "words"), [(0, "in vain for node 1"), (1, "not reach node 0")])
def test_a_node_does_not_wait_for_ever(lab, rank, words):
    result = finish(start(lab, rank, "--wait-for-hosts", "1", "true"))
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert "Traceback" not in result.stderr


def test_only_node_0_writes_the_trace(lab, tmp_path):
    code = "from kvstore import trace; trace.add('work', 'piece', 0, 1)"
    nodes = [start(lab, r, "--trace", tmp_path / f"{r}", "python", "-c", code) for r in (0, 1)]
    assert [finish(node).returncode for node in nodes] == [0, 0]
    assert set(read_trace(tmp_path / "0")) == {"worker 0", "worker 1"}
    assert not (tmp_path / "1").exists()
