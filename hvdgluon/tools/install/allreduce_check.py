"""The program that each rank of the set-up's proof runs.

`horovodrun --check-build` lists frameworks that were never built, so only a real sum is proof.
"""


def main() -> None:
    import horovod.mxnet as hvd
    import mxnet as mx

    hvd.init()
    ranks = hvd.size()
    total = hvd.allreduce(mx.nd.full(4, hvd.rank() + 1), op=hvd.Sum, name="check").asnumpy()
    hvd.shutdown()
    if ranks != 2 or total.tolist() != [3, 3, 3, 3]:
        raise SystemExit(f"Two ranks should sum 1 and 2 to 3, but {ranks} gave {total}.")


if __name__ == "__main__":
    main()
