"""A folder with one subfolder of images for each class, which may be inside split folders."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from hvdgluon.data.datasets.files import is_image, list_files
from hvdgluon.data.datasets.images import LabelledImages, data_from_images
from hvdgluon.data.datasets.split_names import TRAIN, choose_held_out, choose_split, parse_split
from hvdgluon.data.datasets.splits import Data, Origin
from hvdgluon.errors import UsageError

# Each image, with the names of the folders between it and the folder that is being read.
Tree = dict[Path, tuple[str, ...]]

# Words for further images beside a training split, as in SVHN and STL-10.
_NO_CLASS = {"extra", "unlabeled", "unlabelled", "unsup", "pred", "predict", "prediction"}
_LAYOUTS = "CLASS/image.png, or as train/CLASS/image.png and val/CLASS/image.png"


def load_image_folder(root: Path) -> Data:
    files = list_files(root)
    depth = len(root.parts)
    tree = _unwrap({file: file.parts[depth:-1] for file in files if is_image(file)})
    train, test, origin = _find_splits(root, _splits_first(tree))
    read = _label(root, train), _label(root, test) if test else None
    used = {image for split in read if split for image in split[0]}
    passed_over = [str(file.relative_to(root)) for file in files if file not in used]
    return replace(data_from_images(root, *read), origin=replace(origin, files=passed_over))


def _subfolders(tree: Tree) -> dict[str, Tree]:
    folders: dict[str, Tree] = defaultdict(dict)
    for image, parts in tree.items():
        if parts:
            folders[parts[0]][image] = parts[1:]
    return dict(folders)


def _unwrap(tree: Tree, classes: frozenset[str] = frozenset()) -> Tree:
    """Enter a folder that stands alone, as unpacking an archive leaves: seg_train/seg_train/."""
    while len(folders := _subfolders(tree)) == 1:
        ((name, inside),) = folders.items()
        if name in classes or not any(inside.values()):
            break
        tree = inside
    return tree


def _splits_first(tree: Tree) -> Tree:
    """CLASS/train/image.png becomes train/CLASS/image.png."""
    folders = _subfolders(tree)
    if any(parse_split(name).split == TRAIN and not parse_split(name).rest for name in folders):
        return tree
    for inside in folders.values():
        splits = {parse_split(name).split for name in _subfolders(inside)}
        if TRAIN not in splits or None in splits or not all(inside.values()):
            return tree
    return {image: (parts[1], parts[0], *parts[2:]) for image, parts in tree.items() if parts}


def _find_splits(root: Path, tree: Tree) -> tuple[Tree, Tree | None, Origin]:
    folders = _subfolders(tree)
    names = [parse_split(name) for name in folders]
    # A train/ without subfolders is a class, as in CIFAR-100.
    nested = [name for name in names if any(folders[name.name].values())]
    train = choose_split(root, nested, TRAIN)
    others = [name.name for name in names if name.split is None and not _NO_CLASS & {*name.rest}]
    if train is None or (train.rest and others and all(map(_has_own_images, folders.values()))):
        _check_classes(root, folders)
        return tree, None, Origin()
    held_out = [name for name in names if name.split not in (None, TRAIN)]
    if others and not any(name in nested or name.goes_with(train) for name in held_out):
        raise UsageError(
            f"In {root}, {train.name} may be the training split, or a class like {others[0]}. "
            f"If it is a split, give its own path, or name the held-out folder val. "
            "If it is a class, move its images out of their subfolders."
        )
    train_tree = _unwrap(folders[train.name])
    classes = _subfolders(train_tree)
    _check_classes(root / train.name, classes)
    trees = {name: _unwrap(folders[name.name], frozenset(classes)) for name in held_out}
    test = choose_held_out(root, [n for n in held_out if _has_labels(trees[n], classes)], train)
    test_tree = trees[test] if test else None
    unused = [name.name for name in names if name not in (train, test)]
    return train_tree, test_tree, Origin(train.name, test.name if test else None, unused)


def _has_labels(tree: Tree, classes: dict[str, Tree]) -> bool:
    """Not so for test/image.png, or for a lone folder that is no class: test/unknown/image.png."""
    folders = _subfolders(tree)
    return len(folders) > 1 or any(name in classes for name in folders)


def _has_own_images(tree: Tree) -> bool:
    return not all(tree.values())


def _check_classes(root: Path, folders: dict[str, Tree]) -> None:
    """Refuse folders that are more likely splits than classes."""
    if not folders:
        raise UsageError(f"Found no class folders with images in {root}. Lay it out as {_LAYOUTS}.")
    names = [parse_split(name) for name in folders]
    trains = {name.rest for name in names if name.split == TRAIN}
    # bullet_train and test_tube are classes, but seg_train and seg_test are a pair of splits.
    paired = any(name.split not in (None, TRAIN) and name.rest in trains for name in names)
    if paired or all(name.split and not name.rest for name in names):
        splits = ", ".join(name.name for name in names if name.split)
        raise UsageError(
            f"{root} has folders named like splits ({splits}), but no training split with class "
            f"folders in it. Lay it out as {_LAYOUTS}."
        )
    if len(folders) > 1 and not any(map(_has_own_images, folders.values())):
        shared = sorted(set.intersection(*(set(_subfolders(tree)) for tree in folders.values())))
        if len(shared) > 1:
            first, second, *_ = folders
            raise UsageError(
                f"In {root}, both {first} and {second} hold {shared[0]} and {shared[1]}, so either "
                "level may be the classes. If the outer folders are splits, name them train and "
                "val. If they are classes, move their images out of the subfolders."
            )


def _label(root: Path, tree: Tree) -> LabelledImages:
    """A folder that links reach twice is read once, where it is least deep."""
    places = {image.parent: parts for image, parts in tree.items() if parts}
    real = {folder: folder.resolve() for folder in places}
    kept: dict[Path, Path] = {}
    for folder in sorted(places, key=lambda folder: len(places[folder])):
        first = kept.setdefault(real[folder], folder)
        if places[first][0] != places[folder][0] and len(places[first]) == len(places[folder]):
            raise UsageError(
                f"{first} and {folder} are the same folder, so its images would be in two "
                f"classes of {root}. Remove a link."
            )
    read = set(kept.values())
    images = [image for image in tree if image.parent in read]
    return images, np.array([tree[image][0] for image in images])
