# Each target sets up what it needs, in .venv. To use an environment of your own instead:
#   make gpu-check BIN=/path/to/its/bin
PYTHON ?= python3
VENV := .venv
BIN ?= $(VENV)/bin
RUN := PATH="$(abspath $(BIN)):$$PATH"
installed = $(if $(filter $(VENV)/bin,$(BIN)),$(VENV)/.installed-$(1))

.PHONY: demo test lint test-cluster bench gpu-check lock

demo: $(call installed,all)
	$(RUN) dist-ssl demo

test: lint
	@tests/install-rclone.sh "$(abspath $(BIN))"
	$(RUN) python -m pytest -q

lint: $(call installed,dev)
	@tests/install-programs.sh shellcheck
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports
	$(RUN) hadolint docker/Dockerfile
	$(RUN) shellcheck launch/*.sh docker/*.sh tests/*.sh .ci/run
	$(RUN) kubernetes-validate --strict launch/kubernetes.yaml

# Needs root, on Debian or Ubuntu.
test-cluster: $(call installed,dev)
	@tests/install-programs.sh ip:iproute2 sbatch:slurm-wlm munged:munge buildah debootstrap
	$(RUN) python -m pytest -v -m cluster

bench: $(call installed,bench)
	$(RUN) python -m benchmarks $(ARGS)

gpu-check: $(call installed,dev) $(call installed,bench)
	$(RUN) python -m pytest -q -m cuda tests/training/test_cuda.py
	$(RUN) python -m benchmarks gpu $(ARGS)

lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install ".[all]"
	sed -i '2,$$d' docker/requirements.txt
	build/lock/bin/pip freeze --all --exclude dist-ssl --exclude pip >> docker/requirements.txt

$(VENV)/.installed-%: pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
