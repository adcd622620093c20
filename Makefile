PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
DEMO_VENV ?= .venv-demo
BENCHMARKS ?= save_restore first_save lost_time fine_tuning fixed_costs loop_overhead growth \
	gpu trainers sharded_trainer stacks streams start_up ranks kills

.PHONY: install test test-long test-clouds lint docs demo bench gpu campaign slurm handout floors \
	clean

install: $(READY)

# torch goes in first, so that no other package pulls in a build of its own choosing.
# DeepSpeed comes as source. It is told to build none of its operators, and so needs no compiler.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# Three workers suit two cores, as many tests wait for other processes. Thousands of those start,
# and without bytecode each would compile what it imports.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 3 --dist loadgroup

test: $(READY)
	$(PYTEST)

test-long: $(READY)
	$(PYTEST) -m long

# The store tests again, for az:// and gs://. The first needs azurite-blob on the PATH.
STORE_TESTS := tests/storage tests/tiers tests/torch/distributed/test_storage.py

test-clouds: $(READY)
	KEEPSTEP_TEST_STORE=az $(PYTEST) $(STORE_TESTS)
	KEEPSTEP_TEST_STORE=gs $(PYTEST) $(STORE_TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

# The demo has a small venv of its own, with torch and no other framework.
$(DEMO_VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet -c constraints.txt torch
	$(DEMO_VENV)/bin/pip install --quiet -c constraints.txt -e ".[examples]"
	touch $@

demo: $(DEMO_VENV)/.ready
	$(DEMO_VENV)/bin/python examples/demo.py

# All run, even if one misses its target.
bench: $(READY)
	@missed=0; for name in $(BENCHMARKS); do \
		$(BIN)/python -m benchmarks.$$name || missed=1; \
	done; exit $$missed

# With the torch that $(PYTHON) has, as it must suit the machine's driver. It installs nothing.
gpu:
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m tests.gpu

campaign: $(READY)
	$(BIN)/python -m tests.campaign

slurm: $(READY)
	$(BIN)/python -m tests.slurm

# These make venvs of their own, and so need none.
handout:
	$(PYTHON) -m tests.handout

floors:
	$(PYTHON) -m tests.floors

clean:
	rm -rf $(VENV) $(DEMO_VENV) build dist
