"""The program that imports each library, and prints a line of JSON on how that went."""

import json
from collections.abc import Callable
from importlib import import_module, metadata


def _mxnet() -> str:
    mx = import_module("mxnet")
    features = [feature.name for feature in mx.runtime.feature_list() if feature.enabled]
    return f"{mx.__version__}, {mx.context.num_gpus()} GPUs, built with {' '.join(features)}"


def _horovod() -> str:
    # `horovodrun --check-build` lists frameworks that were never built, so ask the library itself.
    hvd = import_module("horovod.mxnet")
    parts = {"Gloo": hvd.gloo_built, "MPI": hvd.mpi_built, "NCCL": hvd.nccl_built}
    built = ", ".join(name for name, is_built in parts.items() if is_built())
    return f"{metadata.version('horovod')}, built for MXNet with {built}"


def _gluoncv() -> str:
    import_module("gluoncv")
    return metadata.version("gluoncv")  # release 0.10.5 calls itself 0.11.0


def _version_of(module: str) -> Callable[[], str]:
    return lambda: import_module(module).__version__


def main() -> None:
    probes = {
        "NumPy": _version_of("numpy"),
        "MXNet": _mxnet,
        "Horovod": _horovod,
        "OpenCV": _version_of("cv2"),
        "GluonCV": _gluoncv,
    }
    for name, probe in probes.items():
        try:
            works, detail = True, probe()
        except Exception as error:  # a broken import can raise anything
            first_line = str(error).strip().partition("\n")[0]
            works, detail = False, f"{type(error).__name__}: {first_line}"
        print(json.dumps([name, works, detail]), flush=True)


if __name__ == "__main__":
    main()
