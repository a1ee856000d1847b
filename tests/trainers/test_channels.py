"""Batch norm's passes in the kernel, in every layout, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from mxnet import nd

from hvdgluon.tensors.channels import Channels


@st.composite
def layouts(draw):
    """A shape, its channel axis, and the channels in a block of axis 1, or None if it is plain."""
    block = draw(st.sampled_from([None, 4, 8, 16]))
    samples, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    rest = draw(st.lists(st.sampled_from([1, 2, 5, 23]), max_size=2))
    shape = (samples, groups * (block or 1), *rest)
    return shape, draw(st.integers(-len(shape), len(shape) - 1)), block


def laid_out(values, block):
    if block:
        values = np.moveaxis(values.reshape(len(values), -1, block, *values.shape[2:]), 2, -1)
    return nd.array(values)


@given(layouts(), st.booleans(), st.booleans())
def test_the_passes_equal_numpys(layout, adds, has_b):
    shape, axis, block = layout
    random = np.random.RandomState(0)
    a, b, old = random.randn(3, *shape).astype("float32")
    terms = random.randn(4, shape[axis]).astype("float32")
    others = tuple(np.delete(range(len(shape)), axis))
    a0, p, q, r = (np.expand_dims(row, others) for row in terms)
    arrays = [laid_out(values, block) for values in (a, b, old)]
    nd.waitall()

    channels = Channels.of(arrays[0], axis, len(shape))
    moments = channels.moments(arrays[0])
    sums = channels.sums(arrays[0], terms[0], arrays[1], terms[1])
    channels.affine(arrays[2], adds, arrays[0], arrays[1] if has_b else None, terms)

    np.testing.assert_allclose(moments, [a.mean(others), a.var(others)], atol=1e-4)
    expected = [(a - a0).sum(others, float), ((a - a0) * (b - p)).sum(others, float)]
    np.testing.assert_allclose(sums, expected, rtol=1e-5, atol=1e-3)
    expected = (a - a0) * p + r + has_b * b * q + adds * old
    np.testing.assert_allclose(arrays[2].asnumpy(), laid_out(expected, block).asnumpy(), atol=1e-5)
