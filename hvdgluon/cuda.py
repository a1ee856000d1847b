"""Which build of MXNet is installed. Nothing here imports it.

`mxnet`, `mxnet-cu117` and the like are separate distributions that own the same files, so the one
that was installed last is the one that runs.
"""

import csv
import re
import warnings
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

_LIBRARY = "mxnet/libmxnet.so"


@dataclass(frozen=True)
class MXNetWheel:
    """An installed distribution of MXNet. `in_place` tells whether `libmxnet.so` is its own."""

    name: str
    version: str
    records: Path
    in_place: bool

    @property
    def cuda_major(self) -> int | None:
        return cuda_major(self.name)

    @property
    def package(self) -> Path:
        return self.records.parent / "mxnet"


def cuda_major(distribution: str) -> int | None:
    """11 for `mxnet-cu117`, and None for a CPU build."""
    match = re.match(r"mxnet-cu(\d+)\d", distribution)
    return int(match[1]) if match else None


def mxnet_wheels() -> list[MXNetWheel]:
    """The distributions that claim the MXNet which an import would find, the likeliest first."""
    spec = util.find_spec("mxnet")
    if spec and spec.origin:
        folders = [Path(spec.origin).parent.parent]
    else:  # Uninstalling one distribution takes the files of all.
        folders = [Path(str(found.locate_file(""))) for found in _distributions()]
    claims = {records for folder in folders for records in folder.glob("mxnet*.dist-info")}
    wheels = filter(None, map(_read_wheel, sorted(claims)))
    return sorted(wheels, key=lambda wheel: (not wheel.in_place, not wheel.cuda_major))


def replaced_cuda_wheel() -> MXNetWheel | None:
    """The CUDA MXNet whose files a CPU one has overwritten, if there is one."""
    wheels = mxnet_wheels()
    if not wheels or not wheels[0].in_place or wheels[0].cuda_major:
        return None
    return next((wheel for wheel in wheels if wheel.cuda_major), None)


def describe_replacement(wheel: MXNetWheel) -> str:
    return (
        f"{wheel.name} was overwritten by the CPU build of MXNet, which installing hvdgluon "
        "brings, so no GPU can be used."
    )


def warn_if_cuda_mxnet_was_replaced() -> None:
    if wheel := replaced_cuda_wheel():
        message = f"{describe_replacement(wheel)} Run `hvdgluon setup` to restore it."
        warnings.warn(message, stacklevel=3)


def _distributions() -> list[metadata.Distribution]:
    return [found for found in metadata.distributions() if (found.name or "").startswith("mxnet")]


def _read_wheel(records: Path) -> MXNetWheel | None:
    """None for a distribution that only has MXNet in its name, such as an add-on."""
    lines = (metadata.Distribution.at(records).read_text("RECORD") or "").splitlines()
    row = next(csv.reader(line for line in lines if line.startswith(f"{_LIBRARY},")), None)
    if row is None:
        return None
    library = records.parent / _LIBRARY
    # The builds differ in size, and hashing 900 MB would take seconds.
    in_place = library.exists() and str(library.stat().st_size) == row[-1]
    name, _, version = records.stem.rpartition("-")
    return MXNetWheel(name.replace("_", "-"), version, records, in_place)
