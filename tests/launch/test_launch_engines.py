"""`spawn` and the launcher on real Horovod and ps-lite, with none of the library in the ranks."""

import os
import sys
import threading
import time

import psutil
import pytest

import hvdgluon as hg
from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch import JobSpec, ProcessFailedError, run_job
from hvdgluon.launch.cluster import Cluster
from hvdgluon.launch.hostfile import HostEntry

pytestmark = pytest.mark.timeout(120)
TIMEOUT = 90


def my_rank():
    return int(os.environ["HVDGLUON_RANK"])


def join(backend):
    """Returns a function that sums a number over the ranks."""
    import mxnet as mx

    if backend == "horovod":
        import horovod.mxnet as hvd

        hvd.init()
        assert hvd.rank() == my_rank()
        return lambda value: hvd.allreduce(mx.nd.array([value]), average=False).asscalar()

    store = mx.kv.create("dist_sync")
    store.init(0, mx.nd.zeros(1))

    def total(value):
        array = mx.nd.array([value])
        store.push(0, array)
        store.pull(0, array)
        return array.asscalar()

    return total


def sum_and_survey(backend, launcher_pid):
    total = join(backend)
    result = total(my_rank() + 1)
    launcher = psutil.Process(launcher_pid)
    job = [launcher, *launcher.children(recursive=True)]
    sockets = [socket for process in job for socket in process.net_connections("inet")]
    listening = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
    command_lines = " ".join(word for process in job for word in process.cmdline())
    assert os.environ.get("KVSTORE_SECRET", "\0") not in command_lines
    first_worker = int(total(0 if my_rank() else os.getpid()))  # nobody leaves during a survey
    del total  # the kvstore's final barrier
    if backend == "kvstore" and my_rank() == 1:
        while psutil.pid_exists(first_worker):
            time.sleep(0.05)
        time.sleep(5)  # longer than the launcher's patience with a worker that left early
    return my_rank(), result, listening


@pytest.mark.parametrize(
    ("backend", "servers", "listeners"), [("horovod", None, 1), ("kvstore", 2, 5)]
)
def test_ranks_meet_on_loopback_only_and_may_finish_apart(backend, servers, listeners):
    results = hg.spawn(
        sum_and_survey,
        2,
        backend,
        servers,
        args=(backend, os.getpid()),
        timeout=TIMEOUT,
        stock_servers=backend == "kvstore",
    )
    assert [(rank, total) for rank, total, _ in results] == [(0, 3), (1, 3)]
    for _, _, listening in results:
        assert len(listening) >= listeners
        assert set(listening) == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("leave", "words"),
    [
        ("raise KeyError('the cause')", "(?s)worker 1 exited with status 1.*the cause"),
        ("sys.exit(0)", "worker 1 exited with status 0 while other workers were waiting"),
    ],
)
def test_horovod_blames_the_culprit_though_its_peer_exits_first(leave, words):
    code = f"""
import atexit, os, sys, time
if os.environ["HVDGLUON_RANK"] == "1":
    atexit.register(time.sleep, 2)  # runs after Horovod's shutdown
import horovod.mxnet as hvd, mxnet as mx
hvd.init()
hvd.allreduce(mx.nd.ones(1)).asscalar()
if hvd.rank() == 1:
    {leave}
hvd.allreduce(mx.nd.ones(1)).asscalar()
"""
    with pytest.raises(ProcessFailedError, match=words):
        run_job(JobSpec([sys.executable, "-c", code], 2), timeout=TIMEOUT)


@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
def test_a_worker_that_never_joins_ends_the_job(backend):
    def train():
        if my_rank() == 0:
            join(backend)

    with pytest.raises(ProcessFailedError, match="worker 1 exited with status 0 while"):
        hg.spawn(train, 2, backend, timeout=TIMEOUT, stock_servers=backend == "kvstore")


with_and_without_an_agent = pytest.mark.parametrize(
    "cluster", [None, Cluster([HostEntry("localhost")])], ids=["local", "agent"]
)
JOIN = "import hvdgluon; hvdgluon.init()"
HANG_UP_SLOWLY = """
import os, socket, time
while (peer := socket.socket()).connect_ex(("127.0.0.1", int(os.environ["DMLC_PS_ROOT_PORT"]))):
    time.sleep(0.1)
time.sleep(1)
peer.close()
time.sleep(4)
print("done")
"""


def one_after_the_other(first, second):
    return ["sh", "-c", '"$0" -c "$1" && "$0" -c "$2"', sys.executable, first, second]


@with_and_without_an_agent
def test_a_second_program_of_a_kvstore_worker_is_told_that_the_job_is_over(cluster):
    spec = JobSpec(one_after_the_other(JOIN, JOIN), 2, "kvstore", cluster=cluster)
    with pytest.raises(ProcessFailedError, match="a second program has tried to join"):
        run_job(spec, timeout=TIMEOUT)


@with_and_without_an_agent
def test_a_kvstore_worker_may_hang_up_slowly_and_then_go_on(cluster):
    lines = []
    spec = JobSpec(one_after_the_other(JOIN, HANG_UP_SLOWLY), 2, "kvstore", cluster=cluster)
    run_job(spec, output=lines.append, timeout=TIMEOUT)
    assert {"[worker 0] done", "[worker 1] done"} <= set(lines)


def test_a_kvstore_worker_that_raises_skips_the_final_barrier():
    def train():
        total = join("kvstore")
        if my_rank() == 1:
            raise KeyError("the cause")
        total(1)

    with pytest.raises(ProcessFailedError, match=r"(?s)worker 1 exited with status 1.*the cause"):
        hg.spawn(train, 2, "kvstore", timeout=TIMEOUT, stock_servers=True)


def test_a_killed_server_is_named():
    def is_server(process):
        return process.environ().get("DMLC_ROLE") == "server" and process.children()

    def train(launcher_pid):
        while not (keepers := list(filter(is_server, psutil.Process(launcher_pid).children()))):
            time.sleep(0.05)
        keepers[0].children()[0].kill()
        time.sleep(60)

    with pytest.raises(ProcessFailedError, match="server 0 was killed by SIGKILL"):
        hg.spawn(train, 1, "kvstore", args=(os.getpid(),), timeout=TIMEOUT, stock_servers=True)


def test_spawn_returns_results_in_rank_order_and_imports_no_engine():
    def report(scale):
        time.sleep(0.2 * (2 - my_rank()))
        return my_rank() * scale, os.environ["GIVEN"], "mxnet" in sys.modules

    results = hg.spawn(report, 3, args=(10,), env={"GIVEN": "a b"}, timeout=TIMEOUT)
    assert results == [(0, "a b", False), (10, "a b", False), (20, "a b", False)]


@pytest.mark.parametrize(
    ("fn", "args", "error", "words"),
    [
        (None, (), UsageError, "needs a function"),
        (print, 5, UsageError, "must be a tuple"),
        (print, (threading.Lock(),), UsageError, "inside the function"),
        (lambda: threading.Lock(), (), JobError, "cannot send the result"),
        (sys.exit, (), JobError, "before its function returned"),
    ],
)
def test_spawn_explains_mistakes(fn, args, error, words):
    with pytest.raises(error, match=words):
        hg.spawn(fn, 1, "local", args=args, timeout=TIMEOUT)


def test_a_bystander_that_hides_its_error_is_not_blamed():
    code = """
import atexit, os, sys, time
import hvdgluon as hg
job = hg.init()
if job.rank == 1:
    from horovod.mxnet import shutdown
    shutdown()
    time.sleep(1)
    os._exit(3)
try:
    job.barrier()
except RuntimeError:
    sys.exit("error: something went wrong")
"""
    spec = JobSpec([sys.executable, "-c", code], 2, env={"HVDGLUON_SHARED_MEMORY": "0"})
    with pytest.raises(ProcessFailedError, match="worker 1 exited with status 3"):
        run_job(spec, timeout=TIMEOUT)
