"""Hosts that come and go. tests/examples/test_faults.py trains through such changes."""

import math
import os
import subprocess
import threading
import time

import pytest
from clusters import FIRST, PIPES, RUN, SECOND, finish, read_until, ssh_hosts
from hypothesis import given
from hypothesis import strategies as st

from hvdgluon.cli.hosts import cluster_of, nodes_of
from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch import JobSpec, JobStoppedError, run_job
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.discovery import discover_hosts
from hvdgluon.launch.elastic import MOST_LOSSES, HostPool
from hvdgluon.launch.hostfile import HostEntry, read_hosts
from hvdgluon.launch.output import Output
from hvdgluon.launch.remote.start import probe_hosts
from hvdgluon.launch.supervisor import Limits

SAY_SIZE = "trap exit TERM; echo size $HOROVOD_SIZE;"


def script_of(folder, body):
    (new := folder / "new").write_text(f"#!/bin/sh\n{body}\n")
    new.chmod(0o755)
    return str(new.replace(folder / "find hosts.sh"))


def pool_of(cluster, workers):
    limits = Limits(math.inf, 0, threading.Event(), 0)
    return HostPool(JobSpec(["true"], workers, cluster=cluster), cluster, limits, print), limits


def shares(pool):
    return {host.name: host.slots for host in pool.next_attempt().cluster.hosts}


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_after_any_losses_the_job_fills_what_is_left(slots, data):
    hosts = [HostEntry(f"h{number}", slots=count) for number, count in enumerate(slots)]
    workers = data.draw(st.integers(1, sum(slots)))
    least = data.draw(st.integers(1, workers))
    pool, _ = pool_of(Cluster(hosts, min_workers=least), workers)
    for lost in data.draw(st.permutations(hosts)):
        used = shares(pool)
        assert sum(used.values()) == min(workers, sum(host.slots for host in hosts))
        assert all(used.get(host.name, 0) <= host.slots for host in hosts)
        assert list(used) == [host.name for host in hosts[: len(used)]]
        pool.note_loss(lost.name)
        hosts = [host for host in hosts if host != lost]
        if sum(host.slots for host in hosts) < least:
            break
    with pytest.raises(JobError, match="lower --min-workers"):
        pool.next_attempt()


def test_a_host_without_slots_keeps_its_first_share():
    pool, _ = pool_of(Cluster(read_hosts("a,b"), min_workers=1), 5)
    pool.note_loss("a")
    assert shares(pool) == {"b": 2}


def test_failures_leave_a_host_out_only_in_a_row_and_while_enough_are_left():
    pool, _ = pool_of(Cluster(read_hosts("a:2,b:2"), min_workers=2), 4)
    assert [pool.note_failure(name) for name in "abaabb"] == [False] * 3 + [True] + [False] * 2


def test_a_listed_host_comes_back_until_it_has_been_lost_too_often(tmp_path, monkeypatch):
    monkeypatch.setattr("hvdgluon.launch.elastic.REST_SECONDS", 0)
    script = script_of(tmp_path, "echo a:2; echo b:2")
    pool, limits = pool_of(Cluster([], discovery_script=script), 4)
    listed = discover_hosts(script)
    for loss in range(1, MOST_LOSSES + 1):
        pool.note_loss("a")
        assert shares(pool) == {"b": 2}
        pool._take_listing(listed, lambda hosts: dict.fromkeys(hosts, JobError("down")))
        assert not limits.resize.is_set()
        pool._take_listing(listed, lambda hosts: {})
        assert limits.resize.is_set() == (loss < MOST_LOSSES)
    for hosts in (listed[1:], listed):
        pool._take_listing(hosts, lambda hosts: {})
    assert list(shares(pool)) == ["b", "a"]


def test_a_discovery_script_may_print_untidily(tmp_path):
    script = script_of(
        tmp_path, r"printf '\357\273\277a:4\r\n\n # none\n b \nb\nA slots=2\nc[1-2]:3'"
    )
    found = [(host.name, host.slots) for host in discover_hosts(script)]
    assert found == [("a", 6), ("b", 2), ("c1", 3), ("c2", 3)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("echo a:2; echo no such host", "line 2: .* is not understood"),
        ("echo -oProxyCommand=x", "is not a host"),
        ("echo no token >&2; exit 3", "(?s)status 3.*no token"),
    ],
)
def test_a_bad_discovery_script_is_named(tmp_path, body, message):
    with pytest.raises(UsageError, match=message):
        discover_hosts(script_of(tmp_path, body))


@pytest.mark.parametrize("is_first_run", [True, False])
def test_a_script_that_hangs_ends_with_the_job(tmp_path, monkeypatch, is_first_run):
    monkeypatch.setattr("hvdgluon.launch.elastic.POLL_SECONDS", 0)
    monkeypatch.setattr("hvdgluon.launch.discovery._TIMEOUT_SECONDS", math.inf)
    stop, pid = threading.Event(), tmp_path / "pid"
    hang = f"echo $$ > {pid}.new; mv {pid}.new {pid}; exec sleep 170"
    if is_first_run:
        stop.set()
        with pytest.raises(JobStoppedError):
            discover_hosts(script_of(tmp_path, hang), stop)
        return
    pool, _ = pool_of(Cluster([], discovery_script=script_of(tmp_path, "echo a")), 1)
    script_of(tmp_path, hang)
    with pool.polling(lambda hosts: {}, stop):
        while not pid.exists():
            time.sleep(0.01)
    assert not os.path.exists(f"/proc/{int(pid.read_text())}")


def run_on_localhost(tmp_path, monkeypatch, command, **options):
    """Two workers, and three once `command` has run `grow`. Returns the job's output."""
    monkeypatch.setattr("hvdgluon.launch.elastic.POLL_SECONDS", 0.02)
    (tmp_path / "hosts").write_text("localhost:2")
    cluster = Cluster([], discovery_script=script_of(tmp_path, f"cat {tmp_path}/hosts"))
    grow = f"grow() {{ cd {tmp_path}; echo localhost:3 > more; mv more hosts; }}"
    lines = []
    spec = JobSpec(["sh", "-c", f"{grow}; {command}"], 3, cluster=cluster, **options)
    run_job(spec, output=lines.append)
    return "\n".join(lines)


@pytest.mark.system
def test_a_job_that_is_finishing_keeps_its_size(tmp_path, monkeypatch):
    command = "[ $HVDGLUON_RANK = 0 ] || exit 0; sleep 0.5; grow; sleep 0.5; echo of $HOROVOD_SIZE"
    assert run_on_localhost(tmp_path, monkeypatch, command).endswith("[worker 0] of 2")


@pytest.mark.system
def test_a_change_of_size_names_workers_that_did_not_leave(tmp_path, monkeypatch):
    command = "[ $HOROVOD_SIZE$HVDGLUON_RANK = 20 ] && trap '' TERM && grow"
    command += "; [ $HOROVOD_SIZE = 3 ] || sleep 170"
    output = run_on_localhost(tmp_path, monkeypatch, command, grace_seconds=0)
    assert "ended by force: worker 0." in output
    assert "Going on with 3 workers" in output


@pytest.mark.system
def test_a_new_host_needs_the_working_folder(monkeypatch):
    hosts = [HostEntry("localhost")]
    with monkeypatch.context() as patch:
        patch.setattr(os, "getcwd", lambda: "/not/mounted/yet")
        [error] = probe_hosts(Cluster(hosts), Output(None), threading.Event(), hosts).values()
    assert "Cannot enter the working folder" in str(error)


def test_a_script_that_cannot_run_is_named(tmp_path):
    (tmp_path / "plain").write_text("echo a")
    for name, cure in (("plain", "chmod"), ("missing", "Check the path")):
        with pytest.raises(UsageError, match=cure):
            discover_hosts(str(tmp_path / name))


@pytest.mark.parametrize(
    ("hosts", "options", "message"),
    [
        (None, {"min_workers": 1}, "--min-workers is for other hosts"),
        ("a:2", {"min_workers": 3}, "from 1 to -n"),
        ("a:2", {"discovery_script": "x"}, "-H does not go with"),
        ("a:2", {"nodes": (2, 0, "a:1")}, "-H does not go with --nodes"),
        (None, {"nodes": (2, None, "a:1")}, "Give all of"),
        (None, {"nodes": (2, 2, "a:1")}, "from 0 to 1"),
        (None, {"nodes": (2, 0, "a")}, "and a port"),
        (None, {"nodes": (3, 0, "a:1")}, "workers of all nodes"),
    ],
)
def test_options_that_cannot_be_right_are_refused(hosts, options, message):
    with pytest.raises(UsageError, match=message):
        nodes = {"nodes": nodes_of(*options["nodes"])} if "nodes" in options else {}
        JobSpec(["true"], 2, cluster=cluster_of(None, hosts, *[None] * 4, **options | nodes))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ssh_hosts(2, tmp_path_factory.mktemp("site")) as site:
        yield site


def start(site, *arguments):
    command = [*RUN, "-n", "4", "--ssh-options", site.options, *arguments]
    return site.hub.call(lambda: subprocess.Popen(command, **PIPES))


@pytest.mark.system
def test_a_host_that_keeps_failing_or_is_down_is_left_out(site):
    hosts = ["-H", f"{FIRST}:2,198.18.0.254:2,{SECOND}:2", "--min-workers", "2"]
    script = f"[ $HOROVOD_HOSTNAME = {FIRST} ] && exit 3; [ $HOROVOD_SIZE = 2 ] || sleep 170"
    result = finish(start(site, *hosts, "sh", "-c", script))
    assert result.returncode == 0, result.stderr
    for words in (
        "Leaving out 198.18.0.254.",
        f"Leaving out {FIRST}, where the job has failed twice",
        f"Going on with 2 workers: 2 on {SECOND}.",
    ):
        assert words in result.stderr


@pytest.mark.system
def test_hosts_that_are_down_together_are_left_out_together(site):
    down = "198.18.0.254:1,127.0.0.1:1"  # the hub has no sshd
    result = finish(start(site, "-H", f"{down},{FIRST}:2", "--min-workers", "2", "true"))
    assert result.returncode == 0, result.stderr
    assert (result.stderr.count("Leaving out"), result.stderr.count("Going on")) == (2, 1)


@pytest.mark.system
def test_a_loss_costs_no_restart_when_a_worker_is_seen_to_fail_first(site):
    hosts = ["-H", f"{FIRST}:2,{SECOND}:2", "--min-workers", "2", "--max-restarts", "0"]
    script = f"""
        [ $HOROVOD_SIZE = 2 ] && exit 0
        [ $HOROVOD_HOSTNAME = {SECOND} ] && sleep 1 && exit 3
        trap 'echo ending' TERM; while :; do sleep 0.05; done
    """
    job = start(site, *hosts, "sh", "-c", script)
    read_until(job.stdout, "ending")
    site.kill_processes(FIRST)
    result = finish(job)
    assert result.returncode == 0, result.stderr
    assert f"Leaving out {FIRST}." in result.stderr


@pytest.mark.system
def test_a_script_that_fails_everywhere_ends_the_job(site):
    hosts = ["-H", f"{FIRST}:2,{SECOND}:2", "--min-workers", "1", "--max-restarts", "1"]
    result = finish(start(site, *hosts, "false"))
    assert (result.returncode, result.stderr.count("Restart")) == (1, 1)


@pytest.mark.system
def test_a_job_outlasts_a_broken_script_and_waits_for_enough_hosts(site, tmp_path):
    script = script_of(tmp_path, f"echo {FIRST}:2")
    flags = ["--host-discovery-script", script, "--min-workers", "2", "--wait-for-hosts", "20"]
    job = start(site, *flags, "sh", "-c", f"{SAY_SIZE} [ $HOROVOD_SIZE = 3 ] || sleep 170 & wait")
    read_until(job.stdout, "size 2")
    script_of(tmp_path, "exit 1")
    read_until(job.stderr, "The hosts stay as they are")
    script_of(tmp_path, f"echo {FIRST}:1")
    read_until(job.stderr, "Waiting for more")
    script_of(tmp_path, f"echo {SECOND}:2; echo {FIRST}:1")
    result = finish(job)
    assert (result.returncode, result.stdout.count("size 3")) == (0, 3), result.stderr
    assert f"3 workers: 1 on {FIRST}, 2 on {SECOND}" in result.stderr
