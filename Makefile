PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo fashion-mnist test test-quick lint schema bench

demo: .venv/with-demo
	$(BIN)/python -m examples.digits.demo

fashion-mnist: .venv/with-litert
	$(BIN)/python -m examples.fashion_mnist $(FASHION)

test: .venv/with-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-quick: .venv/with-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow"

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schema: .venv/with-dev
	$(BIN)/python -c "import json, pruner; print(json.dumps(pruner.Recipe.model_json_schema(), indent=2))" > configs/recipe.schema.json

# Every figure of docs/results.md. Run them one after another, on an idle machine.
BENCHMARKS := masks data formats roles scale packing ops window training calibration shrinking goals export inference api jobs
GPT2 := hf://openai-community/gpt2
SMOLLM2 := hf://HuggingFaceTB/SmolLM2-135M-Instruct
FASHION := $(if $(DATA),--data "$(DATA)")
PRETRAINED = $(BIN)/python -m benchmarks.pretrained "$(NEEDED_CORPORA)"
RESNET = $(BIN)/python -m benchmarks.shrink_resnet "$(NEEDED_CORPORA)/imagenet-sample"
NEEDED_CORPORA = $(or $(CORPORA),$(error give CORPORA=FOLDER, as docs/benchmarks.md describes))
.NOTPARALLEL:
.PHONY: $(BENCHMARKS:%=bench-%)

bench: $(BENCHMARKS:%=bench-%)

bench-masks: .venv-peers/ready
	$(PEERS)/python -m benchmarks.masks

bench-data: .venv/with-dev
	$(BIN)/python -m benchmarks.data_memory

bench-formats: .venv-peers/ready
	$(PEERS)/python -m benchmarks.whole_command
	$(PEERS)/python -m benchmarks.checkpoint $(GPT2) --torch
	$(PEERS)/python -m benchmarks.checkpoint $(SMOLLM2) --gigabytes 0.5 5
	$(PEERS)/python -m benchmarks.checkpoint --gigabytes 0.5 --block 1x1 --dtype bfloat16

bench-roles: .venv/with-dev
	$(BIN)/python -m benchmarks.roles_survey

bench-scale: .venv/with-dev
	$(BIN)/python -m benchmarks.scale

bench-packing: .venv/with-dev
	$(BIN)/python -m benchmarks.packing $(GPT2) $(SMOLLM2) hf://timm/resnet18.a1_in1k

bench-ops: .venv/with-dev
	$(BIN)/python -m benchmarks.ops
	TF_ENABLE_ONEDNN_OPTS=0 MALLOC_MMAP_THRESHOLD_=65536 $(BIN)/python -m benchmarks.ops --memory

bench-window: .venv-peers/ready
	$(PEERS)/python -m benchmarks.sliding_window --channels 1 4
	TF_ENABLE_ONEDNN_OPTS=0 MALLOC_MMAP_THRESHOLD_=65536 $(PEERS)/python -m benchmarks.sliding_window --memory

bench-training: .venv-peers/ready .venv/with-dev
	mkdir -p out && rm -f out/training.jsonl
	$(PEERS)/python -m benchmarks.training_accuracy out/training.jsonl $(FASHION) --run tfmot
	$(BIN)/python -m benchmarks.training_accuracy out/training.jsonl $(FASHION) --run pruner --plot out/training-accuracy.svg
	$(BIN)/python -m benchmarks.training_cost $(FASHION)
	$(BIN)/python -m benchmarks.training_cost $(FASHION) --jit

bench-calibration: .venv/with-dev demo
	$(PRETRAINED) $(foreach case,distilgpt2/4x4 minilm/4x1 distilbert/4x4 distilbert/2:4 vit/4x4 vit/2:4 t5/4x1 dinov2/4x1 smollm2/2:4,$(case) $(case)+magnitude)
	$(BIN)/python -m benchmarks.sparsegpt "$(NEEDED_CORPORA)/imagenet-sample" --beside out/pretrained/vit-2of4
	$(BIN)/python -m benchmarks.weighting "$(NEEDED_CORPORA)" $(FASHION)
	$(BIN)/python -m benchmarks.calibration_images $(FASHION)
	$(BIN)/python -m benchmarks.calibration_cost
	$(BIN)/python -m benchmarks.calibration_scaling

bench-shrinking: .venv-peers/ready .venv/with-dev
	$(PRETRAINED) $(foreach case,distilbert/quarter-mlp distilgpt2/half-mlp,$(case) $(case)+magnitude)
	$(PRETRAINED) distilbert/quarter-mlp --judge-only --split test
	$(PEERS)/python -m benchmarks.shrink_peer "$(NEEDED_CORPORA)"
	$(RESNET) magnitude calibrated
	$(RESNET) magnitude calibrated --depth 50 --samples 250
	$(BIN)/python -m benchmarks.shrink_training $(FASHION) --test
	$(BIN)/python -m benchmarks.shrink_architectures

bench-goals: .venv/with-dev
	$(BIN)/python -m benchmarks.export_goals "$(NEEDED_CORPORA)" classifier reranker
	$(PRETRAINED) distilbert/thrice distilgpt2/half-mlp+recover distilgpt2/4x4+recover minilm/4x1+recover
	$(RESNET) goal --depth 50 --samples 250 --speedup 1.3

bench-export: .venv/with-dev
	$(BIN)/python -m benchmarks.export_onnx "$(NEEDED_CORPORA)/sst-2" dense shrunk search --runs 5
	$(BIN)/python -m benchmarks.export_microcontroller $(FASHION)

bench-inference: .venv/with-dev fashion-mnist
	$(BIN)/python -m benchmarks.inference_litert
	$(BIN)/python -m benchmarks.block_sparse_layers
	$(BIN)/python -m benchmarks.block_sparse_models
	$(BIN)/python -m examples.block_sparse_transformer $(FASHION)
	for v in 1.2.0 2.1.0 2.3.0; do $(BIN)/python -m pip install -q --no-deps --target out/litert-$$v ai-edge-litert==$$v; done
	$(BIN)/python -m benchmarks.inference_runtimes out/litert-*

bench-api: .venv/with-dev
	$(BIN)/python -m benchmarks.api
	$(BIN)/python -m benchmarks.api_load

bench-jobs: .venv/with-dev
	$(BIN)/python -m benchmarks.jobs
	$(BIN)/python -m benchmarks.jobs_faults
	$(BIN)/python -m benchmarks.jobs_ray

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp for each extra of pyproject.toml that has been installed.
.venv/with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# The peers have an environment of their own. TF Model Optimization asks for an absl-py that TensorFlow refuses.
.venv-peers/ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet --requirement benchmarks/peers.txt --editable '.[hf]'
	$(PEERS)/pip install --quiet --no-deps tensorflow-model-optimization==0.8.1 torch-pruning==1.6.1
	touch $@
