"""Pixel depths, orientation, precision and ids."""

import io
import struct
import sys
import zlib

import cv2
import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from PIL import Image

from hvdgluon.data.datasets import images, load_data
from hvdgluon.errors import UsageError
from hvdgluon.models import build_model

RANDOM = np.random.RandomState(0)
LABELS = np.arange(10) // 5
# The first class is darker, which scaling each image by its own range would hide.
GREY = RANDOM.randint(0, 256, (10, 6, 8)) // (4 - 3 * LABELS[:, None, None])
COLOUR = np.stack([GREY, GREY[:, ::-1] // 2, 255 - GREY], axis=-1)


def in_order(data):
    """All samples of a data set without a test split, in the order that they were saved."""
    found = {row: s[i][0] for s in (data.train, data.test) for i, row in enumerate(s.rows)}
    return np.stack([found[row] for row in sorted(found)])


def load_arrays(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return load_data(str(folder / "data.npz"))


def load_folder(root, files, suffix=".tif"):
    for number, content in enumerate(files):
        (folder := root / "images" / str(LABELS[number])).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}{suffix}").write_bytes(content)
    return load_data(str(root / "images"))


def load_records(root, files):
    writer = mx.recordio.MXRecordIO(str(root / "data.rec"), "w")
    for label, content in zip(LABELS.tolist(), files, strict=True):
        writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, label, 0, 0), content))
    writer.close()
    return load_data(str(root / "data.rec"))


def assert_read_as(root, files, expected, atol=1e-4):
    expected = in_order(load_arrays(root, images=expected, y=LABELS))
    for data in (load_folder(root, files), load_records(root, files)):
        np.testing.assert_allclose(in_order(data), expected, atol=atol)


def encode(values, dtype, kind="TIFF", mode=None, **options):
    image = Image.fromarray(values.astype(dtype))
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep_colour(values, suffix):
    order = [2, 1, 0, 3][: values.shape[2]]
    return cv2.imencode(suffix, values[..., order].astype("u2"))[1].tobytes()


def unsigned_tiff(values):
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))
    return encode(values.astype("u4").view("i4"), "i4").replace(signed, unsigned)


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


GREY_DEPTHS = {
    "10 bits in 16": lambda v: encode(v * 4, "u2"),
    "12 bits in 16": lambda v: encode(v * 16, "u2", "PNG"),
    "16 bits": lambda v: encode(v * 257, "u2", "PNG"),
    "16 bits, big-endian": lambda v: encode(v * 257, ">u2"),
    "16-bit PGM": lambda v: b"P5 8 6 1023 " + (v * 4).astype(">u2").tobytes(),
    "32 bits, signed": lambda v: encode((v - 128) << 24, "i4"),
    "32 bits, unsigned": lambda v: unsigned_tiff(v << 24),
    "32 bits, far from 0": lambda v: encode(v + 10**9, "i4"),
    "float to 1": lambda v: encode(v / 255, "f4"),
    "float around 0": lambda v: encode(v * 16 - 1000, "f4"),
    "tiny floats": lambda v: encode(v * 1e-9, "f4"),
    "opaque alpha": lambda v: encode(v, "u1", "PNG", "LA"),
}
COLOUR_DEPTHS = {
    "CMYK": lambda v: encode(v, "u1", mode="CMYK"),
    "opaque alpha": lambda v: encode(v, "u1", "PNG", "RGBA"),
    "palette": lambda v: encode(v, "u1", "GIF"),
    "10-bit PNG": lambda v: deep_colour(v * 4, ".png"),
    "12-bit TIFF": lambda v: deep_colour(v * 16, ".tif"),
    "10-bit PPM": lambda v: deep_colour(v * 4, ".ppm"),
}


@pytest.mark.parametrize("depth", GREY_DEPTHS)
def test_grey_depths_give_the_same_samples(tmp_path, depth):
    assert_read_as(tmp_path, [*map(GREY_DEPTHS[depth], GREY)], GREY, atol=1e-3)


@pytest.mark.parametrize("depth", COLOUR_DEPTHS)
def test_colour_depths_give_the_same_samples(tmp_path, depth):
    assert_read_as(tmp_path, [*map(COLOUR_DEPTHS[depth], COLOUR)], COLOUR)


def test_one_bit(tmp_path):
    assert_read_as(tmp_path, [encode(v > 30, bool, "PNG") for v in GREY], GREY > 30)


@pytest.mark.parametrize("in_memory_bytes", [0, images.IN_MEMORY_BYTES])
def test_mixed_depths_share_one_scale(tmp_path, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(images, "IN_MEMORY_BYTES", in_memory_bytes)
    depths = [(255, "u1"), (4095, "u2"), (1, "f4"), (2**31 - 1, "i4"), (255, "u1")] * 2
    files = [encode(v * white / 255, kind) for v, (white, kind) in zip(GREY, depths, strict=True)]
    assert_read_as(tmp_path, files, GREY, atol=2e-3)


def test_deep_images_are_resized_at_their_depth(tmp_path):
    levels = 10**9 + np.arange(10)
    files = [encode(np.full((4 + level % 2, 4), level), "i4") for level in levels]
    assert_read_as(tmp_path, files, np.broadcast_to(levels[:, None, None], (10, 4, 4)))


def test_transparent_deep_pixels_become_white(tmp_path):
    alpha = (GREY % 2)[..., None]
    files = [deep_colour(v, ".png") for v in np.concatenate([COLOUR * 257, alpha * 65535], -1)]
    assert_read_as(tmp_path, files, np.where(alpha, COLOUR, 255))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (encode(np.full((6, 8), np.nan), "f4"), r"9\.tif holds NaN"),
        (encode(GREY[9] - 128, "f4"), "mixes 8-bit and float"),
        (encode(GREY[9], "u2")[:-20], r"Cannot decode .*9\.tif"),
    ],
    ids=["NaN", "no common black", "cut short"],
)
def test_a_bad_image_is_named(tmp_path, monkeypatch, odd, message):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as importing GluonCV does
    with pytest.raises(UsageError, match=message):
        load_folder(tmp_path, [*(encode(v, "u1") for v in GREY[:9]), odd])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("JPEG", "u1"), ("PNG", "u2"), ("TIFF", "u1"), ("TIFF", "f4")]
)
def test_images_are_turned_upright(tmp_path, kind, dtype):
    stored = {1: lambda v: v, 3: lambda v: np.rot90(v, 2), 6: np.rot90, 5: np.transpose}
    files = [
        encode(
            stored[way](v),
            dtype,
            kind,
            exif=turned(way),
            **{"quality": 100} if kind == "JPEG" else {},
        )
        for v, way in zip(GREY, [6, 6, 1, 3, 5] * 2, strict=True)
    ]
    assert_read_as(tmp_path, files, GREY, atol=0.05)


def test_deep_colour_is_turned_upright(tmp_path):
    chunk = b"eXIf" + turned(6).tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    pngs = [deep_colour(np.rot90(v) * 4, ".png") for v in COLOUR]
    assert_read_as(tmp_path, [png[:33] + chunk + png[33:] for png in pngs], COLOUR)


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [("TGA", ".TGA"), ("JPEG2000", ".jp2"), ("PCX", ".pcx"), ("SGI", ".sgi"), ("PNG", "")],
)
def test_any_type_that_pillow_reads(tmp_path, kind, suffix):
    data = load_folder(tmp_path, [encode(v, "u1", kind) for v in COLOUR], suffix)
    np.testing.assert_array_equal(data.train.inputs, COLOUR.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("start", [1.7e9, 1_700_000_000, 1_700_000_000 * 10**9, 1e12])
def test_timestamps_keep_their_detail(tmp_path, start):
    seconds = np.arange(10)[:, None]
    expected = in_order(load_arrays(tmp_path, x=seconds / 1, y=LABELS))
    found = in_order(load_arrays(tmp_path, x=start + seconds, y=LABELS))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-4 if start < 1e18 else 0.03)


def test_labels_as_bytes(tmp_path):
    labels = np.array(["é".encode(), b"b"])[LABELS]
    assert load_arrays(tmp_path, x=GREY, y=labels).class_names == ["b", "é"]
    with pytest.raises(UsageError, match="not UTF-8"):
        load_arrays(tmp_path, x=GREY, y=np.array([b"\xe9", b"b"])[LABELS])


TOKENS = RANDOM.randint(1, 30000, (10, 12))
PADDED = np.where(np.arange(12) < np.arange(2, 12)[:, None], TOKENS, 0)


@pytest.mark.parametrize(
    ("key", "ids"),
    [
        ("x", TOKENS),
        ("x", TOKENS.astype("u2")),
        ("x", TOKENS % 4),
        ("x", TOKENS % 26 + ord("a")),
        ("x", PADDED - 1),
        ("x", np.column_stack([np.full(10, 101), PADDED])),
        ("tokens", TOKENS.astype("u1")),
        ("train_token_ids", TOKENS.astype("f4")),
        ("ids", TOKENS.reshape(10, 3, 4)),
        ("input_ids", TOKENS + 2**24),
    ],
)
def test_ids_stay_as_they_are(tmp_path, key, ids):
    data = load_arrays(tmp_path, **{key: ids, "y_train" if "train" in key else "y": LABELS})
    assert in_order(data).tolist() == ids.tolist()
    assert "Inputs are ids, not scaled" in data.summary()


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("x", GREY),
        ("x", TOKENS.astype("u1")),
        ("x", np.minimum(COLOUR.reshape(10, -1) * 2, 255)),
        ("x", TOKENS - 15000),
        ("x", np.column_stack([TOKENS[:, 0] % 90, TOKENS[:, 1] * 10])),
        ("x", TOKENS % 30 + 1990),
        ("features", TOKENS),
    ],
)
def test_integer_pixels_and_features_are_standardised(tmp_path, key, values):
    found = in_order(load_arrays(tmp_path, **{key: values}, y=LABELS))
    expected = in_order(load_arrays(tmp_path, x=values / 1, y=LABELS))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_large_integers_must_be_declared_as_ids(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="may be ids or features"):
        load_arrays(tmp_path, x=TOKENS + 2**24, y=LABELS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    code = tmp_path / "large_ids.py"
    code.write_text("def load(): return [([2**24 + n], n // 5) for n in range(10)]")
    assert in_order(load_data(f"{code}:load")).tolist() == [[2**24 + n] for n in range(10)]
    del sys.modules["large_ids"]


def embedding_model(classes):
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Embedding(50, 8), gluon.nn.Dense(classes))
    return net


@pytest.mark.parametrize("model", ["recommender-50", f"{__name__}:embedding_model"])
def test_a_model_learns_from_ids_in_an_array(tmp_path, monkeypatch, model):
    monkeypatch.setattr(sys, "path", [*sys.path])
    ids = np.random.RandomState(0).randint(0, 50, (1000, 2))
    data = load_arrays(tmp_path, x=ids, y=ids[:, 0] % 2)
    net = build_model(model, data.shape, data.classes)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.03})
    (x, y), (test_x, test_y) = (
        next(iter(gluon.data.DataLoader(split, len(split)))) for split in (data.train, data.test)
    )
    for _ in range(30):
        with autograd.record():
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y)
        loss.backward()
        trainer.step(len(x))
    assert (net(test_x).asnumpy().argmax(1) == test_y.asnumpy()).mean() > 0.95
