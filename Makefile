PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.DEFAULT_GOAL := help
.PHONY: help install test lint bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## /{printf "%-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Create .venv, with d3gen and the development tools

$(INSTALLED): pyproject.toml constraints-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints-dev.txt --editable ".[dev]"
	touch $@

test: $(INSTALLED) ## Run the tests
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile

lint: $(INSTALLED) ## Run ruff on all code and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED) ## Time the engine
	$(BIN)/d3gen bench

.PHONY: teacher distill-demo student-trajectory student-random

teacher: $(INSTALLED) ## Train the embedded teacher from scratch
	OMP_NUM_THREADS=1 $(BIN)/python -u -m d3gen.training.pretrain_demo runs/teacher
	cp runs/teacher/* d3gen/demo/teacher/

LOOP := runs/distill-demo

distill-demo: $(INSTALLED) ## Generate, distil a student and a control on random masks, and compare them
	$(BIN)/d3gen generate configs/demo.yaml --limit 5000 --out $(LOOP)/run --log-dir logs/distill-demo
	$(MAKE) --no-print-directory -j2 student-trajectory student-random
	$(BIN)/d3gen eval --model demo --model $(LOOP)/trajectory --model $(LOOP)/random --data demo:test \
		--limit 1000 --gen-length 160 --thresholds 0.99,0.95,0.9,0.8,0.7,0.5 --to $(LOOP)/eval.json
	$(BIN)/d3gen report $(LOOP)/eval.json $(LOOP)/*/trainer_state.json --to $(LOOP)/report.html

student-trajectory student-random: student-%:
	OMP_NUM_THREADS=1 $(BIN)/d3gen distill $(LOOP)/run --out $(LOOP)/$* --masks $*

SGLANG_PYTHON ?= python3.12
SGLANG_VENV ?= .venv-sglang
.PHONY: test-sglang

# SGLang's dependencies have wheels for no later Python, and its own pins would bring gigabytes of CUDA kernels.
$(SGLANG_VENV)/.installed: pyproject.toml tests/sglang/real/requirements.txt
	test -x $(SGLANG_VENV)/bin/python || $(SGLANG_PYTHON) -m venv $(SGLANG_VENV)
	$(SGLANG_VENV)/bin/python -m pip install --quiet --no-warn-conflicts --requirement tests/sglang/real/requirements.txt --editable .
	$(SGLANG_VENV)/bin/python -m pip install --quiet --no-deps sglang==1.0.1
	touch $@

test-sglang: $(SGLANG_VENV)/.installed ## Test against the real SGLang on the CPU, in an environment of its own
	$(SGLANG_VENV)/bin/pytest tests/sglang/real

.PHONY: gpu-check

gpu-check: $(INSTALLED) ## On a GPU: the kernel and golden tests, the demo and the full-size benchmark
	PYTHON=$(BIN)/python scripts/gpu-check.sh

CONFIG ?= configs/llada2-mini.yaml
OUT ?= runs/$(basename $(notdir $(CONFIG)))
.PHONY: demo generate resume status merge

demo: $(INSTALLED) ## Run two workers on the embedded teacher into runs/demo, or resume the run that is there
	PYTHON=$(BIN)/python scripts/launch.sh $(or $(wildcard runs/demo/run.json),configs/demo.yaml) --out runs/demo

generate: $(INSTALLED) ## Run CONFIG into OUT, with any more flags in ARGS
	PYTHON=$(BIN)/python exec scripts/launch.sh "$(CONFIG)" $(if $(filter --out --out=%,$(ARGS)),,--out "$(OUT)") $(ARGS)

resume: $(INSTALLED) ## Continue the run in OUT with the settings that it stores
	PYTHON=$(BIN)/python exec scripts/launch.sh "$(OUT)" $(ARGS)

status: $(INSTALLED) ## Show the progress of the run in OUT
	@$(BIN)/d3gen status "$(OUT)"

merge: $(INSTALLED) ## Merge the run in OUT as it stands, with the directories in SHARDS if any
	$(BIN)/d3gen merge "$(OUT)" $(SHARDS)
