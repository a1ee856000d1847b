import os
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


@pytest.fixture(scope="module", autouse=True)
def _quick_import(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem.startswith(("test_check", "test_compare")):
            folder = str(request.path.with_name("quick_import"))
            patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        yield
