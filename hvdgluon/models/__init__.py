"""What `--model` means: a built-in network, a GluonCV classifier, or `module:function`."""

import difflib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, nn

from hvdgluon.data.datasets.user_code import call_user_function, names_a_function
from hvdgluon.errors import UsageError
from hvdgluon.models.networks import FLAT_SHAPE, NETWORKS, AsImage, Network, Shape, image_shape
from hvdgluon.models.paced import Paced
from hvdgluon.models.recommender import Recommender
from hvdgluon.zoo import load_zoo

USUAL_CLASSES = 10
"""Where there is no data to tell them."""

# The zoo's other models detect, segment or track, and most download a backbone when built.
_CLASSIFIER = re.compile(
    r"(?!.*_(int8|seg|ucf101|hmdb51|kinetics\d+|sthsthv2|custom)$)"
    r"(alexnet|cifar_|darknet|densenet|dla|googlenet|hrnet|inception|mobilenet|nasnet|residual"
    r"|resne|se_res|senet|shufflenet|squeezenet|vgg|xception)"
)
_PRUNED = re.compile(r"resnet\d+_v1[bd]_0\.")  # these can only be built with 1000 outputs
_IMAGENET_SIDES = (224, 299, 331)
_FAMILIES: dict[str, Callable[[str], Paced | Recommender]] = {
    "paced": Paced.parse,
    "recommender": Recommender.parse,
}
_BUILT_IN = (*NETWORKS, *_FAMILIES)


def build_model(
    name: str, shape: Shape, classes: int, *, seed: int = 0, ctx: mx.Context | None = None
) -> Block:
    """A hybridized classifier for samples of `shape`, with every weight drawn from `seed`.

    `name` is a built-in network, a GluonCV classifier, `module:function` or `file.py:function`.
    A function gets `classes` (or `num_classes`) and `shape` if it has such arguments, and weights
    that it leaves uninitialised get Xavier's. For GluonCV, grey images are repeated as colour, and
    enlarged if need be.

    `paced` sleeps for 200 ms in forward and 400 in backward, and has about 2.1 MB of weights in 8
    layers. `paced-32` has another depth, from 2 to 128. In `paced-first` and `paced-32-last`, that
    layer holds three quarters of the weights.

    `recommender` has a table of 100,000 rows of 16 for each id of a sample, and `recommender-1M`
    more, up to 16M. Its gradients are sparse, unless the name ends in `-dense`. With
    `-row-sparse` the weights are too. `bench` and `compare` give each stock trainer a form that it
    can train, and `compare` uses no momentum, which would move every row of a dense table.
    """
    ctx = ctx or mx.cpu()
    mx.random.seed(seed)
    np.random.seed(seed)  # some of MXNet's initializers draw from NumPy
    candidates: Iterator[Block]
    model = built_in(name)
    if isinstance(model, Recommender):
        # No trial pass: it has no deferred shapes, and a row_sparse weight needs a trainer first.
        net = model.build(shape, classes)
        net.initialize(mx.init.Xavier(), ctx=ctx)
        net.hybridize()
        return net
    if model:
        candidates = iter([model.build(shape, classes)])
    elif names_a_function(name):
        candidates = iter([user_model(name, shape, classes)])
    else:
        candidates = _zoo_candidates(name, shape, classes)
    failures = []
    for net in candidates:
        try:
            scores = _initialize(net, shape, ctx)
        except Exception as error:  # a user's forward pass can raise anything
            failures.append(error)
            continue
        if getattr(scores, "shape", None) != (2, classes):
            given = scores.shape[1:] if hasattr(scores, "shape") else f"a {type(scores).__name__}"
            raise UsageError(
                f"Model {name} returns {given} for a sample, but the data has {classes} classes. "
                f"End it with Dense({classes}). For other kinds of model, compare your own script: "
                "`hvdgluon compare -- python train.py`."
            )
        if not trained_parameters(net):
            raise UsageError(f"Model {name} has no parameter to train. Give it one.")
        return net
    raise UsageError(
        f"Model {name} cannot take samples of shape {shape}: {reason_of(failures[0])}. "
        "Choose a model that fits the data; mlp fits any."
    ) from failures[0]


def reason_of(error: Exception) -> str:
    """Its last line: MXNet puts a native stack trace before that."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip()


def trained_parameters(net: Block) -> list[Parameter]:
    return [param for param in net.collect_params().values() if param.grad_req != "null"]


def rank_dependent_layers(net: Block) -> list[str]:
    """The kinds of layer in `net` whose output depends on how a batch is split over ranks."""
    kinds = set()

    def note(block: Block) -> None:
        if "BatchNorm" in type(block).__name__:
            kinds.add("batch norm")
        elif isinstance(block, nn.Dropout):
            kinds.add("dropout")

    net.apply(note)
    return sorted(kinds)


def _initialize(net: Block, shape: Shape, ctx: mx.Context) -> Any:
    with warnings.catch_warnings():
        # Weights that the user's function has set or loaded are kept.
        warnings.filterwarnings("ignore", message=".*already initialized")
        net.initialize(mx.init.Xavier(), ctx=ctx)
    net.collect_params().reset_ctx(ctx)
    scores = net(mx.nd.zeros((2, *shape), ctx=ctx))  # settles deferred shapes
    mx.nd.waitall()
    # That pass left convolution weights in oneDNN's layout, which stock Horovod cannot broadcast.
    net.collect_params().reset_ctx(ctx)
    net.hybridize()
    return scores


def built_in(name: str) -> Network | Paced | Recommender | None:
    """Raises for a variant that its family does not have, such as paced-0."""
    parse = None if names_a_function(name) else _FAMILIES.get(name.partition("-")[0])
    return parse(name) if parse else NETWORKS.get(name)


def is_built_in(name: str) -> bool:
    return built_in(name) is not None


def is_zoo_classifier(name: str) -> bool:
    return bool(_CLASSIFIER.match(name.lower()))


def usual_shape(name: str) -> Shape:
    """A sample's shape, where there is no data to tell it."""
    if model := built_in(name):
        return model.usual_shape
    return FLAT_SHAPE if names_a_function(name) else (3, 32, 32)


def user_model(target: str, shape: Shape, classes: int) -> Block:
    net = call_user_function(target, classes=classes, num_classes=classes, shape=shape)
    if not isinstance(net, Block):
        raise UsageError(f"{target} returned a {type(net).__name__}. Return a gluon.Block.")
    return net


def _zoo_candidates(name: str, shape: Shape, classes: int) -> Iterator[Block]:
    """The zoo model on the images as they are, then on the sizes that ImageNet models expect."""
    build = _zoo_builder(name)
    image = image_shape(name, shape)
    pruned = _PRUNED.match(name.lower())
    for side in (None, *_IMAGENET_SIDES):
        net = nn.HybridSequential()
        net.add(AsImage(image, colour=True, side=side), build(1000 if pruned else classes))
        if pruned:
            net.add(nn.Dense(classes))
        yield net


def _zoo_builder(name: str) -> Callable[[int], Block]:
    model_zoo = load_zoo()
    zoo_names = list(model_zoo.get_model_list())
    classifiers = list(filter(_CLASSIFIER.match, zoo_names))
    if name.lower() in classifiers:
        keyword = "num_classes" if name.lower().startswith("hrnet") else "classes"
        # NASNet's auxiliary head would be a second output, which needs a loss of its own.
        options = {"use_aux": False} if name.lower().startswith("nasnet") else {}
        return lambda classes: model_zoo.get_model(name, **{keyword: classes}, **options)
    if name.lower() in zoo_names:
        raise UsageError(
            f"GluonCV's {name} is not an image classifier that can be trained from scratch. "
            "Use one such as cifar_resnet20_v1, or run `hvdgluon compare -- python train.py`."
        )
    close = difflib.get_close_matches(name.lower(), [*_BUILT_IN, *classifiers])
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise UsageError(
        f"Unknown model {name!r}.{hint} Use {', '.join(_BUILT_IN)}, "
        "a GluonCV classifier's name, or module:function."
    )
