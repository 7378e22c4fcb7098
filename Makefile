PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test chaos lint format bench

demo: .venv/demo
	$(BIN)/python examples/quickstart.py

test: .venv/dev
	scripts/install-servers.sh
	$(BIN)/pytest -n 2

chaos: .venv/dev
	scripts/install-servers.sh
	$(BIN)/pytest -n 2 --chaos tests/test_recovery.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/cfn-lint deploy/template.yaml

format: .venv/dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: .venv/dev
	$(BIN)/python -m benchmarks.file_to_model
	$(BIN)/python -m benchmarks.recovery

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo .venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@
