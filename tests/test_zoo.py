import os
import subprocess
import sys

import pytest

PLAN = ["hvdgluon", "plan", "--model=resnet18_v1", "--workers=2", "--bandwidth=1Gbit"]
PLAN += ["--step-time=1s"]
BUILD = """
from hvdgluon.models import build_model
print(len(build_model("cifar_resnet20_v1", (3, 8, 8), 10).collect_params().keys()))
import torch
print(torch.__version__)
"""


def run_beside(tmp_path, module, source, *command):
    (tmp_path / f"{module}.py").write_text(source)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("before", ["", "import torch"])
def test_a_zoo_model_loads_beside_pytorch_2(tmp_path, before):
    """GluonCV looks at nothing but the version."""
    source = '__version__ = "2.5.0"\nclass Tensor: ...'
    done = run_beside(tmp_path, "torch", source, sys.executable, "-c", before + BUILD)
    assert done.returncode == 0, done.stderr
    tensors, version = done.stdout.split()
    assert (int(tensors) > 50, version) == (True, "2.5.0")


def test_a_zoo_model_loads_without_libgl(tmp_path):
    source = 'raise ImportError("libGL.so.1: cannot open shared object file")'
    assert "Servers needed" in run_beside(tmp_path, "cv2", source, *PLAN).stdout


def test_a_zoo_that_does_not_load_gives_the_cause_and_the_cure(tmp_path):
    done = run_beside(tmp_path, "gluoncv", 'raise ImportError("no libGL")', *PLAN)
    (line,) = done.stderr.splitlines()
    assert "no libGL. Run `hvdgluon setup`" in line
