"""AsyncTrainer(store=...) with `hvdgluon serve`. Each worker is a trainer with its own connection.

Only tests of the primary's death or command line start it as a process, which takes seconds.
"""

import base64
import contextlib
import gzip
import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from async_models import SUM, Sums, assert_close, fit, optimizers, reference, seeded_mlp
from conformance.world import backward, batches, mlp, weights
from paths import SAMPLES
from redis_server import free_port, primary, redis_server, serve_command, served, wait_until

import hvdgluon as hg
from hvdgluon.trainers.asynchronous import in_redis as redis_hub
from kvstore import RedisStore
from kvstore.redis import bundles
from kvstore.redis import queue as queues
from kvstore.redis.connection import Connection, StoreError


@pytest.fixture(scope="module")
def server():
    with redis_server("--proto-max-bulk-len", "1mb") as started:
        yield started


@pytest.fixture
def url(server, request):
    return f"{server[0]}#{request.node.name}"


def summing(url, **options):
    net = Sums()
    return net, hg.AsyncTrainer(net.collect_params(), *SUM, store=url, **options)


def stored_sum(url):
    net = Sums()
    RedisStore(url).fetch(net.collect_params())
    return net.value()


@pytest.mark.parametrize("name", optimizers())
def test_one_worker_equals_the_reference(url, name):
    net = seeded_mlp()
    with served(url):
        trainer = hg.AsyncTrainer(net.collect_params(), *optimizers()[name], store=RedisStore(url))
        fit(net, trainer)
        trainer.finish()
    assert_close(weights(net), reference(name))
    assert (trainer.stats["path"], trainer.stats["staleness"]) == ("redis", {0: 4})


def test_three_workers_sum_exactly_across_a_killed_primary(url):
    def work():
        job = hg.init()
        net, trainer = summing(url, pull_every=1 + 2 * job.rank)
        for _ in range(90):
            net.push(trainer, 100**job.rank)
        trainer.finish()
        return trainer.worker_id, trainer.stats["accepted"]

    def is_under_way():
        with contextlib.suppress(FileNotFoundError):
            return stored_sum(url) < -1000

    with ThreadPoolExecutor(1) as thread:
        with primary(url) as first:
            job = thread.submit(hg.spawn, work, 3, timeout=120)
            wait_until(lambda: is_under_way() or job.done())
        assert first.returncode == -9
        assert -909090 < stored_sum(url) < 0, "the kill came too late"
        with primary(url) as second:
            assert sorted(job.result()) == [(0, 90), (1, 90), (2, 90)]
            third = subprocess.run(serve_command(url), capture_output=True, text=True, timeout=60)
            second.terminate()
            assert "Stopped after 270 updates." in second.communicate(timeout=60)[0]
    assert stored_sum(url) == -909090
    assert third.returncode == 1
    assert third.stderr.startswith("hvdgluon: Another primary is already serving")


def test_averaging_equals_the_reference_and_goes_on_with_fewer(url, monkeypatch):
    monkeypatch.setattr(queues, "LEASE_SECONDS", 2.0)
    data, nets = batches((12,) * 5), [seeded_mlp() for _ in range(3)]
    # The second step gives one worker no samples. Then one finishes, and one falls silent.
    cuts = [(2, 8), (0, 5), (4, 8), (3, 12), (12, 12)]
    with served(url, average=3) as said, ThreadPoolExecutor(3) as threads:
        optimizer = optimizers()["sgd"]
        trainers = [hg.AsyncTrainer(net.collect_params(), *optimizer, store=url) for net in nets]
        for step, ((x, y), cut) in enumerate(zip(data, cuts, strict=True)):
            shares = list(zip(np.split(x, cut), np.split(y, cut), strict=True))[: min(3, 5 - step)]
            for net, share in zip(nets, shares, strict=False):
                if len(share[0]):
                    backward(net, *share)
            list(threads.map(lambda t, share: t.step(len(share[0])), trainers, shares))
            if step == 2:
                trainers[2].finish()
            if step == 3:
                trainers[1]._member.vanish()
    assert_close(weights(nets[0]), reference("sgd", data))
    assert [line[-7:] for line in said if "heartbeat" in line] == ["2 of 3.", "1 of 3."]


def test_a_late_worker_takes_the_model_and_a_stale_gradient_is_dropped(url):
    with served(url):
        (first, early), (second, late) = summing(url), summing(url, max_staleness=1)
        for _ in range(2):
            first.push(early, 1)
        second.push(late, 10)
        second.push(late, 100)
        with pytest.warns(RuntimeWarning, match="non-finite"):
            first.push(early, np.nan)
        third, _ = summing(url)
    assert first.value() == second.value() == third.value() == -102
    assert (late.stats["dropped"], late.stats["staleness"]) == (1, {0: 1, 2: 1})
    assert (early.worker_id, late.worker_id) == (0, 1)


def test_a_first_gradient_of_other_initial_weights_is_dropped(url):
    with served(url):
        first = seeded_mlp()
        hg.AsyncTrainer(first.collect_params(), "sgd", store=url)
        net = mlp(deferred=True)
        net.initialize()
        trainer = hg.AsyncTrainer(net.collect_params(), "sgd", store=url)
        fit(net, trainer, batches([12]))
    assert trainer.stats["dropped"] == 1
    assert all(map(np.array_equal, weights(net), weights(first)))


def test_a_worker_that_differs_is_refused(url):
    hg.AsyncTrainer(seeded_mlp().collect_params(), "sgd", {"momentum": 0.9}, store=url)
    wider = mlp(hidden=(11, 7))
    wider.initialize()
    for net, optimizer, message in (
        (wider, ("sgd", {"momentum": 0.9}), r"is \[11\] here and \[10\] there"),
        (seeded_mlp(), ("sgd", {"momentum": 0.5}), "optimizer.momentum is 0.5 here and 0.9 there"),
        (seeded_mlp(), ("adam", {}), "optimizer is Adam here and SGD there"),
    ):
        with pytest.raises(ValueError, match=message):
            hg.AsyncTrainer(net.collect_params(), *optimizer, store=url)
    with pytest.raises(ValueError, match="only its primary"):
        RedisStore(url).publish(wider.collect_params())


@contextlib.contextmanager
def dropping_answers(url):
    """A proxy that cuts the connection in place of every third answer to a push or a commit."""
    port, cuts = int(url.split(":")[2].split("#")[0]), []

    def relay(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=answer, args=(server, client), daemon=True).start()
            while data := client.recv(1 << 20):
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def answer(server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 20):
                if data in (b"$6\r\nqueued\r\n", b"$4\r\ndone\r\n"):
                    cuts.append(len(cuts) % 3 == 0)
                    if cuts[-1]:
                        client.shutdown(socket.SHUT_RDWR)
                client.sendall(data)

    def accept(listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=quietly, args=listener.accept()[:1], daemon=True).start()

    def quietly(client):
        with contextlib.suppress(OSError):
            relay(client)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield url.replace(f":{port}", f":{listener.getsockname()[1]}"), cuts
        listener.shutdown(socket.SHUT_RDWR)


def test_a_lost_answer_neither_pushes_nor_commits_twice(url):
    with dropping_answers(url) as (proxied, cuts), served(proxied):
        net, trainer = summing(proxied)
        for _ in range(8):
            net.push(trainer, 1)
        trainer.finish()
    assert net.value() == -8
    assert sum(cuts) >= 6


def test_without_a_primary_the_queue_is_bounded_and_workers_give_up(url, server, monkeypatch):
    monkeypatch.setattr(redis_hub, "_NO_PRIMARY_SECONDS", 0.1)
    net, trainer = summing(url, pull_every=100)
    with pytest.raises(RuntimeError, match="hvdgluon serve"):
        for _ in range(10):
            net.push(trainer, 1)
    queue = queues.Queue(Connection(url))
    payloads = (bundles.upload(queue.connection, {}, {}) for _ in range(200))
    queued = sum(queue.push(worker, 1, payload, True) for worker, payload in enumerate(payloads, 1))
    assert queued + 4 == server[1].xlen(queue.connection.key("gradients")) == 128


def test_the_primary_resumes_from_its_checkpoint_when_redis_loses_all(url, server, tmp_path):
    data, net = batches((12,) * 6), seeded_mlp()
    with pytest.raises(OSError, match="has lost the model"), served(url, checkpoint=tmp_path):
        trainer = hg.AsyncTrainer(net.collect_params(), *optimizers()["adam"], store=url)
        fit(net, trainer, data[:3])
        server[1].flushall()
        with pytest.raises(OSError, match="has lost"):
            fit(net, trainer, data[3:])
        wait_until(lambda: (tmp_path / "latest").exists())
    plain = mlp()
    plain.load_parameters(str(tmp_path / "latest" / "weights.params"))
    assert_close(weights(plain), reference("adam", data[:3]))
    with served(url, checkpoint=tmp_path):
        net = seeded_mlp()
        fit(net, hg.AsyncTrainer(net.collect_params(), *optimizers()["adam"], store=url), data[3:5])
    trainer = hg.Trainer(plain.collect_params(), *optimizers()["adam"])
    hg.load_checkpoint(tmp_path, plain, trainer)
    assert_close(fit(plain, trainer, data[5:]), reference("adam", data))


@pytest.mark.parametrize("kind", ["sgd", "nag", "signum"])
def test_a_failed_commit_is_not_applied_again_from_the_checkpoint(url, kind, tmp_path, monkeypatch):
    def refuse(*_):
        raise StoreError("full")

    net, expected, optimizer = Sums(), Sums(), (kind, {"learning_rate": 1, "momentum": 0.5})
    plain = mx.gluon.Trainer(expected.collect_params(), *optimizer)
    for gradient in (1, 10):
        expected.push(plain, gradient)
    trainer = hg.AsyncTrainer(net.collect_params(), *optimizer, pull_every=9, store=url)
    with pytest.raises(OSError, match="full"), served(url, checkpoint=tmp_path):
        net.push(trainer, 1)
        trainer.finish()
        monkeypatch.setattr(queues.Queue, "commit", refuse)
        net.push(trainer, 10)
        wait_until(lambda: (tmp_path / "latest").exists())
    monkeypatch.undo()
    with served(url, checkpoint=tmp_path):
        trainer.finish()
    assert (net.value(), trainer.optimizer.num_update) == (expected.value(), 2)
    # The checkpoint of the failure has the optimizer's state from before the update too.
    net = Sums()
    resumed = hg.Trainer(net.collect_params(), *optimizer)
    hg.load_checkpoint(tmp_path / "checkpoint-000001", net, resumed)
    net.push(resumed, 10)
    assert net.value() == expected.value()


def test_the_primary_saves_to_a_url_for_a_net_in_numpy_mode(url):
    with served(url, checkpoint=f"{url}-saved"):
        net, trainer = summing(url)
        net.push(trainer, 3)
    mx.npx.set_np()
    try:
        hg.load_checkpoint(f"{url}-saved", net := Sums())
        assert mx.util.is_np_array()
        assert net.value() == -3
    finally:
        mx.npx.reset_np()


def test_a_class_that_the_primary_would_take_for_mxnets_is_refused(url):
    schedule = type("CosineScheduler", (mx.lr_scheduler.LRScheduler,), {})()
    for optimizer in (
        type("SGD", (mx.optimizer.SGD,), {})(),
        mx.optimizer.SGD(lr_scheduler=schedule),
    ):
        with pytest.raises(ValueError, match="another name"):
            hg.AsyncTrainer(Sums().collect_params(), optimizer, store=url)


def test_a_workers_checkpoint_moves_the_model_on_but_never_back(url, tmp_path):
    data = batches((12,) * 4)

    def join(url):
        net = seeded_mlp()
        return net, hg.AsyncTrainer(net.collect_params(), *optimizers()["adam"], store=url)

    with served(url):
        net, trainer = join(url)
        fit(net, trainer, data[:2])
        hg.save_checkpoint(tmp_path, net, trainer)
    with served(f"{url}-again"):
        net, trainer = join(f"{url}-again")
        hg.load_checkpoint(tmp_path, net, trainer)
        fit(net, trainer, data[2:3])
        with pytest.warns(RuntimeWarning, match="has had 3 updates"):
            hg.load_checkpoint(tmp_path, net, trainer)
        assert_close(fit(net, trainer, data[3:]), reference("adam", data))


@pytest.mark.parametrize("release", ["53bb248", "45790d6"])
def test_stored_data_of_each_release_trains_on(server, release):
    """The sample holds a model after one push of 1, a queued push of 10, and a checkpoint."""
    url, client = f"{server[0]}#sample", server[1]
    commands = json.loads(gzip.decompress((SAMPLES / release / "redis.json.gz").read_bytes()))
    client.flushdb()
    for key, command in commands.items():
        client.execute_command(*map(base64.b64decode, command))
        assert client.exists(key)
    net = Sums()
    assert hg.load_checkpoint(url, net) == "sample"
    assert net.value() == stored_sum(url) == -1
    with served(url):
        net, trainer = summing(url)
        net.push(trainer, 100)
    assert (net.value(), trainer.worker_id) == (-111, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["redis://:sesame@127.0.0.1:PORT"], "Cannot reach redis://127.0.0.1:"),
        (["http://:sesame@127.0.0.1:PORT"], "not a Redis URL"),
        (["URL", "--import", "no_such_module"], "Cannot import 'no_such_module'"),
        (["URL", "--average", "1000"], "--average 64 at most"),
    ],
)
def test_serve_refuses_bad_input_in_one_line(url, arguments, message):
    words = [word.replace("PORT", str(free_port())).replace("URL", url) for word in arguments]
    done = subprocess.run(serve_command(*words), capture_output=True, text=True, timeout=60)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode != 0
    assert message in line
    assert "sesame" not in line
