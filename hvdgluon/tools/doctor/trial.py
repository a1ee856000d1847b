"""The program that each rank of the doctor's jobs runs: one step whose result is known."""

import sys


def main() -> None:
    import mxnet as mx

    import hvdgluon as hg

    job = hg.init(ctx=mx.cpu() if sys.argv[1] == "cpu" else None)
    weight = mx.gluon.Parameter("weight", shape=(4,), init="zeros")
    weight.initialize(ctx=job.ctx)
    # Without shared memory, so that the gradients really cross the engine.
    trainer = hg.Trainer([weight], "sgd", {"learning_rate": 1.0}, shared_memory=False)
    with mx.autograd.record():
        loss = weight.data().sum() * (job.rank + 1)
    loss.backward()
    trainer.step(1)
    found = weight.data().asnumpy().tolist()
    if found != [-1.5] * 4:
        raise SystemExit(f"Gradients of 1 and 2 should move the weights to -1.5, not {found}.")


if __name__ == "__main__":
    main()
