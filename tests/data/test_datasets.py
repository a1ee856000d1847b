import gzip
import hashlib
import http.server
import io
import struct
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
from PIL import Image

from hvdgluon.data.datasets import download, images, load_data, public
from hvdgluon.errors import HvdgluonError, UsageError

PIXELS = np.random.RandomState(0).randint(0, 256, (30, 3, 6, 5)).astype(np.uint8)
LABELS = np.arange(30) % 3


def stacked(samples):
    inputs, labels = zip(*(samples[index] for index in range(len(samples))), strict=True)
    return np.stack(inputs), np.array(labels)


def load_arrays(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return load_data(str(folder / "data.npz"))


def assert_same(data, expected):
    for ours, theirs in ((data.train, expected.train), (data.test, expected.test)):
        np.testing.assert_allclose(stacked(ours)[0], stacked(theirs)[0], atol=1e-5)
        np.testing.assert_array_equal(stacked(ours)[1], stacked(theirs)[1])


def test_digits_holds_out_a_fifth_of_every_class():
    data = load_data("digits")
    assert (data.shape, data.classes) == ((1, 8, 8), 10)
    assert sorted([*data.train.rows, *data.test.rows]) == list(range(1797))
    assert set(np.bincount(stacked(data.test)[1])) <= {35, 36, 37}
    inputs, _ = stacked(data.train)
    assert inputs.dtype == np.float32
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=1e-3)


@pytest.mark.skipif(not public.DEBIAN_FASHION_MNIST.exists(), reason="no dataset-fashion-mnist")
def test_fashion_mnist_comes_from_the_debian_package():
    data = load_data("fashion-mnist")
    assert (len(data.train), len(data.test), data.shape) == (60000, 10000, (1, 28, 28))
    assert [data.train[index][1] for index in range(4)] == [9, 0, 0, 3]


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": PIXELS, "Y": LABELS},
        {"arr_0": PIXELS, "arr_1": LABELS},
        {"images": PIXELS.transpose(0, 2, 3, 1), "labels": LABELS[:, None]},
        {"data": PIXELS / 255.0, "target": LABELS.astype(np.float32)},
        {"x_train": PIXELS, "y_train": LABELS * 10 - 1},
        {"trainX": PIXELS, "trainY": np.eye(3)[LABELS]},
        {"x": PIXELS, "y": np.array(["ant", "bee", "cat"])[LABELS]},
    ],
    ids=lambda arrays: "-".join(arrays),
)
def test_npz_spellings_give_the_same_samples(tmp_path, arrays):
    assert_same(load_arrays(tmp_path, **arrays), load_arrays(tmp_path, x=PIXELS, y=LABELS))


@pytest.mark.parametrize("keys", [("x_test", "y_test"), ("val_images", "val_labels")])
def test_a_test_split_takes_the_training_split_s_classes_and_scaling(tmp_path, keys):
    flat = PIXELS.reshape(30, -1)
    test = dict(zip(keys, (flat[2::3], LABELS[2::3] + 5), strict=True))
    data = load_arrays(tmp_path, x_train=flat, y_train=LABELS + 5, **test)
    assert (len(data.train), data.shape, data.class_names) == (30, (90,), ["5", "6", "7"])
    np.testing.assert_array_equal(stacked(data.test)[0], stacked(data.train)[0][2::3])
    assert set(stacked(data.test)[1]) == {2}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, "holds a, b. Name the arrays x and y"),
        ({"a": PIXELS, "ids": LABELS, "y": LABELS}, "holds a, ids, y. Name the arrays"),
        ({"x": PIXELS, "y": LABELS[1:]}, "30 samples and 29 labels"),
        ({"x": PIXELS, "y": LABELS / 2}, "label 0.5"),
        ({"x": PIXELS, "y": LABELS * 0}, "at least two"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "at least two"),
        ({"x": np.full((30, 2), np.nan), "y": LABELS}, "Sample 0 .* NaN"),
        ({"x": PIXELS.astype(object), "y": LABELS}, "pickles"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS}, "no y_test"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS, "y_test": LABELS + 1}, r"lacks: \[3\]"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS[:, :1], "y_test": LABELS}, "same shape"),
    ],
)
def test_a_bad_npz_names_its_fault(tmp_path, arrays, message):
    with pytest.raises(UsageError, match=message):
        load_arrays(tmp_path, **arrays)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("fashion_mnist", "Did you mean fashion-mnist"),
        ("", "Unknown data set"),
        ("absent.npz", "no file or folder"),
        ("text.npz", "numpy.savez"),
        ("text.rec", "im2rec"),
        ("text.csv", "Cannot train on"),
        (".", "no class folders"),
        ("absent:load", "no module 'absent'"),
        ("absent.py:load", "no file"),
        ("os:absent", "no function 'absent'"),
        ("os:getcwd", "returned a str"),
    ],
)
def test_a_bad_source_names_its_fault(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("text.npz", "text.rec", "text.csv"):
        (tmp_path / name).write_text("these are not samples")
    with pytest.raises(UsageError, match=message):
        load_data(source)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(file, "png")
    return file.getvalue()


def save_image(path, mode="RGB", size=(8, 8), colour="black"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


@pytest.mark.parametrize("in_memory_bytes", [0, images.IN_MEMORY_BYTES])
def test_an_untidy_image_folder(tmp_path, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(images, "IN_MEMORY_BYTES", in_memory_bytes)
    save_image(tmp_path / "train/dark/a.JPG", size=(20, 8))
    save_image(tmp_path / "train/dark/more/b.png", "L")
    save_image(tmp_path / "train/light/clear.png", "RGBA", (9, 12), (0, 0, 0, 0))
    save_image(tmp_path / "train/light/deep.png", "I;16", colour=65535)
    save_image(tmp_path / "train/.ipynb_checkpoints/a.png")
    save_image(tmp_path / "val/light/a.bmp", colour="white")
    save_image(tmp_path / "test/unlabelled.png")
    for stray in ("README", "train/dark/._a.JPG", "train/dark/Thumbs.db"):
        (tmp_path / stray).write_text("stray")

    data = load_data(str(tmp_path))

    assert (data.shape, data.class_names) == ((3, 8, 8), ["dark", "light"])
    inputs, labels = stacked(data.train)
    assert inputs.mean((1, 2, 3)) == pytest.approx([-1, -1, 1, 1])
    assert (labels.tolist(), stacked(data.test)[1].tolist()) == ([0, 0, 1, 1], [1])


def test_a_class_may_be_called_train_and_a_broken_image_is_named(tmp_path):
    for name in ("train/a.png", "train/b.png", "bus/a.png", "bus/b.png"):
        save_image(tmp_path / name, "L")
    data = load_data(str(tmp_path))
    assert (data.shape, data.class_names, len(data.test)) == ((1, 8, 8), ["bus", "train"], 2)
    (tmp_path / "bus/b.png").write_text("<html>")
    with pytest.raises(UsageError, match=r"bus/b\.png is not an image"):
        load_data(str(tmp_path))


def write_records(path, *, indexed):
    if indexed:
        writer = mx.recordio.MXIndexedRecordIO(str(path.with_suffix(".idx")), str(path), "w")
    else:
        writer = mx.recordio.MXRecordIO(str(path), "w")
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS.tolist(), strict=True)):
        # An id that spells the magic number makes the writer cut the record in two.
        header = mx.recordio.IRHeader(0, [label] if index % 2 else label, 0xCED7230A, 0)
        record = mx.recordio.pack(header, png(pixels))
        writer.write_idx(index, record) if indexed else writer.write(record)
    writer.close()


@pytest.mark.parametrize("indexed", [False, True])
def test_recordio_gives_back_what_mxnet_wrote(tmp_path, indexed):
    path = tmp_path / "pets_train.rec"
    write_records(path, indexed=indexed)
    assert_same(load_data(str(path)), load_arrays(tmp_path, x=PIXELS, y=LABELS))
    write_records(tmp_path / "pets_val.rec", indexed=indexed)
    assert len(load_data(str(path)).test) == len(load_data(str(tmp_path)).test) == 30
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match="cut short"):
        load_data(str(path))


USER_DATA = """
import numpy as np
from mxnet import gluon, nd
x, y = np.full((10, 5, 6, 3), 255, np.uint8), np.arange(10) % 2
def arrays(): return nd.array(x), nd.array(y)
def split_arrays(): return (x, y), (x[:4], y[:4])
def dataset(): return gluon.data.ArrayDataset(x, y)
def datasets(): return dataset(), dataset().take(4)
def broken(): return 1 / 0
"""


@pytest.mark.parametrize("module", ["own_data", "own_data.py"])
def test_the_user_s_function(tmp_path, monkeypatch, module):
    (tmp_path / "own_data.py").write_text(USER_DATA)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    sizes = {"arrays": (8, 2), "split_arrays": (10, 4), "dataset": (8, 2), "datasets": (10, 4)}
    for function, expected in sizes.items():
        data = load_data(f"{module}:{function}")
        assert (len(data.train), len(data.test), data.shape) == (*expected, (3, 5, 6))
    assert data.train[0][0].max() == 1
    with pytest.raises(UsageError, match=r"ZeroDivisionError.*own_data\.py:9"):
        load_data(f"{module}:broken")
    del sys.modules["own_data"]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    files, requests = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            time.sleep(0.05)  # long enough for rival downloads to overlap
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HVDGLUON_DATA_MIRROR", url)
    monkeypatch.setenv("HVDGLUON_CACHE", str(tmp_path))

    def publish(path, content):
        files[path] = content
        return hashlib.md5(content).hexdigest()

    def stop():
        server.shutdown()
        server.server_close()
        thread.join()

    yield SimpleNamespace(url=url, publish=publish, requests=requests, stop=stop)
    stop()


def test_rivals_download_once_and_a_damaged_copy_is_replaced(mirror):
    md5 = mirror.publish("/set/file", b"content")
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: download.fetch("set", "file", md5, []), range(4)))
    assert (path.read_bytes(), len(mirror.requests)) == (b"content", 1)
    path.write_bytes(b"cont")
    assert download.fetch("set", "file", md5, []).read_bytes() == b"content"


def test_a_wrong_file_is_never_kept_and_the_next_site_is_tried(mirror, monkeypatch, tmp_path):
    monkeypatch.delenv("HVDGLUON_DATA_MIRROR")
    md5 = mirror.publish("/good/file", b"content")
    mirror.publish("/bad/file", b"a login page")
    sites = [f"{mirror.url}/{site}" for site in ("gone", "bad", "good")]
    with pytest.raises(HvdgluonError, match=r"Not Found.*does not match"):
        download.fetch("set", "file", md5, sites[:2])
    assert [path.name for path in (tmp_path / "datasets/set").iterdir()] == ["file.lock"]
    assert download.fetch("set", "file", md5, sites).read_bytes() == b"content"


def test_offline_the_error_gives_the_cure(mirror, tmp_path):
    mirror.stop()
    with pytest.raises(HvdgluonError, match=f"refused.*Copy the file into {tmp_path}"):
        load_data("mnist")


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_downloaded_idx_files(mirror, monkeypatch, tmp_path, name):
    monkeypatch.setattr(public, "DEBIAN_FASHION_MNIST", tmp_path / "absent")
    checksums = public.MNIST_FILES if name == "mnist" else public.FASHION_MNIST_FILES
    arrays = {"x": PIXELS[:, 0], "y": LABELS, "x_test": PIXELS[:9, 1], "y_test": LABELS[:9]}
    for file, array in zip(list(checksums), arrays.values(), strict=True):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        content = gzip.compress(header + array.astype(np.uint8).tobytes())
        monkeypatch.setitem(checksums, file, mirror.publish(f"/{name}/{file}", content))
    assert_same(load_data(name), load_arrays(tmp_path, **arrays))


def test_downloaded_cifar10(mirror, monkeypatch, tmp_path):
    pixels = np.resize(PIXELS, (30, 3, 32, 32))
    rows = np.column_stack([LABELS, pixels.reshape(30, -1)]).astype(np.uint8)
    batches = {"data_batch_2": rows[10:20], "test_batch": rows[20:], "data_batch_1": rows[:10]}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, batch in batches.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = batch.size
            tar.addfile(member, io.BytesIO(batch.tobytes()))
    md5 = mirror.publish("/cifar10/cifar-10-binary.tar.gz", archive.getvalue())
    monkeypatch.setattr(public, "CIFAR10_MD5", md5)
    arrays = {"x": pixels[:20], "y": LABELS[:20], "x_test": pixels[20:], "y_test": LABELS[20:]}
    assert_same(load_data("cifar10"), load_arrays(tmp_path, **arrays))
