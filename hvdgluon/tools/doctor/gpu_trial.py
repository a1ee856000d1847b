"""The program that runs a few layers on one GPU, and compares the result with the CPU's."""

import sys
from typing import Any

NOT_VISIBLE = 3


def gradient_on(ctx: Any) -> Any:
    """Uses MXNet's own kernels, cuBLAS and cuDNN, which loads most of itself only when called."""
    import mxnet as mx

    images = mx.nd.arange(72, ctx=ctx).reshape(2, 1, 6, 6) / 72
    kernel = mx.nd.ones((2, 1, 3, 3), ctx=ctx)
    kernel.attach_grad()
    with mx.autograd.record():
        maps = mx.nd.Convolution(images, kernel, kernel=(3, 3), num_filter=2, no_bias=True)
        products = mx.nd.dot(maps.flatten(), maps.flatten(), transpose_b=True)
    products.backward()
    return kernel.grad.asnumpy()


def main() -> None:
    import mxnet as mx
    import numpy as np

    index = int(sys.argv[1])
    if index >= mx.context.num_gpus():
        raise SystemExit(NOT_VISIBLE)
    # Ampere multiplies float32 with ten bits of precision.
    if not np.allclose(gradient_on(mx.gpu(index)), gradient_on(mx.cpu()), rtol=1e-2):
        raise SystemExit("Its gradient differs from the CPU's.")


if __name__ == "__main__":
    main()
