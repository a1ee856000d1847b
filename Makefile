# A version or a path, for a new .venv: make setup PYTHON=3.12
PYTHON ?= >=3.10,<3.13
# MXNet's CUDA build and NVIDIA's libraries: make setup CUDA=1
SETUP_FLAGS := $(if $(filter 1 yes true,$(CUDA)),--cuda)

UV := python3 hvdgluon/tools/install/bootstrap_uv.py
IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"

# GluonCV asks for opencv-python, which needs libGL. The headless build is the same `cv2` without.
WITHOUT_DESKTOP_OPENCV := --override <(echo "opencv-python; sys_platform == 'never'")
SHELL := bash

.PHONY: always setup compare test test-system lint notebooks constraints

setup: .venv/.ready

compare: setup
	$(IN_VENV) hvdgluon compare $(or $(ARGS),--budget 15 -- python experiments/one_process.py)

# Two groups at a time. tests/conftest.py keeps together the tests that share a job.
PYTEST := $(IN_VENV) pytest --numprocesses 2 --dist loadgroup

test: setup
	$(PYTEST) -m "not system" $(ARGS)

test-system: setup
	$(PYTEST) -m system $(ARGS)

lint: .venv/.packages
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

notebooks: setup
	$(IN_VENV) jupyter execute --inplace notebooks/*.ipynb

# Keeps the pins that still fit pyproject.toml. ARGS=--upgrade moves them all.
constraints:
	$(UV) pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate \
		--extra dev pyproject.toml <(echo opencv-python-headless) $(WITHOUT_DESKTOP_OPENCV) \
		--no-emit-package opencv-python --output-file constraints.txt $(ARGS)

.venv/pyvenv.cfg:
	$(UV) venv --python '$(PYTHON)' .venv

# In the default editable mode, a folder named hvdgluon in the working folder hides the package.
.venv/.packages: .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(UV) pip install --compile-bytecode --python .venv --constraint constraints.txt $(WITHOUT_DESKTOP_OPENCV) \
		--config-settings-package hvdgluon:editable_mode=compat --editable '.[dev]' opencv-python-headless
	@touch $@

# With CUDA=1 it runs on a ready .venv too, where it finds out itself what is left to do.
.venv/.ready: .venv/.packages hvdgluon/tools/install/numpy_aliases.py $(if $(SETUP_FLAGS),always)
	.venv/bin/hvdgluon setup $(SETUP_FLAGS)
	@touch $@
