"""The parts that are compiled on the user's machine."""

from collections.abc import Callable

from hvdgluon.drop_in.private.overlay import build_overlay
from hvdgluon.launch.lab.wire import build_wire
from hvdgluon.tensors.kernel_build import build_batch_norm, build_custom_op, load, load_kernel

COMPILED_PARTS: dict[str, tuple[Callable[[], object], str]] = {
    "fused update": (load_kernel, "Training is slower."),
    "batch norm": (lambda: load(build_batch_norm()), "Only batch norm across ranks needs it."),
    "operator": (build_custom_op, "Batch norm across ranks needs it, also under --drop-in."),
    "file overlay": (build_overlay, "check, compare and single-process scripts need it."),
    "lab delay": (lambda: load(build_wire()), "Only --latency, --jitter and --loss need it."),
}
"""For each: how to build it, and what its absence costs."""
