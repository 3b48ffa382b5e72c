PYTHON ?= python3
BIN := .venv/bin
PROGRAMS := redis-server chromium chromedriver curl
# The tests start hundreds of processes, and only the first should have to compile what it imports.
unexport PYTHONDONTWRITEBYTECODE
CONDA_CREATE = $(if $(shell command -v micromamba),,$(error make containers needs micromamba on the PATH, \
	to install programs from conda-forge)) micromamba create --yes --quiet --override-channels --channel conda-forge

.PHONY: venv test faults containers trainers torchtitan programs lint format floors demo bench docs proto

# Everything for development, in .venv.
venv: .venv/.installed

# Every check. The last line says again if tests had to be skipped.
test:
	@$(MAKE) --no-print-directory --jobs 2 lint programs
	$(BIN)/pytest -n 2
	@for p in $(PROGRAMS); do command -v $$p >/dev/null || echo "WARNING: tests were SKIPPED: $$p is missing."; done

# The long fault test. FAULTS takes its options, such as FAULTS='--faults 200 --seeds 4'.
FAULTS ?= --faults 2000 --seeds 12
faults: venv
	@scripts/install-programs redis-server
	$(BIN)/python -m tests.faults $(FAULTS)

# The deployment, in real containers. CONTAINERS takes pytest's options, such as CONTAINERS='-k backup'.
containers:
	@docker compose version >/dev/null 2>&1 && docker info >/dev/null 2>&1 || \
		{ echo "make containers needs a running Docker engine, with its Compose plugin."; exit 1; }
	@$(MAKE) --no-print-directory venv .venv-cluster/.installed .venv-compose/.installed
	@scripts/install-programs $(PROGRAMS) nginx nft promtool
	$(BIN)/pytest tests/containers --timeout 900 $(CONTAINERS)

# The longer runs of Hugging Face's trainers: every kind of record, two ranks, and the recipes' real models.
trainers: venv
	$(BIN)/pytest -m trainers tests/integrations tests/manual

# The tests of feedline.integrations.torchtitan, which `make test` leaves out.
# Some of .venv's plugins for pytest do not load beside torchtitan's older packages.
torchtitan: .venv-torchtitan/.installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-torchtitan/bin/python -m pytest -p pytest_timeout \
		tests/integrations/torchtitan_runs.py

programs:
	@scripts/install-programs $(PROGRAMS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: venv
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The demo and the data tests, with each direct dependency at its lowest stated version.
floors:
	PYTHON=$(PYTHON) scripts/check-floors

# Needs neither torch nor Redis, and no network once installed.
demo: .venv-demo/.installed
	.venv-demo/bin/feedline demo

# Feedline beside its peers. BENCH takes options, such as BENCH='--only tokens'.
bench: .venv-bench/.installed
	@scripts/install-programs redis-server
	.venv-bench/bin/python -m benchmarks.throughput $(BENCH)

# The manual as a site. A broken link or anchor, or a page that the navigation lacks, fails it.
docs: .venv-docs/.installed
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build
	@echo "To read and search it at http://127.0.0.1:8000, run: .venv-docs/bin/mkdocs serve"

# The generated files are committed, so only a change to the contract needs this.
proto: .venv-proto/.installed
	.venv-proto/bin/python -m grpc_tools.protoc --proto_path=proto \
		--python_out=client --pyi_out=client proto/feedline/v1/feedline.proto

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

.venv-demo/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

# torchtitan pins an older `datasets`, so it lies in front of .venv, whose torch it shares.
.venv-torchtitan/.installed: .venv/.installed
	$(BIN)/python -m venv .venv-torchtitan
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-torchtitan/bin/python -c 'import site; print(site.getsitepackages()[0])')/venv.pth"
	.venv-torchtitan/bin/pip install --quiet --no-compile --no-warn-conflicts 'torchtitan==0.3.*'
	touch $@

# A peer that does not install is reported as missing. LitData's own list asks for torchvision.
.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable . httpx matplotlib pillow psutil pytest torch==2.13.0
	-.venv-bench/bin/pip install --quiet datasets
	-.venv-bench/bin/pip install --quiet grain
	-.venv-bench/bin/pip install --quiet zephon
	-.venv-bench/bin/pip install --quiet spdl
	-.venv-bench/bin/pip install --quiet mfusepy
	-.venv-bench/bin/pip install --quiet boto3 lightning-utilities obstore requests tifffile tqdm
	-.venv-bench/bin/pip install --quiet --no-deps litdata
	touch $@

# The Python API is read from the source without importing it. Ruff lays out the signatures.
.venv-docs/.installed:
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet 'mkdocs==1.*' 'mkdocs-material==9.*' 'mkdocstrings-python==2.*' ruff
	touch $@

# An API server to check the Kubernetes manifests with, and an S3 server.
.venv-cluster/.installed:
	$(CONDA_CREATE) --prefix $(abspath $(@D)) \
		etcd kubernetes-client=1.34 kubernetes-server=1.34 kustomize seaweedfs=4.18
	touch $@

# The oldest Compose that the manual names.
.venv-compose/.installed:
	$(CONDA_CREATE) --prefix $(abspath $(@D)) docker-compose=2.26.0
	touch $@

# Code from later generators refuses to load on the older protobuf that trainers often have.
# This one has wheels up to Python 3.12, and imports pkg_resources from setuptools.
.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet 'grpcio-tools==1.62.*' 'setuptools<80'
	touch $@
