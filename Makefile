PYTHON ?= python3
BIN := .venv/bin
LOWEST := .tools/lowest
FRAMEWORKS := .tools/frameworks
SITE := -c "import site; print(site.getsitepackages()[0])"
# What leans on the dependencies: the stores' clients, the readers, the model file, torch, deploy and the zip.
# Older SciPy and NumPy are larger: their zip fits Lambda, but without the margin that one test asks for.
test-lowest: TESTS = tests/stores tests/server tests/data tests/models tests/torch tests/aws \
	tests/tasks/test_train.py tests/end_to_end/test_lambda.py \
	--deselect tests/aws/test_contents.py::test_both_zips_leave_room

.PHONY: demo ready test test-quick test-lowest test-frameworks test-aws chaos lint format bench thrift

demo: .venv/demo
	$(BIN)/python examples/quickstart.py

# Three processes on two cores, since many tests wait for timeouts.
test: ready
	$(BIN)/pytest -n 3 --dist worksteal

# For the inner loop: the lower packages, and a few whole jobs. tests/conftest.py has the rule.
test-quick: ready
	$(BIN)/pytest -n 3 --dist worksteal -m quick

# With each dependency at the lower bound that pyproject.toml declares, in a venv of its own.
# torch is among them only with LOWEST_TORCH=1, since its builds for Linux bring gigabytes of CUDA.
# TESTS replaces the selection, as in `make test-lowest TESTS=tests/stores`.
test-lowest: ready
	$(PYTHON) -m venv $(LOWEST)
	$(BIN)/python scripts/lowest_requirements.py $(if $(filter 1,$(LOWEST_TORCH)),--torch) > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --requirement $(LOWEST)/requirements.txt --editable .
	$(LOWEST)/bin/python -m pytest -n 3 --dist worksteal $(TESTS)

# Trainer, accelerate and Lightning, in a venv that adds them to the usual one. It downloads a model of 90 MB.
test-frameworks: ready
	$(PYTHON) -m venv $(FRAMEWORKS)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(FRAMEWORKS)/bin/python $(SITE))/dev.pth"
	$(FRAMEWORKS)/bin/python -m pip install --quiet accelerate lightning peft transformers
	$(FRAMEWORKS)/bin/python -m pytest --chaos tests/torch/test_frameworks.py

# Needs a deployed stack and AWS credentials. It costs money, and is never part of CI.
test-aws: ready
	$(BIN)/pytest tests/on_aws --on-aws

chaos: ready
	$(BIN)/pytest -n 3 --dist worksteal --chaos

# Compiled as an installed copy is. Where Python may not cache byte code, every worker would compile it again.
ready: .venv/dev
	scripts/install-servers.sh
	$(BIN)/python -m compileall -q lambdaml handlers tests/support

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
bench: ready .venv/bench
	$(BIN)/python -m benchmarks

# Needs Thrift's compiler, such as Debian's thrift-compiler.
thrift:
	thrift --gen py -out lambdaml/rpc lambdaml/rpc/parameter_server.thrift
	rm lambdaml/rpc/generated/ParameterServer-remote

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo .venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@
