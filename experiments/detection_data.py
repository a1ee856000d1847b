"""The data of detect.py: a VOC folder, or generated shapes.

A sample is an RGB image and one row for each object: xmin, ymin, xmax, ymax, class, difficult.
"""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from gluoncv.data import VOCDetection
from mxnet import gluon, nd
from PIL import Image, ImageDraw

from hvdgluon.errors import UsageError

SPLITS = (("train", "val"), ("trainval", "test"), ("train", "test"))
CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Shapes(gluon.data.Dataset):
    """One to three shapes on noise, in 64 by 64 pixels. An image depends on its seed alone."""

    classes = ("ellipse", "rectangle", "triangle")

    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[nd.NDArray, np.ndarray]:
        random = np.random.default_rng(self.seeds[index])
        image = Image.new("RGB", (64, 64))
        draw = ImageDraw.Draw(image)
        rows: list[list[int]] = []
        for _ in range(random.integers(1, 4)):
            width, height = random.integers(14, 32, 2)
            x, y = random.integers(0, (64 - width, 64 - height))
            right, bottom = x + width, y + height
            if any(x < b[2] and b[0] < right and y < b[3] and b[1] < bottom for b in rows):
                continue
            kind, colour = random.integers(3), tuple(random.integers(60, 200, 3).tolist())
            if kind == 2:
                draw.polygon([x, bottom, right, bottom, x + width // 2, y], colour)
            else:
                (draw.ellipse, draw.rectangle)[kind]([x, y, right, bottom], colour)
            rows.append([x, y, right, bottom, kind, 0])
        pixels = np.asarray(image) + random.integers(0, 56, (64, 64, 3), np.uint8)
        return nd.array(pixels, dtype="uint8"), np.array(rows, np.float32)


class VOCFolder(VOCDetection):
    """GluonCV's data set, with your classes and with files as labelling tools write them.

    The stock one knows 20 classes and `.jpg` alone, fails without `<difficult>`, and drops a box
    that starts at pixel 0.
    """

    def __init__(self, folder: Path, objects: dict[Path, list], classes: list[str]) -> None:
        self.objects, self.names = objects, classes
        super().__init__(str(folder))
        self._image_path = "{}"

    @property
    def classes(self) -> list[str]:
        return self.names

    def _load_items(self, splits: object) -> list[tuple[Path]]:
        return [(image,) for image in self.objects]

    def _load_label(self, index: int) -> np.ndarray:
        objects = self.objects[self._items[index][0]]
        rows = [[*box, self.index_map[name], difficult] for name, box, difficult in objects]
        return np.array(rows, np.float32).reshape(-1, 6)


def read_voc(folder: Path) -> tuple[VOCFolder, VOCFolder]:
    """The training and the held-out split."""
    for part in ("Annotations", "JPEGImages"):
        if not (folder / part).is_dir():
            raise UsageError(f"There is no folder {folder / part}. Give one such as VOC2007.")
    files = sorted((folder / "JPEGImages").iterdir())
    images = {file.stem: file for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png")}
    splits: list[dict[Path, list]] = [{}, {}]
    for split, names in zip(splits, split_names(folder), strict=True):
        for name in names:
            if name not in images:
                raise UsageError(f"{folder / 'JPEGImages'} has no JPEG or PNG named {name!r}.")
            Image.open(images[name]).close()  # a file that is no image fails now, by name
            split[images[name]] = read_objects(folder / "Annotations" / f"{name}.xml")
    found = [{name for objects in split.values() for name, _, _ in objects} for split in splits]
    if not all(found):
        raise UsageError(f"{folder} needs labelled objects both to train on and to hold out.")
    classes = sorted(found[0] | found[1])
    return VOCFolder(folder, splits[0], classes), VOCFolder(folder, splits[1], classes)


def split_names(folder: Path) -> list[list[str]]:
    """The folder's own pair of lists. Without one, every fifth image is held out."""
    lists = {file.stem: file for file in folder.glob("ImageSets/Main/*.txt")}
    for pair in SPLITS:
        if lists.keys() >= set(pair):
            return [read_names(lists[name]) for name in pair]
    if only := lists.get("trainval") or lists.get("train"):
        names = read_names(only)
    else:
        names = sorted(file.stem for file in folder.glob("Annotations/[!.]*.xml"))
    return [[name for i, name in enumerate(names) if i % 5], names[::5]]


def read_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [line.strip() for line in lines if line.strip()]


def read_objects(path: Path) -> list[tuple[str, list[float], int]]:
    objects = []
    try:
        for entry in ElementTree.parse(path).iterfind("object"):
            name = entry.findtext("name", "").strip().lower()
            box = [float(entry.findtext(f"bndbox/{corner}", "nan")) - 1 for corner in CORNERS]
            if not (name and box[0] < box[2] and box[1] < box[3]):
                raise ValueError("an object needs a name, xmin < xmax and ymin < ymax")
            objects.append((name, box, int(entry.findtext("difficult", "").strip() or 0)))
    except (ElementTree.ParseError, ValueError) as error:
        raise UsageError(f"{path} is not a VOC annotation: {error}. Correct it.") from None
    return objects
