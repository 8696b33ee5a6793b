PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SCRIPT := OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python

.PHONY: gpu demo test lint format schema plans gate zoo census fuzz accuracy sweep op-table bench schedules speed split-memory training targets

demo: $(INSTALLED)
	$(BIN)/shardplan plan configs/llama3-8b-64xh100.toml -o out/llama3-8b-64xh100.json
	$(BIN)/shardplan plan configs/tiny-llama-4cpu.toml -o out/tiny-llama-4cpu.json
	$(BIN)/shardplan verify out/tiny-llama-4cpu.json
	$(BIN)/shardplan apply out/tiny-llama-4cpu.json --steps 20 --data README.md --lr 3e-3

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The committed plans must be current, and no worse than at BASE.
BASE ?= HEAD^
gate: $(INSTALLED)
	$(BIN)/shardplan check plans
	if git rev-parse --quiet --verify '$(BASE)' > /dev/null; then $(BIN)/shardplan diff --base '$(BASE)' plans; fi

plans: $(INSTALLED)
	for config in configs/*.toml; do \
		$(BIN)/shardplan plan $$config -o plans/$$(basename $$config .toml).json || exit; \
	done

zoo: $(INSTALLED)
	ZOO=all $(SCRIPT) -m pytest --numprocesses 2 --dist loadfile

census: $(INSTALLED)
	$(SCRIPT) benchmarks/census/run.py --table docs/supported-models.md

fuzz: $(INSTALLED)
	DRAWS=1000 $(SCRIPT) -m pytest tests/test_random_graphs.py
	DRAWS=500 $(SCRIPT) -m pytest tests/test_habits.py

accuracy: $(INSTALLED)
	$(SCRIPT) benchmarks/op_accuracy.py
	$(SCRIPT) benchmarks/memory_accuracy.py
	$(SCRIPT) benchmarks/dry_runs.py
	$(SCRIPT) benchmarks/kernel_times.py
	$(SCRIPT) benchmarks/collectives.py
	$(SCRIPT) benchmarks/published_runs.py --plot docs/published-runs.svg
	$(SCRIPT) benchmarks/ranking.py

speed: $(INSTALLED)
	$(SCRIPT) benchmarks/step_speed.py
	$(SCRIPT) benchmarks/slow_link.py
	$(SCRIPT) benchmarks/expert_overlap.py

# A GPU machine may have no network, so a Python that already has what is needed is used as it is.
HAS_GPU := 'import ortools, pytest, shardplan.cli.main, torch, transformers; assert torch.cuda.is_available()'
gpu:
	if PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -c $(HAS_GPU) 2> /dev/null; then \
		$(PYTHON) benchmarks/gpu_report.py; \
	else \
		$(MAKE) $(INSTALLED) && $(SCRIPT) benchmarks/gpu_report.py; \
	fi

bench: $(INSTALLED)
	$(SCRIPT) benchmarks/planning.py $(ONLY)

schedules: $(INSTALLED)
	$(SCRIPT) benchmarks/memory_limits.py
	$(SCRIPT) benchmarks/checkpointing.py

split-memory: $(INSTALLED)
	$(SCRIPT) benchmarks/split_memory.py

training: $(INSTALLED)
	$(SCRIPT) benchmarks/load_memory.py
	$(SCRIPT) benchmarks/finetune_resume.py
	$(SCRIPT) benchmarks/finetune_cuda.py
	$(SCRIPT) benchmarks/trainers.py
	$(SCRIPT) benchmarks/fp8.py

# Each trainer gets a folder of its own, since transformers imports DeepSpeed wherever it finds it.
OTHERS := $(VENV)/other-trainers
INTO := $(BIN)/python -m pip install --quiet --no-deps --target
$(OTHERS): | $(INSTALLED)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INTO) $@.new/deepspeed --no-build-isolation \
		deepspeed==0.20.3 py-cpuinfo msgpack einops
	$(INTO) $@.new/parsers torchtitan==0.3.0 megatron-core==0.16.1 spmd_types==0.2.3 tyro \
		docstring_parser typeguard torchdata torch_checkpointing tensorboard protobuf absl-py pillow einops
	mv $@.new $@

targets: $(OTHERS)
	DRAWS=200 $(SCRIPT) -m pytest tests/test_targets.py
	PYTHONPATH=$(OTHERS)/deepspeed $(BIN)/python benchmarks/other_trainers/really_train.py
	PYTHONPATH=$(OTHERS)/parsers:tests $(BIN)/python benchmarks/other_trainers/really_parse.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

schema: $(INSTALLED)
	$(BIN)/python -c 'from shardplan.plan.schema import write_schema; write_schema("docs/plan.schema.json")'

# torch goes in first and pinned: the committed plans were traced with this version.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet -e ".[hf,dev]"
	touch $@

sweep: $(INSTALLED)
	$(SCRIPT) -m sweep

op-table: $(INSTALLED)
	$(SCRIPT) -m sweep.op_table
