"""A job whose rank fails ends, and names that rank. The stock engines hang."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from conformance.world import World, batches, mlp

import hvdgluon as hg
from hvdgluon.launch import JobSpec, run_job
from hvdgluon.launch.failures import ProcessFailedError

SCRIPT = """
import os, signal, sys, time
import hvdgluon as hg
from mxnet import autograd, gluon, nd

early_exit = sys.exit  # as in sys.exit(main())
job = hg.init()
net = gluon.nn.Dense(2, in_units=3)
net.initialize()
trainer = hg.Trainer(net.collect_params(), "sgd")
for step in range(100):
    if step == 3 and job.rank == 1:
        print("the fault fires")
        {fault}
    with autograd.record():
        loss = net(nd.ones((1, 3)))
    loss.backward()
    trainer.step(1)
"""


@pytest.mark.parametrize(
    ("backend", "fault", "status", "words"),
    [
        ("kvstore", "raise KeyError('no such label')", 1, "no such label"),
        ("kvstore", "os.kill(os.getpid(), signal.SIGKILL)", -9, "SIGKILL"),
        ("kvstore", "early_exit(3)", 3, "status 3"),
        ("kvstore", "sys.exit(4)", 4, "status 4"),
        ("horovod", "raise SystemExit(5)", 5, "status 5"),
        ("horovod", "raise KeyError('no such label')", 1, "no such label"),
        ("horovod", "os.kill(os.getpid(), signal.SIGKILL)", -9, "SIGKILL"),
    ],
)
def test_a_failing_worker_ends_the_job(backend, fault, status, words):
    spec = JobSpec([sys.executable, "-c", SCRIPT.format(fault=fault)], 2, backend)
    with pytest.raises(ProcessFailedError, match=words) as caught:
        run_job(spec, output=lambda line: None, timeout=60)
    assert (caught.value.role, caught.value.rank, caught.value.status) == ("worker", 1, status)
    assert "the fault fires" in caught.value.last_lines


DIES_IN_A_QUEUED_STEP = """
import os, signal
import hvdgluon as hg
from conformance.overlap import GATE, gated_backward
from conformance.world import World, batches, mlp

world = World(2, None, {})
net = world.initialize(mlp())
trainer = world.trainer(net)
world.train(net, trainer)
if world.rank == 1:
    GATE.clear()
trainer.step(gated_backward(world, net, batches()[0]))
if world.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
trainer.step(0)
"""


@pytest.mark.parametrize(
    ("backend", "shared"), [("horovod", "0"), ("horovod", "1"), ("kvstore", "0")]
)
def test_a_peer_that_is_lost_after_step_has_returned_ends_the_job(backend, shared):
    path = str(Path(__file__).parents[1])
    env = {"HVDGLUON_OVERLAP": "1", "HVDGLUON_SHARED_MEMORY": shared, "PYTHONPATH": path}
    spec = JobSpec([sys.executable, "-c", DIES_IN_A_QUEUED_STEP], 2, backend, env=env)
    with pytest.raises(ProcessFailedError, match="SIGKILL") as caught:
        run_job(spec, output=lambda line: None, timeout=60)
    assert (caught.value.role, caught.value.rank) == ("worker", 1)


@pytest.mark.parametrize("backend", ["horovod", "kvstore"])
def test_a_worker_that_finishes_early_ends_the_job(backend):
    spec = JobSpec([sys.executable, "-c", SCRIPT.format(fault="break")], 2, backend)
    with pytest.raises(ProcessFailedError, match=r"ended on rank 1.*trainer\.join"):
        run_job(spec, output=lambda line: None, timeout=60)


def stall():
    job = hg.init()
    job.barrier()
    hg.init(timeout=2)
    if job.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    job.barrier()


@pytest.mark.parametrize(
    ("backend", "shared"), [("horovod", "0"), ("kvstore", "0"), ("horovod", "1")]
)
def test_a_rank_that_stalls_is_named(backend, shared):
    with pytest.raises(ProcessFailedError, match=r"waited 2 s in barrier\(\) for rank 1\. "):
        hg.spawn(stall, 2, backend, env={"HVDGLUON_SHARED_MEMORY": shared}, timeout=60)


def stop_on_request():
    world = World(2, None, {})
    net = world.initialize(mlp())
    trainer = world.trainer(net)
    with trainer.join():
        for batch in batches([12] * (3 if world.rank else 9)):
            trainer.step(world.backward(net, batch))
            if trainer.should_stop:
                break
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    print(f"stopped: {trainer.should_stop}, after {trainer.stats['steps']} steps")
    world.barrier()
    time.sleep(60)


def test_sigterm_stops_all_ranks_at_one_step_and_the_grace_period_ends(capfd):
    with pytest.raises(ProcessFailedError, match=r"(?s)worker 1 .*status 143.*2 s after SIGTERM"):
        hg.spawn(stop_on_request, 2, env={"HVDGLUON_GRACE_SECONDS": "2"}, timeout=50)
    assert capfd.readouterr().out.count("stopped: True, after 4 steps") == 2


FAILS_IN_ITS_LAST_STEP = """
import sys, warnings
stock_exit = sys.exit
import hvdgluon as hg
assert sys.exit is stock_exit
from mxnet import autograd, gluon, nd

warnings.simplefilter("error", RuntimeWarning)
net = gluon.nn.Dense(2, in_units=3)
net.initialize()
trainer = hg.Trainer(net.collect_params(), "sgd")
for x in (nd.ones((1, 3)), nd.ones((1, 3)), nd.ones((1, 3)) / 0):
    with autograd.record():
        loss = net(x)
    loss.backward()
    trainer.step(1)
print("the script has ended")
"""


@pytest.mark.parametrize(("backend", "workers"), [("local", 1), ("horovod", 2), ("kvstore", 2)])
def test_an_error_in_the_last_queued_step_fails_the_job(backend, workers):
    script = FAILS_IN_ITS_LAST_STEP
    spec = JobSpec([sys.executable, "-c", script], workers, backend, env={"HVDGLUON_OVERLAP": "1"})
    with pytest.raises(ProcessFailedError, match=r"(?s)script has ended.*last step has failed"):
        run_job(spec, output=lambda line: None, timeout=60)
