"""An embedding table for each id of a sample, under a small dense classifier."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, nn
from mxnet.gluon.contrib.nn import SparseEmbedding
from mxnet.ndarray import NDArray

from hvdgluon.data.datasets.ratings import ID_RANGE
from hvdgluon.errors import UsageError
from hvdgluon.models.networks import Shape

_WIDTH = 16
_MOST_ROWS = 16_000_000  # ids travel as float32, which is exact up to 2**24
_MULTIPLES = {"": 1, "K": 1000, "M": 1_000_000}


@dataclass(frozen=True)
class Recommender:
    rows: int
    storage: str | None
    """None: sparse gradients. "row-sparse": sparse weights too. "dense": neither."""
    usual_shape: ClassVar[Shape] = (1,)

    @classmethod
    def parse(cls, name: str) -> "Recommender":
        match = re.fullmatch(
            r"recommender(?:-([0-9]{1,9})([KMkm]?))?(?:-(row-sparse|dense))?", name
        )
        rows = int(match[1]) * _MULTIPLES[match[2].upper()] if match and match[1] else ID_RANGE
        if not match or not 1 <= rows <= _MOST_ROWS:
            raise UsageError(
                f"Unknown model {name!r}. After recommender may come a table's rows, up to 16M, "
                "and then row-sparse or dense: recommender-1M, recommender-500K-row-sparse."
            )
        return cls(rows, match[3])

    def name_with(self, storage: str | None) -> str:
        """The name of the model that has the same weights, stored in another way."""
        unit = next(unit for unit in ("M", "K", "") if self.rows % _MULTIPLES[unit] == 0)
        size = f"{self.rows // _MULTIPLES[unit]}{unit}"
        return f"recommender-{size}" + (f"-{storage}" if storage else "")

    def build(self, shape: Shape, classes: int) -> Block:
        if len(shape) != 1:
            raise UsageError(
                f"The recommender needs a row of ids for each sample, not shape {shape}. "
                "Use --data ratings, or another model."
            )
        kind = _PullingNet if self.storage == "row-sparse" else _HybridNet
        net = kind()
        with net.name_scope():
            net.tables = nn.Sequential() if kind is _PullingNet else nn.HybridSequential()
            net.tables.add(*(self._table() for _ in range(shape[0])))
            # With their inputs' sizes, because sparse weights allow no pass to settle them.
            net.top = nn.HybridSequential()
            net.top.add(nn.Dense(_WIDTH, activation="tanh", in_units=shape[0] * _WIDTH))
            net.top.add(nn.Dense(classes, in_units=_WIDTH))
        return net

    def check_ids(self, ids: np.ndarray, source: str) -> None:
        wrong = (ids != np.floor(ids)) | (ids < 0) | (ids >= self.rows)
        if wrong.any():
            raise UsageError(
                f"The recommender takes whole ids from 0 to {self.rows - 1:,}, but {source} gives "
                f"it {ids[wrong][0]:g}. Name larger tables, as in recommender-1M. Call an array of "
                "your own ids `ids`, so that it is not scaled."
            )

    def _table(self) -> Block:
        # Xavier's values would shrink as the table grows.
        options = {"weight_initializer": mx.init.Uniform(0.1)}
        if self.storage == "row-sparse":
            return SparseEmbedding(self.rows, _WIDTH, **options)
        return nn.Embedding(self.rows, _WIDTH, sparse_grad=self.storage is None, **options)


def _scores(F: Any, net: Any, ids: Any) -> Any:
    columns = (F.slice_axis(ids, axis=1, begin=n, end=n + 1) for n in range(len(net.tables)))
    rows = [table(column) for table, column in zip(net.tables, columns, strict=True)]
    # A row gets few gradients. The factor lets it keep up with the dense layers at one rate.
    return net.top(F.concat(*rows, dim=1) * _WIDTH**0.5)


class _HybridNet(nn.HybridBlock):
    def hybrid_forward(self, F: Any, ids: Any) -> Any:
        return _scores(F, self, ids)


class _PullingNet(Block):
    """`SparseEmbedding` asks its trainer for rows in each pass, so it cannot be hybridized."""

    def forward(self, ids: NDArray) -> NDArray:
        return _scores(mx.nd, self, ids)
