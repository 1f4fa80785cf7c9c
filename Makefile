PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo fashion-mnist test lint schema

demo: .venv/with-demo
	$(BIN)/python -m examples.digits.demo

fashion-mnist: .venv/with-litert
	$(BIN)/python -m examples.fashion_mnist $(if $(DATA),--data "$(DATA)")

test: .venv/with-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

schema: .venv/with-dev
	$(BIN)/python -c "import json, pruner; print(json.dumps(pruner.Recipe.model_json_schema(), indent=2))" > configs/recipe.schema.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp for each extra of pyproject.toml that has been installed.
.venv/with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# The peers need an older Keras. TF Model Optimization asks for an absl-py that TensorFlow refuses.
.venv-peers/ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --requirement benchmarks/peers.txt --editable .
	$(PEERS)/pip install --quiet --no-deps tensorflow-model-optimization==0.8.1
	touch $@
