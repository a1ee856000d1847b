import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stub_driver(tmp_path_factory):
    """A libcuda.so.1, alone in its folder, that describes the GPUs of STUB_GPUS."""
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("stub_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library
