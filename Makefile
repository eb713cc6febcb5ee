# Every target does its own set-up, in .venv. Needs Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# For a torch without CUDA on Linux: make quickstart TORCH_INDEX=<the index of PyTorch's CPU wheels>
TORCH_INDEX ?=

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
DP := $(BIN)/diffusion-policy

.PHONY: quickstart install test lint pytest test-lerobot format bench bench-deploy pusht-image pusht-state pusht-image-improved pusht-state-improved pusht-duo pusht-bundled

quickstart: $(VENV)/.core
	@out=runs/quickstart; n=1; while [ -e $$out ]; do n=$$((n + 1)); out=runs/quickstart-$$n; done; \
	set -ex; \
	$(DP) train --data pusht-bundled --out $$out; \
	$(DP) eval $$out --episodes 100

install: $(VENV)/.all

test: lint pytest

lint: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/.all .venv-openpi/.ready
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# The LeRobot plugin and the importer, against LeRobot itself, which needs Python 3.12 and a torch of its own.
# An older LeRobot lies beside it, to save a policy with its statistics in the model.
HOST_PYTHON ?= python3.12
HOST := .venv-lerobot-host
test-lerobot: $(HOST)/.ready
	OLD_LEROBOT=$(abspath $(HOST))/old OMP_NUM_THREADS=1 $(HOST)/bin/pytest plugins/lerobot

$(HOST)/.ready: pyproject.toml plugins/lerobot/pyproject.toml
	test -x $(HOST)/bin/python || $(HOST_PYTHON) -m venv $(HOST)
	$(HOST)/bin/python -m pip install --disable-pip-version-check $(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX)) \
		-e '.[onnx,serve,view]' -e plugins/lerobot 'lerobot[diffusion,accelerate-dep,serial-motors]==0.7.1' pytest deepdiff imageio pyserial
	$(HOST)/bin/python -m pip install --disable-pip-version-check --no-deps --upgrade --target $(HOST)/old lerobot==0.3.3
	touch $@

format: $(VENV)/.all
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# `make bench LEROBOT=1` also times LeRobot, whose install takes several gigabytes.
LEROBOT ?=
bench: $(VENV)/.core .venv-gym-pusht/.ready $(if $(LEROBOT),.venv-lerobot/.ready)
	$(BIN)/python benchmarks/run.py --gym-pusht .venv-gym-pusht/bin/python $(if $(LEROBOT),--lerobot .venv-lerobot/bin/python)

bench-deploy: $(VENV)/.all .venv-openpi/.ready
	$(BIN)/python benchmarks/deploy.py

# Each peer has an environment of its own, because their pins clash with ours.
PEER_gym-pusht := gym-pusht==0.1.8 pymunk==6.11.1
PEER_openpi := openpi-client==0.1.2 typing_extensions
PEER_lerobot := lerobot==0.4.4
.venv-%/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --disable-pip-version-check $(PEER_$*)
	touch $@

# torch goes in first and alone, so that nothing else chooses its build.
$(VENV)/.core: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) $(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX)) torch==2.13.0
	$(PIP) -e .
	touch $@

$(VENV)/.all: $(VENV)/.core
	$(PIP) -e '.[all,dev]'
	$(PIP) --no-deps robosuite
	touch $@

# These remake the bundled files: see data/pusht_data/README.md.
DATA ?= pusht-human

pusht-image: $(VENV)/.core
	$(DP) train --data "$(DATA)" --preset best --out runs/$@
	$(BIN)/python data/bundle.py runs/$@ $@

pusht-state: $(VENV)/.core
	$(DP) train --data "$(DATA)" --preset state --out runs/$@
	$(BIN)/python data/bundle.py runs/$@ $@

pusht-image-improved: MINUTES = 15
pusht-state-improved: MINUTES = 10
pusht-image-improved pusht-state-improved: $(VENV)/.core
	$(DP) improve $(@:-improved=) --minutes $(MINUTES) --threads 1 --out runs/$@
	$(BIN)/python data/bundle.py runs/$@ $@

pusht-duo: $(VENV)/.core
	$(DP) improve pusht-state-improved --algo qmix --minutes 25 --threads 1 --jitter 0.1 --batch-size 2048 \
		--learning-rate 5e-4 --trace 0.8 --first-epsilon 0.05 --capacity 250000 --out runs/$@
	$(BIN)/python data/bundle.py runs/$@ $@

pusht-bundled: $(VENV)/.core
	$(DP) record --policy pusht-state-improved --episodes 200 --only-successes --out runs/$@.zarr.zip
	mv runs/$@.zarr.zip data/pusht_data/
