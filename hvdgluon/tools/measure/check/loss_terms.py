"""How a loss is made of its terms: summed, averaged or scaled.

The size of an update depends on that as much as on step()'s argument, and a loss's value does not
show it. So the linear operators between the last non-linear one and backward are followed.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from mxnet import gluon
from mxnet.ndarray import NDArray

from hvdgluon.tensors.watching import loss_weight

_SAME_TOTAL = {
    *("sum", "_np_sum", "negative", "_npi_negative", "_copy", "make_loss", "Cast", "amp_cast"),
    *("_plus_scalar", "_minus_scalar", "_rminus_scalar", "_npi_add_scalar"),
    *("Reshape", "_np_reshape", "Flatten", "squeeze", "expand_dims", "transpose"),
}
_MEAN = {"mean", "_npi_mean"}
_TIMES_NUMBER = {"_mul_scalar", "_npi_multiply_scalar"}
_OVER_NUMBER = {"_div_scalar", "_npi_true_divide_scalar"}
_TIMES = {"broadcast_mul", "elemwise_mul", "_npi_multiply"}
_OVER = {"broadcast_div", "elemwise_div", "_npi_true_divide"}
_ADD = {"broadcast_add", "broadcast_sub", "elemwise_add", "elemwise_sub", "add_n"}
_ADD |= {"_npi_add", "_npi_subtract"}
_JOIN = {"Concat", "stack", "_npi_concatenate", "_npi_stack"}
_LARGEST_DIVIDING_FACTOR = 0.4  # a half is more often that of a squared error


@dataclass(frozen=True)
class Terms:
    weight: float
    """The sum of the array's values, if each term were 1."""
    count: int
    averaged: bool = False
    """Whether something that may be the batch's size has divided it."""
    hidden: bool = False
    """Whether there may be a factor that was not seen, such as one in a hybridized block."""

    def scaled(self, number: float, divides: bool) -> "Terms":
        factor = abs(1 / number if divides and number else number)
        terms = replace(self, weight=self.weight * factor)
        if factor > _LARGEST_DIVIDING_FACTOR:
            return terms
        if divides or self._may_be_a_count(1 / factor if factor else 0):
            return replace(terms, averaged=True)
        return replace(terms, hidden=True)  # more likely the weight of a loss

    def _may_be_a_count(self, number: float) -> bool:
        smaller, larger = sorted((round(number), self.count))
        return smaller > 0 and larger % smaller == 0 and math.isclose(number, round(number))


class LossTracer:
    def __init__(self) -> None:
        self._known: dict[int, tuple[NDArray, Terms]] = {}  # the array, so that its id stays taken

    def terms_of(self, array: NDArray) -> Terms:
        known = self._known.get(id(array))
        return known[1] if known else Terms(float(_size(array)), _size(array), hidden=True)

    def forget(self) -> None:
        self._known.clear()

    def note_block(self, block: Any, inputs: Any, output: Any) -> None:
        """Gluon's own losses give one term a sample, hybridized or not."""
        if type(block).__module__ == gluon.loss.__name__ and isinstance(output, NDArray):
            size = _size(output)
            weighted = any(extra is not None for extra in inputs[2:])
            self._note(output, Terms(size * loss_weight(block), size, hidden=weighted))

    def note_operator(
        self, names: set[str], inputs: list[NDArray], attributes: dict[str, Any], output: Any
    ) -> None:
        if isinstance(output, NDArray) and _size(output):
            self._note(output, self._follow(names, inputs, attributes, _size(output)))

    def _note(self, array: NDArray, terms: Terms) -> None:
        self._known[id(array)] = array, terms

    def _follow(
        self, names: set[str], inputs: list[NDArray], attributes: dict[str, Any], size: int
    ) -> Terms:
        parts = [self.terms_of(array) for array in inputs]
        if names & _SAME_TOTAL:
            return parts[0]
        if names & _MEAN:
            axis, others = attributes.get("axis"), attributes.get("exclude") in (True, "True")
            over_batch = size == 1 or (axis in (0, (0,), "0") and not others)
            weight = parts[0].weight * size / _size(inputs[0])
            return replace(parts[0], weight=weight, averaged=parts[0].averaged or over_batch)
        if names & (_TIMES_NUMBER | _OVER_NUMBER):
            return parts[0].scaled(float(attributes["scalar"]), bool(names & _OVER_NUMBER))
        if names & (_TIMES | _OVER) and inputs[0] is not inputs[1]:
            if _size(inputs[1]) == 1:
                factor = float(inputs[1].asnumpy().item())
                terms = parts[0].scaled(factor, bool(names & _OVER))
                return replace(terms, hidden=True)  # the factor may be a loss itself
            return Terms(size, size, any(part.averaged for part in parts), hidden=True)
        if names & (_ADD | _JOIN):
            repeats = [1 if names & _JOIN else size / _size(array) for array in inputs]
            # Terms of another kind, such as a penalty on the weights, need not grow with the batch.
            mixed = len({part.count for part in parts if part.weight}) > 1
            return Terms(
                sum(part.weight * times for part, times in zip(parts, repeats, strict=True)),
                max(part.count for part in parts),
                any(part.averaged for part in parts),
                mixed or any(part.hidden for part in parts),
            )
        if "softmax_cross_entropy" in names:  # it sums over the batch
            return Terms(_size(inputs[1]), _size(inputs[1]))
        if size == 1 and inputs:  # such as a dot product, or the root of a mean
            return Terms(1, 1, any(part.averaged for part in parts), hidden=True)
        return Terms(0 if "_zeros" in names else size, size)


def _size(array: NDArray) -> int:
    """Sparse arrays have no `size`."""
    return math.prod(array.shape)
