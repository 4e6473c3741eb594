# Each target sets up a virtual environment first. PYTHON chooses its interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow lint docs bench

demo: $(VENV)/.examples
	$(BIN)/python examples/autoencoder.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(TESTS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/sphinx-build -q -W --keep-going docs build/docs
	@echo "Open build/docs/index.html"

# KFAC_JAX, CURVLINOPS and KRONFLUENCE name the Pythons that have those peers, and CUDA one with
# JAX's CUDA build; see docs/benchmarks.md.
bench: $(VENV)/.test
	for table in losses lengths seconds; do $(BIN)/python -m benchmarks.suite $$table --aside; done
	$(BIN)/python -m benchmarks.suite.race
	$(BIN)/python -m benchmarks.costs.overheads
	$(BIN)/python -m benchmarks.costs.step_time $(if $(KFAC_JAX),--peer $(KFAC_JAX))
	$(BIN)/python -m benchmarks.races.time_to_target
	$(BIN)/python -m benchmarks.races.accuracy
	$(BIN)/python -m benchmarks.races.accuracy --only lora --equal-steps
	$(BIN)/python -m benchmarks.races.fine_tuning distilgpt2
	$(BIN)/python -m benchmarks.races.fine_tuning resnet18
	$(BIN)/python -m benchmarks.costs.scaling
	$(BIN)/python -m benchmarks.costs.devices
	$(BIN)/python -m benchmarks.costs.large
	$(BIN)/python -m benchmarks.costs.adapters
	$(BIN)/python -m benchmarks.curvature.retraining digits
	$(BIN)/python -m benchmarks.curvature.retraining language
	for task in digits small large; do $(BIN)/python -m benchmarks.curvature.posteriors $$task; done
	for name in pdes noisy_batches force_fields ground_states; do $(BIN)/python -m benchmarks.science.$$name; done
	$(BIN)/python -m benchmarks.races.curves
	$(BIN)/python -m benchmarks.costs.ablations
	$(if $(CUDA),JAX_PLATFORMS=cpu $(CUDA) -m benchmarks.costs.compiler)
	$(if $(CURVLINOPS),$(BIN)/python -m benchmarks.curvature.operators $(CURVLINOPS))
	$(if $(KRONFLUENCE),$(BIN)/python -m benchmarks.curvature.influence --sequences 64 --mode empirical --peer $(KRONFLUENCE))

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "kfac_tags needs Python 3.11 or later. Run: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV)

# Installs the extra that the stamp is named after.
$(VENV)/.docs $(VENV)/.examples $(VENV)/.netket $(VENV)/.pretrained $(VENV)/.test $(VENV)/.lint: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e ".[$(@F:.%=%)]"
	touch $@
