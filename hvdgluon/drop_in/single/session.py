"""The hooks into MXNet, and when they begin to act."""

import os
import threading
from functools import cached_property
from typing import Any

import mxnet as mx

from hvdgluon.comm.job import current_group
from hvdgluon.drop_in.single.calls import Calls
from hvdgluon.drop_in.single.exchange import Exchange
from hvdgluon.drop_in.single.generators import EqualGenerators
from hvdgluon.drop_in.single.gradients import Gradients
from hvdgluon.drop_in.single.loading import Loading
from hvdgluon.hooks import replace


class Session:
    """It begins once the script has shown that it works alone: it builds a local trainer, runs
    backward, or calls nets many times. Until then it might still start an engine.
    """

    def __init__(self, rank: int, generators: EqualGenerators) -> None:
        self.has_begun = False
        self._rank, self._pid = rank, os.getpid()
        self._has_ended = False
        self.gradients = Gradients(self)
        self._calls = Calls(self)
        self._loading = Loading(self, generators)
        if rank:  # counting the GPUs starts CUDA, so that waits until the script names one
            replace(mx.context, "gpu", self._own_gpu)
            mx.gpu = mx.context.gpu

    @property
    def is_in_script(self) -> bool:
        """Other threads and forked workers run everything whole."""
        is_main = threading.current_thread() is threading.main_thread()
        return is_main and not self._has_ended and os.getpid() == self._pid

    @property
    def may_share(self) -> bool:
        return self.has_begun and self.is_in_script

    @cached_property
    def exchange(self) -> Exchange:
        """The first use joins the job."""
        return Exchange(current_group())

    @property
    def has_communicated(self) -> bool:
        return "exchange" in vars(self)

    def end(self) -> None:
        self._has_ended = True

    def summary(self) -> str:
        return self._calls.summary(current_group().size)

    def _own_gpu(self, gpu: Any, device_id: int = 0) -> mx.Context:
        """The ranks of a host have consecutive numbers. A list of devices stays distinct."""
        count = mx.context.num_gpus()
        return gpu((device_id + self._rank) % count if 0 <= device_id < count else device_id)
