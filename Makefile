# Each target sets up what it needs, in .venv. To use an environment of your own instead:
#   make gpu-check BIN=/path/to/its/bin
PYTHON ?= python3
VENV := .venv
BIN ?= $(VENV)/bin
# Installing compiles no module. Python compiles and keeps those that are used.
RUN := PYTHONDONTWRITEBYTECODE= PATH="$(abspath $(BIN)):$$PATH"
installed = $(if $(filter $(VENV)/bin,$(BIN)),$(VENV)/.installed-$(1))

LOWEST ?= build/lowest
# Tests start several ranks each, and often wait for them, so three at a time fill two cores.
PYTEST := python -m pytest -q -n 3 --dist worksteal

.PHONY: demo test servers pytest lint test-lowest test-cluster bench gpu-check lock

demo: $(call installed,all)
	$(RUN) dist-ssl demo

test:
	@$(MAKE) --no-print-directory -j 2 servers pytest lint

servers: $(BIN)/python
	@tests/install-servers.sh "$(abspath $(BIN))"

pytest: $(call installed,dev) servers
	$(RUN) $(PYTEST)

lint: $(call installed,dev)
	@tests/install-programs.sh shellcheck
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports
	$(RUN) hadolint docker/Dockerfile
	$(RUN) shellcheck launch/*.sh docker/*.sh tests/*.sh .ci/run
	$(RUN) kubernetes-validate --strict launch/kubernetes.yaml

# The tests, on the lowest versions that pyproject.toml allows. The tools of the dev extra are
# the newest that fit those.
test-lowest: UV = $(LOWEST)/bin/uv
test-lowest: FOR = --quiet --python $(LOWEST)/bin/python
test-lowest:
	test -x $(UV) || { $(PYTHON) -m venv $(LOWEST) && $(LOWEST)/bin/pip install --quiet uv; }
	$(UV) pip compile $(FOR) --resolution lowest-direct --extra all pyproject.toml \
		--upgrade --output-file $(LOWEST)/pins.txt
	$(UV) pip install $(FOR) --constraints $(LOWEST)/pins.txt --editable ".[dev]"
	@tests/install-servers.sh "$(abspath $(LOWEST))/bin"
	PATH="$(abspath $(LOWEST))/bin:$$PATH" $(PYTEST) $(ARGS)

# Needs root, on Debian or Ubuntu.
test-cluster: $(call installed,dev) servers
	@tests/install-programs.sh ip:iproute2 sbatch:slurm-wlm munged:munge buildah debootstrap
	$(RUN) python -m pytest -v -m cluster

bench: $(call installed,bench)
	$(RUN) python -m benchmarks $(ARGS)

# The most telling checks come first, and each result is printed as it comes, in case time runs out.
# The benchmark goes on without a peer that is not installed, and says so.
gpu-check: $(call installed,dev) $(call installed,bench)
	$(RUN) python -m pytest -v -m cuda tests/gpu
	$(RUN) python -m benchmarks gpu-idle gpu $(ARGS)

lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install ".[all]"
	sed -i '2,$$d' docker/requirements.txt
	build/lock/bin/pip freeze --all --exclude dist-ssl --exclude pip >> docker/requirements.txt

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# The tests run on the versions that the Docker image has. uv unpacks torch in half of pip's time.
$(VENV)/.installed-dev: pyproject.toml docker/requirements.txt | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --editable ".[dev]" \
		--constraints docker/requirements.txt
	touch $@
