PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fast test-libraries test-hydra lint wheel benchmark

demo: $(VENV)/.examples
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 -m "not slow and not libraries" $(ARGS)

test-libraries: $(VENV)/.libraries
	$(BIN)/python -m pytest -m libraries tests/zoo $(ARGS)

test-hydra: $(VENV)/.dev $(VENV)/hydra
	PYTHONPATH=$(abspath $(VENV))/hydra $(BIN)/python -m pytest tests/integration/test_hydra.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.dev
	bash .ci/check-install $(BIN)/python wheel
	bash .ci/check-install $(BIN)/python git

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# An environment that was created for another Python version is replaced.
$(VENV)/.created: .python-version
	$(PYTHON) -m venv --clear $(VENV)
	touch $@

# Hydra requires an older OmegaConf than the other tests use, so it is installed in a separate directory.
$(VENV)/hydra: $(VENV)/.created
	$(BIN)/python -m pip install --target $@ hydra-core==1.3.8

$(VENV)/.examples $(VENV)/.dev $(VENV)/.libraries: $(VENV)/.%: pyproject.toml constraints.txt $(VENV)/.created
	$(BIN)/python -m pip install --only-binary :all: --constraint constraints.txt --editable '.[$*]'
	touch $@
