"""The compiled batch norm, in every layout, against NumPy."""

import ctypes

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hvdgluon.tensors.batch_norm import Meeting, Sum
from hvdgluon.tensors.kernel_build import build_batch_norm, load


class Pass(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("layer", "fix_gamma", "is_train", "ranks")),
        *((name, ctypes.c_double) for name in ("eps", "momentum", "count")),
        ("moments", ctypes.c_void_p),
    )


def words(*values):
    """A structure of 64-bit fields. An array stands for its address."""
    return (ctypes.c_int64 * len(values))(
        *(value.ctypes.data if isinstance(value, np.ndarray) else value for value in values)
    )


@given(
    st.tuples(st.integers(2, 4), st.integers(1, 3), st.sampled_from([1, 2, 5, 23, 1500])),
    st.sampled_from([1, 4, 8, 16]),
    st.booleans(),
)
def test_both_directions_equal_numpys(sizes, block, adds):
    shape, over = (*sizes, block), {"axis": (0, 2), "keepdims": True}
    random = np.random.RandomState(0)
    x, dy, old = random.randn(3, *shape).astype("float32")
    x += 30
    gamma, beta, *running = random.randn(4, 1, sizes[1], 1, block).astype("float32")
    y, dx, d_gamma, d_beta = old.copy(), old.copy(), beta.copy(), beta.copy()
    before, moments = np.array(running), np.zeros(3 * gamma.size)
    state = ctypes.byref(Pass(1, 0, 1, 0, 0.1, 0.9, 0, moments.ctypes.data))
    alone = ctypes.byref(Meeting(size=1, sum=Sum(lambda *_: 1)))

    library, common = load(build_batch_norm()), (alone, state, words(*shape), x.ctypes)
    library.batch_norm_forward(*common, gamma.ctypes, beta.ctypes, words(*running), words(y, adds))
    outputs = words(dx, adds, d_gamma, adds, d_beta, adds)
    library.batch_norm_backward(*common, dy.ctypes, words(*running), outputs)

    x, dy = x.astype(float), dy.astype(float)
    mean, variance = x.mean(**over), x.var(**over)
    normal = (x - mean) / np.sqrt(variance + 0.1)
    inner = dy - dy.mean(**over) - normal * (dy * normal).mean(**over)
    for found, expected in [
        (y, normal * gamma + beta + adds * old),
        (dx, inner * gamma / np.sqrt(variance + 0.1) + adds * old),
        (d_gamma, (dy * normal).sum(**over) + adds * beta),
        (d_beta, dy.sum(**over) + adds * beta),
        (running, 0.9 * before + 0.1 * np.array([mean, variance])),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-4)
