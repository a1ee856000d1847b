"""Putting a checkpoint's weights into a net, after checking that all of them fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter

from hvdgluon.errors import UsageError
from hvdgluon.tensors import parameters as internals
from kvstore.matching import shapes_fit


def check_net(net: object) -> None:
    if not isinstance(net, Block):
        raise UsageError(
            f"net must be a gluon.Block, not a {type(net).__name__}. "
            "For several nets, add them to one nn.Sequential."
        )


def check_holds(net: Block, trained: Sequence[Parameter]) -> None:
    held = set(internals.by_place(net).values())
    for parameter in trained:
        if parameter not in held:
            raise UsageError(
                f"The trainer updates {parameter.name}, which is no attribute of the net or of its "
                "blocks, so its value would be lost. Pass one nn.Sequential that holds all blocks."
            )


def check_initialized(net: Block) -> None:
    for parameter in net.collect_params().values():
        if not internals.is_initialized(parameter):
            raise UsageError(
                f"{parameter.name} has no value to save yet. Initialise the net, and run one "
                "forward pass if its shapes are deferred."
            )


class SavedWeights:
    def __init__(self, net: Block, ctx: mx.Context) -> None:
        """`ctx` is for parameters that have not been initialised."""
        self._net, self._ctx = net, ctx

    def check_state_dict(self, state: dict[str, Any]) -> None:
        weights, parameters = state["weights"], self._by_saved_name(state["weights"])
        for name in sorted(parameters.keys() ^ weights.keys()):
            raise _other_model(
                f"only the {'net' if name in parameters else 'checkpoint'} has {name}"
            )
        for name, parameter in parameters.items():
            saved, dtype = weights[name], np.dtype(parameter.dtype)
            if not shapes_fit(parameter.shape, saved.shape) or saved.dtype != dtype:
                raise _other_model(
                    f"{name} is {np.dtype(saved.dtype)} {saved.shape} there "
                    f"and {dtype} {parameter.shape} here"
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._by_saved_name(state["weights"]).items():
            if not internals.is_initialized(parameter) and not internals.is_deferred(parameter):
                parameter.shape = state["weights"][name].shape
                parameter.initialize(mx.init.Zero(), self._ctx)
            internals.set_weight(parameter, state["weights"][name].asnumpy())

    def _by_saved_name(self, weights: Mapping[str, mx.nd.NDArray]) -> dict[str, Parameter]:
        if weights.keys() == self._net.collect_params().keys():  # a Redis primary without places
            return dict(self._net.collect_params().items())
        return internals.by_place(self._net)


def _other_model(difference: str) -> UsageError:
    return UsageError(
        f"The checkpoint belongs to another model: {difference}. Build the net as it was built "
        "then, or save to a new folder."
    )
