PYTHON ?= python3
BIN := .venv/bin
COMPILE := $(BIN)/uv pip compile pyproject.toml --universal --python-version 3.11 \
	--no-header --no-annotate --quiet

.PHONY: run test smoke lint lock benchmark

run: .venv/.installed
	$(BIN)/hsgdet serve $(ARGS)

# The test processes fill the cores, so idle OpenMP threads must sleep instead of spinning.
test: .venv/.installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

smoke: .venv/.installed-dev
	$(BIN)/pytest tests/integration/smoke_wheel.py $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Keeps the pins that pyproject.toml still allows. ARGS=--upgrade moves them to the newest releases.
lock: .venv/.installed-uv
	$(COMPILE) $(ARGS) -o requirements/runtime.txt
	$(COMPILE) $(ARGS) --all-extras -c requirements/runtime.txt -o requirements/dev.txt
	$(COMPILE) --upgrade --resolution lowest-direct --only-binary :all: -o requirements/lowest.txt

benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks.throughput $(ARGS)

.venv/.installed: pyproject.toml requirements/runtime.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c requirements/runtime.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed-uv pyproject.toml requirements/dev.txt
	$(BIN)/uv pip install --python .venv -c requirements/dev.txt -e '.[dev]'
	touch .venv/.installed $@

# Separate from the other installs, which fail while the pins conflict with pyproject.toml.
.venv/.installed-uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c requirements/dev.txt uv
	touch $@
