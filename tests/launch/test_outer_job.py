"""Reading other launchers' variables, and the meeting of ranks that have no launcher of ours."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Interface

import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis_server import free_port, wait_until

from hvdgluon.errors import JobError, UsageError
from hvdgluon.launch import addresses, meeting
from hvdgluon.launch.outer import endpoint, gathering, key
from hvdgluon.launch.outer_job import OuterJob, engine, mark_as_joined, outer_job


def variables(text):
    return dict(word.split("=") for word in text.split())


def set_variables(monkeypatch, text):
    for name, value in variables(text).items():
        monkeypatch.setenv(name, value)


BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"
STEP = f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"
MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=1"
TORCH = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=localhost MASTER_PORT=29500"
HOROVOD = "HOROVOD_RANK=0 HOROVOD_GLOO_RENDEZVOUS_PORT=1"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", None),
        ("RANK=16", None),
        (BATCH, None),
        (f"{BATCH} WORLD_SIZE=4 MASTER_ADDR=n1 MASTER_PORT=1", None),
        (f"{STEP} SLURM_STEP_ID=4294967290", None),
        (f"{STEP} SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", None),
        (f"{STEP} HVDGLUON_ALONE=1", None),
        (f"{STEP} HVDGLUON_RANK=0", None),
        (f"{STEP} {HOROVOD}", None),
        (f"{TORCH} DMLC_ROLE=server", None),
        (f"{STEP} OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0", None),
        (STEP, ("srun", 3, 4)),
        (f"{STEP} PMI_RANK=3 PMI_SIZE=4", ("srun", 3, 4)),
        (f"{STEP} PMIX_RANK=3", ("srun", 3, 4)),
        (f"{STEP} {TORCH} RANK=0 WORLD_SIZE=4", ("srun", 3, 4)),
        (f"{STEP} {MPI}", ("mpirun", 1, 2)),
        (f"{MPI} {TORCH} RANK=0 WORLD_SIZE=1", ("mpirun", 1, 2)),
        (TORCH, ("torchrun", 5, 8)),
        (f"{STEP} {MPI} {TORCH} TORCHELASTIC_RUN_ID=none", ("torchrun", 5, 8)),
        (f"{STEP} PMI_RANK=6 PMI_SIZE=8", ("mpiexec", 6, 8)),
    ],
)
def test_the_innermost_launcher_describes_the_job(text, expected):
    job = outer_job(variables(text))
    assert (job and (job.launcher, job.rank, job.size)) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("WORLD_SIZE=2", "RANK is not set"),
        ("WORLD_SIZE=2 RANK=2", "RANK is '2'.* from 0 to 1"),
        ("WORLD_SIZE=two RANK=0", "WORLD_SIZE is 'two'"),
        ("WORLD_SIZE=2 RANK=0", "MASTER_ADDR is not set"),
        (f"{TORCH} MASTER_PORT=70000", "MASTER_PORT is '70000'"),
        (f"{TORCH} MASTER_ADDR=localhost:29500", "host name or an IPv4 address"),
        (f"{STEP} SLURM_STEP_NODELIST=n[2-1]", "SLURM_STEP_NODELIST"),
        ("PMI_SIZE=2 PMI_RANK=0", "other than Open MPI"),
        ("PMIX_RANK=0", "PMIx launcher"),
    ],
)
def test_a_job_that_cannot_start_is_refused(monkeypatch, text, words):
    set_variables(monkeypatch, text)
    with pytest.raises(UsageError, match=words):
        endpoint.find_leader(outer_job(), 1)


@given(
    st.sampled_from([("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]),
    st.one_of(st.integers(-1, 9).map(str), st.text("01 -x.\r²", max_size=3)),
    st.integers(2, 8),
)
def test_several_tasks_never_become_a_job_of_one(names, rank, size):
    env = {names[0]: rank, names[1]: f" {size}\r", "SLURM_STEP_ID": "0"}
    try:
        job = outer_job(env)
    except UsageError:
        assert rank not in map(str, range(size))
    else:
        assert (job.rank, job.size) == (int(rank), size)


@pytest.mark.parametrize("text", [STEP, MPI, TORCH, f"{STEP} {HOROVOD}", "DMLC_ROLE=worker"])
def test_a_ranks_child_is_alone_unless_a_launcher_starts_it(monkeypatch, text):
    set_variables(monkeypatch, f"{text} HVDGLUON_JOINED=")
    assert engine() != "local"
    mark_as_joined()
    env = dict(os.environ)
    assert engine(env) == "local"
    assert engine(env | variables("RANK=1 WORLD_SIZE=2")) == "local"  # as set for a logger
    assert outer_job(env | variables(f"{STEP} SLURM_STEP_ID=1")).launcher == "srun"
    assert engine(env | variables(f"{HOROVOD} HOROVOD_GLOO_RENDEZVOUS_PORT=2")) == "horovod"


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (["10.0.0.1/24", "10.0.0.1/24"], "127.0.0.1"),
        (["172.17.0.1/16 10.0.0.1/24", "172.17.0.1/16 10.0.0.2/24"], "10.0.0.1"),
        (["192.168.0.1/24 10.0.0.1/24", "10.0.0.2/24"], "10.0.0.1"),
        (["10.0.0.1/32", "10.0.1.1/32"], "10.0.0.1"),
    ],
)
def test_under_mpirun_the_leader_listens_where_the_others_reach_it(hosts, expected):
    assert endpoint.choose_address([[*map(IPv4Interface, h.split())] for h in hosts]) == expected


@pytest.mark.parametrize("name", ["HOROVOD_GLOO_IFACE", "DMLC_INTERFACE"])
def test_a_named_interface_is_used_or_refused(monkeypatch, name):
    monkeypatch.setenv(name, "lo")
    assert addresses.outward_address() == "127.0.0.1"
    monkeypatch.setenv(name, "ib9")
    with pytest.raises(UsageError, match=rf"'ib9'.*{name} from: .*lo \(127"):
        addresses.requested_address()


def test_the_users_key_is_made_once_and_counts_only_while_it_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(key, "_ON_EVERY_HOST", tmp_path)
    with ThreadPoolExecutor(4) as threads:
        (made,) = set(threads.map(lambda _: key.user_key(), range(4)))
    (path,) = (tmp_path / "hvdgluon").iterdir()
    assert (len(made), path.read_bytes()) == (64, made)
    path.chmod(0o644)
    assert key.user_key() == next(tmp_path.glob("*.key")).read_bytes() != made
    next(tmp_path.glob("*.key")).chmod(0o644)
    with pytest.raises(UsageError, match="HVDGLUON_SECRET"):
        key.user_key()


def test_the_agents_of_torchrun_may_count_their_restarts_differently():
    envs = [variables(f"{TORCH} TORCHELASTIC_RESTART_COUNT={count}") for count in (0, 1)]
    assert len({outer_job(env).identity(env) for env in envs}) == 1


class Ranks(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(8)
        self.ports = [free_port() for _ in range(3)]

    def start(self, rank, size, identity="job", timeout=20, secret=b"key"):
        place = meeting.Endpoint(identity, "127.0.0.1", self.ports)
        job, own = OuterJob("torchrun", rank, size), {"from": f"{identity} {rank}"}
        ours = gathering.Gathering(job, place, lambda: secret, timeout)
        if rank:
            return self.submit(ours.attend, own)
        return self.submit(ours.lead, own, lambda said: said[::-1])

    def connect(self):
        def attempt():
            connection = socket.socket()
            refused = connection.connect_ex(("127.0.0.1", self.ports[0]))
            return connection.close() if refused else connection

        return wait_until(attempt)


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(gathering, "_LINGER_SECONDS", 0.2)
    with Ranks() as threads:
        yield threads


def test_two_jobs_with_the_same_ports_do_not_mix(ranks):
    leaders = [ranks.start(0, 2, name) for name in "ab"]
    with ranks.connect() as health_check:
        health_check.sendall(b"GET / HTTP/1.0\r\n\r\n")
    others = [ranks.start(1, 2, name) for name in "ab"]
    assert [rank.result()["from"] for rank in leaders + others] == ["a 1", "b 1", "a 0", "b 0"]


def test_a_second_rank_0_is_refused(ranks):
    first = ranks.start(0, 2)
    ranks.connect().close()
    with pytest.raises(UsageError, match="already leads this job"):
        ranks.start(0, 2).result()
    assert (ranks.start(1, 2).result()["from"], first.result()["from"]) == ("job 0", "job 1")


def test_a_stranger_takes_no_ranks_place(ranks, capsys):
    first = ranks.start(0, 2)
    with pytest.raises(UsageError, match=r"another secret.*openssl rand"):
        ranks.start(1, 2, secret=b"guess").result()
    assert (ranks.start(1, 2).result()["from"], first.result()["from"]) == ("job 0", "job 1")
    assert "Refused 127.0.0.1" in capsys.readouterr().err


def test_a_rank_that_comes_twice_fails_the_job(ranks):
    for rank in [ranks.start(number, 3) for number in (0, 1, 1)]:
        with pytest.raises(JobError, match="Two processes say that they are rank 1"):
            rank.result()


def test_a_rank_that_dies_while_it_waits_fails_the_job(ranks):
    leader = ranks.start(0, 3)
    ranks.connect().close()
    with pytest.raises(JobError, match="Timed out"):
        ranks.start(2, 3, timeout=0.1).result()
    with pytest.raises(JobError, match="Rank 2 went away"):
        leader.result()


def test_ranks_that_never_come_are_named(ranks):
    with pytest.raises(JobError, match=r"init\(\) for ranks 1, 2\."):
        ranks.start(0, 3, timeout=0.1).result()
    with pytest.raises(JobError, match=f"for the first rank, at 127.0.0.1:{ranks.ports[0]}"):
        ranks.start(1, 3, timeout=0.1).result()


@pytest.mark.system
def test_threads_can_be_limited_after_mxnet_is_loaded():
    code = """
import ctypes, mxnet
from hvdgluon.tensors.threads import limit_threads
lib = mxnet.base._LIB
get = lib["_ZN5mxnet6engine6OpenMP3GetEv"]
get.restype = ctypes.c_void_p
recommend = lib["_ZNK5mxnet6engine6OpenMP28GetRecommendedOMPThreadCountEb"]
lib.MXSetNumOMPThreads(64)
limit_threads(3)
print(recommend(ctypes.c_void_p(get()), True), lib.openblas_get_num_threads())
"""
    env = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).split() == [b"3", b"3"]


BEFORE_INIT = """
import subprocess, sys
import hvdgluon
from hvdgluon.launch.outer_job import engine
code = "from hvdgluon.launch.outer_job import engine; print(engine())"
print(engine(), subprocess.check_output([sys.executable, "-c", code], text=True).strip())
"""


@pytest.mark.parametrize("text", [STEP, MPI, TORCH, HOROVOD, "DMLC_ROLE=worker"])
def test_a_program_that_is_started_before_init_does_not_take_the_ranks_place(text):
    wrapper = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {BEFORE_INIT!r}])"
    env = os.environ | variables(text)
    said = subprocess.check_output([sys.executable, "-c", wrapper], env=env, text=True)
    assert said.split() == ["kvstore" if "DMLC" in text else "horovod", "local"]


def test_a_wrapper_that_has_taken_the_ranks_place_fails():
    train = "import hvdgluon; hvdgluon.init()"
    wrapper = f"import hvdgluon, subprocess, sys; subprocess.run([sys.executable, '-c', {train!r}])"
    env = os.environ | variables(TORCH)
    done = subprocess.run([sys.executable, "-c", wrapper], env=env, capture_output=True, text=True)
    assert (done.returncode, "it never called init()" in done.stderr) == (1, True), done.stderr
