"""sync_batch_norm beside things that change MXNet for a whole process, so in a job of their own."""

import mxnet as mx
import numpy as np
from mxnet import autograd, nd
from mxnet.gluon import nn

import hvdgluon as hg

X = np.random.RandomState(0).randn(6, 3).astype("float32")


def register_loss(needs_head):
    """MXNet keeps one list of backward's inputs for all Python operators. These two differ."""

    class Loss(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], in_data[0] ** 2)

    class Description(mx.operator.CustomOpProp):
        def __init__(self):
            super().__init__(needs_head)

        def list_arguments(self):
            return ["data", "a", "b"]

        def infer_shape(self, shapes):
            return shapes, shapes[:1], []

        def create_operator(self, *_):
            return Loss()

    mx.operator.register(name := f"loss_{needs_head}")(Description)
    return lambda x: nd.Custom(x, nd.ones(1), nd.ones(1), op_type=name)


def gradients_beside_other_operators(values, convert):
    gradients = []
    for loss in map(register_loss, (True, False)):
        for order in (1, -1):
            layer, x = convert(nn.BatchNorm()), nd.array(values)
            layer.initialize()
            x.attach_grad()
            first, second = (layer, loss)[::order]
            with autograd.record():
                y = second(first(x))
            y.backward()
            gradients.append(x.grad.asnumpy())
    return gradients


def under_amp(values):
    from mxnet.contrib import amp

    amp.init("bfloat16")
    layer = hg.sync_batch_norm(nn.BatchNorm())
    layer.initialize()
    with autograd.record():
        return layer(nd.amp_cast(nd.array(values), dtype=amp.amp.bfloat16)).asnumpy()


def on_each_rank():
    values = np.split(X, 2)[hg.init().rank]
    return gradients_beside_other_operators(values, hg.sync_batch_norm), under_amp(values)


def test_it_works_beside_other_python_operators_and_under_amp():
    gradients, outputs = zip(*hg.spawn(on_each_rank, 2, "kvstore", timeout=120), strict=True)
    expected = gradients_beside_other_operators(X, lambda layer: layer)
    np.testing.assert_allclose(np.concatenate(gradients, axis=1), expected, atol=1e-5)
    np.testing.assert_allclose(np.concatenate(outputs), (X - X.mean(0)) / X.std(0), atol=0.03)
