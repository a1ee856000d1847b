"""RedisStore, and checkpoints in Redis, on a real server."""

import json
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
import redis
from async_models import assert_close, fit, optimizers, reference, seeded_mlp
from conformance.world import batches, mlp, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from redis_server import free_port, redis_server, wait_until

import hvdgluon as hg
from kvstore import RedisStore
from kvstore.redis import bundles
from kvstore.redis.connection import Connection


@pytest.fixture(scope="module")
def server():
    with redis_server("--proto-max-bulk-len", "1mb") as started:
        yield started


@pytest.fixture
def url(server):
    server[1].flushall()
    return server[0]


def test_a_net_round_trips_into_deferred_shapes(url):
    store, net, other = RedisStore(url, "net"), seeded_mlp(), mlp(deferred=True)
    other.initialize()
    with pytest.raises(FileNotFoundError):
        store.fetch(other.collect_params())
    assert [store.publish(net.collect_params()) for _ in range(2)] == [1, 2]
    assert store.fetch(other.collect_params()) == 2
    x = mx.nd.array(batches()[0][0])
    assert np.array_equal(other(x).asnumpy(), net(x).asnumpy())


def test_five_megabytes_pass_a_bulk_limit_of_one(url, server):
    tensor = mx.nd.random.normal(shape=(1250, 1000))
    with pytest.raises(redis.RedisError):
        server[1].set("whole", tensor.asnumpy().tobytes())
    RedisStore(url, "big").publish({"w": tensor})
    RedisStore(url, "big").fetch(copy := {"w": tensor.zeros_like()})
    assert np.array_equal(copy["w"].asnumpy(), tensor.asnumpy())


@settings(max_examples=40)
@given(
    name=st.text(min_size=1, max_size=8),
    tensors=st.dictionaries(
        st.text(max_size=5),
        arrays.arrays(
            st.sampled_from(["float16", "float32", "float64", "int32", "uint8"]),
            arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_any_arrays_round_trip_under_any_name(server, name, tensors):
    server[1].flushall()
    RedisStore(server[0], name).publish(tensors)
    copies = {key: np.zeros_like(array) for key, array in reversed(tensors.items())}
    RedisStore(server[0], name).fetch(copies)
    assert all(copies[key].tobytes() == array.tobytes() for key, array in tensors.items())
    with pytest.raises(FileNotFoundError):
        RedisStore(server[0], name + "}:weights").fetch(copies)


def test_readers_never_see_a_mixed_version(url, server):
    def model(value):
        return [np.full(size, value, np.float32) for size in (300_000, 7, 200_000)]

    store, done = RedisStore(url, "busy"), threading.Event()
    store.publish(model(1))

    def read():
        versions, copy = set(), model(0)
        while not done.is_set():
            versions.add(version := RedisStore(url, "busy").fetch(copy))
            assert all((part == version).all() for part in copy)
        return versions

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for version in range(2, 60):
                assert store.publish(model(version)) == version
        finally:
            done.set()
        assert all(len(reader.result()) > 1 for reader in readers)
    lasting = {key for key in server[1].keys() if server[1].ttl(key) < 0}  # noqa: SIM118
    assert lasting == {b"kvstore:{busy}:weights", b"kvstore:{busy}:version"}


def test_options_in_the_url_are_checked(url):
    with pytest.raises(ValueError, match="options after"):
        RedisStore(f"{url}?ssl_ca_cert=file")
    store = RedisStore(f"{url}?decode_responses=True")
    assert store.publish([np.ones(2)]) == store.fetch([np.zeros(2)])


def test_an_abandoned_upload_expires(url, server):
    upload = bundles.upload(Connection(url), None, {"part": b"123"})
    assert 0 < server[1].ttl(upload.key) <= 300


def test_another_model_or_a_newer_format_changes_nothing(url, server):
    store = RedisStore(url, "m")
    store.publish([np.ones(2), np.ones(3)])
    target = [np.zeros(2), np.zeros(4)]
    with pytest.raises(ValueError, match=r"another model: 1 is float64 \(3,\) there"):
        store.fetch(target)
    index = json.loads(server[1].hget("kvstore:{m}:weights", "index"))
    server[1].hset("kvstore:{m}:weights", "index", json.dumps(index | {"format": 99}))
    with pytest.raises(OSError, match="Upgrade"):
        store.fetch(target)
    server[1].delete("kvstore:{m}:weights")
    with pytest.raises(OSError, match="has lost the weights"):
        store.fetch(target)
    assert not target[0].any()


def test_a_full_or_evicting_redis_keeps_the_last_model():
    with redis_server("--maxmemory", "6mb") as (url, client):
        store, copy = RedisStore(url, "m"), [np.zeros(100_000)]
        store.publish([np.ones(100_000)])
        with pytest.raises(OSError, match="is full"):
            store.publish([np.zeros(3_000_000)])
        client.config_set("maxmemory-policy", "volatile-lru")
        with pytest.raises(OSError, match=r"evicted|is full"):
            store.publish([np.zeros(3_000_000)])
        assert store.fetch(copy) == 1
        assert copy[0].all()
        client.config_set("maxmemory-policy", "allkeys-lru")
        with pytest.raises(OSError, match="noeviction"):
            RedisStore(url, "m").publish(copy)


def test_tls_and_passwords_work_and_no_password_shows(tmp_path):
    key, certificate, port = str(tmp_path / "key"), str(tmp_path / "certificate"), free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names, *files], check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key]
    with redis_server(*tls, "--tls-auth-clients", "no", "--requirepass", "se/same"):
        address = f"127.0.0.1:{port}?ssl_ca_certs={certificate}"
        store = RedisStore(f"rediss://:se%2Fsame@{address}", "m")
        assert store.publish([np.ones(3)]) == store.fetch([np.zeros(3)]) == 1
        shown = [repr(store)]
        for wrong, message in (
            (f"rediss://:not-the-same@{address}", "refused the password"),
            (f"rediss://:se/same@{address}", "percent-encoded"),
            (f"rediss://:se%2Fsame@127.0.0.1:{port}", "certificate"),
            (f"redis://:se%2Fsame@127.0.0.1:{free_port()}", "Cannot reach"),
        ):
            with pytest.raises((OSError, ValueError), match=message) as caught:
                RedisStore(wrong, "m").publish([np.ones(3)])
            shown += traceback.format_exception(caught.value)
    assert "same" not in "".join(shown)


def test_a_url_is_a_checkpoint_target(url, server):
    target, data, net = f"{url}#run", batches((12,) * 4), seeded_mlp()
    trainer = hg.Trainer(net.collect_params(), *optimizers()["adam"])
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        hg.load_checkpoint(target, net, trainer)
    for step in range(3):
        fit(net, trainer, data[step : step + 1])
        hg.save_checkpoint(target, net, trainer, extra=step, keep=2, background=step == 1)
    assert len(server[1].keys("*:checkpoint:*")) == 2
    net = mlp()
    net.initialize()
    trainer = hg.Trainer(net.collect_params(), *optimizers()["adam"])
    assert hg.load_checkpoint(target, net, trainer) == 2
    fit(net, trainer, data[3:])
    assert_close(weights(net), reference("adam", data))


def test_a_failover_is_waited_out():
    with redis_server() as (url, client):
        net = seeded_mlp()
        client.replicaof("127.0.0.1", free_port())

        def promote():
            wait_until(lambda: "errorstat_READONLY" in client.info("errorstats"))
            client.replicaof("NO", "ONE")

        with ThreadPoolExecutor(1) as thread:
            promoted = thread.submit(promote)
            hg.save_checkpoint(url, net, extra=5)
            promoted.result()
        assert hg.load_extra(url) == 5
