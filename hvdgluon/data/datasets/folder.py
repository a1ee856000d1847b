"""A folder with one subfolder of images for each class."""

import os
from pathlib import Path

import numpy as np

from hvdgluon.data.datasets.images import LabelledImages, data_from_images
from hvdgluon.data.datasets.splits import Data
from hvdgluon.errors import UsageError

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_TRAIN_FOLDERS = ("train", "training")
_TEST_FOLDERS = ("val", "valid", "validation", "test", "testing")


def load_image_folder(root: Path) -> Data:
    folders = {folder.name.lower(): folder for folder in _subfolders(root)}
    # A train/ that holds images itself is a class, as in CIFAR-100 and Pascal VOC.
    splits = (_list_classes(folders[name]) for name in _TRAIN_FOLDERS if name in folders)
    train, test = next(filter(None, splits), None), None
    if train:
        # A test/ without class folders has no labels, so it is passed over.
        splits = (_list_classes(folders[name]) for name in _TEST_FOLDERS if name in folders)
        test = next(filter(None, splits), None)
    else:
        train = _list_classes(root)
    if train is None:
        raise UsageError(
            f"Found no class folders with images in {root}. Lay it out as CLASS/image.png, "
            "or as train/CLASS/image.png and val/CLASS/image.png."
        )
    return data_from_images(root, train, test)


def _list_classes(root: Path) -> LabelledImages | None:
    found = [(image, folder.name) for folder in _subfolders(root) for image in _images(folder)]
    if not found:
        return None
    return [image for image, _ in found], np.array([name for _, name in found])


def _images(folder: Path) -> list[Path]:
    images = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = filter(_is_visible, subfolders)
        images += [
            Path(parent, name)
            for name in names
            if _is_visible(name) and name.lower().endswith(_SUFFIXES)
        ]
    return sorted(images)


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and _is_visible(path.name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
