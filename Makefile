PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test chaos lint format bench thrift

demo: .venv/demo
	$(BIN)/python examples/quickstart.py

test: .venv/dev
	scripts/install-servers.sh
	$(BIN)/pytest -n 2

chaos: .venv/dev
	scripts/install-servers.sh
	$(BIN)/pytest -n 2 --chaos

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/cfn-lint deploy/template.yaml

format: .venv/dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Needs Debian's liblinear-tools and thrift-compiler.
bench: .venv/dev
	scripts/install-servers.sh
	$(BIN)/python -m benchmarks

# Needs Thrift's compiler, such as Debian's thrift-compiler.
thrift:
	thrift --gen py -out lambdaml/rpc lambdaml/rpc/parameter_server.thrift
	rm lambdaml/rpc/generated/ParameterServer-remote

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo .venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@
