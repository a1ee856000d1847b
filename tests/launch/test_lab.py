"""The network lab. conftest.py fails any test here that leaves a process behind."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import hvdgluon as hg
from hvdgluon.errors import UsageError
from hvdgluon.launch import JobSpec, ProcessFailedError, run_job
from hvdgluon.launch.lab.link import Link
from hvdgluon.launch.lab.namespace import find_tool
from hvdgluon.launch.lab.network import Lab, check_available
from hvdgluon.launch.spawn import COMMAND, call_on_ranks

pytestmark = [pytest.mark.system, pytest.mark.timeout(180)]
TIMEOUT = 150
RUN = [sys.executable, "-m", "hvdgluon", "run", "-n", "2", "--bandwidth"]


@pytest.fixture(scope="module")
def rights():
    try:
        check_available()
    except UsageError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


needs_rights = pytest.mark.usefixtures("rights")


def words_by_rank(script, workers, **settings):
    lines = []
    run_job(JobSpec(["sh", "-c", script], workers, **settings), output=lines.append, timeout=30)
    return [line.split()[2:] for line in sorted(lines)]


def namespaces_held_by(process):
    """Those that its threads are in, and those that it has open."""
    folder, held = Path(f"/proc/{process.pid}"), set()
    for link in [*folder.glob("task/*/ns/net"), *folder.glob("fd/*")]:
        with contextlib.suppress(OSError):
            held.add(os.readlink(link))
    return {target for target in held if target.startswith("net:")}


def machine_state():
    mounts = Path("/proc/self/mounts").read_text().count(" nsfs ")
    return socket.if_nameindex(), Path("/proc/net/route").read_text(), mounts


@needs_rights
@pytest.mark.parametrize(
    ("backend", "hosts", "places"),
    [("horovod", (2, 1), [(0, 2), (1, 2), (0, 1)]), ("kvstore", None, [(0, 1), (0, 1)])],
)
def test_an_engine_sums_across_shaped_links(backend, hosts, places):
    def train():
        import numpy as np

        job = hg.init()
        values = np.random.default_rng(0).integers(1000, size=250_000).astype("float32")
        job.barrier()
        start = time.monotonic()
        total = job.allreduce(values * (job.rank + 1))
        end = time.monotonic()
        np.testing.assert_array_equal(total, values * sum(range(job.size + 1)))
        return (job.local_rank, job.local_size), start, end

    spec = JobSpec(COMMAND, len(places), backend, bandwidth=20e6, lab_hosts=hosts)
    results = call_on_ranks(spec, train, (), TIMEOUT)
    seen, starts, ends = zip(*results, strict=True)
    assert list(seen) == places
    assert max(ends) - min(starts) > 0.95 * 8e6 / 20e6  # each host must receive a megabyte


@needs_rights
@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
def test_an_engine_sums_across_delay_jitter_and_loss(backend):
    def train():
        import numpy as np

        job = hg.init()
        start = time.monotonic()
        total = job.allreduce(np.full(50_000, job.rank + 1, "float32"))
        return set(total.tolist()), time.monotonic() - start

    link = {"latency": "10ms", "jitter": "2ms", "loss": "0.5%"}
    sums, seconds = zip(*hg.spawn(train, 2, backend, timeout=TIMEOUT, **link), strict=True)
    assert sums == ({3}, {3})
    assert min(seconds) > 2 * 0.008


@needs_rights
def test_the_wire_delays_each_packet_keeps_their_order_and_loses_its_share():
    with contextlib.closing(Lab(2, Link(latency=0.05, jitter=0.02, loss=0.2))) as lab:
        sender, receiver = (
            lab.namespaces[host.address].call(lambda: socket.socket(type=socket.SOCK_DGRAM))
            for host in lab.hosts
        )
        with sender, receiver:
            receiver.bind((lab.hosts[1].address, 0))
            receiver.settimeout(1)
            sent_at, arrived = [], []
            for number in range(200):
                sent_at.append(time.monotonic())
                sender.sendto(bytes([number]), receiver.getsockname())
            with contextlib.suppress(TimeoutError):
                while True:
                    arrived.append(number := receiver.recv(1)[0])
                    assert time.monotonic() - sent_at[number] > 0.03
    assert arrived == sorted(arrived)
    assert 135 < len(arrived) < 185


@needs_rights
def test_a_kvstore_worker_that_never_joins_is_noticed_in_the_hub():
    code = "import mxnet; mxnet.kv.create('dist_sync')"
    command = ["sh", "-c", '[ $HVDGLUON_RANK = 1 ] || "$0" -c "$1"', sys.executable, code]
    with pytest.raises(ProcessFailedError, match="worker 1 exited with status 0 while"):
        run_job(JobSpec(command, 2, "kvstore", stock_servers=True, bandwidth=1e8), timeout=TIMEOUT)


@needs_rights
def test_labs_run_side_by_side_each_with_its_own_ranks():
    ranks = "$HOROVOD_LOCAL_RANK/$HOROVOD_LOCAL_SIZE $HOROVOD_CROSS_RANK/$HOROVOD_CROSS_SIZE"
    script = f"sleep 0.5; echo {ranks} $HOROVOD_HOSTNAME $(readlink /proc/self/ns/net)"
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(words_by_rank, script, 3, **settings)
            for settings in ({"bandwidth": 1e8}, {"lab_hosts": (1, 2)})
        ]
        apart, grouped = (job.result() for job in jobs)
    assert [words[:2] for words in apart] == [["0/1", "0/3"], ["0/1", "1/3"], ["0/1", "2/3"]]
    assert [words[:2] for words in grouped] == [["0/1", "0/2"], ["0/2", "1/2"], ["1/2", "0/1"]]
    assert len({words[3] for words in apart}) == 3
    assert grouped[0][3] != grouped[1][3] == grouped[2][3]
    assert apart[0][2] == grouped[0][2]


@needs_rights
@pytest.mark.parametrize("bandwidth", [1e5, 1e7, 1e10, 1e12])
def test_both_ends_of_each_link_are_shaped_and_no_route_leads_out(bandwidth):
    def show(namespace, tool, subject):
        command = [find_tool(tool), "-json", subject]
        return json.loads(namespace.call(lambda: subprocess.check_output(command)))

    with contextlib.closing(Lab(2, Link(bandwidth))) as lab:
        for address, namespace in lab.namespaces.items():
            queues = [queue for queue in show(namespace, "tc", "qdisc") if queue["kind"] == "tbf"]
            links = 2 if address == lab.hub.address else 1
            assert [8 * queue["options"]["rate"] for queue in queues] == [bandwidth] * links
            assert [route["dst"] for route in show(namespace, "ip", "route")] == ["198.18.0.0/24"]


@needs_rights
@pytest.mark.parametrize("script", ["true", "[ $HVDGLUON_RANK = 0 ] && exec sleep 60"])
def test_the_launcher_lets_go_of_the_lab_after_success_and_failure(script):
    me = psutil.Process()
    words_by_rank("true", 1)  # imports may open files
    before = machine_state(), namespaces_held_by(me), me.num_fds()
    with contextlib.nullcontext() if script == "true" else pytest.raises(ProcessFailedError):
        words_by_rank(script, 2, bandwidth=1e8, latency=0.001)
    time.sleep(0.1)  # a joined thread lingers in /proc for a moment
    assert (machine_state(), namespaces_held_by(me)) == before[:2]
    assert me.num_fds() <= before[2]


@needs_rights
def test_the_lab_goes_with_a_killed_launcher():
    before, own = machine_state(), namespaces_held_by(psutil.Process())
    command = [*RUN, "100Mbit", "sh", "-c", "setsid sleep 60 & echo ready; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert all(b"ready" in launcher.stdout.readline() for _ in range(2))
        job = psutil.Process(launcher.pid).children(recursive=True)
        hosts = set().union(*map(namespaces_held_by, job))
        [hub] = namespaces_held_by(launcher) - hosts - own
        assert len(hosts - own) == 2
        assert machine_state() == before
        # A link goes when the namespace at either end does, so the hub shows the hosts' fate.
        links = Path(f"/proc/{launcher.pid}/fd").iterdir()
        with open(next(link for link in links if os.readlink(link) == hub)) as held:
            path = f"/proc/{os.getpid()}/fd/{held.fileno()}"
            listing = ["nsenter", f"--net={path}", find_tool("ip"), "link", "show", "type", "veth"]
            assert subprocess.check_output(listing)
            launcher.kill()
            deadline = time.monotonic() + 20
            while subprocess.check_output(listing):
                assert time.monotonic() < deadline, "The hosts' namespaces are still there."
                time.sleep(0.05)
    assert machine_state() == before


@needs_rights  # it takes rights to give one up
@pytest.mark.parametrize("capability", ["sys_admin", "net_admin"])
def test_missing_rights_are_named(capability):
    without = ["setpriv", f"--bounding-set=-{capability}", f"--inh-caps=-{capability}"]
    result = subprocess.run([*without, *RUN, "1Gbit", "true"], capture_output=True, text=True)
    assert result.returncode == 2
    assert f"CAP_{capability.upper()}" in result.stderr
    assert "Traceback" not in result.stderr


@needs_rights
def test_a_missing_tool_is_named(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(UsageError, match="Install iproute2"):
        check_available()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bandwidth": 100}, "no links of 100bit.*from 100kbit"),
        ({"bandwidth": float("nan")}, "from 100kbit"),
        ({"bandwidth": "100Mbit"}, "must be a number"),
        ({"latency": 3}, "up to 2000ms"),
        ({"latency": 0.001, "jitter": 0.002}, "Raise --latency"),
        ({"loss": 0.5}, "up to 20%"),
        ({"lab_hosts": (2, 1)}, "add up to the 2 workers"),
        ({"lab_hosts": (2, 0)}, "1 or more"),
        ({"lab_hosts": 2}, "each host's workers"),
        ({"bandwidth": 1e8, "workers": 300}, "at most 253 hosts"),
    ],
)
def test_a_lab_that_cannot_be_right_is_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        run_job(JobSpec(**{"command": ["true"], "workers": 2, **settings}))
